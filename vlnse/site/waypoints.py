"""Spreading waypoints over a floor: the roomiest spots first, and each keeps the next at a distance."""

from collections.abc import Iterator, Sequence

import numpy as np

from vlnse.base.arrays import Bools, Doubles
from vlnse.site.floor import Floor, cell

COVER = 2.0  # metres. Floor that is further from every waypoint gets one more
_APART = 1.8  # at least, which makes about 2 m on average
_PASSAGE = 0.45  # clearance. The middle of anything narrower gets a waypoint only if it needs one
_OPEN = 0.9  # clearance from which a spot will do without being in the middle of anything
_SCRAP = 0.2  # square metres that may stay uncovered
_SLIDE = 0.8  # how far a waypoint for a corner moves out into the room


def spread_waypoints(floor: Floor, kept: Sequence[Doubles], removed: Sequence[Doubles]) -> list[Doubles]:
    """New points for the floor that `kept` do not cover. None comes to stand in for a removed one."""
    crowded, covered = np.zeros((2, *floor.reachable.shape), bool)
    added: list[Doubles] = []

    def claim(point: Doubles, walls_count: bool = True) -> None:
        for claimed, radius in ((crowded, _APART), (covered, COVER)):
            window, near = (floor.around if walls_count else floor.disc)(point, radius)
            claimed[window] |= near

    for point in kept:
        claim(point)
    for point in removed:
        claim(point, walls_count=False)
    for row, column in _roomiest_first(
        floor, (floor.clearance >= _OPEN) | (_midway(floor) & (floor.clearance >= _PASSAGE))
    ):
        if not crowded[row, column]:
            added.append(np.array([column, row]) + 0.5)
            claim(added[-1])
    for row, column in _roomiest_first(floor, floor.without_scraps(floor.inviting & ~covered, _SCRAP)):
        if not covered[row, column]:
            window, near = floor.around(np.array([column, row]) + 0.5, _SLIDE)
            room = floor.clearance[window] * (near & floor.inviting[window])
            down, across = np.unravel_index(room.argmax(), room.shape)
            added.append(np.array([window[1].start + across, window[0].start + down]) + 0.5)
            claim(added[-1])
    return added


def _roomiest_first(floor: Floor, among: Bools) -> Iterator[tuple[int, int]]:
    rows, columns = np.nonzero(among & floor.inviting)
    order = np.argsort(-floor.clearance[rows, columns], kind="stable")
    return zip(rows[order].tolist(), columns[order].tolist(), strict=True)


def _midway(floor: Floor) -> Bools:
    """Cells halfway between two walls that face each other, as in a corridor or a door."""
    midway = np.zeros_like(floor.reachable)
    here, last = floor.clearance[floor.reachable], np.array(midway.shape[::-1]) - 1
    for angle in np.arange(4) * np.pi / 4:
        step = np.rint(4 * np.array([np.cos(angle), np.sin(angle)]))
        sides = [floor.clearance[cell((floor.centres + way).clip(0, last))] for way in (step, -step)]
        # The clearance falls by the whole step on both sides. Towards a room's corner it falls by 0.71.
        midway[floor.reachable] |= here - np.mean(sides, 0) >= 0.8 * np.hypot(*step) * floor.resolution
    return midway
