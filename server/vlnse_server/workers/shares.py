"""How a machine is divided among workers. Nothing here is slow to import."""

import math
import os
from dataclasses import dataclass, replace

from vlnse.base.device_names import gpu_number
from vlnse.base.gpus import visible_gpus
from vlnse.protocol.limits import Limits

VARIABLE = "_VLNSE_WORKER"  # holds a worker's Share as JSON
SUPERVISOR_MB = 96


@dataclass(frozen=True)
class Share:
    """One worker's. It gets the supervisor's own command line, and this."""

    index: int
    workers: int
    cores: int
    cpus: list[int]  # to which it keeps; none, if the server does not have the machine's cores to itself
    gpu: str | None  # for CUDA_VISIBLE_DEVICES
    gpu_sharers: int  # the workers on its GPU, itself included
    weights: str | None  # the folder through which the workers share the weights' memory
    link: int = -1  # the file descriptor that leads to the supervisor
    rooms: int = -1  # and that of the workers' Rooms

    def of(self, limits: Limits) -> Limits:
        return replace(
            limits,
            max_episodes=math.ceil(limits.max_episodes / self.workers),
            max_queue=math.ceil(limits.max_queue / self.workers),
            workers=self.workers,
            gpu_sharers=self.gpu_sharers,
            shares_weights=self.weights is not None,
        )


def gpus_for(device: str) -> list[str]:
    """Those that the workers take in turn. None, if all are to use the one device that was named."""
    if device == "cpu" or gpu_number(device) is not None:
        return []
    return visible_gpus()


def divide(
    workers: int, cores: int, cpus: list[int], gpus: list[str], weights: os.PathLike[str] | None
) -> list[Share]:
    """`cores` may be fewer than the `cpus` that it may run on, by a container's quota or --threads."""
    edges = [-(-index * cores // workers) for index in range(workers + 1)]
    # Python's threads pass their lock back and forth, which costs more from one core to another.
    is_pinned = workers <= cores == len(cpus)
    return [
        Share(
            index,
            workers,
            cores=max(1, edges[index + 1] - edges[index]),
            cpus=cpus[edges[index] : edges[index + 1]] if is_pinned else [],
            gpu=gpus[index % len(gpus)] if gpus else None,
            gpu_sharers=len(range(index % len(gpus), workers, len(gpus))) if gpus else workers,
            weights=os.fspath(weights) if weights else None,
        )
        for index in range(workers)
    ]
