"""Finding the vocabulary that a checkpoint does not carry."""

from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.base.files import read_text
from vlnse.world.text import TextKind, Tokenizer, tokenizer_from_vocabulary

BERT = "google-bert/bert-base-uncased"


def load_tokenizer(kind: TextKind, source: Path | str) -> Tokenizer:
    """From a vocabulary file, a folder with vocab.txt, or (a str) a model's name on the hub."""
    path = _download(source) if isinstance(source, str) else source
    text = read_text(path / "vocab.txt" if path.is_dir() else path)
    return tokenizer_from_vocabulary(kind, [line.strip(" ") for line in text.rstrip("\n").split("\n")])


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        # Asking the cache first saves a request for each member.
        cached = try_to_load_from_cache(name, "vocab.txt")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "vocab.txt"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"The vocabulary {name} is not a file here, and huggingface.co did not supply it "
            f'({type(error).__name__}). Give the path of a vocab.txt as "vocab".'
        ) from None
