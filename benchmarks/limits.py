"""What this machine's cores and memory allow, and what an ensemble asks of them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from vlnse.base.machine import usable_cores
from vlnse.bundle.self_check import Script, play
from vlnse.members.member import Member
from vlnse.runtimes.choice import torch_ensemble

READ_BYTES = 600_000_000  # far more than any cache holds


class Machine(NamedTuple):
    gmac_per_s: float  # fp32 multiply-adds, on all cores
    gb_per_s: float  # read from memory, by all cores


def measure_machine() -> Machine:
    cores = usable_cores()
    rows, weights = torch.rand(512, 768), torch.rand(768, 3072)
    blocks = [torch.ones(READ_BYTES // 4 // cores // 768, 768) for _ in range(cores)]
    products = _rounds_per_second(lambda core: [rows @ weights for _ in range(4)])
    reads = _rounds_per_second(lambda core: blocks[core] @ rows[0])
    return Machine(4 * cores * len(rows) * weights.numel() * products / 1e9, READ_BYTES * reads / 1e9)


def _rounds_per_second(work: Callable[[int], object]) -> float:
    """Each core works by itself, as members do."""
    cores, seconds, threads = usable_cores(), [], torch.get_num_threads()
    with ThreadPoolExecutor(cores, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for _ in range(50):
            began = time.perf_counter()
            list(pool.map(work, range(cores)))
            seconds.append(time.perf_counter() - began)
    torch.set_num_threads(threads)
    return 1 / median(seconds)


def gmac_an_episode(members: Sequence[Member], scripts: Sequence[Script]) -> float:
    """Of all matrix products, with no padding. Members of one shape are counted once."""
    counted: dict[str, float] = {}
    shapes = [member.policy.arch + member.policy.config.model_dump_json() for member in members]
    for shape, member in dict(zip(shapes, members, strict=True)).items():
        with FlopCounterMode(display=False) as counter:
            for script in scripts:
                play(torch_ensemble([member]), [script])
        counted[shape] = counter.get_total_flops() / 2e9 / len(scripts)
    return sum(counted[shape] for shape in shapes)


def limits(machines: Sequence[Machine], gmac: float, bundle: Path) -> dict[str, float]:
    """Throughput is bound by fp32 arithmetic, and a lone step by reading its weights once."""
    machine = Machine(*map(mean, zip(*machines, strict=True)))
    step_mb = sum(path.stat().st_size for path in bundle.glob("member-*/step.*")) / 1e6
    return machine._asdict() | {
        "gmac_an_episode": gmac,
        "mb_a_step": step_mb,
        "episodes_per_s": machine.gmac_per_s / gmac,
        "step_ms": step_mb / machine.gb_per_s,
    }
