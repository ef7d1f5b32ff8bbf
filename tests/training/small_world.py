"""Short runs on the generated houses, in process and as commands."""

import torch

from vlnse.base.distributed import Group
from vlnse.training.config import merged, read_assignments, resolve_config
from vlnse.training.setup import set_up
from vlnse.training.trainer import PolicyTrainer, train
from vlnse.world.features import open_features

# Dropout is on, so that its randomness is part of what must repeat.
BRIEF = [
    *("preset=tiny", "arch=prevalent", "train_split=val_seen", "val_split=val_unseen:a", "batch=4"),
    *("iterations=6", "periods=2", "validate_every=100", "feature_dropout=0.2", "warmup=0"),
]


def brief_setup(world, *assignments):
    config = resolve_config(merged(read_assignments(BRIEF), read_assignments(assignments)))
    return set_up(config, world.data, open_features(world.features))


def brief_run(world, out, *assignments):
    return train(brief_setup(world, *assignments), out, torch.device("cpu"), Group())


def brief_trainer(world, *assignments, device="cpu"):
    return PolicyTrainer(brief_setup(world, *assignments), None, torch.device(device), Group())


def train_arguments(world, out, *assignments):
    flags = [part for assignment in (*BRIEF, *assignments) for part in ("--set", assignment)]
    return "train", "--data", world.data, "--features", world.features, "--out", out, *flags
