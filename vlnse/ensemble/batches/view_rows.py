"""The rows of a whole panorama, as HAMT and DUET read it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.world.observation import (
    VIEW_ELEVATIONS,
    VIEW_HEADINGS,
    VIEWS,
    Observation,
    Packing,
    angle_features,
    nearest_view,
    packing_of,
)

OTHER_VIEW, CANDIDATE, STOP = range(3)  # kinds of row


def view_rows(
    observations: Sequence[Observation], *, stop_row: bool, own_elevation: bool
) -> tuple[Floats, Floats, Ints, Packing[np.ndarray]]:
    """Features (N, D), angles (N, 4), kinds (N,) and their packing.

    Each episode has its candidates, perhaps STOP's zeros, and then the views that show no candidate.
    Elevations are from the agent's if `own_elevation`, and otherwise from the horizon.
    """
    heading, elevation = np.array([(seen.heading, seen.elevation) for seen in observations]).T
    counts = np.array([len(seen.ids) for seen in observations])
    owners, widest = np.arange(len(counts)).repeat(counts), int(counts.max())
    headings = np.concatenate([seen.headings for seen in observations])
    elevations = np.concatenate([seen.elevations for seen in observations])

    # A grid of all the rows that an episode might have, so that one pass serves the batch.
    kinds = np.array([CANDIDATE] * widest + [STOP] * stop_row + [OTHER_VIEW] * VIEWS)
    present, grid = np.ones((len(counts), len(kinds)), bool), np.zeros((2, len(counts), len(kinds)))
    present[:, :widest] = is_candidate = np.arange(widest) < counts[:, None]
    present[:, -VIEWS:][owners, nearest_view(heading[owners] + headings, elevations)] = False
    grid[0, :, :widest][is_candidate], grid[1, :, :widest][is_candidate] = headings, elevations
    grid[0, :, -VIEWS:], grid[1, :, -VIEWS:] = VIEW_HEADINGS - heading[:, None], VIEW_ELEVATIONS
    if own_elevation:
        grid[1] -= elevation[:, None]
    angles, kinds = angle_features(grid[0][present], grid[1][present]), kinds[present.nonzero()[1]]
    angles[kinds == STOP] = 0

    blank = np.zeros((int(stop_row), observations[0].features.shape[1]), np.float32)
    rows: list[Any] = []
    for seen, others in zip(observations, present[:, -VIEWS:], strict=True):
        assert seen.panorama is not None
        rows += seen.features, blank, seen.panorama.compress(others, 0)
    return np.concatenate(rows), angles, kinds, packing_of(present.sum(1))
