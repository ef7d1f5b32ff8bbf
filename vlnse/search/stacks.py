"""On a GPU, contenders of one shape take turns in one set of CUDA graphs.

They cannot be stacked side by side, as an ensemble's members are, because each steps through prefixes of its
own. Copying a contender's weights to where the graphs read them costs less than recording graphs for each.
"""

from threading import Lock
from typing import Any

import torch

from vlnse.base.arrays import Floats
from vlnse.bundle.stacking import device_ensemble
from vlnse.ensemble.runtime import Named
from vlnse.members.member import Member
from vlnse.models.policy import Policy
from vlnse.runtimes.stacked_backend import StackedBackend


class SharedStack:
    def __init__(self, member: Member, device: torch.device):
        [(backend, _, _)] = device_ensemble([member], "sum", device).runtimes
        assert isinstance(backend, StackedBackend)
        self._backend, self._lock, self._holds = backend, Lock(), member.policy

    def step(
        self, policy: Policy, memory: Named, state: Named, seen: Any
    ) -> tuple[Floats, Floats, Named, Named]:
        """As a TorchBackend's, which gives its state on the host."""
        backend = self._backend
        with self._lock:
            if self._holds is not policy:
                backend.load_weights([policy])
                self._holds = policy
            scores, word_scores, state, outputs = backend.step(
                backend.of_one(memory), backend.of_one(state), seen
            )
        return scores, word_scores, backend.to_host(state)[0], outputs
