"""How closely written instructions match people's."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from sacrebleu.metrics.bleu import BLEU


def bleu(written: Sequence[Sequence[int]], references: Sequence[Sequence[Sequence[int]]]) -> float:
    """Corpus BLEU-4 (Papineni et al. 2002) on token ids, in percent. Each text has several references."""

    def as_texts(rows: Sequence[Sequence[int]]) -> list[str]:
        return [" ".join(map(str, ids)) for ids in rows]

    # sacrebleu takes every text's first reference, then every second one, with None where there is none.
    streams: list[Any] = list(zip_longest(*map(as_texts, references)))
    return float(BLEU(tokenize="none", smooth_method="none").corpus_score(as_texts(written), streams).score)
