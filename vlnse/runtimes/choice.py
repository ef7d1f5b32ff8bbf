from collections.abc import Sequence

import torch

from vlnse.base.machine import member_threads
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.spec import Vote
from vlnse.members.loading import ensemble_spec
from vlnse.members.member import Member
from vlnse.runtimes.torch_backend import TorchRuntime


def torch_ensemble(
    members: Sequence[Member], vote: Vote = "sum", device: torch.device | None = None
) -> Ensemble:
    threads = min(member_threads(len(members))) if len(members) > 1 else None
    return Ensemble(
        ensemble_spec(members, vote),
        [TorchRuntime(member, device or torch.device("cpu"), threads) for member in members],
        [member.tokenizer for member in members],
    )
