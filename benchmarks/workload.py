"""The episodes that every side of the serving benchmark replays."""

import runpy
from pathlib import Path

import numpy as np

from benchmarks.members import WORDS
from vlnse.bundle.recording import Script
from vlnse.bundle.scripts import random_observation
from vlnse.world.observation import Observation


def generated(count: int, width: int, seed: int) -> list[Script]:
    """Shaped like R2R: about 33 tokens, 6.5 steps and 4 candidates, each with its spread."""
    random = np.random.default_rng(seed)
    return [
        Script(
            " ".join(random.choice(WORDS.split(), min(78, round(random.lognormal(3.35, 0.4))))),
            [
                random_observation(random, width, 1 + random.poisson(3.1), False)
                for _ in range(random.integers(5, 9))
            ],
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
