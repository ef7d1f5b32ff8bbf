"""The batch of members that choose among a step's candidates, and keep their past in their own state."""

from collections.abc import Sequence

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.ensemble import buckets
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.batches.kind import BatchKind
from vlnse.world.observation import (
    VIEW_ELEVATIONS,
    VIEW_HEADINGS,
    ObservationBatch,
    angle_features,
    packing_of,
)


def _pack(spaces: Sequence[ActionSpace], panoramas: bool) -> ObservationBatch[np.ndarray]:
    observations = [space.seen for space in spaces]
    counts = [len(seen.features) + 1 for seen in observations]
    width = observations[0].features.shape[1]
    stop = np.zeros((1, width), np.float32)
    features = np.concatenate([rows for seen in observations for rows in (seen.features, stop)])

    is_move = np.ones(len(features), bool)
    is_move[np.cumsum(counts) - 1] = False
    angles = np.zeros((len(features), 4), np.float32)
    angles[is_move] = angle_features(
        np.concatenate([seen.headings for seen in observations]),
        np.concatenate([seen.elevations for seen in observations]),
    )

    heading, elevation = np.array([(seen.heading, seen.elevation) for seen in observations]).T
    if panoramas:
        panorama = np.stack([seen.panorama for seen in observations])  # type: ignore[misc]
        around = angle_features(VIEW_HEADINGS - heading[:, None], VIEW_ELEVATIONS)
    else:
        panorama, around = (np.zeros((len(counts), 0, size), np.float32) for size in (width, 4))
    return ObservationBatch(
        angle_features(heading, elevation), features, angles, *packing_of(counts), panorama, around
    )


def _view_owners(seen: ObservationBatch[np.ndarray]) -> dict[str, Ints]:
    return {"features": seen.mask.nonzero()[0], "panorama": np.arange(len(seen.mask))[:, None]}


def _pad(seen: ObservationBatch[np.ndarray]) -> ObservationBatch[np.ndarray]:
    packing = buckets.pad_packing(seen.packing, buckets.VIEWS)
    rows, episodes = packing.cells.shape, packing.slots.shape[:1]
    return ObservationBatch(
        buckets.padded(seen.pose, episodes),
        buckets.padded(seen.features, rows),
        buckets.padded(seen.angles, rows),
        *packing,
        buckets.padded(seen.panorama, episodes),
        buckets.padded(seen.panorama_angles, episodes),
    )


CANDIDATES = BatchKind(pack=_pack, view_owners=_view_owners, pad=_pad, first_space=ActionSpace())
