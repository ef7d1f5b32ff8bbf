"""The batch of members that choose among all the unvisited places on a map."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.ensemble import buckets
from vlnse.ensemble.action_space import MapActionSpace
from vlnse.ensemble.batches.kind import BatchKind
from vlnse.ensemble.batches.view_rows import view_rows
from vlnse.ensemble.buckets import pad_packing, padded, padded_fields
from vlnse.world.objects import GEOMETRY, OBJECTS, VIEW_PIXELS
from vlnse.world.observation import A, Observation, Packing, angle_features, direction, packing_of

FAR_METRES, FAR_HOPS = 30, 10  # the units of a place
OBJECT = 2  # a kind of row. HAMT has STOP there
STOP_PLACE = np.array([[0, 1, 0, 1, 0, 0, 0]], np.float32)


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
    # With objects, their rows follow each episode's views. `angles`, `kinds` and `views` cover both, but
    # `features` has only the views'. Objects are asked for too, after the candidates.
    #   sources (N,) int: each row's place in [features, the rows of the objects' part]
    #   boxes (N, 3): an object's height, width and area, as shares of a view's; ones for a view
    #   asked (the part's rows,) int: each one's place among the asked rows
    objects: dict[str, Any] = {}
    parts: dict[str, Any] = {}


def _pack(
    spaces: Sequence[MapActionSpace], panoramas: bool, with_objects: bool = False
) -> MapBatch[np.ndarray]:
    count = len(spaces)
    features, angles, kinds, views = view_rows([s.seen for s in spaces], stop_row=False, own_elevation=True)
    asked = near = packing_of([1 + len(space.seen.ids) for space in spaces])  # STOP and the candidates
    objects: dict[str, Any] = {}
    if with_objects:
        angles, kinds, views, objects = _with_objects([s.seen for s in spaces], angles, kinds, views)
    local = packing_of(1 + views.mask.sum(1))
    asked_rows = local.slots[:, : near.mask.shape[1]][near.mask]
    if with_objects:
        is_asked = np.zeros(len(local.cells), bool)
        is_asked[asked_rows] = is_asked[local.slots[:, 1:][views.mask][kinds == OBJECT]] = True
        asked_rows, asked = is_asked.nonzero()[0], packing_of((is_asked[local.slots] & local.mask).sum(1))
        is_scored = asked.mask.copy()  # STOP stands for the part's blank row
        is_scored[:, 1 : near.mask.shape[1]] &= ~near.mask[:, 1:]
        objects["asked"] = asked.slots[is_scored]
    nodes, options = packing_of([s.nodes for s in spaces]), packing_of([len(s.options) + 1 for s in spaces])

    local_rows = np.zeros(len(local.cells), np.int64)
    local_rows[local.slots[:, 1:][views.mask]] = np.arange(1, len(kinds) + 1)
    carried, added, step_ids = np.zeros((3, len(nodes.cells)), np.int64)
    distances = np.zeros((count, *nodes.slots.shape[1:] * 2), np.float32)
    for row, space in enumerate(spaces):
        distances[row, 1 : space.nodes, 1 : space.nodes] = space.map.distances

    # Nodes are numbered here by their rows in the global branch.
    stops, is_node = nodes.slots[:, 0], nodes.mask[:, 1:]
    rows, (owners, numbers) = nodes.slots[:, 1:][is_node], is_node.nonzero()
    start, here, known_before = np.array(
        [(s.map.trail[0], s.map.trail[-1], s.known_before) for s in spaces]
    ).T
    start, here = stops + 1 + start, stops + 1 + here
    step_ids[rows] = last_steps = np.concatenate([space.map.last_steps for space in spaces])
    sightings = np.concatenate([space.map.sightings for space in spaces])
    shares, places = np.ones((len(carried), 1), np.float32), STOP_PLACE.repeat(len(carried), 0)
    shares[rows, 0] = 1 / np.where(last_steps > 0, 1, sightings)
    places[rows] = _places(spaces, owners)

    # Each candidate's episode, its place among that episode's candidates, and its node.
    seers, columns = near.mask[:, 1:].nonzero()
    columns += 1  # after STOP's
    around = stops[seers] + 1 + np.array([s.map.numbers[name] for s in spaces for name in s.seen.ids], int)
    is_new = step_ids[around] == 0
    carried[rows] = np.where(numbers < known_before[owners], numbers + 1, 0)
    added[around[is_new]] = count + (views.slots[seers, 0] + columns)[is_new]
    carried[here], added[here] = 0, np.arange(1, count + 1)

    local_places = np.zeros((len(local_rows), 14), np.float32)
    local_places[:, :7] = places[start[local.mask.nonzero()[0]]]
    local_places[local.slots[seers, columns], 7:] = places[around]

    # A candidate has its own local score. A far node has those of the candidates that lead back.
    is_option = options.mask[:, 1:]  # STOP's column follows each episode's options
    option_rows = stops[:, None].repeat(options.mask.shape[1], 1)
    option_rows[:, :-1][is_option] = rows[last_steps == 0]
    candidates, leads_back = np.full(asked.mask.shape, -1), np.zeros(asked.mask.shape, bool)
    candidates[seers, columns], leads_back[seers, columns] = around, ~is_new
    is_own = option_rows[:, :, None] == candidates[:, None]
    fusion = np.where(is_own.any(2, keepdims=True), is_own, leads_back[:, None]).astype(np.float32)
    fusion[:, :-1][~is_option] = fusion[:, -1] = 0
    fusion[np.arange(count), is_option.sum(1), 0] = 1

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
        objects,
    )


def _with_objects(
    observations: Sequence[Observation], angles: Floats, kinds: Ints, views: Packing[np.ndarray]
) -> tuple[Floats, Ints, Packing[np.ndarray], dict[str, Any]]:
    """The angles, kinds and packing of the view rows with the objects among them, and MapBatch.objects."""
    geometry = [seen.parts[OBJECTS].values[:, -GEOMETRY:] for seen in observations]
    counts, view_counts = np.array([len(each) for each in geometry]), views.mask.sum(1)
    joined, owners = packing_of(view_counts + counts), np.arange(len(counts)).repeat(counts)
    is_object = (np.arange(joined.mask.shape[1]) >= view_counts[:, None])[joined.mask]
    heading, elevation, width, height = np.concatenate(geometry).T
    width, height = width / VIEW_PIXELS[0], height / VIEW_PIXELS[1]

    def merged(of_views: Any, of_objects: Any) -> Any:
        rows = np.empty((len(is_object), *of_views.shape[1:]), of_views.dtype)
        rows[~is_object], rows[is_object] = of_views, of_objects
        return rows

    elevation = elevation - np.array([seen.elevation for seen in observations])[owners]
    past_blanks = np.arange(len(owners)) + owners + 1
    objects = {
        "sources": merged(np.arange(len(kinds)), len(kinds) + past_blanks),
        "boxes": merged(
            np.ones((len(kinds), 3), np.float32), np.column_stack([height, width, height * width])
        ),
    }
    return merged(angles, angle_features(heading, elevation)), merged(kinds, OBJECT), joined, objects


def _places(spaces: Sequence[MapActionSpace], owners: Ints) -> Floats:
    """(all the episodes' nodes, 7): where each lies from its agent. `owners` are their episodes."""
    maps = [(space.map, space.map.trail[-1]) for space in spaces]
    offsets = np.concatenate([known.positions - known.positions[here] for known, here in maps])
    heading, elevation = direction(offsets)
    poses = np.array([(space.seen.heading, space.seen.elevation) for space in spaces])[owners]
    places = np.empty((len(owners), 7), np.float32)
    places[:, :4] = angle_features(heading - poses[:, 0], elevation - poses[:, 1])
    places[:, 4] = np.sqrt((offsets * offsets).sum(1)) / FAR_METRES
    places[:, 5] = np.concatenate([known.distances[here] for known, here in maps]) / FAR_METRES
    places[:, 6] = np.concatenate([known.hops[here] for known, here in maps]) / FAR_HOPS
    return places


def _pad(seen: MapBatch[np.ndarray]) -> MapBatch[np.ndarray]:
    views, local = (pad_packing(each, buckets.PANORAMA, fills=True) for each in (seen.views, seen.local))
    asked, nodes = (
        pad_packing(seen.asked, buckets.VIEWS, fills=True),
        pad_packing(seen.nodes, buckets.STEPS, fills=True),
    )
    count, (episodes, width) = len(seen.mask), nodes.slots.shape
    added = np.where(seen.added > count, seen.added + episodes - count, seen.added)  # past the added means
    shapes = {
        **dict.fromkeys(["features", "angles", "kinds"], views.cells.shape),
        **dict.fromkeys(["local_rows", "local_places"], local.cells.shape),
        **dict.fromkeys(["carried", "added", "shares", "step_ids", "places"], nodes.cells.shape),
        **dict.fromkeys(["option_rows", "mask"], (episodes, width)),
        "asked_rows": asked.cells.shape,
        "distances": (episodes, width, width),
        "fusion": (episodes, width, asked.slots.shape[1]),
    }
    objects = {}
    if seen.objects:
        sources, padding = seen.objects["sources"], len(views.cells) - len(seen.features)
        part_rows = pad_packing(seen.parts[OBJECTS].packing, buckets.VIEWS, fills=True).cells.shape
        objects = {
            "sources": padded(sources + padding * (sources >= len(seen.features)), views.cells.shape),
            "boxes": padded(seen.objects["boxes"], views.cells.shape),
            "asked": padded(seen.objects["asked"], part_rows),
        }
    seen = seen._replace(added=added, views=views, local=local, asked=asked, nodes=nodes, objects=objects)
    return seen._replace(**padded_fields(seen, shapes))


MAPS = BatchKind(
    pack=_pack,
    pad=_pad,
    view_owners=lambda seen: {"features": seen.views.mask.nonzero()[0]},
    grids=("distances", "fusion"),
    first_space=MapActionSpace(),
    needs_viewpoint=True,
    keeps_map=True,
    step_cost=4,
    nodes_per_step=4,
)
OBJECT_MAPS = replace(
    MAPS,
    pack=partial(_pack, with_objects=True),
    view_owners=lambda seen: {"features": seen.views.mask.nonzero()[0][seen.kinds != OBJECT]},
)
