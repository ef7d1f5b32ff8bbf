"""From episodes' action spaces to the batch that a member's step reads.

Every kind of batch has a `mask`, (B, options + 1), that is False in the padding of its scores.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, cast

import numpy as np

from vlnse.base.arrays import Doubles, Floats
from vlnse.ensemble.action_space import ActionSpace, MapActionSpace
from vlnse.ensemble.spec import Reads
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
    pack_observations,
    packing_of,
)

OTHER_VIEW, CANDIDATE, STOP = range(3)  # kinds of row
GRIDS = ("distances", "fusion")  # the only arrays of floats whose later axes vary too
_FAR_METRES, _FAR_HOPS = 30, 10  # the units of a place
_STOP_PLACE = np.array([[0, 1, 0, 1, 0, 0, 0]], np.float32)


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


class MapBatch(NamedTuple, Generic[A]):
    """For DUET. A place is 7 numbers: a straight line's angle and length, and the route's two lengths."""

    features: A  # (N, D): each episode's candidates, then the views that show no candidate
    angles: A  # (N, 4), with elevations from the agent's
    kinds: A  # (N,) int
    views: Packing[A]  # of those rows
    # The local branch has each episode's STOP row and then its view rows.
    local_rows: A  # (B + N,) int: 0 for STOP, or 1 + the view row
    local_places: A  # (B + N, 14): the start's place, then a candidate's or zeros
    local: Packing[A]
    asked_rows: A  # (Q,) int: the local rows that get a score, which are STOP's and the candidates'
    asked: Packing[A]
    # The global branch has each episode's STOP row and then its nodes: K rows in all.
    carried: A  # (K,) int: the column of the state that has the node's sum so far; 0 for none
    added: A  # (K,) int: what joins that sum, in [zeros, the B means of the view rows, the N view rows]
    shares: A  # (K, 1): 1 over the number of rows in the sum
    step_ids: A  # (K,) int
    places: A  # (K, 7)
    distances: A  # (B, W, W), metres along the routes; 0 for STOP
    nodes: Packing[A]
    # A score is a global row's, plus some of the local ones.
    option_rows: A  # (B, O + 1) int
    fusion: A  # (B, O + 1, 1 + C): 1 where a local score counts
    mask: A


def pack(reads: Reads, spaces: Sequence[ActionSpace], panoramas: bool) -> Any:
    """`panoramas` says whether an ObservationBatch must have them. The other kinds always do."""
    if reads == "map":
        return _pack_maps(cast(Sequence[MapActionSpace], spaces))
    if reads == "history":
        return _pack_histories(spaces)
    return pack_observations([space.seen for space in spaces], panoramas)


def _view_rows(seen: Observation, level: float) -> list[np.ndarray]:
    """Features, angles and kinds. Elevations are taken from `level`."""
    assert seen.panorama is not None
    other = np.ones(VIEWS, bool)
    other[nearest_view(seen.heading + seen.headings, seen.elevations)] = False
    headings = np.concatenate([seen.headings, VIEW_HEADINGS[other] - seen.heading])
    elevations = np.concatenate([seen.elevations, VIEW_ELEVATIONS[other]]) - level
    kinds = np.where(np.arange(len(headings)) < len(seen.ids), CANDIDATE, OTHER_VIEW)
    return [
        np.concatenate([seen.features, seen.panorama[other]]),
        angle_features(headings, elevations),
        kinds,
    ]


def _pack_histories(spaces: Sequence[ActionSpace]) -> HistoryBatch[np.ndarray]:
    rows = [
        [
            np.insert(part, len(space.options), blank, axis=0)
            for part, blank in zip(_view_rows(space.seen, 0.0), (0, 0, STOP), strict=True)
        ]
        for space in spaces
    ]
    features, angles, kinds = map(np.concatenate, zip(*rows, strict=True))
    moves = [(space.before, space) for space in spaces if space.before]
    count, width = len(moves), features.shape[1]
    panoramas = np.array([before.panorama for before, _ in moves], np.float32).reshape(count, VIEWS, width)
    heading, elevation = (
        np.array([(before.heading, before.elevation) for before, _ in moves]).reshape(-1, 2).T
    )
    has_moved, slots = np.array([space.steps > 1 for space in spaces]), np.arange(count * VIEWS)
    return HistoryBatch(
        features,
        angles,
        kinds,
        packing_of([len(own[0]) for own in rows]),
        packing_of([len(space.options) + 1 for space in spaces]).mask,
        moved=has_moved.cumsum() * has_moved,
        move_numbers=np.array([space.steps - 2 for _, space in moves], np.int64),
        turns=np.array([_turn(before, space.seen) for before, space in moves], np.float32).reshape(-1, 4),
        faced=panoramas[np.arange(count), nearest_view(heading, elevation)],
        last_views=panoramas.reshape(-1, width),
        last_angles=angle_features(VIEW_HEADINGS - heading[:, None], VIEW_ELEVATIONS).reshape(-1, 4),
        last=Packing(slots.reshape(count, VIEWS), np.ones((count, VIEWS), bool), slots),
    )


def _turn(before: Observation, seen: Observation) -> Floats:
    """(4,), the angle of the move that the agent really made, whatever it was advised."""
    heading: Any
    elevation: Any
    if seen.viewpoint in before.ids:
        taken = before.ids.index(seen.viewpoint)
        heading, elevation = before.headings[taken], before.elevations[taken]
    elif seen.viewpoint == before.viewpoint:  # it stayed, which is what STOP's zeros stand for
        return np.zeros(4, np.float32)
    elif before.positions is not None and seen.positions is not None:
        heading, elevation = direction(seen.positions[0] - before.positions[0])
        heading -= before.heading
    else:  # an agent arrives facing the way that it went
        heading, elevation = seen.heading - before.heading, seen.elevation
    return angle_features(np.asarray(heading), elevation)


def _pack_maps(spaces: Sequence[MapActionSpace]) -> MapBatch[np.ndarray]:
    count = len(spaces)
    rows = [_view_rows(space.seen, space.seen.elevation) for space in spaces]
    features, angles, kinds = map(np.concatenate, zip(*rows, strict=True))
    view_counts = [len(own[0]) for own in rows]
    views, local = packing_of(view_counts), packing_of([1 + own for own in view_counts])
    asked = packing_of([1 + len(space.seen.ids) for space in spaces])
    nodes, options = packing_of([s.nodes for s in spaces]), packing_of([len(s.options) + 1 for s in spaces])

    local_rows = np.insert(np.arange(1, len(features) + 1), views.slots[:, 0], 0)
    local_places = np.zeros((len(local_rows), 14), np.float32)
    carried, added, step_ids = np.zeros((3, len(nodes.cells)), np.int64)
    shares, places = np.ones((len(carried), 1), np.float32), _STOP_PLACE.repeat(len(carried), 0)
    distances = np.zeros((count, *nodes.slots.shape[1:] * 2), np.float32)
    option_rows = nodes.slots[:, :1].repeat(options.mask.shape[1], 1)  # STOP's, unless replaced below
    fusion = np.zeros((*options.mask.shape, asked.mask.shape[1]), np.float32)

    for row, space in enumerate(spaces):
        known, size = space.map, len(space.map.numbers)
        here, around = known.trail[-1], np.array([known.numbers[name] for name in space.seen.ids], int)
        is_visited = known.last_steps > 0
        is_new = ~is_visited[around]  # by candidate
        first = nodes.slots[row, 0] + 1
        own = slice(first, first + size)

        carried[own][: space.known_before] = np.arange(1, space.known_before + 1)
        added[own][around[is_new]] = 1 + count + views.slots[row, 0] + np.flatnonzero(is_new)
        carried[own][here], added[own][here] = 0, 1 + row
        shares[own, 0] = 1 / np.where(is_visited, 1, known.sightings)
        step_ids[own], places[own] = known.last_steps, _places(space)
        distances[row, 1 : size + 1, 1 : size + 1] = known.distances

        own_local = local_places[local.slots[row, 0] :][: 1 + view_counts[row]]
        own_local[:, :7], own_local[1 : 1 + len(around), 7:] = (
            places[own][known.trail[0]],
            places[own][around],
        )

        # A candidate has its own local score. A far node has those of the candidates that lead back.
        stop = len(space.unvisited)
        is_own = np.array(space.unvisited, int)[:, None] == around
        option_rows[row, :stop] += 1 + np.array(space.unvisited, int)
        fusion[row, :stop, 1 : 1 + len(around)] = np.where(is_own.any(1, keepdims=True), is_own, ~is_new)
        fusion[row, stop, 0] = 1

    asked_rows = local.slots[:, : asked.mask.shape[1]][asked.mask]
    return MapBatch(
        features,
        angles,
        kinds,
        views,
        local_rows,
        local_places,
        local,
        asked_rows,
        asked,
        carried,
        added,
        shares,
        step_ids,
        places,
        distances,
        nodes,
        option_rows,
        fusion,
        options.mask,
    )


def _places(space: MapActionSpace) -> Doubles:
    """(V, 7): where each node lies from the agent."""
    known, here = space.map, space.map.trail[-1]
    offsets = known.positions - known.positions[here]
    heading, elevation = direction(offsets)
    return np.column_stack(
        [
            angle_features(heading - space.seen.heading, elevation - space.seen.elevation),
            np.linalg.norm(offsets, axis=1) / _FAR_METRES,
            known.distances[here] / _FAR_METRES,
            known.hops[here] / _FAR_HOPS,
        ]
    )
