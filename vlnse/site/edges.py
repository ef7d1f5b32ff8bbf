"""Joining waypoints by straight edges, and adding those that doors and corners need."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from scipy.spatial import KDTree

from vlnse.base.arrays import Doubles
from vlnse.site.floor import Floor, cell

_NEIGHBOURS = 4  # as in R2R
_LONGEST, _FURTHEST = 3.6, 5.0  # metres: an edge, and one between two waypoints that are short of neighbours
_NARROWEST = math.radians(30)  # between a waypoint's edges, so that each has a view of its own
_DETOUR = 1.5, 2.0  # a way gets edges if the graph's is this many times as long, and this many metres more
_TIGHT = 0.8  # metres. A bend nearer than this to another waypoint is added only to make the graph whole
_FAR = 50.0  # metres. A longer detour counts as no way at all
_ROUNDS = 20  # a bound only: two or three are usual


class Network:
    def __init__(self, floor: Floor, points: Sequence[Doubles]) -> None:
        """With an edge between near points, shortest first, wherever it is clear and leads somewhere new."""
        self.floor, self.points = floor, list(points)
        self.joined: list[dict[int, float]] = [{} for _ in points]  # each one's neighbours, and how far
        grid = np.array(points)
        pairs = KDTree(grid).query_pairs(_FURTHEST / floor.resolution, output_type="ndarray")
        lengths = (np.hypot(*(grid[pairs[:, 0]] - grid[pairs[:, 1]]).T) * floor.resolution).round(4)
        order = np.lexsort((*pairs.T, lengths))
        for (here, there), length in zip(pairs[order].tolist(), lengths[order].tolist(), strict=True):
            fewer, more = sorted(len(self.joined[end]) for end in (here, there))
            wanted = more < _NEIGHBOURS or (length <= _LONGEST and fewer < _NEIGHBOURS)
            distinct = wanted and self._is_new_direction(here, there) and self._is_new_direction(there, here)
            if distinct and floor.room_along(points[here], points[there]):
                self.join(here, there)

    def join(self, here: int, there: int) -> None:
        length = self.floor.length(self.points[here], self.points[there])
        self.joined[here][there] = self.joined[there][here] = length

    def add(self, point: Doubles) -> int:
        self.points.append(point)
        self.joined.append({})
        return len(self.points) - 1

    def has_way(self, start: int, goal: int, within: float) -> bool:
        waiting, seen = [(0.0, start)], set()
        while waiting:
            distance, here = heapq.heappop(waiting)
            if here == goal:
                return True
            if here not in seen:
                seen.add(here)
                for there, length in self.joined[here].items():
                    if distance + length <= within:
                        heapq.heappush(waiting, (distance + length, there))
        return False

    def _is_new_direction(self, here: int, there: int) -> bool:
        wanted, *taken = (
            math.atan2(*(self.points[other] - self.points[here])) for other in (there, *self.joined[here])
        )
        return all(abs(math.remainder(wanted - angle, math.tau)) >= _NARROWEST for angle in taken)


def connect(floor: Floor, points: Sequence[Doubles]) -> Network:
    """One connected network, of these points and then any that it had to add.

    It starts again until a round adds no point, so that a later run on its result gives the same edges.
    """
    for _ in range(_ROUNDS):
        network = Network(floor, points)
        for start, goal, way in _ways(floor, np.array(points)):
            _open_way(network, start, goal, way)
        if len(network.points) == len(points):
            break
        points = network.points
    return network


def _ways(floor: Floor, points: Doubles) -> Iterator[tuple[int, int, Doubles]]:
    """The best way, as (cells, 2), between each two points whose territories touch. Best ways first."""
    owners, costs, towards = floor.territories(points)
    steps = floor.steps.tocoo()
    border = owners[steps.row] != owners[steps.col]
    ends = np.column_stack([steps.row[border], steps.col[border]])
    ends = ends[np.argsort(costs[ends].sum(1) + steps.data[border], kind="stable")]
    firsts = np.unique(np.sort(owners[ends]) @ [len(points), 1], return_index=True)[1]
    for pair in ends[np.sort(firsts)].tolist():
        halves = [[end] for end in pair]
        for half in halves:
            while (onward := towards.item(half[-1])) >= 0:
                half.append(onward)
        start, goal = owners[pair].tolist()
        yield (
            start,
            goal,
            np.vstack([points[start], floor.centres[halves[0][::-1] + halves[1]], points[goal]]),
        )


def _open_way(network: Network, start: int, goal: int, way: Doubles) -> None:
    floor = network.floor
    length = np.hypot(*np.diff(way, axis=0).T).sum() * floor.resolution
    if network.has_way(start, goal, _DETOUR[0] * length + _DETOUR[1]):
        return
    bends = _bends(floor, way)
    gaps = [floor.length(*leg) for leg in pairwise([way[0], *bends, way[-1]])]
    awkward = bends and (min(gaps) < _TIGHT or not floor.surveyed[cell(np.array(bends))].all())
    if not (awkward and network.has_way(start, goal, _FAR)):
        for here, there in pairwise([start, *map(network.add, bends), goal]):
            network.join(here, there)


def _bends(floor: Floor, way: Doubles) -> list[Doubles]:
    """Few points of the way, such that straight lines through them are clear from end to end."""
    start, end = way[0], way[-1]
    if len(way) <= 2 or _is_edge(floor, start, end):
        return []

    def merit(bend: Doubles) -> float:
        """Roomy legs, neither of them short."""
        room = min(floor.room_along(start, bend), floor.room_along(bend, end))
        legs = floor.length(start, bend), floor.length(bend, end)
        return room * min(legs) * (max(legs) <= _LONGEST)

    if merit(best := max(way[1:-1], key=merit)):
        return [best]
    furthest = next((place for place in range(len(way) - 2, 1, -1) if _is_edge(floor, start, way[place])), 1)
    return [way[furthest], *_bends(floor, way[furthest:])]


def _is_edge(floor: Floor, start: Doubles, end: Doubles) -> bool:
    return floor.length(start, end) <= _LONGEST and floor.room_along(start, end) > 0
