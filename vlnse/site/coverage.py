"""What a site's graph covers, and what it leaves out."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from vlnse.base.arrays import Bools
from vlnse.site.floor import Floor
from vlnse.site.mapping import Site
from vlnse.site.waypoints import COVER

_WORTH_NAMING = 0.5  # square metres


class Area(NamedTuple):
    square_metres: float  # in which the robot's centre can be
    x: float  # a point inside it
    y: float


class Coverage(NamedTuple):
    share: float  # of the reachable floor that is within COVER of a waypoint, with no wall between
    uncovered: Bools  # (rows, columns): reachable, but further
    cut_off: Bools  # the robot would fit, but cannot get there


def coverage(site: Site) -> Coverage:
    floor = site.floor
    uncovered = floor.reachable.copy()
    for point in floor.occupancy.to_grid(site.positions):
        window, near = floor.around(point, COVER)
        uncovered[window] &= ~near
    share = 1 - np.count_nonzero(uncovered) / len(floor.centres)
    return Coverage(float(share), uncovered, (floor.parts > 0) & ~floor.reachable)


def areas(floor: Floor, cells: Bools) -> list[Area]:
    """The connected pieces of these cells, largest first."""
    labels, found = ndimage.label(cells)[0], []
    for number, window in enumerate(ndimage.find_objects(labels), 1):
        inside = labels[window] == number
        if (size := inside.sum() * floor.resolution**2) >= _WORTH_NAMING:
            row, column = np.unravel_index((floor.clearance[window] * inside).argmax(), inside.shape)
            point = np.array([window[1].start + column, window[0].start + row]) + 0.5
            found.append(Area(round(float(size), 1), *floor.occupancy.to_map(point).round(1).tolist()))
    return sorted(found, reverse=True)
