"""ETPNav's map (An et al. 2023), for an agent that has no graph. It has no weights, so all members share it.

Its nodes are where steps were taken. Its ghosts are the waypoints that it has seen and not yet set out for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from vlnse.base.arrays import Doubles, Ints
from vlnse.base.errors import InputError
from vlnse.ensemble.topological_map import MAX_NODES

Point: TypeAlias = tuple[float, float, float]  # metres, in the map's frame

# Nearer places are one. A predicted waypoint may be exactly 0.5 m away, and rounding must not decide.
SAME_PLACE = 0.5 + 1e-6
MAX_DETOUR = 3.0  # metres by which an agent may end up beside the route that it says it took
MAX_JUMP = 100.0  # metres between two steps, otherwise
_EDGE_COST = 1e-9  # metres, so that of equally long routes the one with the fewest nodes is shortest
_PLACE_BYTES = 400


class Ghost(NamedTuple):
    id: str
    position: Point  # the mean of its waypoints'
    seen_from: tuple[int, ...]  # each waypoint's node
    front: int  # the nearest of those
    before: int | None  # its place among the ghosts of the step before, if it was one
    waypoints: tuple[int, ...]  # those of the latest step that merged into it


@dataclass(frozen=True, slots=True)
class GhostMap:
    """Immutable. Node n is where step n + 1 was taken."""

    nodes: tuple[Point, ...] = ()
    ghosts: tuple[Ghost, ...] = ()  # oldest first
    ghosts_made: int = 0
    edges: tuple[tuple[int, int], ...] = ()
    # (nodes, nodes), of each pair's route: its metres, its edges, and the node that follows its first.
    distances: Doubles = field(default_factory=lambda: np.zeros((0, 0)))
    hops: Ints = field(default_factory=lambda: np.zeros((0, 0), np.int16))
    onward: Ints = field(default_factory=lambda: np.zeros((0, 0), np.int16))

    @property
    def nbytes(self) -> int:
        tables = self.distances.nbytes + self.hops.nbytes + self.onward.nbytes
        return tables + _PLACE_BYTES * (len(self.nodes) + len(self.ghosts))

    def after(self, here: Point, waypoints: Sequence[Point], attempted: str | None) -> Self:
        """`attempted` is the ghost that the agent set out for, if any."""
        node, nodes, made = len(self.nodes), (*self.nodes, here), self.ghosts_made
        reached = (
            self._attempted(attempted, here) if attempted else _near(here, [g.position for g in self.ghosts])
        )
        joined = [self._came_from(here) if reached is None else self.ghosts[reached].front] if node else []
        ghosts = [
            each._replace(before=place, waypoints=())
            for place, each in enumerate(self.ghosts)
            if place != reached
        ]
        for number, waypoint in enumerate(waypoints):
            if (known := _near(waypoint, nodes)) is not None:
                joined.append(known)
            elif (known := _near(waypoint, [each.position for each in ghosts])) is not None:
                ghosts[known] = _merged(ghosts[known], waypoint, number, nodes)
            else:
                ghosts.append(Ghost(f"g{made}", waypoint, (node,), node, None, (number,)))
                made += 1
        if (size := len(nodes) + len(ghosts)) > MAX_NODES:
            raise InputError(
                f"The episode's map would have {size} places, and the limit is {MAX_NODES}. Send fewer "
                "waypoints, or begin a new episode."
            )
        joined = sorted(set(joined) - {node})
        edges = (*self.edges, *((each, node) for each in joined))
        return type(self)(nodes, tuple(ghosts), made, edges, *self._routes(here, joined))

    def route(self, goal: int) -> list[int]:
        """The nodes from the latest to `goal`, without the first."""
        route = [len(self.nodes) - 1]
        while route[-1] != goal:
            route.append(self.onward.item(route[-1], goal))
        return route[1:]

    def position_of(self, name: str) -> Point:
        """A node's name is its number."""
        if name.isdecimal():
            return self.nodes[int(name)]
        return next(each.position for each in self.ghosts if each.id == name)

    def _attempted(self, name: str, here: Point) -> int:
        place = next((place for place, each in enumerate(self.ghosts) if each.id == name), None)
        if place is None:
            known = "is none of the last decision's options" if self.nodes else "is set at the first step"
            raise InputError(
                f"attempted is {name!r}, which {known}. Give one of the options, or an empty text."
            )
        ghost = self.ghosts[place]
        way = [self.nodes[-1], *(self.nodes[each] for each in self.route(ghost.front)), ghost.position]
        if (detour := min(_beside(here, *leg) for leg in pairwise(way))) > MAX_DETOUR:
            raise InputError(
                f"The agent set out for {name}, but its position is {detour:.1f} m from the route there. "
                'If it went elsewhere, say which option it took with `attempted`, or give attempted="". '
                "Otherwise check the position's frame: metres, with z up."
            )
        return place

    def _came_from(self, here: Point) -> int:
        """For an agent that went its own way: the node that it stands on, or else the one that it left."""
        if (jump := math.dist(here, self.nodes[-1])) > MAX_JUMP:
            raise InputError(
                f"The agent is {jump:g} from its last position, and the limit is {MAX_JUMP:g} m."
            )
        known = _near(here, self.nodes)
        return len(self.nodes) - 1 if known is None else known

    def _routes(self, here: Point, joined: list[int]) -> tuple[Doubles, Ints, Ints]:
        """With a new node that has edges to `joined`: its own routes, and then those that it shortens."""
        node = len(self.nodes)
        distances = np.pad(self.distances, (0, 1))
        hops, onward = np.pad(self.hops, (0, 1)), np.pad(self.onward, (0, 1))
        if not node:
            return distances, hops, onward
        edges = np.array([math.dist(here, self.nodes[each]) + _EDGE_COST for each in joined])
        ways, others = edges[:, None] + self.distances[joined], np.arange(node)
        firsts = np.array(joined)[ways.argmin(0)]
        distances[node, :node] = distances[:node, node] = ways.min(0)
        hops[node, :node] = hops[:node, node] = 1 + self.hops[firsts, others]
        onward[node, :node] = firsts
        onward[:node, node] = np.where(firsts == others, node, self.onward[others, firsts])
        through = distances[node, :, None] + distances[node]
        shorter = through < distances - _EDGE_COST / 2
        return (
            np.where(shorter, through, distances),
            np.where(shorter, hops[node, :, None] + hops[node], hops),
            np.where(shorter, onward[:, node, None], onward),
        )


def _near(point: Point, places: Sequence[Point]) -> int | None:
    """The nearest, if it is the same place. The earliest of equals wins."""
    gaps = [math.dist(point, each) for each in places]
    return gaps.index(min(gaps)) if gaps and min(gaps) <= SAME_PLACE else None


def _merged(ghost: Ghost, waypoint: Point, number: int, nodes: Sequence[Point]) -> Ghost:
    seen_from = (*ghost.seen_from, len(nodes) - 1)
    x, y, z = (old + (new - old) / len(seen_from) for old, new in zip(ghost.position, waypoint, strict=True))
    front = min(seen_from, key=lambda node: math.dist(nodes[node], (x, y, z)))
    return Ghost(ghost.id, (x, y, z), seen_from, front, ghost.before, (*ghost.waypoints, number))


def _beside(point: Point, start: Point, end: Point) -> float:
    """Metres from a point to a straight leg."""
    leg, offset = np.subtract(end, start), np.subtract(point, start)
    return float(np.linalg.norm(offset - leg * np.clip(offset @ leg / max(leg @ leg, 1e-12), 0, 1)))
