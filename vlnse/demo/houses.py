"""Furnished houses with view features and instructions, in R2R's own file formats.

A house is a grid of rooms, each with one viewpoint and one piece of furniture, which names it. A view
through a door shows the next room's piece, and the views of the floor show this room's.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.world.features import write_tsv
from vlnse.world.graph import Graph, graph_file
from vlnse.world.observation import VIEWS

FURNITURE = ("sofa", "piano", "bed", "table", "mirror", "fridge", "bathtub", "bookcase", "plant", "lamp")
FEATURE_WIDTH = 32
SIDE = 3  # rooms
SPACING = 4.5  # metres. More than the success radius, so only the right room counts

_GOING = ["walk to the {}", "go past the {}", "head for the {}", "pass the {}"]
_ENDING = ["stop at the {}", "wait by the {}", "stop next to the {}"]
_TURNS = ["go straight", "turn right", "turn around", "turn left"]  # by quarter turns clockwise


@dataclass(frozen=True)
class World:
    data: Path
    features: Path


def write_world(folder: Path, houses: int = 120, unseen: int = 10, seed: int = 0) -> World:
    """The splits are train and val_seen in `houses` houses, and val_unseen in `unseen` others."""
    random = np.random.default_rng(seed)
    built = [_build(f"house{number:03}", random) for number in range(houses + unseen)]
    world = World(folder / "data", folder / "features.tsv")
    (world.data / "connectivity").mkdir(parents=True, exist_ok=True)
    for house in built:
        graph_file(world.data, house.scan).write_text(json.dumps(_connectivity(house)))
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
    return world


def _build(scan: str, random: np.random.Generator) -> Graph:
    cells = np.array(list(product(range(SIDE), repeat=2)))
    positions = np.column_stack(
        [cells * SPACING + random.uniform(-0.4, 0.4, cells.shape), np.full(len(cells), 1.5)]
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


def _connectivity(graph: Graph) -> list[dict[str, Any]]:
    return [
        {
            "image_id": name,
            "pose": [1, 0, 0, x, 0, 1, 0, y, 0, 0, 1, z, 0, 0, 0, 1],
            "included": True,
            "unobstructed": doors,
        }
        for name, (x, y, z), doors in zip(
            graph.viewpoints, graph.positions.tolist(), graph.joined.tolist(), strict=True
        )
    ]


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
    offsets = np.diff(graph.positions[path], axis=0)
    headings = [heading, *np.arctan2(offsets[:, 0], offsets[:, 1])]
    turns = [_TURNS[round((after - before) / (np.pi / 2)) % 4] for before, after in pairwise(headings)]

    def clauses() -> list[str]:
        phrases = [
            random.choice(_ENDING if room == path[-1] else _GOING).format(graph.viewpoints[room])
            for room in path[1:]
        ]
        return [
            f"{turn} and {phrase}" if random.random() < 0.5 else phrase
            for turn, phrase in zip(turns, phrases, strict=True)
        ]

    tellings = [clauses() for _ in range(3)]
    return {
        "scan": graph.scan,
        "path_id": number,
        "path": [graph.viewpoints[room] for room in path],
        "heading": heading,
        "distance": round(graph.distances[start, goal], 2),
        "instructions": [", then ".join(parts).capitalize() + "." for parts in tellings],
        "new_instructions": repr([[part.split() for part in parts] for parts in tellings]),
        "chunk_view": [[[place, place + (place == len(turns))] for place in range(1, len(path))]]
        * len(tellings),
    }
