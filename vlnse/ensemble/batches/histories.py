"""The batch of members that remember each move, with the panorama that it left."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np

from vlnse.base.arrays import Ints
from vlnse.ensemble import buckets
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.batches.kind import BatchKind
from vlnse.ensemble.batches.view_rows import view_rows
from vlnse.world.observation import (
    VIEW_ELEVATIONS,
    VIEW_HEADINGS,
    VIEWS,
    A,
    Observation,
    Packing,
    angle_features,
    direction,
    nearest_view,
    packing_of,
)


class HistoryBatch(NamedTuple, Generic[A]):
    """For HAMT. P of the B episodes have taken a step before, and their move since is to be remembered."""

    features: A  # (N, D): each episode's candidates, STOP's zeros, then the views that show no candidate
    angles: A  # (N, 4), with elevations from the horizon
    kinds: A  # (N,) int
    views: Packing[A]  # of those rows
    mask: A
    moved: A  # (B,) int: the episode's place among the P, from 1; 0 at its first step
    move_numbers: A  # (P,) int, from 0
    turns: A  # (P, 4), the angle of the candidate that it took
    faced: A  # (P, D), the view that it faced before it turned
    last_views: A  # (36 P, D), the panorama that it left
    last_angles: A  # (36 P, 4)
    last: Packing[A]  # of those rows
    parts: dict[str, Any] = {}


def _pack(spaces: Sequence[ActionSpace], panoramas: bool) -> HistoryBatch[np.ndarray]:
    features, angles, kinds, views = view_rows([s.seen for s in spaces], stop_row=True, own_elevation=False)
    moves = [(space.before, space) for space in spaces if space.before]
    count, width = len(moves), features.shape[1]
    left = np.array([before.panorama for before, _ in moves], np.float32).reshape(count, VIEWS, width)
    heading, elevation = (
        np.array([(before.heading, before.elevation) for before, _ in moves]).reshape(-1, 2).T
    )
    turns = np.array([_turn(before, space.seen) for before, space in moves]).reshape(-1, 3).T
    has_moved, slots = np.array([space.steps > 1 for space in spaces]), np.arange(count * VIEWS)
    return HistoryBatch(
        features,
        angles,
        kinds,
        views,
        packing_of([len(space.options) + 1 for space in spaces]).mask,
        moved=has_moved.cumsum() * has_moved,
        move_numbers=np.array([space.steps - 2 for _, space in moves], np.int64),
        turns=np.where(turns[2, :, None] > 0, angle_features(turns[0], turns[1]), np.float32(0)),
        faced=left[np.arange(count), nearest_view(heading, elevation)],
        last_views=left.reshape(-1, width),
        last_angles=angle_features(VIEW_HEADINGS - heading[:, None], VIEW_ELEVATIONS).reshape(-1, 4),
        last=Packing(slots.reshape(count, VIEWS), np.ones((count, VIEWS), bool), slots),
    )


def _turn(before: Observation, seen: Observation) -> tuple[Any, Any, bool]:
    """The heading and elevation of the move that the agent really made, and whether it moved at all."""
    if seen.viewpoint in before.ids:
        taken = before.ids.index(seen.viewpoint)
        return before.headings[taken], before.elevations[taken], True
    if seen.viewpoint == before.viewpoint:  # it stayed, which is what STOP's zeros stand for
        return 0.0, 0.0, False
    if before.positions is not None and seen.positions is not None:
        heading, elevation = direction(seen.positions[0] - before.positions[0])
        return heading - before.heading, elevation, True
    return seen.heading - before.heading, seen.elevation, True  # an agent arrives facing the way that it went


def _view_owners(seen: HistoryBatch[np.ndarray]) -> dict[str, Ints]:
    moved = np.flatnonzero(seen.moved)
    return {"features": seen.views.mask.nonzero()[0], "faced": moved, "last_views": moved.repeat(VIEWS)}


def _pad(seen: HistoryBatch[np.ndarray]) -> HistoryBatch[np.ndarray]:
    """As if every episode had a move to remember."""
    views = buckets.pad_packing(seen.views, buckets.PANORAMA, fills=True)
    episodes, width = len(views.slots), buckets.bucket(seen.mask.shape[1], buckets.VIEWS)
    shapes = {
        **dict.fromkeys(["features", "angles", "kinds"], views.cells.shape),
        **dict.fromkeys(["moved", "move_numbers", "turns", "faced"], (episodes,)),
        **dict.fromkeys(["last_views", "last_angles"], (episodes * VIEWS,)),
        "mask": (episodes, width),
    }
    return seen._replace(
        views=views, last=packing_of([VIEWS] * episodes), **buckets.padded_fields(seen, shapes)
    )


HISTORIES = BatchKind(
    pack=_pack,
    pad=_pad,
    view_owners=_view_owners,
    first_space=ActionSpace(),
    needs_viewpoint=True,
    step_cost=4,
)
