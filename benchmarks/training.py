"""One full-size training iteration beside the plain baseline, in turns, on the same batches."""

import json
import time
from pathlib import Path

import torch

from benchmarks.plain_training import gradient_gap, plain_gradients
from vlnse.base.distributed import Group
from vlnse.base.machine import reuse_freed_memory
from vlnse.training.config import resolve_config
from vlnse.training.setup import set_up
from vlnse.training.trainer import PolicyTrainer
from vlnse.world.features import open_features


def main(data: Path, features: Path, split: str = "val_unseen", iterations: int = 4) -> None:
    """Dropout is off on both sides, so that gradients can be compared. Both take the optimiser's step."""
    reuse_freed_memory(2000)  # as `vlnse train` does
    settings = {
        "arch": "prevalent",
        "preset": "paper",
        "train_split": split,
        "val_split": split,
        "vocab": "google-bert/bert-base-uncased",
        "feature_dropout": 0,
        "model": {"dropout": 0, "attention_dropout": 0},
    }
    views = open_features(features)
    trainer = PolicyTrainer(
        set_up(resolve_config(settings), data, views), Path(), torch.device("cpu"), Group()
    )
    learner = trainer.learner
    gap = gradient_gap(learner, trainer.draw_batch(1), views)  # also warms both
    learner.update(0.0)

    seconds = {"vlnse": 0.0, "plain": 0.0}
    for iteration in range(2, 2 + iterations):
        batch = trainer.draw_batch(iteration)
        for name, find in (("vlnse", type(learner).find_gradients), ("plain", plain_gradients)):
            began = time.perf_counter()
            find(learner, batch, views)
            learner.update(0.0)  # a rate of 0 keeps the weights, and so the walks, the same for both
            seconds[name] += (time.perf_counter() - began) / iterations
    print(
        json.dumps(
            {"seconds": seconds, "times_faster": seconds["plain"] / seconds["vlnse"], "gradient_gap": gap}
        )
    )
