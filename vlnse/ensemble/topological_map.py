"""The map that an agent builds as it walks (Chen et al. 2022). It has no weights, so all members share it."""

import math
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
# The distances and ways of nodes that nothing joins yet. A copy is quicker than filling an array.
_UNJOINED = np.where(np.eye(MAX_NODES, dtype=bool), 0, np.inf)
_NO_WAYS = np.full((MAX_NODES, MAX_NODES), _DIRECT, np.int16)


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

        old, size = len(self.numbers), len(numbers)
        new = type(self)(
            numbers,
            np.empty((size, 3)),
            np.zeros(size, np.int64),
            np.zeros(size, np.int64),
            _UNJOINED[:size, :size].copy(),
            np.zeros((size, size), np.int16),
            _NO_WAYS[:size, :size].copy(),
            (*self.trail, here),
        )
        new.positions[:old], new.last_steps[:old], new.sightings[:old] = (
            self.positions,
            self.last_steps,
            self.sightings,
        )
        new.distances[:old, :old], new.hops[:old, :old], new.via[:old, :old] = (
            self.distances,
            self.hops,
            self.via,
        )
        new.positions[nodes] = seen.positions
        new.last_steps[here] = len(new.trail)
        for node in around:
            new.sightings[node] += 1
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
        for name, position in zip(ids, positions.tolist(), strict=True):
            number = self.numbers.get(name)
            if (
                number is not None
                and (drift := math.dist(position, self.positions[number].tolist())) > MAX_DRIFT
            ):
                raise InputError(
                    f"The position of {name!r} is {drift:.1f} m from the one given before. Are ids being "
                    "reused? Each must name one place for the whole episode, and positions must be in the "
                    "map's frame."
                )

    def _join(self, node: int, others: list[int]) -> None:
        """Add straight edges, then shorten every route that can go through `node`: a Floyd-Warshall round."""
        distances, hops, via, visited = self.distances, self.hops, self.via, []
        x, y, z = self.positions[node].tolist()
        for end in others:  # they are few, so plain numbers are quicker than numpy
            end_x, end_y, end_z = self.positions[end].tolist()
            dx, dy, dz = end_x - x, end_y - y, end_z - z
            if (length := math.sqrt(dx * dx + dy * dy + dz * dz)) < distances.item(node, end):
                distances[node, end] = distances[end, node] = length
                hops[node, end] = hops[end, node] = 1
                via[node, end] = via[end, node] = _DIRECT
                visited += [end] * (self.last_steps.item(end) > 0)
        # A visited place that did not see `node` had its round without this edge, so it needs one for `node`.
        for end in visited:
            onward = distances[node, end] + distances[end]
            nearer = np.flatnonzero(onward < distances[node])
            counts = hops[node, end] + hops[end, nearer]
            for pair in ((node, nearer), (nearer, node)):
                distances[pair], hops[pair], via[pair] = onward[nearer], counts, end
        through = distances[node, :, None] + distances[node]
        shorter = through < distances
        np.putmask(hops, shorter, hops[node, :, None] + hops[node])
        np.minimum(distances, through, out=distances)
        via[shorter] = node
