"""A site's floor and graph, the ways through them, and the fewest goals that keep a planner to such a way."""

import heapq
import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.understanding.answers import Goal, Spot
from vlnse_client.robot import Site

CLOSED_RADIUS = 1.0  # metres around a waypoint or an edge that the user has removed
AVOIDED_RADIUS = 1.5  # around a place that an instruction says to keep out of
_WIDER = 1.1  # a planner's way, as a multiple of the graph's, at most. It gives walls more room
_THERE = 0.5  # metres
_STAND_OFF, _MARGIN = 0.8, 0.3  # metres from a thing, and from where the robot would touch something

Circle = tuple[float, float, float]  # x, y and radius


class FloorPlan(NamedTuple):
    clear: Bools  # (rows, columns): where nothing stands. Row 0 is the lowest
    reachable: Bools  # where the robot's centre can be
    resolution: float  # metres a cell
    origin: Doubles  # (2,)
    closed: Doubles  # (N, 2). The robot's own planner knows nothing of these

    def cells(self, points: Doubles) -> tuple[Ints, Ints]:
        """The index of the cells that hold (..., 2) points. Those off the plan are taken to its rim."""
        last = np.subtract(self.clear.shape[::-1], 1)
        cells = ((points - self.origin) / self.resolution).clip(0, last).astype(np.int64)
        return cells[..., 1], cells[..., 0]

    def nearest_reachable(self, x: float, y: float, within: float) -> tuple[float, float] | None:
        steps = np.arange(-round(within / self.resolution), round(within / self.resolution) + 1)
        offsets = self.resolution * np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        gaps = np.where(self.reachable[self.cells(np.add(offsets, (x, y)))], np.hypot(*offsets.T), np.inf)
        dx, dy = offsets[gaps.argmin()].tolist()
        return (x + dx, y + dy) if gaps.min() <= within else None

    def approach(self, start: Doubles, thing: Doubles) -> Spot:
        """Straight towards a thing, to face it from a little before the way is blocked."""
        metres = max(math.dist(start, thing), self.resolution)
        way, steps = (thing - start) / metres, np.arange(0, metres, self.resolution)
        free = steps[self.reachable[self.cells(start + steps[:, None] * way)].cumprod() > 0].max(initial=0)
        x, y = (start + way * max(0, min(free - _MARGIN, metres - _STAND_OFF))).tolist()
        return Spot(x, y, math.atan2(way[1], way[0]))


class Ways(NamedTuple):
    """From one waypoint to all that it can reach."""

    metres: dict[int, float]
    came_from: dict[int, int]

    def to(self, waypoint: int) -> list[int]:
        path = [waypoint]
        while path[-1] in self.came_from:
            path.append(self.came_from[path[-1]])
        return path[::-1]


class Stop(NamedTuple):
    waypoint: int
    label: str
    position: tuple[float, float] | None = None  # if it is not the waypoint's own
    yaw: float | None = None  # by default, the way that the robot came


class Layout:
    """Waypoints are known by their place in the site's graph."""

    def __init__(self, site: Site, floor: FloorPlan) -> None:
        self.site, self.floor, self.ids = site, floor, list(site.positions)
        self.index = {id: number for number, id in enumerate(self.ids)}
        self.positions: Doubles = np.array(list(site.positions.values()))  # (V, 2)
        self.places: dict[str, list[int]] = {}  # by name
        for id in site.names:
            for name in site.names_of(id):
                self.places.setdefault(name, []).append(self.index[id])
        self._edges = [
            [(self.index[other], math.dist(at, site.positions[other])) for other in site.neighbours[id]]
            for id, at in site.positions.items()
        ]

    def nearest(self, x: float, y: float) -> int:
        return self.index[self.site.nearest(x, y)]

    def gaps(self, x: float, y: float) -> Doubles:
        """(V,) in straight lines."""
        return np.asarray(np.hypot(*(self.positions - (x, y)).T))

    def ways(self, start: int, shunned: Collection[int] = (), most: float = math.inf) -> Ways:
        """Dijkstra's, since a server does without scipy."""
        ways, queue = Ways({start: 0.0}, {}), [(0.0, start)]
        while queue:
            metres, here = heapq.heappop(queue)
            for there, length in self._edges[here] if metres == ways.metres[here] else ():
                if there not in shunned and metres + length < ways.metres.get(there, most):
                    ways.metres[there], ways.came_from[there] = metres + length, here
                    heapq.heappush(queue, (metres + length, there))
        return ways

    def describe(self, waypoint: int) -> str:
        """By its name, or by the nearest that has one."""
        id = self.ids[waypoint]
        metres = {} if id in self.site.names else self.ways(waypoint).metres
        named = [each for each in metres if self.ids[each] in self.site.names]
        if not named:
            return self.site.label(id)
        nearest = min(named, key=metres.__getitem__)
        return f"{id}, {max(1, round(metres[nearest]))} m from {self.site.names[self.ids[nearest]]}"

    def goals(self, start: Spot, stops: Sequence[Stop], avoided: Sequence[int] = ()) -> list[Goal] | None:
        """None if no way keeps out of the `avoided` waypoints' surroundings, unless it starts in them."""
        circles = [
            (x, y, AVOIDED_RADIUS)
            for x, y in self.positions[list(avoided)].tolist()
            if math.dist((x, y), start[:2]) > AVOIDED_RADIUS
        ]
        shunned = {
            each for *at, radius in circles for each in np.flatnonzero(self.gaps(*at) < radius).tolist()
        }
        circles += [(x, y, CLOSED_RADIUS) for x, y in self.floor.closed.tolist()]
        goals: list[Goal] = []
        here = self.nearest(*start[:2])
        for stop in stops:
            if stop.waypoint not in (ways := self.ways(here, shunned)).metres:
                return None
            goals += self._leg(
                Spot(*goals[-1][:3]) if goals else start, ways.to(stop.waypoint), stop, circles
            )
            here = stop.waypoint
        return goals

    def _leg(self, start: Spot, path: list[int], stop: Stop, circles: Sequence[Circle]) -> list[Goal]:
        """A way of some length between two points stays in an ellipse with those as its foci.

        So wherever that ellipse holds nothing closed, the planner may be left to find its own way.
        """
        points = [start[:2], *self.positions[path].tolist()]
        if stop.position:
            points, path = [*points, stop.position], [*path, stop.waypoint]
        along = list(accumulate((math.dist(*pair) for pair in pairwise(points)), initial=0.0))

        def is_safe(first: int, last: int) -> bool:
            longest = _WIDER * (along[last] - along[first])
            return last == first + 1 or all(
                math.dist(points[first], at) + math.dist(points[last], at) - 2 * radius > longest
                for *at, radius in circles
            )

        goals, first, end = [], 0, len(points) - 1
        while first < end:
            last = next(each for each in range(end, first, -1) if is_safe(first, each))
            (x, y), id = points[last], self.ids[path[last - 1]]
            before = next((each for each in points[last::-1] if math.dist(each, (x, y)) > _THERE), None)
            yaw = math.atan2(y - before[1], x - before[0]) if before else start.yaw
            if last == end:
                yaw = yaw if stop.yaw is None else stop.yaw
            if last == end or before:
                label = stop.label if last == end else self.site.label(id)
                goals.append(Goal(x, y, yaw, id, label, along[last] - along[first]))
            first = last
        return goals
