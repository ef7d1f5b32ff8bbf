"""The connected areas of a whole map in which a round robot fits, and the choice of the one that it is in."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.base.errors import InputError
from vlnse.site.occupancy import OccupancyMap, Window

CLOSED_RADIUS = 0.5  # metres around a point that the user has closed
_WORTH_NAMING = 0.5  # square metres
_BUILDING = 8.0  # square metres. A smaller enclosed area in the open is the inside of a shelf or a pillar
_OUTDOORS = 0.2  # of the map's rim. Stray laser rays reach less of it
_TILE = 512  # cells


class Area(NamedTuple):
    square_metres: float  # in which the robot's centre can be
    x: float  # a point inside it
    y: float


class Areas:
    """They are numbered from 1."""

    def __init__(self, occupancy: OccupancyMap, radius: float, closed: Sequence[tuple[float, float]]) -> None:
        self.occupancy, self.radius, self._closed = occupancy, radius, closed
        fits = _fits(occupancy, radius)
        for position in closed:
            window, near = disc(occupancy, occupancy.to_grid(np.array(position)).round(3), CLOSED_RADIUS)
            fits[window] &= ~near
        self.numbers: Ints = ndimage.label(fits)[0]  # (rows, columns); 0 where the robot does not fit
        self.windows: dict[int, Window] = dict(enumerate(ndimage.find_objects(self.numbers), 1))
        if not self.windows:
            raise InputError(
                f"A robot of radius {radius:g} m fits nowhere on {occupancy.image}. Check --robot-radius, "
                "which is in metres, and the map's resolution, negate and free_thresh."
            )
        self.square_metres = {
            number: int(np.count_nonzero(self.numbers[window] == number)) * occupancy.resolution**2
            for number, window in self.windows.items()
        }
        inset = max(1, math.ceil(radius / occupancy.resolution - 1e-6))  # as near to the rim as it can get
        rim = np.concatenate([self.numbers.take([inset, -1 - inset], axis).ravel() for axis in range(2)])
        self.outdoors = {
            each for each in np.unique(rim).tolist() if each and np.mean(rim == each) >= _OUTDOORS
        }

    def at(self, x: float, y: float) -> int:
        cell = self.occupancy.cell_at(x, y)
        return int(self.numbers[cell]) if cell else 0

    def holding_most(self, positions: Iterable[tuple[float, float]]) -> int | None:
        counts = Counter(filter(None, (self.at(*each) for each in positions)))
        return max(counts, key=lambda each: (counts[each], *self._merit(each)), default=None)

    def likeliest(self) -> int:
        """The largest, except that a building wins against the page on which it is drawn."""
        return max(self.windows, key=self._merit)

    def _merit(self, number: int) -> tuple[bool, float]:
        size = self.square_metres[number]
        return number not in self.outdoors and size >= _BUILDING, size

    def why_not_in(self, chosen: int, x: float, y: float) -> str:
        """What is wrong with a position that lies outside the chosen area."""
        occupancy = self.occupancy
        if not (cell := occupancy.cell_at(x, y)):
            (left, low), (right, high) = (
                occupancy.origin,
                occupancy.to_map(np.array(self.numbers.shape[::-1])),
            )
            return f"is off the map, which runs from [{left:g}, {low:g}] to [{right:g}, {high:g}]"
        if self.numbers[cell]:
            return "is cut off from the robot's area by walls, shut doors or gaps that are too narrow"
        if any(math.dist((x, y), each) <= CLOSED_RADIUS + occupancy.resolution for each in self._closed):
            cause = f"is within {CLOSED_RADIUS:g} m of a waypoint that is listed under `remove`"
        elif occupancy.free[cell]:
            cause = f"is within the robot's radius, {self.radius:g} m, of an obstacle or of unknown space"
        elif occupancy.occupied[cell]:
            cause = "is in a keepout zone" if occupancy.kept_out[cell] else "is in a wall or an obstacle"
        else:
            cause = "is in unknown space"
        window, near = disc(occupancy, point := occupancy.to_grid(np.array([x, y])), 1.0)
        spots = centres_of(near & (self.numbers[window] == chosen)) + np.array(
            [window[1].start, window[0].start]
        )
        if not len(spots):
            return cause
        free_x, free_y = occupancy.to_map(spots[np.hypot(*(spots - point).T).argmin()]).round(3)
        return f"{cause}. The nearest spot that will do is [{free_x:g}, {free_y:g}]"


def pieces(occupancy: OccupancyMap, numbers: Ints, without: Iterable[int] = ()) -> list[Area]:
    """The size and the middle of each numbered piece of the grid, largest first."""
    found = []
    for number, window in enumerate(ndimage.find_objects(numbers), 1):
        inside = numbers[window] == number
        size = np.count_nonzero(inside) * occupancy.resolution**2
        if size >= _WORTH_NAMING and number not in without:
            stride = max(inside.shape) // _TILE + 1
            depth = ndimage.distance_transform_cdt(np.pad(inside[::stride, ::stride], 1))[1:-1, 1:-1]
            row, column = np.multiply(np.unravel_index(depth.argmax(), depth.shape), stride)
            point = np.array([window[1].start + column, window[0].start + row]) + 0.5
            found.append(Area(round(float(size), 1), *occupancy.to_map(point).round(1).tolist()))
    return sorted(found, reverse=True)


def clearance(free: Bools, resolution: float) -> Doubles:
    """Metres from any point of a cell to any point of a cell that is not free, or to the grid's rim."""
    return np.asarray(
        ndimage.distance_transform_edt(ndimage.binary_erosion(free, np.ones((3, 3))), resolution)
    )


def _fits(occupancy: OccupancyMap, radius: float) -> Bools:
    """Tile by tile, because the distances of a whole canvas take 30 bytes a cell."""
    free, margin = occupancy.free, math.ceil(radius / occupancy.resolution) + 2
    fits = np.zeros(free.shape, bool)
    for row, column in product(*(range(0, size, _TILE) for size in free.shape)):
        tile = np.s_[row : row + _TILE, column : column + _TILE]
        if free[tile].any():
            top, left = max(0, row - margin), max(0, column - margin)
            around = free[top : row + _TILE + margin, left : column + _TILE + margin]
            room = clearance(around, occupancy.resolution)[row - top :, column - left :][:_TILE, :_TILE]
            fits[tile] = room >= max(radius - 1e-9, 1e-9)
    return fits


def disc(occupancy: OccupancyMap, point: Doubles, radius: float) -> tuple[Window, Bools]:
    """A window of the grid, and its cells that lie within `radius` metres of the point."""
    reach = radius / occupancy.resolution
    rows, columns = (
        slice(*np.clip([int(middle - reach), int(middle + reach) + 1], 0, size))
        for middle, size in zip(point[::-1], occupancy.free.shape, strict=True)
    )
    down, across = np.ogrid[rows, columns]
    return (rows, columns), np.hypot(across + 0.5 - point[0], down + 0.5 - point[1]) <= reach


def centres_of(cells: Bools) -> Doubles:
    return np.asarray(np.argwhere(cells)[:, ::-1] + 0.5, np.float64)
