"""Tiny ETPNav files in the authors' format. test_etpnav_parity.py pins the names of their keys."""

import sys
import types
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch

from tests.core.authors import authors_checkpoint, write_ensemble, write_vocabulary
from tests.members import make_member
from vlnse.members.frozen import _PREDICTOR_KEYS
from vlnse.models.blocks import BertConfig
from vlnse.models.depth import DepthEncoder, WaypointPredictor
from vlnse_client import Observation

TEXT = "walk past the sofa and stop by the door ."


class Config(dict):
    __module__ = "habitat.config.default"


def encoders(seed):
    torch.manual_seed(seed)
    shapes = {"class_embedding": [64], "positional_embedding": [50, 64], "proj": [64, 32]}
    shapes |= {"conv1.weight": [64, 3, 32, 32], "transformer.resblocks.0.attn.in_proj_bias": [192]}
    shapes["transformer.resblocks.0.attn.in_proj_weight"] = [192, 64]
    layers = {
        "attn.out_proj": [64, 64],
        "mlp.c_fc": [128, 64],
        "mlp.c_proj": [64, 128],
        "ln_1": [64],
        "ln_2": [64],
    }
    layers = {f"transformer.resblocks.0.{name}": shape for name, shape in layers.items()}
    for name, shape in (layers | {"ln_pre": [64], "ln_post": [64]}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    clip = {
        name: 0.1 * torch.randn(shape) + ("ln_" in name and "weight" in name)
        for name, shape in shapes.items()
    }
    weights = {f"rgb_encoder.model.visual.{name}": each.half() for name, each in clip.items()}
    weights["rgb_encoder.model.logit_scale"] = torch.ones(())  # of its text half, which never runs
    return weights | DepthEncoder(16, [1, 1, 1, 1], 8).state_dict(prefix="depth_encoder.visual_encoder.")


def write_etpnav(folder, seed, encoder_seed=0, settings=None):
    """Its entry for an ensemble file."""
    member = make_member("etpnav", seed=seed, depth_width=8, panorama_layers=1)
    head = member.policy.map.head
    weights = authors_checkpoint(member)["vln_bert"]["state_dict"] | encoders(encoder_seed)
    weights["vln_bert.global_sap_head.net.4.weight"] = 5 * head.output.weight.detach()
    saved = {
        "state_dict": {f"net.module.{key}": each for key, each in weights.items()},
        "config": Config(IL=Config(settings or {"loc_noise": 0.5})),
        "iteration": 200,
    }
    lent = {name: types.ModuleType(name) for name in ("habitat", "habitat.config", Config.__module__)}
    lent[Config.__module__].Config = Config
    with patch.dict(sys.modules, lent):
        torch.save(saved, folder / (name := f"ckpt.iter{seed}.pth"))
    write_vocabulary(folder / "vocab.txt", member)
    return {"path": name, "vocab": "vocab.txt"}


def write_members(folder, count=2):
    """Returns their ensemble file."""
    torch.manual_seed(0)
    config = BertConfig(feature_width=8 * 16, vocab_size=1, hidden=64, heads=1, feed_forward=64)
    weights = WaypointPredictor(config, 2).state_dict()
    theirs = {_PREDICTOR_KEYS.theirs(key).partition("/")[2]: each for key, each in weights.items()}
    torch.save({"predictor": {"state_dict": theirs}}, folder / "predictor")
    return write_ensemble(
        folder, *(write_etpnav(folder, seed) for seed in range(count)), waypoints="predictor"
    )


def surroundings(seed, position=(0, 0, 0), heading=0.5, **fields):
    random = np.random.default_rng(seed)
    ring = random.integers(256, size=(12, 4, 4, 3), dtype=np.uint8).repeat(56, 1).repeat(56, 2)
    depths = random.uniform(0.5, 8, (12, 4, 4)).astype(np.float32).repeat(64, 1).repeat(64, 2)
    return replace(Observation(heading, 0.0, [], position=position, ring=ring, depths=depths), **fields)


def explore(episode, steps):
    """It follows the decisions, but overrules a STOP, and every third move, for the oldest waypoint."""
    position, attempted = (0, 0, 0), None
    for step in range(steps):
        decision = episode.step(surroundings(step, position, attempted=attempted), 60)
        if decision.stop or step % 3 == 2:
            position, attempted = decision.option_positions[0], decision.options[0]
        else:
            position, attempted = decision.route[-1], None
        yield decision
