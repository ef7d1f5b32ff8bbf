"""A candidate's runtime. It keeps many episodes in one set of arrays, and picks its batches from those."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from vlnse.base.arrays import Floats, Ints
from vlnse.ensemble.runtime import Named
from vlnse.evaluation.local import START_TOKENS
from vlnse.members.member import Member
from vlnse.models.policy import Tensors, as_tensors
from vlnse.runtimes.torch_backend import TorchRuntime
from vlnse.search.parking import ParkedWeights
from vlnse.world.observation import Observation, TextBatch, pack_observations, packing_of


class Encoded(NamedTuple):
    """B episodes, padded to the longest, as numpy arrays."""

    memory: Named  # before `Policy.project`, so it is small enough to store
    state: Named
    lengths: Ints  # (B,) tokens


def weight_bytes(member: Member) -> int:
    return sum(parameter.nbytes for parameter in member.policy.parameters())


class CandidateRuntime(TorchRuntime):
    """Its methods must be called within `in_use`, by one thread at a time."""

    def __init__(self, member: Member, device: torch.device, park_in: Path | None = None):
        super().__init__(member, device)
        self.tokenizer, self.weight_bytes = member.tokenizer, weight_bytes(member)
        self.parked = ParkedWeights(self.policy.cpu(), park_in) if park_in else None
        if self.parked:
            for buffer in self.policy.buffers():
                buffer.data = buffer.to(device)
        with self.in_use():
            probe = self.project(self.encode([np.zeros(3, np.int64)]))
        self.token_bytes = sum(tensor.nbytes for tensor in probe.values()) // 3  # of an episode's memory

    def in_use(self) -> AbstractContextManager[None]:
        return self.parked.in_use(self.device) if self.parked else nullcontext()

    def encode(self, instructions: Sequence[Ints]) -> Encoded:
        lengths = np.array([len(tokens) for tokens in instructions])
        count = max(1, START_TOKENS // lengths.max())
        handles = [
            handle
            for first in range(0, len(instructions), count)
            for handle in self.start(instructions[first : first + count])
        ]
        memory = self.stack([handle.memory for handle in handles])
        return Encoded(_on_host(memory), _on_host(self.stack([handle.state for handle in handles])), lengths)

    def project(self, encoded: Encoded) -> Tensors:
        with self.inference():
            packing = as_tensors(packing_of(encoded.lengths.tolist()), self.device)
            return self.policy.project(self._on_device(encoded.memory), packing)

    def step_rows(
        self, memory: Tensors, episodes: Ints, state: Named, observations: Sequence[Observation]
    ) -> tuple[Floats, Named]:
        """Scores (B, C + 1) with -inf in the padding, and the next state. `episodes` are rows of `memory`."""
        batch = pack_observations(observations, self.spec.needs_panorama)
        rows = torch.as_tensor(episodes, device=self.device)
        own = {name: tensor.index_select(0, rows) for name, tensor in memory.items()}
        scores, _, following = self._step(own, self._on_device(state), batch)
        return np.where(batch.mask, scores, np.float32(-np.inf)), _on_host(following)

    def _encode(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        with self.inference():
            memory, state = self.policy.encode(as_tensors(text, self.device))
        return self.stored(memory), self.stored(state)

    def _on_device(self, arrays: Named) -> Tensors:
        return {name: torch.as_tensor(array, device=self.device) for name, array in arrays.items()}


def _on_host(stored: Named) -> Named:
    return {name: torch.as_tensor(value).cpu().numpy() for name, value in stored.items()}
