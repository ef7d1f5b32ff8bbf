"""What a site's graph covers, and what it leaves out."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from vlnse.base.arrays import Bools
from vlnse.site.areas import Area, pieces
from vlnse.site.mapping import Site
from vlnse.site.waypoints import COVER


class Coverage(NamedTuple):
    share: float  # of the reachable floor that is within COVER of a waypoint, with no wall between
    uncovered_cells: Bools  # (rows, columns) of the floor's grid: reachable, but further
    uncovered: list[Area]
    unreachable: list[Area]  # the robot would fit, but cannot get there


def coverage(site: Site) -> Coverage:
    floor, areas = site.floor, site.areas
    cells = floor.reachable.copy()
    for point in floor.occupancy.to_grid(site.positions):
        window, near = floor.around(point, COVER)
        cells[window] &= ~near
    return Coverage(
        float(1 - np.count_nonzero(cells) / len(floor.centres)),
        cells,
        pieces(floor.occupancy, ndimage.label(cells)[0]),
        pieces(areas.occupancy, areas.numbers, {floor.area, *areas.outdoors}),
    )
