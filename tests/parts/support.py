"""An architecture that reads a list of rows and an array, and adds outputs, with a world that shows them."""

import zlib
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
from torch import nn
from torch.nn import functional

from examples.bag_of_words import BagOfWords
from vlnse.ensemble.parts import OutputSpec, PartSpec
from vlnse.models.duet import Duet
from vlnse.models.policy import bias_of, weighted_sum
from vlnse.world.observation import Part

SIGNS, RANGES = PartSpec(shape=(5,), max_rows=9), PartSpec(shape=(3, 4))


class SignReader(BagOfWords):
    """Both parts change its state, and so its moves."""

    arch = "sign-reader"
    stackable = True
    reads_parts = {"signs": SIGNS, "ranges": RANGES}
    adds_outputs = {
        "sign_scores": OutputSpec(rows_of="signs", combine="sum"),
        "speed": OutputSpec(shape=(2,)),
    }

    def __init__(self, config):
        super().__init__(config)
        self.sign, self.range = nn.Linear(5, config.hidden), nn.Linear(12, config.hidden)
        self.speed = nn.Linear(config.hidden, 2)

    def step(self, memory, state, seen):
        signs = seen.parts["signs"]
        grid = functional.embedding(signs.slots, self.sign(signs.rows))
        scores = (grid * state["state"][:, None]).sum(2) + bias_of(signs.mask)
        sensed = weighted_sum(scores, grid) + self.range(seen.parts["ranges"].flatten(1))
        step = super().step(memory, {"state": state["state"] + 4 * sensed}, seen)
        return step._replace(outputs={"sign_scores": scores, "speed": self.speed(step.critic_input)})


class RangingDuet(Duet):
    """Another kind of batch, with an output that is a single number."""

    arch, checkpoint = "ranging-duet", None
    reads_parts = {"ranges": RANGES}
    adds_outputs = {"clearance": OutputSpec()}

    def step(self, memory, state, seen):
        step = super().step(memory, state, seen)
        return step._replace(outputs={"clearance": seen.parts["ranges"].flatten(1).amin(1)})


@contextmanager
def architectures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLNSE_ARCHITECTURES", f"{__name__}:SignReader,{__name__}:RangingDuet")
        yield


@dataclass
class Drawn:
    """Values that follow the viewpoint and the agent's heading."""

    spec: PartSpec
    digest: str = "first"

    def __call__(self, scan, seen):
        place = f"{self.digest} {scan} {seen.viewpoint} {seen.heading:.2f}"
        random = np.random.default_rng(zlib.crc32(place.encode()))
        ids = [f"sign {row}" for row in range(random.integers(4))] if self.spec.max_rows else []
        shape = (len(ids), *self.spec.shape) if self.spec.max_rows else self.spec.shape
        return Part(random.normal(size=shape).astype(np.float32), ids)


def with_parts(features, digest="first"):
    return features.with_parts(signs=Drawn(SIGNS, digest), ranges=Drawn(RANGES, digest))
