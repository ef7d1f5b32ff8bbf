"""How well a route explains an instruction, by a speaker. R counts routes, and T a route's viewpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS, VIEWS, A, Observation, angle_features
from vlnse.world.text import Tokenizer

MOST_TOKENS = 80  # of an instruction, in training too
_BATCH_ROUTES, _BATCH_BYTES = 16, 4_000_000  # of panoramas. Larger batches only take more memory


class Paths(NamedTuple, Generic[A]):
    taken: A  # (R, T, D): the view through which each viewpoint is left; zeros at the goal
    turns: A  # (R, T, 4): that move's angle
    panoramas: A  # (R, T, 36, D)
    angles: A  # (R, T, 36, 4)
    mask: A  # (R, T)


def pack_paths(routes: Sequence[Sequence[Observation]]) -> Paths[np.ndarray]:
    """From what an agent sees at each viewpoint of each route."""
    shape, width = (len(routes), max(map(len, routes))), routes[0][0].features.shape[1]
    rows = [(width,), (4,), (VIEWS, width), (VIEWS, 4)]
    taken, turns, panoramas, angles = (np.zeros(shape + row, np.float32) for row in rows)
    mask = np.zeros(shape, bool)
    for row, route in enumerate(routes):
        for place, seen in enumerate(route):
            cell = row, place
            mask[cell], panoramas[cell] = True, seen.panorama
            angles[cell] = angle_features(VIEW_HEADINGS - seen.heading, VIEW_ELEVATIONS)
            if place + 1 < len(route):
                move = seen.ids.index(route[place + 1].viewpoint)
                taken[cell] = seen.features[move]
                turns[cell] = angle_features(seen.headings, seen.elevations)[move]
    return Paths(taken, turns, panoramas, angles, mask)


@dataclass(frozen=True)
class RouteSpeaker:
    """A speaker as a planner uses it, whether torch or ONNX Runtime runs it."""

    tokenizer: Tokenizer
    # From an instruction's (L,) tokens and R paths to the (R, L - 1) log-probabilities of all but the first.
    run: Callable[[Ints, Paths[np.ndarray]], Floats]

    def log_probabilities(self, instruction: str, routes: Sequence[Sequence[Observation]]) -> Floats:
        """(R, L - 1), of each of the instruction's tokens."""
        tokens = self.tokenizer.encode(instruction, MOST_TOKENS).ids
        size = min(_BATCH_ROUTES, max(1, _BATCH_BYTES // (max(map(len, routes)) * routes[0][0].nbytes)))
        batches = (routes[first : first + size] for first in range(0, len(routes), size))
        return np.concatenate([self.run(tokens, pack_paths(batch)) for batch in batches])
