"""How closely written instructions match people's."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from operator import or_


def bleu(written: Sequence[Sequence[int]], references: Sequence[Sequence[Sequence[int]]]) -> float:
    """Corpus BLEU-4 (Papineni et al. 2002) on token ids, in percent. Each text has several references."""
    pairs, logs = list(zip(written, references, strict=True)), []
    for size in range(1, 5):
        found = [
            _grams(own, size) & reduce(or_, (_grams(each, size) for each in theirs)) for own, theirs in pairs
        ]
        if not (matches := sum(each.total() for each in found)):
            return 0.0
        logs.append(math.log(matches / sum(max(0, len(own) - size + 1) for own in written)))
    closest = sum(min((abs(len(each) - len(own)), len(each)) for each in theirs)[1] for own, theirs in pairs)
    return 100 * math.exp(sum(logs) / 4 + min(0, 1 - closest / sum(map(len, written))))


def _grams(tokens: Sequence[int], size: int) -> Counter[tuple[int, ...]]:
    return Counter(tuple(tokens[first : first + size]) for first in range(len(tokens) - size + 1))
