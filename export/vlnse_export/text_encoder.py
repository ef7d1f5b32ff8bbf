"""The pretrained models that read a person's words, as verified graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from vlnse.base.errors import InputError, with_cause
from vlnse.base.files import read_json
from vlnse.bundle.text_encoder import GRAPH, PROBE, SELF_CHECK, TOKENIZER, TextEncoder
from vlnse.pictures.torch_encoder import quiet_transformers
from vlnse_export.tracing import trace

_MOST_TOKENS = 128


class _Text(nn.Module):
    def __init__(self, model: nn.Module, takes_mean: bool) -> None:
        super().__init__()
        self.model, self.takes_mean = model, takes_mean

    def forward(self, tokens: Tensor) -> Tensor:
        """(1, tokens) to (1, D)."""
        output = self.model(input_ids=tokens)
        pooled = output.last_hidden_state.mean(1) if self.takes_mean else output.pooler_output
        return nn.functional.normalize(pooled, dim=1)


def export_words(source: str, folder: Path) -> None:
    """A sentence-transformers model that pools by the mean."""
    with loading(source):
        model, tokenizer = (
            transformers.AutoModel.from_pretrained(source, dtype=torch.float32),
            _tokenizer(source),
        )
    tokenizer.no_padding()
    tokenizer.enable_truncation(_MOST_TOKENS)
    _export(_Text(model, takes_mean=True), tokenizer, folder)


def export_looks(source: str, folder: Path) -> None:
    """SigLIP's text tower. It was trained on padded texts, and reads its answer from the last place."""
    with loading(source):
        model = transformers.SiglipTextModel.from_pretrained(source, dtype=torch.float32)
        tokenizer, padding = (
            _tokenizer(source),
            read_json(_file(source, "tokenizer_config.json"))["pad_token"],
        )
    length = model.config.max_position_embeddings
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(padding), pad_token=padding)
    tokenizer.enable_truncation(length)
    _export(_Text(model, takes_mean=False), tokenizer, folder)


@contextmanager
def loading(source: str) -> Iterator[None]:
    try:
        with quiet_transformers():
            yield
    except Exception as error:  # the hub, safetensors and transformers each have their own
        raise InputError(
            f"Cannot load {source!r}: {with_cause(error)} Check the connection to the Hugging Face hub "
            "and any proxy, or give a folder that holds the model."
        ) from None


def _file(source: str, name: str) -> Path:
    return Path(str(cached_file(source, name)))


def _tokenizer(source: str) -> Tokenizer:
    return Tokenizer.from_file(str(_file(source, TOKENIZER)))


def _export(model: _Text, tokenizer: Tokenizer, folder: Path) -> None:
    folder.mkdir()
    tokenizer.save(str(folder / TOKENIZER))
    with torch.no_grad():
        np.save(folder / SELF_CHECK, model.eval()(torch.tensor([tokenizer.encode(PROBE).ids]))[0].numpy())
    other_length = torch.tensor([tokenizer.encode("go there").ids])
    axes = {"tokens": {} if tokenizer.padding else {1: "tokens"}, "vector": {}}
    trace(model, {"tokens": other_length}, ["vector"], axes, folder / GRAPH)
    TextEncoder(folder)  # which refuses a graph that misses torch's vector
