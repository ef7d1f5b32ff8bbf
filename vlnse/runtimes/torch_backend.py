"""Members under torch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlnse.base.arrays import Floats, Ints
from vlnse.base.devices import torch_threads
from vlnse.ensemble.runtime import Backend, Named
from vlnse.members.member import Member
from vlnse.models.policy import Tensors, as_tensors
from vlnse.runtimes import onednn
from vlnse.runtimes.device_store import Tables
from vlnse.world.observation import TextBatch


class TorchBackend(Backend):
    """On the CPU it gives numpy arrays, which are far quicker to slice. On a GPU its tensors stay there."""

    def __init__(self, member: Member, device: torch.device, threads: int | None = None):
        self.spec, self.provider = member.spec, f"torch {device.type}"
        self.policy, self.device, self.threads = member.policy.to(device).eval(), device, threads
        self.on_host = device.type == "cpu"
        if self.on_host:
            self.policy = onednn.for_inference(self.policy)

    def start(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        with self.inference():
            memory, state = self.policy.start(as_tensors(text, self.device))
        return self.results(memory), self.results(state)

    def step(self, memory: Named, state: Named, seen: Any) -> tuple[Floats, Floats, Named, Named]:
        with self.inference():
            step = self.policy.step(self.tensors(memory), self.tensors(state), as_tensors(seen, self.device))
        scores, word_scores = step.scores.cpu().numpy()[None], step.word_scores.cpu().numpy()[None]
        outputs = {name: each.cpu().numpy()[None] for name, each in step.outputs.items()}
        return scores, word_scores, self.results(step.state), outputs

    def to_host(self, tensors: Named) -> list[Named]:
        return [{name: torch.as_tensor(value).cpu().numpy() for name, value in tensors.items()}]

    def from_host(self, members: Sequence[Named]) -> Named:
        return self.results(self.tensors(members[0]))

    @contextmanager
    def inference(self) -> Iterator[None]:
        with torch_threads(self.threads), torch.inference_mode():
            yield

    def tensors(self, given: Named) -> Tensors:
        return {name: torch.as_tensor(value, device=self.device) for name, value in given.items()}

    def results(self, tensors: Tensors) -> Named:
        return self.to_host(tensors)[0] if self.on_host else tensors


class TorchTables(Tables):
    def describe(self, tensor: Tensor) -> tuple[Sequence[int], int]:
        return tensor.shape, tensor.element_size()

    @torch.inference_mode()
    def grown(self, table: Tensor | None, shape: Sequence[int], like: Tensor) -> Tensor:
        grown = like.new_zeros(shape)
        if table is not None:
            grown[: len(table)] = table
        return grown

    def read(self, tables: Sequence[Tensor], rows: Sequence[Ints]) -> Sequence[Tensor]:
        return [
            table.index_select(0, own.flatten()).unflatten(0, own.shape)
            for table, own in zip(tables, upload(rows, tables[0].device), strict=True)
        ]

    @torch.inference_mode()
    def write(self, tables: Sequence[Tensor], rows: Sequence[Ints], values: Sequence[Tensor]) -> None:
        for table, numbers, value in zip(tables, upload(rows, tables[0].device), values, strict=True):
            table[numbers] = value


def upload(rows: Sequence[Ints], device: torch.device) -> list[Tensor]:
    """In one transfer."""
    joined = torch.from_numpy(np.concatenate([each.ravel() for each in rows])).to(device)
    parts = joined.split([each.size for each in rows])
    return [part.view(each.shape) for part, each in zip(parts, rows, strict=True)]
