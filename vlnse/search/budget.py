"""How a search divides its memory: weights, workers, and the episodes that are in hand at once."""

import os
import resource
from collections.abc import Sequence
from dataclasses import dataclass

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.machine import return_freed_memory, usable_cores
from vlnse.search.contenders import ContenderBackend

GB = 10**9
_PROCESS = 0.6 * GB  # Python, torch, and the split
_BATCH = 48 * 10**6  # the episode memory that one step gathers
_GPU_BATCH = GB
_WORKER = 0.15 * GB  # that, and a batch's activations
_SLACK = 1.3  # for what the allocator holds back
# Larger chunks would pad more and be no quicker, and an interruption would lose more.
_MOST_EPISODES, _MOST_TOKENS = 512, 20_000


def step_batch(episode_bytes: int, on_gpu: bool) -> int:
    """A CPU's batch must fit its cache. A GPU's fills a bucket, and may be far larger."""
    count = max(8, min(256, (_GPU_BATCH if on_gpu else _BATCH) // max(1, episode_bytes)))
    return 1 << count.bit_length() - 1 if on_gpu else count


def release_freed_memory(budget: float) -> None:
    """glibc keeps each thread's peak, so those of different chunks add up.

    Memory that is given back costs time to get again, so this waits until the budget is in sight.
    """
    if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 > 0.6 * budget:
        return_freed_memory()


def resident_weights(budget: float) -> float:
    """Bytes. Contenders past these are parked."""
    return (budget - _PROCESS) / 4


@dataclass(frozen=True)
class Demand:
    """The most that a search can ask for, were its ensembles never to share a prefix."""

    ensembles: int  # in one round
    kept: int  # in all rounds but the last, whose prefixes the tree keeps
    size: int


@dataclass(frozen=True)
class Division:
    workers: int  # members that run side by side
    threads: int  # for each of them
    chunks: list[list[int]]  # this process's share, as places in the split


def divide(
    budget: float,
    backends: Sequence[ContenderBackend],
    lengths: Sequence[int],
    width: int,
    observed_bytes: int,
    demand: Demand,
    group: Group,
) -> Division:
    """`lengths` are the episodes' tokens, `width` the most choices at a viewpoint, and `observed_bytes`
    the size of the features of every viewpoint's candidates.
    """
    free = budget - _PROCESS - observed_bytes - sum(each.weight_bytes for each in backends if not each.parked)
    worker = _WORKER + max(each.weight_bytes if each.parked else 0 for each in backends)
    cores = max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    workers = max(1, min(cores, len(backends), int(free / 2 // worker)))

    levels = max(each.spec.max_moves for each in backends) + 1
    nodes = backends[0].spec.kind.nodes_per_step * levels
    width = max(width, nodes)
    # See tree.Level.
    prefix = 4 * (len(backends) + width) + 250 + demand.size * (4 * width + 8) + 6 * nodes**2
    tree = (demand.kept * levels + demand.ensembles * 2) * prefix + demand.ensembles * (16 * levels + 200)
    token = sum(each.token_bytes for each in backends) + workers * max(each.token_bytes for each in backends)
    longest = max(each.spec.max_tokens for each in backends)

    def episode_bytes(place: int) -> float:
        return _SLACK * token * min(lengths[place], longest) + tree

    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    room = free - workers * worker
    if (lacking := episode_bytes(waiting[-1]) - room) > 0:
        enough = (budget + lacking * 4 / 3) / GB  # a quarter of any more may go to weights
        raise InputError(
            f"--memory {budget / GB:g} is too little for this search. Give it {enough + 0.1:.1f} or more."
        )
    waiting, chunks = waiting[group.rank :: group.size], []
    while waiting:
        most = min(_MOST_EPISODES, _MOST_TOKENS // min(lengths[waiting[-1]], longest) + 1)
        count = min(most, len(waiting), int(room // episode_bytes(waiting[-1])))
        chunks.append([waiting.pop() for _ in range(count)])
    return Division(workers, cores // workers, chunks)
