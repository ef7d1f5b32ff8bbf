"""The map that an agent builds as it walks (Chen et al. 2022). It has no weights, so all members share it."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vlnse.base.arrays import Doubles, Ints
from vlnse.base.errors import InputError
from vlnse.world.observation import Observation

MAX_NODES = 512  # R2R's largest building has fewer than 350 viewpoints, and a walk sees a few dozen
MAX_DRIFT = 1.5  # metres by which a place's position may differ from the last one given
_DIRECT = -1
_NODE_BYTES = 200  # its id and its entries in the lists below


@dataclass(frozen=True, slots=True)
class TopologicalMap:
    """Immutable. Its V nodes are the places where a step was taken, and their candidates, as first seen.

    A route passes through visited nodes only.
    """

    numbers: dict[str, int] = field(default_factory=dict)  # by id
    positions: Doubles = field(default_factory=lambda: np.zeros((0, 3)))  # (V, 3), metres
    last_steps: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # (V,), from 1; 0 if unvisited
    sightings: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # (V,), as a candidate
    # (V, V), of each pair's route: its metres, its edges, and a node on the way or _DIRECT.
    distances: Doubles = field(default_factory=lambda: np.zeros((0, 0)))
    hops: NDArray[np.int16] = field(default_factory=lambda: np.zeros((0, 0), np.int16))
    via: NDArray[np.int16] = field(default_factory=lambda: np.zeros((0, 0), np.int16))
    trail: tuple[int, ...] = ()  # the node at which each step was taken

    @property
    def nbytes(self) -> int:
        return self.distances.nbytes + self.hops.nbytes + self.via.nbytes + _NODE_BYTES * len(self.numbers)

    def after(self, seen: Observation) -> Self:
        assert seen.viewpoint is not None and seen.positions is not None
        self._check(ids := [seen.viewpoint, *seen.ids], seen.positions)
        numbers = dict(self.numbers)
        here, *around = nodes = [numbers.setdefault(name, len(numbers)) for name in ids]
        if len(numbers) > MAX_NODES:
            raise InputError(
                f"The episode's map would have {len(numbers)} places, and the limit is {MAX_NODES}. Give a "
                "place the same id whenever it is seen, or begin a new episode."
            )

        def grown(array: np.ndarray, axes: int, blank: float) -> np.ndarray:
            result = np.full((len(numbers),) * axes + array.shape[axes:], blank, array.dtype)
            result[tuple(map(slice, array.shape))] = array
            return result

        new = type(self)(
            numbers,
            grown(self.positions, 1, 0),
            grown(self.last_steps, 1, 0),
            grown(self.sightings, 1, 0),
            grown(self.distances, 2, np.inf),
            grown(self.hops, 2, 0),
            grown(self.via, 2, _DIRECT),
            (*self.trail, here),
        )
        np.fill_diagonal(new.distances, 0)
        new.positions[nodes] = seen.positions
        new.last_steps[here] = len(new.trail)
        new.sightings[around] += 1
        if self.trail and here >= len(self.numbers):  # it was never a candidate, yet the agent got there
            new._join(self.trail[-1], [here])
        new._join(here, around)
        return new

    def route(self, start: int, goal: int) -> list[int]:
        """Its nodes, without `start`."""
        middle = self.via.item(start, goal)
        if middle == _DIRECT:
            return [] if start == goal else [goal]
        return self.route(start, middle) + self.route(middle, goal)

    def _check(self, ids: list[str], positions: Doubles) -> None:
        if ids[0] in ids[1:]:
            raise InputError(f"Candidate {ids[0]!r} is the viewpoint where the agent stands. Leave it out.")
        known = [place for place, name in enumerate(ids) if name in self.numbers]
        recorded = self.positions[[self.numbers[ids[place]] for place in known]]
        drift = np.linalg.norm(positions[known] - recorded, axis=1)
        if drift.max(initial=0) > MAX_DRIFT:
            raise InputError(
                f"The position of {ids[known[drift.argmax()]]!r} is {drift.max():.1f} m from the one given "
                "before. Are ids being reused? Each must name one place for the whole episode, and positions "
                "must be in the map's frame."
            )

    def _join(self, node: int, others: list[int]) -> None:
        """Add straight edges, then shorten every route that can go through `node`: a Floyd-Warshall round."""
        distances, ends = self.distances, np.array(others, int)
        lengths = np.linalg.norm(self.positions[ends] - self.positions[node], axis=1)
        shorter = lengths < distances[node, ends]
        for pair in ((node, ends[shorter]), (ends[shorter], node)):
            distances[pair], self.hops[pair], self.via[pair] = lengths[shorter], 1, _DIRECT
        # A visited place that did not see `node` had its round without this edge, so it needs one for `node`.
        for end in ends[shorter & (self.last_steps[ends] > 0)].tolist():
            onward = distances[node, end] + distances[end]
            nearer = np.flatnonzero(onward < distances[node])
            hops = self.hops[node, end] + self.hops[end, nearer]
            for pair in ((node, nearer), (nearer, node)):
                distances[pair], self.hops[pair], self.via[pair] = onward[nearer], hops, end
        through = distances[node, :, None] + distances[node]
        shorter = through < distances
        np.copyto(self.hops, self.hops[node, :, None] + self.hops[node], where=shorter)
        np.copyto(distances, through, where=shorter)
        self.via[shorter] = node
