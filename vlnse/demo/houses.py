"""Furnished houses with view features and instructions, in R2R's own file formats.

A house is a grid of rooms, each with one viewpoint and one piece of furniture, which names it. A view
through a door shows the next room's piece, and the views of the floor show this room's.

Most rooms also hold a few small things, which REVERIE's files ask for.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.site.graph_files import CAMERA_HEIGHT, Waypoint, connectivity
from vlnse.site.instructions import QUARTER_TURNS, Leg, annotation, clauses, turns_along
from vlnse.world.features import write_tsv
from vlnse.world.graph import Graph, graph_file
from vlnse.world.observation import VIEWS

FURNITURE = ("sofa", "piano", "bed", "table", "mirror", "fridge", "bathtub", "bookcase", "plant", "lamp")
THINGS = ("pillow", "vase", "cup", "clock", "towel", "book")
FEATURE_WIDTH = 32
SIDE = 3  # rooms
SPACING = 4.5  # metres. More than the success radius, so only the right room counts


@dataclass(frozen=True)
class World:
    data: Path
    features: Path

    @property
    def objects(self) -> Path:
        return self.features.with_name("objects.hdf5")


def write_world(folder: Path, houses: int = 120, unseen: int = 10, seed: int = 0) -> World:
    """The splits are train and val_seen in `houses` houses, and val_unseen in `unseen` others."""
    random = np.random.default_rng(seed)
    built = [_build(f"house{number:03}", random) for number in range(houses + unseen)]
    world = World(folder / "data", folder / "features.tsv")
    (world.data / "connectivity").mkdir(parents=True, exist_ok=True)
    for house in built:
        rooms = list(map(Waypoint, house.viewpoints, *house.positions.T[:2].tolist()))
        graph_file(world.data, house.scan).write_text(json.dumps(connectivity(rooms, house.joined)))
    write_tsv(world.features, (row for house in built for row in _views(house, random)))

    numbers = iter(range(1, 10**9))
    for split, chosen, paths in [
        ("train", built[:houses], 25),
        ("val_seen", built[:houses], 1),
        ("val_unseen", built[houses:], 10),
    ]:
        items = [_route(house, next(numbers), random) for house in chosen for _ in range(paths)]
        plain = [
            {key: item[key] for key in item.keys() - {"new_instructions", "chunk_view"}} for item in items
        ]
        (world.data / f"FGR2R_{split}.json").write_text(json.dumps(items))
        (world.data / f"R2R_{split}.json").write_text(json.dumps(plain, sort_keys=True))
    _write_things(world, built[:houses], built[houses:], random)
    return world


def _write_things(world: World, seen: list[Graph], unseen: list[Graph], random: np.random.Generator) -> None:
    """REVERIE's files. A thing is in view only in its own room."""
    import h5py

    boxes: dict[str, dict[str, Any]] = {}
    with h5py.File(world.objects, "w") as file:
        for house in seen + unseen:
            for room, viewpoint in enumerate(house.viewpoints):
                kinds = random.choice(len(THINGS), random.integers(0 if room else 1, 4), replace=False)
                ids, sizes = (
                    [str(10 * room + kind) for kind in kinds],
                    random.integers(20, 200, (len(kinds), 2)),
                )
                boxes[key := f"{house.scan}_{viewpoint}"] = {
                    name: {"name": THINGS[kind], "visible_pos": [12], "bbox2d": [[0, 0, *size]]}
                    for name, kind, size in zip(ids, kinds, sizes.tolist(), strict=True)
                }
                if ids:
                    features = random.exponential(0.1, (len(ids), FEATURE_WIDTH))
                    features[np.arange(len(ids)), len(FURNITURE) + kinds] += 8
                    directions = random.uniform((0, -0.5), (2 * np.pi, 0.5), (len(ids), 2))
                    attributes = {"obj_ids": ids, "directions": directions, "sizes": sizes}
                    file.create_dataset(key, data=features).attrs.update(attributes)
    (world.data / "BBoxes.json").write_text(json.dumps(boxes))
    numbers = iter(range(1, 10**9))
    for split, chosen, count in [("train", seen, 10), ("val_seen", seen, 1), ("val_unseen", unseen, 10)]:
        items = [_errand(house, next(numbers), boxes, random) for house in chosen for _ in range(count)]
        (world.data / f"REVERIE_{split}.json").write_text(json.dumps(items))


def _errand(graph: Graph, number: int, boxes: dict[str, Any], random: np.random.Generator) -> dict[str, Any]:
    things = [boxes[f"{graph.scan}_{viewpoint}"] for viewpoint in graph.viewpoints]
    start, goal = random.choice(np.argwhere(np.isin(graph.hops, (1, 2)) & np.array(things, bool)))
    target, room = random.choice(list(things[goal])), graph.viewpoints[goal]
    thing = things[goal][target]["name"]
    return {
        "scan": graph.scan,
        "id": f"{number}_{target}",
        "path_id": number,
        "objId": int(target),
        "path": [graph.viewpoints[each] for each in graph.shortest_path(start, goal) or ()],
        "heading": random.integers(4) * np.pi / 2,
        "instructions": [f"Bring me the {thing} by the {room}.", f"Go to the {room} and dust the {thing}."],
    }


def _build(scan: str, random: np.random.Generator) -> Graph:
    cells = np.array(list(product(range(SIDE), repeat=2)))
    positions = np.column_stack(
        [cells * SPACING + random.uniform(-0.4, 0.4, cells.shape), np.full(len(cells), CAMERA_HEIGHT)]
    )
    walls = np.argwhere(np.triu(np.abs(cells[:, None] - cells).sum(2) == 1))
    # Every room can be reached, and most of the walls that this leaves get a door too.
    joined, region = np.zeros((len(cells), len(cells)), bool), np.arange(len(cells))
    for here, there in random.permutation(walls):
        if region[here] != region[there] or random.random() < 0.6:
            joined[here, there] = joined[there, here] = True
            region[region == region[here]] = region[there]
    furniture = random.choice(FURNITURE, len(cells), replace=False).tolist()
    return Graph(scan, furniture, positions, joined)


def _views(graph: Graph, random: np.random.Generator) -> Iterator[tuple[str, str, Floats]]:
    looks = [FURNITURE.index(piece) for piece in graph.viewpoints]
    for room, doors in enumerate(graph.neighbours):
        views = random.exponential(0.1, (VIEWS, FEATURE_WIDTH)).astype(np.float32)
        views[:12, looks[room]] += 8
        views[doors.views, np.take(looks, doors.viewpoints)] += 8
        yield graph.scan, graph.viewpoints[room], views


def _route(graph: Graph, number: int, random: np.random.Generator) -> dict[str, Any]:
    start, goal = random.choice(np.argwhere((graph.hops >= 2) & (graph.hops <= 3)))
    path = graph.shortest_path(start, goal)
    assert path is not None
    heading = random.integers(4) * np.pi / 2
    turns = turns_along(graph, path, heading, QUARTER_TURNS)
    legs = [Leg(turn, graph.viewpoints[room], SPACING) for turn, room in zip(turns, path[1:], strict=True)]
    tellings = [clauses(legs, random) for _ in range(3)]
    return annotation(graph, number, path, heading, tellings) | {
        "new_instructions": repr([[part.split() for part in parts] for parts in tellings]),
        "chunk_view": [[[place, place + (place == len(turns))] for place in range(1, len(path))]]
        * len(tellings),
    }
