"""Made-up episodes of varied shapes, on which faster forms of an ensemble are compared with plain torch."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.bundle.self_check import Script
from vlnse.ensemble.parts import MAX_ROWS, PartSpec
from vlnse.ensemble.spec import EnsembleSpec
from vlnse.world.objects import GEOMETRY, OBJECTS
from vlnse.world.observation import VIEWS, Observation, Part

_SENTENCE = "Walk past the sofa , turn left at the stairs , enter the kitchen and stop by the door ."
_SHIFTS = 4096


def random_observation(
    random: np.random.Generator, width: int, candidates: int, panorama: bool
) -> Observation:
    views = random.exponential(0.5, (VIEWS, width)).astype(np.float32)
    return Observation(
        heading=random.uniform(0, 2 * np.pi),
        elevation=random.uniform(-0.5, 0.5),
        ids=[str(number) for number in range(candidates)],
        features=views[random.integers(VIEWS, size=candidates)],
        headings=random.uniform(-np.pi, np.pi, candidates),
        elevations=random.uniform(-0.5, 0.5, candidates),
        panorama=views if panorama else None,
    )


def random_part(random: np.random.Generator, spec: PartSpec, candidates: int) -> Part:
    """It has no rows at a step with up to one candidate, and the most that it may at one with over six."""
    rows = min(spec.max_rows or 0, MAX_ROWS if candidates > 6 else max(0, candidates - 1))
    shape = (rows, *spec.shape) if spec.max_rows else spec.shape
    values = _noise(spec.nbytes // 4)[random.integers(_SHIFTS) :][: math.prod(shape)]
    return Part(values.reshape(shape), [str(row) for row in range(rows)])


@cache
def _noise(size: int) -> Floats:
    """Parts are windows on this, since a part may take megabytes and a check hundreds of steps."""
    return np.random.default_rng(size).exponential(0.5, size + _SHIFTS).astype(np.float32)


def random_walk(
    random: np.random.Generator,
    width: int,
    counts: Sequence[int],
    panorama: bool,
    parts: Mapping[str, PartSpec] | None = None,
) -> list[Observation]:
    """`counts` are each step's candidates. The first of several leads back, and the last is the one taken."""
    walk: list[Observation] = []
    viewpoint, position = "start", np.zeros(3)
    for step, count in enumerate(counts):
        seen = random_observation(random, width, count, panorama)
        ids, headings = [f"{step}.{number}" for number in range(count)], seen.heading + seen.headings
        offsets = 2 * np.column_stack([np.sin(headings), np.cos(headings), np.tan(seen.elevations)])
        positions = np.vstack([position, position + offsets])
        if count > 1 and walk and walk[-1].viewpoint and walk[-1].positions is not None:
            ids[0], positions[1] = walk[-1].viewpoint, walk[-1].positions[0]
        own = {name: random_part(random, spec, count) for name, spec in (parts or {}).items()}
        if objects := own.get(OBJECTS):
            geometry = random.uniform(
                (-np.pi, -0.5, 20, 20), (np.pi, 0.5, 300, 300), (len(objects.ids), GEOMETRY)
            )
            own[OBJECTS] = Part(
                np.hstack([objects.values[:, :-GEOMETRY], geometry], dtype=np.float32), objects.ids
            )
        walk.append(replace(seen, ids=ids, viewpoint=viewpoint, positions=positions, parts=own))
        viewpoint, position = (ids[-1], positions[-1]) if count else (f"{step}.off", position + 1)
    return walk


def varied_scripts(spec: EnsembleSpec) -> list[Script]:
    """From one word to too many, no candidates to more than any real viewpoint has, one step to the limit.

    The first is short enough to replay whenever a server starts.
    """
    random = np.random.default_rng(0)
    shapes = [
        (12, [4, 1, 7]),
        (1, [0, 16]),
        (2 * spec.max_tokens, random.integers(1, 7, spec.max_moves).tolist()),
        (30, [13, 2, 5, 3, 0, 4]),
        (5, [2]),
    ]
    return _scripts(random, spec, shapes)


def typical_scripts(spec: EnsembleSpec) -> list[Script]:
    """Shaped like R2R's, and with enough decisions to show a disagreement of 1%."""
    random = np.random.default_rng(1)
    shapes = [(int(random.integers(10, 40)), (1 + random.poisson(3, 8)).tolist()) for _ in range(80)]
    return _scripts(random, spec, shapes)


def _scripts(
    random: np.random.Generator, spec: EnsembleSpec, shapes: list[tuple[int, list[int]]]
) -> list[Script]:
    """A shape is the number of words, and of candidates at each step."""
    return [
        Script(
            " ".join(random.choice(_SENTENCE.split(), words)),
            random_walk(random, spec.features.width, counts, spec.needs_panorama, spec.parts),
        )
        for words, counts in shapes
    ]
