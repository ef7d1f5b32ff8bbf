"""Where a walk should be heading.

R2R's paths are shortest ones, so that is always the goal. R4R's and RxR's make detours, and may end where
they began. Heading for their goal would go against the instruction, so they are divided into legs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vlnse.world.graph import Graph

_ROUNDING = 1e-3  # metres


class Aim(NamedTuple):
    target: int  # the end of the leg under way
    remaining: float  # metres to the goal, through the ends of the legs to come


class Course:
    """Each leg is a shortest path. Without `follow_detours` there is one, straight to the goal."""

    __slots__ = ("_beyond", "_ends", "_first_legs", "_graph")

    def __init__(self, graph: Graph, path: Sequence[int], follow_detours: bool):
        distance, start, length = graph.distances.item, path[0], 0.0
        self._graph, self._ends, self._first_legs = graph, [], {path[0]: 0}
        for here, there in zip(path, path[1:] if follow_detours else (), strict=False):
            length += distance(here, there)
            if length > distance(start, there) + _ROUNDING:
                self._ends.append(here)
                start, length = here, distance(here, there)
            self._first_legs.setdefault(there, len(self._ends))
        self._ends.append(path[-1])
        legs = list(map(distance, self._ends, self._ends[1:]))
        self._beyond = [sum(legs[leg:]) for leg in range(len(self._ends))]

    def aims(self, walk: Sequence[int]) -> list[Aim]:
        """At each viewpoint of a walk. One that cuts a corner goes on from where it rejoins the path."""
        aims, leg, last = [], 0, len(self._ends) - 1
        for here in walk:
            leg = max(leg, self._first_legs.get(here, 0))
            leg += leg < last and here == self._ends[leg]
            target = self._ends[leg]
            aims.append(Aim(target, self._graph.distances.item(here, target) + self._beyond[leg]))
        return aims
