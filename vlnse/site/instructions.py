"""Generated instructions, for the demo's houses and for sites. Each clause tells one leg of a route."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from vlnse.world.graph import Graph

QUARTER_TURNS = ("go straight", "turn right", "turn around", "turn left")  # clockwise
_GOING = ["walk to the {}", "go past the {}", "head for the {}", "pass the {}"]
_ENDING = ["stop at the {}", "wait by the {}", "stop next to the {}"]


class Leg(NamedTuple):
    turn: str  # at its start
    name: str | None  # of the place at its end
    metres: float


def turns_along(graph: Graph, path: Sequence[int], heading: float, words: Sequence[str]) -> list[str]:
    """The turn before each move. `words` divide the circle evenly, clockwise from straight ahead."""
    offsets = np.diff(graph.positions[list(path)], axis=0)
    headings = [heading, *np.arctan2(offsets[:, 0], offsets[:, 1])]
    sector = 2 * np.pi / len(words)
    return [words[round((after - before) / sector) % len(words)] for before, after in pairwise(headings)]


def clauses(legs: Sequence[Leg], random: np.random.Generator) -> list[str]:
    """One telling. A leg to a named place leaves its turn out half of the time."""
    phrases = []
    for number, (_, name, metres) in enumerate(legs, 1):
        if name:
            phrases.append(random.choice(_ENDING if number == len(legs) else _GOING).format(name))
        else:
            far = "1 metre" if metres < 1.5 else f"{round(metres)} metres"
            phrases.append(f"stop after {far}" if number == len(legs) else f"walk {far}")
    return [
        f"{leg.turn} and {phrase}" if not leg.name or random.random() < 0.5 else phrase
        for leg, phrase in zip(legs, phrases, strict=True)
    ]


def sentence(parts: Sequence[str]) -> str:
    text = ", then ".join(parts)
    return f"{text[0].upper()}{text[1:]}."


def annotation(
    graph: Graph, number: int, path: Sequence[int], heading: float, tellings: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """An entry of an R2R file."""
    return {
        "scan": graph.scan,
        "path_id": number,
        # A lone start means that the goal is withheld, so a stay has its viewpoint twice.
        "path": [graph.viewpoints[viewpoint] for viewpoint in (path if path[1:] else [*path, *path])],
        "heading": heading,
        "distance": round(graph.distances[path[0], path[-1]], 2),
        "instructions": list(map(sentence, tellings)),
    }
