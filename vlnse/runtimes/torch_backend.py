"""Members under torch, for evaluation, validation and search."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlnse.base.arrays import Floats
from vlnse.ensemble.runtime import Named, Runtime
from vlnse.members.member import Member
from vlnse.models.policy import Tensors, as_tensors
from vlnse.world.observation import ObservationBatch, TextBatch


class TorchRuntime(Runtime):
    """On the CPU, handles hold numpy views, which are far quicker to slice. On a GPU they stay there."""

    def __init__(self, member: Member, device: torch.device, threads: int | None = None):
        self.spec, self.provider = member.spec, f"torch {device.type}"
        self.policy, self.device, self.threads = member.policy.to(device).eval(), device, threads
        self._on_cpu = device.type == "cpu"

    @contextmanager
    def inference(self) -> Iterator[None]:
        if self.threads and torch.get_num_threads() != self.threads:
            torch.set_num_threads(self.threads)  # holds for the calling thread
        with torch.inference_mode():
            yield

    def tensors(self, stored: Named) -> Tensors:
        return {name: torch.as_tensor(value) for name, value in stored.items()}

    def stored(self, tensors: Tensors) -> Named:
        return {name: tensor.numpy() for name, tensor in tensors.items()} if self._on_cpu else tensors

    def _encode(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        with self.inference():
            memory, state = self.policy.start(as_tensors(text, self.device))
        return self.stored(memory), self.stored(state)

    def _step(
        self, memory: Named, state: Named, batch: ObservationBatch[np.ndarray]
    ) -> tuple[Floats, Floats, Named]:
        with self.inference():
            step = self.policy.step(self.tensors(memory), self.tensors(state), as_tensors(batch, self.device))
        return step.scores.cpu().numpy(), step.word_scores.cpu().numpy(), self.stored(step.state)

    def _zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return like.new_zeros(shape) if isinstance(like, Tensor) else super()._zeros(shape, like)

    def _stack(self, parts: list[Any]) -> Any:
        return super()._stack(parts) if self._on_cpu else torch.stack(parts)

    def _copy(self, tensor: Any) -> Any:
        return super()._copy(tensor) if self._on_cpu else tensor.clone()
