"""Where the things in a survey's photos stand, so that any words can be looked up on the map.

One photo shows that a thing is somewhere in a direction, but not how far away. Each obstacle on the map is
seen from several waypoints, so it gets the mean of the vectors of all the strips of photos that show it.
Only at the thing's real place do they agree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlnse.base.arrays import Doubles, Floats, Ints
from vlnse.understanding.layout import FloorPlan, Layout

_SPACING = 0.4  # metres between the spots at which things may stand
_BEAM = 0.12  # radians to either side of a strip's middle, as a standard deviation
_REACH = 5.0  # metres, likewise: a far photo shows little of a thing
_DEPTH = 0.7  # metres into an obstacle that are still seen
_PRIOR = 2.0  # the weight of the whole survey's mean, which keeps a spot that was hardly seen from winning
_NEAR = 4.0  # metres from a waypoint, within which a spot counts as beside it
_THING = 1.5  # metres that one thing may reach from its plainest part
_PER_METRE = 1.0  # log-odds that a thing loses at a waypoint, for each metre between them


class Seen(NamedTuple):
    """The photos of one waypoint."""

    position: Doubles  # (2,)
    yaws: Doubles  # (photos,)
    offsets: Doubles  # (photos, strips): each strip's yaw from its photo's
    vectors: Floats  # (photos, strips, D), of the model's scale, so that products with words are logits
    thumbnails: list[bytes]


class Sighting(NamedTuple):
    """Of some words, in log-odds against the common things that things.txt lists."""

    at: Floats  # (V,) of the spots that each waypoint sees, by their distance. Minus infinity for none
    scores: Floats  # (C,) for each spot


class Sights(NamedTuple):
    spots: Doubles  # (C, 2)
    vectors: Floats  # (C, D)
    baselines: Floats  # (C,): what the common things score together
    # Each pair of a waypoint and a spot that it sees from near by.
    pair_waypoints: Ints
    pair_spots: Ints
    pair_metres: Floats
    photos: Doubles  # (P, 3): x, y and yaw
    thumbnails: np.ndarray  # their JPEG files, end to end
    thumbnail_ends: Ints

    def look_for(self, words: Floats, waypoints: int) -> Sighting:
        scores, at = self.vectors @ words - self.baselines, np.full(waypoints, -np.inf, np.float32)
        np.logaddexp.at(at, self.pair_waypoints, scores[self.pair_spots] - _PER_METRE * self.pair_metres)
        return Sighting(at, scores)

    def locate(self, sighting: Sighting, waypoint: int) -> tuple[Doubles, float]:
        """The middle of the thing that shows best from a waypoint, and its score."""
        own = self.pair_waypoints == waypoint
        spots, scores = self.spots[self.pair_spots[own]], sighting.scores[self.pair_spots[own]]
        best = (scores - _PER_METRE * self.pair_metres[own]).argmax()
        shares = np.exp(scores - scores[best]) * (np.hypot(*(spots - spots[best]).T) < _THING)
        return np.average(spots, 0, shares), scores.item(best)

    def photo(self, x: float, y: float, yaw: float) -> bytes:
        """The nearest, and of those the one that looks most that way. Empty if none is near."""
        gaps = np.hypot(*(self.photos[:, :2] - (x, y)).T)
        best = int((gaps + 0.1 * _angles_between(self.photos[:, 2], yaw)).argmin())
        start = self.thumbnail_ends[best - 1] if best else 0
        return self.thumbnails[start : self.thumbnail_ends[best]].tobytes() if gaps[best] < _NEAR else b""


def fuse(layout: Layout, survey: Sequence[Seen], common: Floats) -> Sights:
    """`common` (T, D) are the vectors of common things' names."""
    floor, spots = layout.floor, _obstacle_spots(layout.floor)
    totals = np.zeros((len(spots), common.shape[1] + 1), np.float32)  # a vector, and then its baseline
    weights, means = np.zeros(len(spots), np.float32), []
    for seen in survey:
        vectors = seen.vectors.reshape(-1, common.shape[1])
        rows = np.column_stack([vectors, np.logaddexp.reduce(vectors @ common.T, axis=1)])
        visible, metres, bearings = _in_sight(floor, spots, seen.position, 2 * _REACH)
        misses = _angles_between(bearings[:, None], (seen.yaws[:, None] + seen.offsets).ravel())
        shares = np.exp(-((misses / _BEAM) ** 2 + (metres[:, None] / _REACH) ** 2) / 2).astype(np.float32)
        totals[visible] += shares @ rows
        weights[visible] += shares.sum(1)
        means.append(rows.mean(0))
    totals = (totals + _PRIOR * np.mean(means, 0)) / (weights + _PRIOR)[:, None]
    near = [_in_sight(floor, spots, position, _NEAR)[:2] for position in layout.positions]
    thumbnails = [each for seen in survey for each in seen.thumbnails]
    return Sights(
        spots,
        np.ascontiguousarray(totals[:, :-1]),
        totals[:, -1],
        np.repeat(np.arange(len(near)), [len(visible) for visible, _ in near]),
        np.concatenate([visible for visible, _ in near]),
        np.concatenate([metres for _, metres in near]).astype(np.float32),
        np.array([(*seen.position, yaw) for seen in survey for yaw in seen.yaws]),
        np.frombuffer(b"".join(thumbnails), np.uint8),
        np.cumsum(list(map(len, thumbnails))),
    )


def _obstacle_spots(floor: FloorPlan) -> Doubles:
    """The middles of the squares that have both free floor and an obstacle in or right beside them."""
    size = max(1, round(_SPACING / floor.resolution))
    reach = math.ceil(0.75 * size)
    padded = np.pad(floor.clear, reach)
    squares = np.lib.stride_tricks.sliding_window_view(padded, (2 * reach + 1,) * 2)[::size, ::size]
    rows, columns = np.nonzero(squares.any((2, 3)) & ~squares.all((2, 3)))
    return np.asarray((np.column_stack([columns, rows]) * size + 0.5) * floor.resolution + floor.origin)


def _in_sight(floor: FloorPlan, spots: Doubles, eye: Doubles, most: float) -> tuple[Ints, Doubles, Doubles]:
    """Those spots' numbers, distances and bearings."""
    metres = np.hypot(*(spots - eye).T)
    near = np.flatnonzero((metres < most) & (metres > _SPACING))
    ways, steps = (spots[near] - eye) / metres[near, None], np.arange(0, most - _DEPTH, floor.resolution)
    stands = ~floor.clear[floor.cells(eye + steps[:, None] * ways[:, None])]
    seen = ~(stands & (steps < metres[near, None] - _DEPTH)).any(1)
    return near[seen], metres[near[seen]], np.arctan2(ways[seen, 1], ways[seen, 0])


def _angles_between(ones: Doubles, others: Doubles | float) -> Doubles:
    return np.asarray(np.abs((ones - others + np.pi) % (2 * np.pi) - np.pi))
