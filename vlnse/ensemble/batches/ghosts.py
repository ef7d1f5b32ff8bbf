"""The batch of members that choose among the waypoints on a map of their own making."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.ensemble import buckets
from vlnse.ensemble.action_space import GhostActionSpace
from vlnse.ensemble.batches.kind import BatchKind
from vlnse.ensemble.batches.maps import FAR_HOPS, FAR_METRES, STOP_PLACE
from vlnse.ensemble.batches.view_rows import CANDIDATE, OTHER_VIEW
from vlnse.ensemble.buckets import pad_packing, padded_fields
from vlnse.world.observation import RING, VIEW_ANGLE, A, Packing, angle_features, nearest_view, packing_of


class GhostBatch(NamedTuple, Generic[A]):
    """For ETPNav. The features of each episode's twelve views are in `parts`. See also MapBatch."""

    # The panorama has each episode's waypoints, and then the views that show none: N rows in all.
    sources: A  # (N,) int: each row's view, among all 12 B
    angles: A  # (N, 4)
    kinds: A  # (N,) int
    views: Packing[A]
    # The map has each episode's STOP row, its nodes and its ghosts: K rows in all.
    carried: A  # (K,) int
    added: A  # (K, R) int: several waypoints may join one ghost
    shares: A  # (K, 1)
    step_ids: A  # (K,) int
    places: A  # (K, 7)
    distances: A  # (B, W, W), in units of 30 m
    nodes: Packing[A]
    option_rows: A  # (B, O + 1) int: the ghosts' rows, and then STOP's
    mask: A
    parts: dict[str, Any] = {}


def _pack(spaces: Sequence[GhostActionSpace], panoramas: bool) -> GhostBatch[np.ndarray]:
    count, sources, headings, kinds = len(spaces), [], [], []
    for row, space in enumerate(spaces):
        showing = (nearest_view(space.seen.headings, 0.0) % RING).tolist()
        others = [view for view in range(RING) if view not in showing]
        sources += [RING * row + view for view in showing + others]
        headings += [*space.seen.headings.tolist(), *(VIEW_ANGLE * view for view in others)]
        kinds += [CANDIDATE] * len(showing) + [OTHER_VIEW] * len(others)
    views = packing_of(np.bincount(np.array(sources) // RING))
    nodes, options = packing_of([s.nodes for s in spaces]), packing_of([len(s.options) + 1 for s in spaces])

    size, merges = len(nodes.cells), max([1, *(len(g.waypoints) for s in spaces for g in s.map.ghosts)])
    carried, step_ids, added = (
        np.zeros(size, np.int64),
        np.zeros(size, np.int64),
        np.zeros((size, merges), np.int64),
    )
    shares, places = np.ones((size, 1), np.float32), STOP_PLACE.repeat(size, 0)
    distances = np.zeros((count, *nodes.slots.shape[1:] * 2), np.float32)
    option_rows = nodes.slots[:, :1].repeat(options.mask.shape[1], 1)
    for row, space in enumerate(spaces):
        stop, steps, ghosts = nodes.slots.item(row, 0), space.steps, space.map.ghosts
        step_ids[stop + 1 : stop + steps + 1] = np.arange(1, steps + 1)
        carried[stop + 1 : stop + steps], added[stop + steps, 0] = np.arange(1, steps), 1 + row
        first_waypoint = 1 + count + views.slots.item(row, 0)
        for own, ghost in enumerate(ghosts, stop + steps + 1):
            carried[own] = 0 if ghost.before is None else steps + ghost.before
            added[own, : len(ghost.waypoints)] = [first_waypoint + each for each in ghost.waypoints]
            shares[own] = 1 / len(ghost.seen_from)
        end = space.nodes
        places[stop + 1 : stop + end], distances[row, 1:end, 1:end] = _geometry(space)
        option_rows[row, : len(ghosts)] = range(stop + steps + 1, stop + end)
    angles = angle_features(np.array(headings), np.zeros(len(headings)))
    return GhostBatch(
        np.array(sources),
        angles,
        np.array(kinds),
        views,
        carried,
        added,
        shares,
        step_ids,
        places,
        distances,
        nodes,
        option_rows,
        options.mask,
    )


def _geometry(space: GhostActionSpace) -> tuple[Floats, Floats]:
    """The places (V, 7) of the nodes and then the ghosts, and the routes' lengths between them (V, V)."""
    known, here = space.map, space.steps - 1
    positions = np.array([*known.nodes, *(each.position for each in known.ghosts)])
    fronts = np.array([*range(space.steps), *(each.front for each in known.ghosts)])
    beyond = np.linalg.norm(positions - positions[fronts], axis=1)
    routes = known.distances[np.ix_(fronts, fronts)] + beyond + beyond[:, None]
    np.fill_diagonal(routes, 0)
    offsets = positions - positions[here] + 0.0  # without negative zeros, which would turn a heading round
    lengths = np.linalg.norm(offsets, axis=1)
    # The authors take this angle along the floor, where they meant the height. Their weights have learnt it.
    elevations = np.arcsin(np.clip(-offsets[:, 1] / np.maximum(lengths, 1e-8), -1, 1))
    places = np.empty((len(positions), 7), np.float32)
    places[:, :4] = angle_features(np.arctan2(offsets[:, 0], offsets[:, 1]) - space.seen.heading, elevations)
    places[:, 4], places[:, 5] = lengths / FAR_METRES, routes[here] / FAR_METRES
    places[:, 6] = (known.hops[here, fronts] + 1 + (np.arange(len(fronts)) > here)) / FAR_HOPS  # its points
    return places, (routes / FAR_METRES).astype(np.float32)


def _pad(seen: GhostBatch[np.ndarray]) -> GhostBatch[np.ndarray]:
    views = pad_packing(seen.views, buckets.VIEWS, fills=True)
    nodes = pad_packing(seen.nodes, buckets.STEPS, fills=True)
    count, (episodes, width) = len(seen.mask), nodes.slots.shape
    added = np.where(seen.added > count, seen.added + episodes - count, seen.added)  # past the added means
    shapes = {
        **dict.fromkeys(["sources", "angles", "kinds"], views.cells.shape),
        **dict.fromkeys(["carried", "shares", "step_ids", "places"], nodes.cells.shape),
        "added": (len(nodes.cells), buckets.bucket(added.shape[1], 2)),
        "distances": (episodes, width, width),
        **dict.fromkeys(["option_rows", "mask"], (episodes, width)),
    }
    seen = seen._replace(added=added, views=views, nodes=nodes)
    return seen._replace(**padded_fields(seen, shapes))


GHOSTS = BatchKind(
    pack=_pack,
    pad=_pad,
    view_owners=lambda seen: {},
    grids=("distances",),
    first_space=GhostActionSpace(),
    keeps_map=True,
)
