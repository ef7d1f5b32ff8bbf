"""Small checkpoints in the authors' file formats."""

import json

import torch

from tests.members import make_member


def authors_checkpoint(member):
    """What their trainer saves: each part's weights, with the critic and the optimisers."""
    saved = {"critic": {"state_dict": {"state2value.0.weight": torch.ones(512, 64)}}}
    for key, weight in member.policy.state_dict().items():
        part, name = member.policy.checkpoint.theirs(key).split("/")
        saved.setdefault(part, {"state_dict": {}})["state_dict"][name] = weight.clone()
    for part in saved.values():
        moments = {"step": 7, "exp_avg": torch.ones(3)}
        part |= {"epoch": 8, "optimizer": {"state": {0: moments}, "param_groups": [{"betas": (0.9, 0.999)}]}}
    return saved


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
