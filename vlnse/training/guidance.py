"""Which words the agent should attend to at each viewpoint, from sub-instructions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.text import Tokens

_WORD = re.compile(r"[^\W_]+")
_CLAUSE_END = re.compile(r"[.,;!?]+|\b(?=and\b|then\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Guide:
    parts: Ints  # (L,), each token's sub-instruction; -1 for the opening and closing marks
    on_path: Ints  # for each viewpoint of the path, its sub-instruction

    def targets(self, graph: Graph, path: Sequence[int], viewpoints: Sequence[int]) -> Floats:
        """(viewpoints, L): 1 on the current sub-instruction, 0.5 on the next, -1 elsewhere, NaN on marks."""
        nearest = graph.distances.take(viewpoints, axis=0).take(path, axis=1).argmin(1)
        ahead = self.parts - self.on_path[nearest, None]
        targets = np.where(ahead == 0, 1.0, np.where(ahead == 1, 0.5, -1.0))
        return np.where(self.parts < 0, np.nan, targets).astype(np.float32)


def guide_of(episode: Episode, tokens: Tokens) -> Guide | None:
    if not episode.sub_instructions or not episode.chunk_views:
        return None
    starts = part_starts(episode.instruction, episode.sub_instructions)
    parts = np.searchsorted(starts, tokens.spans[:, 0], side="right") - 1
    parts[tokens.words < 0] = -1
    # A viewpoint takes the first sub-instruction that covers it, or else the first that comes nearest.
    first, last = np.array(episode.chunk_views).T
    place = np.arange(1, len(episode.path) + 1)[:, None]
    return Guide(parts, np.maximum(0, np.maximum(first - place, place - last)).argmin(1))


def part_starts(text: str, sub_instructions: Sequence[Sequence[str]]) -> list[int]:
    """The character at which each sub-instruction begins.

    FGR2R's words are lemmas, without most punctuation. A lemma nearly always keeps its word's first
    two letters, so those are matched, and the rest ("is" and "be") fall into the gaps between matches.
    """
    words = list(_WORD.finditer(text))
    lemmas = [_WORD.findall(" ".join(part)) for part in sub_instructions]
    matcher = SequenceMatcher(
        None,
        [lemma[:2].lower() for part in lemmas for lemma in part],
        [word[0][:2].lower() for word in words],
        autojunk=False,
    )
    word_of = [
        low + (lemma - first) * (high - low) // (last - first)
        for _, first, last, low, high in matcher.get_opcodes()
        for lemma in range(first, last)
    ] + [len(words)]
    characters = [word.start() for word in words] + [len(text)]
    return [0] + [characters[word_of[lemma]] for lemma in accumulate(map(len, lemmas[:-1]))]


def with_clauses(episode: Episode) -> Episode:
    """A rough stand-in for FGR2R: split at punctuation, "and" and "then", and spread along the path."""
    clauses: list[list[str]] = []
    for piece in _CLAUSE_END.split(episode.instruction):
        words = _WORD.findall(piece)
        if clauses and set(map(str.lower, clauses[-1])) <= {"and", "then"}:
            clauses[-1] += words
        elif words:
            clauses.append(words)
    if not clauses:
        return episode
    ends = np.cumsum([0, *map(len, clauses)])
    places = (ends * len(episode.path) // ends[-1]).tolist()
    views = tuple((low + 1, max(low + 1, high)) for low, high in pairwise(places))
    return replace(episode, sub_instructions=tuple(map(tuple, clauses)), chunk_views=views)
