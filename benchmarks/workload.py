"""The episodes that every side of the serving benchmark replays."""

import json
import runpy
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.members import WORDS
from vlnse.bundle.scripts import random_walk
from vlnse.bundle.self_check import Script
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import load_graph
from vlnse.world.observation import Observation, nearest_view
from vlnse.world.simulator import Pose, observe


def generated(count: int, spec: EnsembleSpec, seed: int) -> list[Script]:
    """Shaped like R2R: about 33 tokens, 6.5 steps and 4 candidates, each with its spread."""
    random = np.random.default_rng(seed)
    return [
        Script(
            " ".join(random.choice(WORDS.split(), min(78, round(random.lognormal(3.35, 0.4))))),
            random_walk(
                random,
                spec.features.width,
                (1 + random.poisson(3.1, random.integers(5, 9))).tolist(),
                spec.needs_panorama,
                spec.parts,
            ),
        )
        for _ in range(count)
    ]


def from_file(path: Path, count: int, seed: int) -> list[Script]:
    """A Python file whose `episodes(count, seed)` gives (instruction, steps with an Observation's fields)."""
    return [
        Script(
            text,
            [
                Observation(
                    s.heading,
                    s.elevation,
                    list(map(str, range(len(s.features)))),
                    s.features,
                    np.array(s.headings),
                    np.array(s.elevations),
                )
                for s in steps
            ],
        )
        for text, steps in runpy.run_path(str(path))["episodes"](count, seed)
    ]


def along_routes(scripts: list[Script], routes: Path, data: Path, features: ViewFeatures) -> list[Script]:
    """The same instructions, along routes through real buildings, as members that keep a map need.

    `routes` is JSON Lines, each with a `scan` and `steps` that have a viewpoint, a heading and an elevation.
    """
    walks = []
    for route in map(json.loads, routes.read_text().splitlines()):
        graph = load_graph(data, route["scan"])
        poses = [
            Pose(graph.index[step["viewpoint"]], int(nearest_view(step["heading"], step["elevation"])))
            for step in route["steps"]
        ]
        walks.append([observe(graph, features, pose) for pose in poses])
    return [Script(script.instruction, walk) for script, walk in zip(scripts, cycle(walks))]
