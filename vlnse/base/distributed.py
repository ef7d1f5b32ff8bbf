"""The processes that torchrun starts, or this one alone."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from vlnse.base.device_names import gpu_number
from vlnse.base.devices import choose_device
from vlnse.base.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def device(self, name: str, may_share: bool = False) -> torch.device:
        """A machine's processes take its GPUs in turn. To `average`, NCCL needs one for each."""
        if name == "cpu" or not torch.cuda.is_available():
            return choose_device(name)
        gpus = torch.cuda.device_count() if gpu_number(name) is None else 1
        processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if processes > gpus and not may_share:
            raise InputError(
                f"Each of the {processes} processes needs a GPU of its own, and --device {name} "
                f"gives {gpus}. Lower torchrun's --nproc-per-node, or use --device cpu."
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        if (device := choose_device(name)).type == "cuda":
            torch.cuda.set_device(device)
        return device

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank, in every process."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Through gloo. torch's own would start NCCL wherever there is a GPU."""
        self.gather(None)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, and in one message."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))


@contextmanager
def process_group() -> Iterator[Group]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Group()
        return
    # Any optimiser imports this, and its default arguments would hold on to a group that existed by then.
    # gloo's threads would outlive Python, and abort the process as it ends.
    import_module("torch.distributed.nn")

    # One process may wait for as long as another takes over its share of a search round.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(hours=12))
    try:
        yield (group := Group(distributed.get_rank(), distributed.get_world_size()))
        group.barrier()  # a process that hung up first could abort one that is still writing
    finally:
        distributed.destroy_process_group()
