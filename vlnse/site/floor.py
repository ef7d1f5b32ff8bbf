"""The robot's area, on a grid that is cut to its size. Points are (column, row), and lengths metres."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.site.areas import Areas, centres_of, clearance, disc
from vlnse.site.occupancy import Window

BAND = 40  # rows in which waypoints are numbered from left to right. The cut keeps to whole bands
_MARGIN = 3.0  # of the map that is kept around the area, beyond the robot's radius
_WALL_BLUR = 0.15  # unknown cells this near to a wall are the wall's own edge
_SHADOW = 3.0  # square metres. A smaller island of unknown cells is a shadow, and not the end of the map
_RAY_WIDTH = 1.2  # free space that is narrower, between unknown cells, is taken for a laser's stray ray
_FAN_WIDTH = 1.6  # a piece of floor needs more than a nook of this width, or it is a fan of such rays
_SQUEEZE = 0.1  # a gap that leaves the robot less on each side does not join the floor beyond it
_NOOK = 2.0  # square metres
_AIRY = 1.0  # clearance past which a way is no better


class Territories(NamedTuple):
    """For each cell of `Floor.centres`, the best way to the nearest of some points."""

    owners: Ints  # that point's number
    costs: Doubles
    towards: Ints  # the next cell on the way; negative at its end


class Floor:
    def __init__(self, areas: Areas, area: int) -> None:
        self.area, self.radius, self.resolution = area, areas.radius, areas.occupancy.resolution
        margin = round((_MARGIN + self.radius) / self.resolution)
        rows, columns = (
            slice(max(0, each.start - margin) // BAND * BAND, each.stop + margin)
            for each in areas.windows[area]
        )
        self.window: Window = rows, columns  # of the whole map
        self.occupancy = areas.occupancy.cropped(self.window)
        self.clearance = clearance(self.occupancy.free, self.resolution)
        self.reachable: Bools = areas.numbers[self.window] == area
        self.centres: Doubles = centres_of(self.reachable)  # (cells, 2)
        self.numbers: Ints = np.full(self.reachable.shape, -1)  # each reachable cell's place in `centres`
        self.numbers[self.reachable] = np.arange(len(self.centres))

    @cached_property
    def inviting(self) -> Bools:
        """The cells that deserve a waypoint: no nook among furniture, and nothing seen only through a gap."""
        return self._rooms | self._passages

    @cached_property
    def surveyed(self) -> Bools:
        """The reachable cells that lie in no stray ray."""
        return self.reachable & (self._from_unknown >= _RAY_WIDTH / 2) | self._passages

    @cached_property
    def _roomy(self) -> Bools:
        return self.reachable & (self.clearance >= self.radius + _SQUEEZE)

    @cached_property
    def _rooms(self) -> Bools:
        roomy = self._roomy & (self._from_unknown >= _RAY_WIDTH / 2)
        cores = self.without_scraps(roomy & (self._from_unknown >= _FAN_WIDTH / 2), _NOOK)
        return self._grown(cores, _FAN_WIDTH / 2, roomy) if cores.any() else self.reachable

    @cached_property
    def _passages(self) -> Bools:
        """Corridors whose walls were saved as unknown. Unlike rays, they lead into a room at each end."""
        near = self._grown(self._rooms, _FAN_WIDTH / 2, self._roomy)
        stretches, passages = ndimage.label(self._roomy & ~near)[0], np.zeros_like(near)
        for number, box in enumerate(ndimage.find_objects(stretches), 1):
            window = tuple(slice(max(0, each.start - 1), each.stop + 1) for each in box)
            stretch = stretches[window] == number
            mouths = ndimage.label(stretch & ndimage.binary_dilation(near[window]), np.ones((3, 3)))[1]
            passages[window] |= stretch & (mouths >= 2)
        return self._grown(passages, _FAN_WIDTH / 2, self._roomy)

    def _grown(self, cells: Bools, metres: float, within: Bools) -> Bools:
        steps = max(1, round(metres / self.resolution))
        return np.asarray(ndimage.binary_dilation(cells, np.ones((3, 3)), steps, mask=within))

    @cached_property
    def _from_unknown(self) -> Doubles:
        """How far each cell is from where the free space runs out with no wall to end it."""
        walls = ndimage.maximum_filter(self.occupancy.occupied, 2 * round(_WALL_BLUR / self.resolution) + 1)
        unseen = self.without_scraps(~(self.occupancy.free | walls), _SHADOW)
        unseen &= ndimage.maximum_filter(self.occupancy.free, 3)  # not what lies behind a wall
        if not unseen.any():
            return np.full(unseen.shape, np.inf)
        return np.asarray(ndimage.distance_transform_edt(~unseen, self.resolution))

    def without_scraps(self, cells: Bools, square_metres: float) -> Bools:
        pieces = ndimage.label(cells)[0]
        return np.asarray(cells & (np.bincount(pieces.ravel()) * self.resolution**2 >= square_metres)[pieces])

    def length(self, start: Doubles, end: Doubles) -> float:
        return float(np.hypot(*(end - start))) * self.resolution

    def room_along(self, start: Doubles, end: Doubles) -> float:
        """The least clearance of the cells that a straight line touches; 0 if the robot cannot drive it."""
        shares = [np.array([0.0, 1.0])]
        for first, last in zip(start, end, strict=True):
            if first != last:
                shares.append(
                    (np.arange(np.ceil(min(first, last)), max(first, last)) - first) / (last - first)
                )
        crossings = np.unique(np.concatenate(shares).round(9))
        touched = cell(start + (crossings[1:] + crossings[:-1])[:, None] / 2 * (end - start))
        return float(self.clearance[touched].min()) if self.reachable[touched].all() else 0.0

    def disc(self, point: Doubles, radius: float) -> tuple[Window, Bools]:
        return disc(self.occupancy, point, radius)

    def around(self, point: Doubles, radius: float) -> tuple[Window, Bools]:
        """A disc, without the cells that a wall parts from the point."""
        window, near = self.disc(point, radius)
        parts = ndimage.label(near & self.reachable[window])[0]
        row, column = cell(point)
        return window, near & (parts == parts[row - window[0].start, column - window[1].start])

    def territories(self, points: Doubles) -> Territories:
        sources = self.numbers[cell(points)]
        costs, towards, nearest = dijkstra(
            self.steps, directed=False, indices=sources, min_only=True, return_predecessors=True
        )
        owners = np.zeros(len(costs), np.int64)
        owners[sources] = np.arange(len(points))
        return Territories(owners[nearest], costs, towards)

    @cached_property
    def steps(self) -> csr_array:
        """(cells, cells): the cost of a step to the next cell. It is lowest far from walls."""
        price = self.resolution / np.minimum(self.clearance[self.reachable], _AIRY)
        rows, columns = cell(self.centres)
        moves = [(0, 1), (1, -1), (1, 0), (1, 1)]
        ends = np.column_stack([self.numbers[rows + down, columns + across] for down, across in moves])
        costs = (price[:, None] + price[ends]) / 2 * np.hypot(*np.transpose(moves))
        exists = ends >= 0
        starts = np.concatenate([[0], exists.sum(1).cumsum()])
        return csr_array(
            (costs[exists], ends[exists].astype(np.int32), starts.astype(np.int32)), (len(ends), len(ends))
        )


def cell(points: Doubles) -> tuple[Ints, Ints]:
    """The index into a grid of the cells that hold (..., 2) points."""
    return points[..., 1].astype(np.int64), points[..., 0].astype(np.int64)
