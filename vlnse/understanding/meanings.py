"""What a sentence model makes of a phrase: which of a site's names it means, and whether it asks to move.

A phrase is always near some name, so nearness alone proves little: a bathroom is nearer to a bedroom than a
terrace is to a balcony. So the names compete with common kinds of place, which places.txt lists.
"""

import math
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple, TypeAlias

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.understanding.spelling import bare

Embed: TypeAlias = Callable[[Sequence[str]], Floats]  # (texts, D), each of length 1

LISTS = ("places", "things", "examples")
_SAME_KIND = 0.7  # the cosine from which a name is taken to be of a listed kind
_RIDGE = 0.3
_LEAD, _COSINE, _OFFSET = 14.0, 4.3, -1.7  # the log-odds of a name, from its lead and its own cosine


def listed(name: str) -> list[str]:
    return files(__package__).joinpath(f"{name}.txt").read_text(encoding="utf-8").splitlines()


class Lexicon(NamedTuple):
    """The lists as vectors. A bundle keeps them, so that a later list does not change its answers."""

    kinds: Ints  # (K,): the line of places.txt that each is from. The robot's own charger has several names
    kind_vectors: Floats  # (3, K, D): by its name, by its name and use, and by a wish for that use
    thing_vectors: Floats  # (T, D)
    errand_weights: Floats  # (D,). Their product with a sentence is above 0 if it asks the robot to go

    @classmethod
    def of(cls, embed: Embed) -> "Lexicon":
        lines = [line.split(": ") for line in listed("places")]
        kinds = [(name, use, line) for line, (names, use) in enumerate(lines) for name in names.split(", ")]
        ways = "the {0}", "the {0}, a place to {1}", "I want to {1}"
        examples = listed("examples")
        vectors = embed([line[2:] for line in examples])
        labels = np.array([1 if line[0] == "+" else -1 for line in examples], np.float32)
        gram = vectors @ vectors.T + _RIDGE * np.eye(len(vectors), dtype=np.float32)
        return cls(
            np.array([line for *_, line in kinds]),
            np.stack([embed([way.format(*each) for each in kinds]) for way in ways]),
            embed([f"the {thing}" for thing in listed("things")]),
            vectors.T @ np.linalg.solve(gram, labels),
        )


class Meaning(NamedTuple):
    chances: dict[str, float]  # of the three nearest names, best first
    is_other_place: bool  # whether it plainly is a kind of place that no name of the site is
    is_thing: bool  # whether it is nearer to a common thing than to any place


class Meanings:
    def __init__(self, embed: Embed, lexicon: Lexicon, names: Sequence[str], vectors: Floats) -> None:
        """`vectors` are `name_vectors(embed, names)`."""
        self._embed, self._lexicon, self._names, self._vectors = embed, lexicon, names, vectors
        likeness = vectors @ lexicon.kind_vectors[0].T
        self._kinds = np.where(likeness.max(1) > _SAME_KIND, lexicon.kinds[likeness.argmax(1)], -1)
        self._rivals = np.setdiff1d(lexicon.kinds, self._kinds)

    def are_errands(self, sentences: Sequence[str]) -> list[float]:
        """Above 0 for each that asks the robot to go somewhere."""
        return list(map(float, self._embed(sentences) @ self._lexicon.errand_weights))

    def of(self, phrase: str, same_place: Callable[[str, str], bool]) -> Meaning:
        [vector], lexicon = self._embed([phrase]), self._lexicon
        by_kind = np.zeros(lexicon.kinds[-1] + 1, np.float32)
        np.maximum.at(by_kind, lexicon.kinds, (lexicon.kind_vectors @ vector).max(0))
        by_name = np.maximum(self._vectors @ vector, np.where(self._kinds < 0, 0, by_kind[self._kinds]))
        rival = by_kind[self._rivals].max(initial=0)
        order, odds = np.argsort(-by_name).tolist(), dict[str, float]()
        for place in order[:3]:
            name, cosine = self._names[place], by_name.item(place)
            others = (by_name.item(each) for each in order if not same_place(self._names[each], name))
            lead = cosine - max(rival, next(others, 0))
            if not any(same_place(name, each) for each in odds):
                odds[name] = math.exp(_LEAD * lead + _COSINE * cosine + _OFFSET)
        chances = {name: each / (1 + sum(odds.values())) for name, each in odds.items()}
        nearest = max(by_kind.max(), by_name.max(initial=0))
        is_thing = bool((lexicon.thing_vectors @ vector).max() > nearest)
        return Meaning(chances, bool(rival == nearest > _SAME_KIND) and not is_thing, is_thing)


def name_vectors(embed: Embed, names: Sequence[str]) -> Floats:
    return embed([f"the {' '.join(bare(name))}" for name in names])
