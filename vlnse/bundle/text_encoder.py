"""A pretrained model that turns a few words into a vector, under ONNX Runtime."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import read_text
from vlnse.base.machine import usable_cores
from vlnse.bundle.self_check import TOLERANCE
from vlnse.runtimes.onnx_backend import open_session

GRAPH, TOKENIZER, SELF_CHECK = "text.onnx", "tokenizer.json", "vector.npy"
PROBE = "the door at the far end of the hall"
REMEMBERED = 2048  # texts. People ask for the same things again and again
_CONTRACTION = re.compile(
    r"(?:i|you|we|they)(?:m|re|ve|ll|d)|(?:do|does|did|ca|wo|is|are|must|[cw]ould|should)nt"
)


class TextEncoder:
    """It runs on the CPU, and on one text at a time, so that no text changes another's vector."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = tokenizer = Tokenizer.from_str(read_text(folder / TOKENIZER))
        session = open_session(folder / GRAPH, "cpu", usable_cores())

        def encode(text: str) -> Floats:  # no method, so that the cache does not keep this object alive
            vector: Floats = session.run(None, {"tokens": np.array([tokenizer.encode(text).ids])})[0][0]
            return vector

        self._encode, self._remembered = encode, lru_cache(REMEMBERED)(encode)
        self._expected = np.load(folder / SELF_CHECK)
        self.tokens: int = tokenizer.get_vocab_size()
        if not (error := self.error()) <= TOLERANCE:
            raise InputError(f"{folder}: the model misses the vector that torch gave by {error:.2g}.")

    def __call__(self, texts: Sequence[str]) -> Floats:
        """(texts, D), each of length 1."""
        return np.array(list(map(self._remembered, texts)), np.float32).reshape(-1, len(self._expected))

    def error(self) -> float:
        """To compare with TOLERANCE."""
        return float(np.abs(self._encode(PROBE) - self._expected).max())

    def is_word(self, word: str) -> bool:
        """The model's vocabulary serves as a dictionary: it holds common words whole."""
        if word[0].isdigit() or _CONTRACTION.fullmatch(word):
            return True
        return any(self._tokenizer.token_to_id(each) is not None for each in (word, word.removesuffix("s")))
