"""From entries of an ensemble file to members that can vote together."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, permutations
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.base.files import refuse_placeholder
from vlnse.base.terminal import note
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.spec import EnsembleSpec, check_can_vote
from vlnse.ensemble.vote import Vote
from vlnse.members.checkpoint import load_checkpoint
from vlnse.members.ensemble_file import SETTINGS, EnsembleFile, MemberEntry, check_unchanged
from vlnse.members.member import History, Member, shared_history, union
from vlnse.members.snapshot import SUFFIX, is_safetensors, load_snapshot
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import check_told_apart


def member_names(entries: Sequence[MemberEntry]) -> list[str]:
    """Short, but distinct for distinct files: each path below the folder that all share."""
    shared = os.path.commonpath([Path(entry.path).parent for entry in entries])
    return [str(Path(entry.path).relative_to(shared)).removesuffix(SUFFIX) for entry in entries]


def load_member(entry: MemberEntry, name: str | None = None) -> Member:
    path = Path(entry.path)
    if path.is_dir():
        raise InputError(
            f"{path} is a folder, and a member is one file. `vlnse search` picks members from a run."
        )
    refuse_placeholder(path)
    check_unchanged(entry)
    settings = entry.model_dump(include=SETTINGS, exclude_none=True)
    name = name or path.name.removesuffix(SUFFIX)
    if is_safetensors(path):
        if entry.vocab:
            raise InputError(f'{path} is a snapshot, which holds its own vocabulary. Remove its "vocab".')
        member = load_snapshot(path, name, **settings)
    else:
        vocab = Path(entry.vocab) if entry.vocab and Path(entry.vocab).is_absolute() else entry.vocab
        member = load_checkpoint(path, name, vocab, bool(entry.pretraining), **settings)
        if not (entry.features or member.features.encoder):
            features = member.features.name or f"of any kind that is {member.features.width} wide"
            member = replace(member, assumptions=(*member.assumptions, f"features {features}"))
    if entry.features:
        member = replace(member, features=member.features.model_copy(update={"name": entry.features}))
    return member


def load_members(entries: Sequence[MemberEntry]) -> list[Member]:
    members = []
    for entry, name in zip(entries, member_names(entries), strict=True):
        members.append(member := load_member(entry, name))
        if member.assumptions:
            note(f"{name}: assumed {', '.join(member.assumptions)}")
    return members


def joint_history(file: EnsembleFile, members: Sequence[Member]) -> History:
    """The buildings behind whatever is made from an ensemble. Picking its members was a selection too."""
    history = shared_history(members)
    return history.model_copy(update={"selected_on": union([history.selected_on, file.chosen_on])})


def shared_features(identities: Sequence[tuple[str, FeatureIdentity]]) -> FeatureIdentity:
    """The features that all these named members take. An observation carries only one kind."""
    for (first, ours), (second, theirs) in combinations(identities, 2):
        if ours.needs_depths and theirs.needs_depths and ours.encoder != theirs.encoder:
            raise InputError(
                f"{first} and {second} have different colour or depth encoders. ETPNav's members share "
                "those, so they must have been trained on the same frozen ones."
            )
        if reason := ours.conflict(theirs) or ours.scale_conflict(theirs) or theirs.scale_conflict(ours):
            raise InputError(
                f"{first} and {second} disagree on their view features: {reason}. All members must have been "
                'trained on the same ones. If these were, name them with "features" in the ensemble file.'
            )
    for (name, ours), (_, theirs) in permutations(identities, 2):
        check_told_apart(name, ours, theirs)
    each = [identity for _, identity in identities]
    objects = [(name, identity.objects) for name, identity in identities if identity.objects]
    return FeatureIdentity(
        width=each[0].width,
        name=next((identity.name for identity in each if identity.name), None),
        probes={key: probe for identity in each for key, probe in identity.probes.items()},
        encoder=next((identity.encoder for identity in each if identity.encoder), None),
        scale=max((i.scale for i in each if i.scale), key=lambda scale: scale.largest, default=None),
        objects=shared_features(objects) if objects else None,
        needs_depths=each[0].needs_depths,
    )


def ensemble_spec(
    members: Sequence[Member], vote: Vote, calibration: Calibration | None = None
) -> EnsembleSpec:
    check_can_vote(specs := [member.spec for member in members])
    features = shared_features([(member.name, member.features) for member in members])
    return EnsembleSpec(members=specs, vote=vote, features=features, calibration=calibration)
