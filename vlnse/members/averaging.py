"""Several members' weights, averaged into one member."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from vlnse.base.errors import InputError
from vlnse.base.terminal import note
from vlnse.members.ensemble_file import EnsembleFile
from vlnse.members.loading import joint_history, shared_features
from vlnse.members.member import History, Member, empty_policy, fill, shared_history
from vlnse.members.snapshot import is_safetensors, read_header


def of_one_run(paths: Sequence[str | Path], histories: Sequence[History]) -> bool:
    """Whether these members' weights grew from one start, without which they average to a poor model.

    Our snapshots record their run's settings, wherever they are copied to. Of other files, such as the
    authors' checkpoints, only the folder tells.
    """
    records = [history.notes.get("config") for history in histories]
    configs = [config for config in records if isinstance(config, dict)]
    if len(configs) < len(records):
        return not configs and len({Path(path).parent for path in paths}) == 1
    if configs[0].get("snapshots") == "restart" and len({history.period for history in histories}) > 1:
        return False
    # A run may resume with another interval, or under a release that has more settings.
    names = set(configs[0]).intersection(*configs) - {"save_every_seconds"}
    return all(config[name] == configs[0][name] for config in configs for name in names)


def why_not_averageable(first: Member, second: Member) -> str | None:
    if first.policy.arch != second.policy.arch:
        return f"they are {first.policy.arch} and {second.policy.arch} models"
    if first.tokenizer.definition != second.tokenizer.definition:
        return "their vocabularies differ"
    theirs = second.policy.config.model_dump()
    for name, ours in first.policy.config.model_dump(exclude={"max_tokens", "max_moves"}).items():
        if ours != theirs[name] and not name.endswith("dropout"):
            return f"their {name} is {ours} and {theirs[name]}"
    return None


def average(members: Sequence[Member], shares: Sequence[float] | None = None) -> Member:
    """`shares` add up to 1, and are equal by default. The limits are those of the members as an ensemble."""
    first = members[0]
    for other in members[1:]:
        if reason := why_not_averageable(first, other):
            raise InputError(
                f"The weights of {first.name} and {other.name} cannot be averaged: {reason}. "
                "Average snapshots of one run."
            )
    shares = shares or [1 / len(members)] * len(members)
    weights = {key: torch.zeros_like(weight) for key, weight in first.policy.state_dict().items()}
    for member, share in zip(members, shares, strict=True):
        for key, weight in member.policy.state_dict().items():
            if weight.is_floating_point():
                weights[key].add_(weight, alpha=share)
            else:
                weights[key] = weight
    limits = {
        "max_tokens": min(member.spec.max_tokens for member in members),
        "max_moves": max(member.spec.max_moves for member in members),
    }
    policy = empty_policy(type(first.policy), first.policy.config.model_copy(update=limits))
    history = shared_history(members).model_copy(update={"notes": {"average_of": [m.name for m in members]}})
    features = shared_features([(member.name, member.features) for member in members])
    fill(policy, weights, "The average")
    return Member("average", policy, first.tokenizer, features, history, frozen=first.frozen)


def average_of(file: EnsembleFile, members: Sequence[Member]) -> Member:
    """Its history also has the buildings on which the members were picked."""
    member, joint = average(members), joint_history(file, members)
    if not of_one_run([entry.path for entry in file.members], [each.history for each in members]):
        note("The members seem to come from different runs, whose weights usually average to a poor model.")
    return replace(member, history=joint.model_copy(update={"notes": member.history.notes}))


def is_average(path: Path) -> bool:
    return is_safetensors(path) and "average_of" in read_header(path).history.notes
