"""All the contenders of a search, loaded within its memory budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from vlnse.base.errors import InputError
from vlnse.base.files import key_of, sha256
from vlnse.base.terminal import note
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member, member_names, shared_features
from vlnse.members.member import History
from vlnse.search.budget import resident_weights
from vlnse.search.contender import ContenderBackend, weight_bytes
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.text import Tokenizer


@dataclass(frozen=True)
class Contenders:
    entries: Sequence[MemberEntry]
    names: list[str]
    backends: list[ContenderBackend]
    histories: list[History]
    features: FeatureIdentity
    key: str  # of all that decides the contenders' scores, and not of where their files are

    def check_unchanged(self, places: Sequence[int]) -> None:
        for entry in (self.entries[place] for place in places):
            if sha256(Path(entry.path)) != entry.sha256:
                raise InputError(
                    f"{entry.path} changed during the search; training may have overwritten it. "
                    "Search copies of the files, or wait for training to end."
                )


def load_contenders(
    entries: Sequence[MemberEntry], device: torch.device, budget: float, folder: Path
) -> Contenders:
    """One member at a time, so that those past the budget are parked in `folder` before the next loads."""
    names, room = member_names(entries), resident_weights(budget)
    backends, histories, identities, content = [], [], [], []
    tokenizers: dict[str, Tokenizer] = {}
    assumed: dict[tuple[str, ...], list[str]] = {}
    for entry, name in zip(entries, names, strict=True):
        member = load_member(entry, name)
        # Members of one run share a tokenizer, and so the work of tokenizing.
        member = replace(
            member, tokenizer=tokenizers.setdefault(member.tokenizer.definition, member.tokenizer)
        )
        room -= weight_bytes(member)
        backends.append(ContenderBackend(member, device, park_in=folder if room < 0 else None))
        histories.append(member.history)
        identities.append((name, member.features))
        config = member.policy.config.model_dump_json()
        content.append(key_of(entry.sha256, member.policy.arch, config, member.tokenizer.definition))
        if member.assumptions:
            assumed.setdefault(member.assumptions, []).append(name)
    for assumptions, own in assumed.items():
        note(f"{', '.join(own)}: assumed {', '.join(assumptions)}")
    return Contenders(entries, names, backends, histories, shared_features(identities), key_of(*content))
