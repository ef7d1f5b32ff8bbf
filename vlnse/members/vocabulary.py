"""Finding the vocabulary that a checkpoint does not carry."""

from functools import lru_cache
from pathlib import Path

from vlnse.base.errors import InputError, with_cause
from vlnse.base.files import read_text
from vlnse.world.text import (
    XLM_ROBERTA_TOKENS,
    TextKind,
    Tokenizer,
    tokenizer_from_file,
    tokenizer_from_vocabulary,
)

BERT, XLM_ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"
_FILES = ("vocab.txt", "tokenizer.json")  # in a model's folder; the first that it has counts


def usual_vocabulary(size: int) -> str:
    return XLM_ROBERTA if size == XLM_ROBERTA_TOKENS else BERT


def vocabulary_in(folder: Path) -> Path | None:
    return next((folder / name for name in _FILES if (folder / name).exists()), None)


def load_tokenizer(kind: TextKind, source: Path | str) -> Tokenizer:
    """From a vocabulary file, a tokenizer.json, a folder with one, or (a str) a model's name on the hub."""
    path = _download(source) if isinstance(source, str) else source
    if path.is_dir():
        path = vocabulary_in(path) or path / _FILES[0]
    return _tokenizer(kind, path, read_text(path))


@lru_cache(1)  # members share it, and XLM-RoBERTa's takes seconds to build and hundreds of megabytes to hold
def _tokenizer(kind: TextKind, path: Path, text: str) -> Tokenizer:
    try:
        if path.suffix.lower() == ".json":
            return tokenizer_from_file(kind, text)
        return tokenizer_from_vocabulary(kind, [line.strip(" ") for line in text.rstrip("\n").split("\n")])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    causes = []
    # Asking the cache first saves a request for each member.
    for source in (try_to_load_from_cache, hf_hub_download):
        for file in _FILES:
            try:
                if isinstance(path := source(name, file), str):
                    return Path(path)
            except Exception as error:  # the hub passes on the errors of whichever HTTP library it uses
                causes.append(with_cause(error))
    raise InputError(
        f"The vocabulary {name} is not a file here, and the Hugging Face hub did not supply it: "
        f"{' '.join(dict.fromkeys(causes))} Check the name, the connection and any proxy, or give the path "
        f'of its {" or ".join(_FILES)} as "vocab".'
    )
