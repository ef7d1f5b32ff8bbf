"""Where on a map a round robot fits. Points are (column, row) on the map's grid, and lengths metres."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.base.errors import InputError
from vlnse.site.occupancy import OccupancyMap

CLOSED_RADIUS = 0.5  # around a point that the user has closed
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
    def __init__(self, occupancy: OccupancyMap, radius: float, closed: Sequence[Doubles] = ()) -> None:
        self.occupancy, self.radius, self.resolution = occupancy, radius, occupancy.resolution
        # From any point of a cell to any point of a cell that is not free, or to the map's rim.
        inner = ndimage.binary_erosion(occupancy.free, np.ones((3, 3)))
        self.clearance: Doubles = ndimage.distance_transform_edt(inner, self.resolution)
        fits = inner & (self.clearance >= radius - 1e-9)
        for point in closed:
            window, disc = self.disc(point, CLOSED_RADIUS)
            fits[window] &= ~disc
        self.parts, count = ndimage.label(fits)  # (rows, columns), numbered from 1
        if not count:
            raise InputError(
                f"A robot of radius {radius:g} m fits nowhere on {occupancy.image}. Check --robot-radius, "
                "which is in metres, and the map's resolution, negate and free_thresh."
            )
        self.reachable: Bools = self.parts == np.bincount(self.parts[fits]).argmax()
        self.centres: Doubles = centres_of(self.reachable)  # (cells, 2)
        self.numbers: Ints = np.full(fits.shape, -1)  # each reachable cell's place in `centres`
        self.numbers[self.reachable] = np.arange(len(self.centres))

    @cached_property
    def inviting(self) -> Bools:
        """The cells that deserve a waypoint: no nook among furniture, and nothing seen only through a gap."""
        roomy = self.surveyed & (self.clearance >= self.radius + _SQUEEZE)
        cores = self.without_scraps(roomy & (self._from_unknown >= _FAN_WIDTH / 2), _NOOK)
        if not cores.any():
            return self.reachable
        rim = max(1, round(_FAN_WIDTH / 2 / self.resolution))
        return np.asarray(ndimage.binary_dilation(cores, np.ones((3, 3)), rim, mask=roomy))

    @cached_property
    def surveyed(self) -> Bools:
        """The reachable cells that lie in no stray ray."""
        return self.reachable & (self._from_unknown >= _RAY_WIDTH / 2)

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

    def holds(self, point: Doubles) -> bool:
        inside = (point >= 0).all() and (point < self.reachable.shape[::-1]).all()
        return bool(inside and self.reachable[cell(point)])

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

    def disc(self, point: Doubles, radius: float) -> tuple[tuple[slice, slice], Bools]:
        """A window of the grid, and its cells that lie within `radius` of the point."""
        reach = radius / self.resolution
        rows, columns = (
            slice(*np.clip([int(middle - reach), int(middle + reach) + 1], 0, size))
            for middle, size in zip(point[::-1], self.clearance.shape, strict=True)
        )
        down, across = np.ogrid[rows, columns]
        return (rows, columns), np.hypot(across + 0.5 - point[0], down + 0.5 - point[1]) <= reach

    def around(self, point: Doubles, radius: float) -> tuple[tuple[slice, slice], Bools]:
        """The same, without cells that a wall parts from the point."""
        window, disc = self.disc(point, radius)
        parts = ndimage.label(disc & self.reachable[window])[0]
        row, column = cell(point)
        return window, disc & (parts == parts[row - window[0].start, column - window[1].start])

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


def centres_of(cells: Bools) -> Doubles:
    return np.asarray(np.argwhere(cells)[:, ::-1] + 0.5, np.float64)


def cell(points: Doubles) -> tuple[Ints, Ints]:
    """The index into a grid of the cells that hold (..., 2) points."""
    return points[..., 1].astype(np.int64), points[..., 0].astype(np.int64)
