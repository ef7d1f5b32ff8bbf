"""Each architecture's scores on small generated inputs, recorded while the parity tests held.

They need no reference data. After a deliberate change, and with the parity tests passing, record them again
with `python -m tests.core.test_arithmetic`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.members import make_member
from vlnse.bundle.self_check import Script, play
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.observation import Observation, direction, nearest_view

RECORDED = Path(__file__).with_name("recorded_scores.json")
MODELS = {
    **{arch: (arch, {}) for arch in ("prevalent", "oscar", "past-action", "envdrop", "hamt", "duet")},
    "envdrop with subout tanh": ("envdrop", {"subout": "tanh"}),
    "hamt with no_lang_ca": ("hamt", {"no_lang_ca": True}),
}
PLACES = np.array([(0, 0, 0), (0.4, 2, 0), (2, 2.3, 0.1), (2.2, 0, 0), (4, 3, 1.5), (-2, 2.5, 0)])
NEIGHBOURS = [(1, 3), (0, 2, 5), (1, 3, 4), (0, 2), (2,), (1,)]


def noise(label, shape):
    """RandomState keeps its streams across numpy's releases."""
    return np.random.RandomState(zlib.crc32(label.encode())).uniform(-1.7, 1.7, shape).astype(np.float32)


def observation(here, heading, elevation):
    panorama, around = noise(f"place {here}", (36, 32)), list(NEIGHBOURS[here])
    headings, elevations = direction(PLACES[around] - PLACES[here])
    features, positions = panorama[nearest_view(headings, elevations)], PLACES[[here, *around]]
    ids = list(map(str, around))
    return Observation(
        heading, elevation, ids, features, headings - heading, elevations, panorama, str(here), positions
    )


@torch.no_grad()
def seed_by_name(weights):
    for name, weight in weights:
        values = torch.from_numpy(noise(name, weight.shape))
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_(0.1 * values + is_gain if weight.ndim == 1 else values / weight.shape[-1] ** 0.5)


def scores_of(arch, settings):
    member = make_member(arch, hidden=128, layers=2, max_tokens=8, **settings)
    seed_by_name(member.policy.named_parameters())
    return walk_scores(member)


def walk_scores(member):
    walks = {  # the first is cut, and jumps back across the map
        "walk past the sofa , turn left at the stairs": [
            (0, 0.5, 0),
            (1, 0, 0),
            (2, 1.6, 0),
            (4, 1, 0.5),
            (5, 4.7, 0),
        ],
        "stop": [(3, 3.1, 0), (2, 0, 0), (3, 3.1, -0.5)],
    }
    scripts = [Script(text, [observation(*step) for step in steps]) for text, steps in walks.items()]
    return np.hstack([scores for own in play(torch_ensemble([member]), scripts) for scores in own])[0]


@pytest.mark.parametrize("model", MODELS)
def test_the_scores_are_those_recorded(model):
    expected = json.loads(RECORDED.read_text())[model]
    assert np.std(expected) > 0.02
    np.testing.assert_allclose(scores_of(*MODELS[model]), expected, rtol=0, atol=2e-5)


def write_recorded(path, scores):
    rows = [f"{json.dumps(name)}: {own.astype(float).round(6).tolist()}" for name, own in scores.items()]
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    write_recorded(RECORDED, {name: scores_of(*model) for name, model in MODELS.items()})
