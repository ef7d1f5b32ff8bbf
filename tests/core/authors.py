"""Small checkpoints in the authors' file formats. test_key_maps.py pins the maps that name their keys."""

import json
import re

import numpy as np
import torch

from tests.members import make_member
from vlnse.evaluation.calibration import UNDECIDED
from vlnse.members.ensemble_file import StoredCalibration, read_ensemble_file, store_calibration
from vlnse.world.features import LOGITS, open_features, write_tsv
from vlnse.world.splits import load_split


def authors_checkpoint(member):
    """What their trainer saves: each part's weights, with the critic and the optimisers."""
    saved = {"critic": {"state_dict": {"state2value.0.weight": torch.ones(512, 64)}}}
    for key, weight in member.policy.state_dict().items():
        part, name = member.policy.checkpoint.theirs(key).split("/")
        saved.setdefault(part, {"state_dict": {}})["state_dict"][name] = weight.clone()
    for weights in (part["state_dict"] for part in saved.values()):
        for key in [key for key in weights if ".self_attn.query." in key]:  # torch's attention stacks three
            three = [weights.pop(key.replace("query", name)) for name in ("query", "key", "value")]
            weights[key.replace("query.", "in_proj_")] = torch.cat(three)
    for part in saved.values():
        moments = {"step": 7, "exp_avg": torch.ones(3)}
        part |= {"epoch": 8, "optimizer": {"state": {0: moments}, "param_groups": [{"betas": (0.9, 0.999)}]}}
    return saved


def pretraining_file(member):
    """What DUET's and HAMT's pre-training saves: a bare state dict, with heads for its other tasks."""
    weights = authors_checkpoint(member)["vln_bert"]["state_dict"]
    saved = {
        key.replace("vln_bert.", "" if re.search("sap_|og_head|next_action", key) else "bert."): weight
        for key, weight in weights.items()
    }
    unused = {
        "duet": ["bert.local_encoder.encoder.x_layers.0.lang_inter.dense.bias"],
        "duet-reverie": ["obj_classifier.net.0.bias"],
        "hamt": [
            *(f"{head}.net.0.bias" for head in ("itm_head", "regress_action", "sprel_head")),
            "bert.vision_backbone.cls_token",
        ],
    }[member.policy.arch]
    return saved | dict.fromkeys(
        ["mlm_head.predictions.bias", "image_classifier.net.0.bias", *unused], torch.ones(2)
    )


def write_vocabulary(path, member):
    ids = json.loads(member.tokenizer.definition)["model"]["vocab"]
    path.write_text("".join(f"{token}\n" for token in sorted(ids, key=ids.get) if token != "<BOS>"))


def write_member(folder, arch="prevalent", name=None, **sizes):
    """The member, and the entry of an ensemble file in `folder` that names its checkpoint."""
    member, name = make_member(arch, **sizes), name or arch
    torch.save(authors_checkpoint(member), folder / name)
    write_vocabulary(folder / f"{name}.txt", member)
    return member, {"path": name, "vocab": f"{name}.txt"}


def write_ensemble(folder, *entries, **fields):
    (folder / "best.json").write_text(json.dumps({"members": entries, **fields}))
    return folder / "best.json"


def give_calibration(ensemble):
    key = read_ensemble_file(ensemble).key()
    store_calibration(
        ensemble, StoredCalibration(members=key, weights=UNDECIDED, fitted_on="val", quality={})
    )


def write_with_logits(world, path):
    """The features of val_unseen:a, with class scores after each view's. Returns them without."""
    views, graphs = open_features(world.features), load_split(world.data, "val_unseen:a").graphs
    rows = ((scan, place) for scan, graph in graphs.items() for place in graph.viewpoints)
    write_tsv(path, ((*row, np.pad(views.panorama(*row), [(0, 0), (0, LOGITS)])) for row in rows))
    return views
