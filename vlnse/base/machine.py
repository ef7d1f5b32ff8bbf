"""What this process may use of the machine."""

import ctypes
import math
import os
from functools import cache
from pathlib import Path


@cache
def usable_cores() -> int:
    """Cores after affinity and a container's quota: more threads than that only get throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def member_threads(members: int) -> list[int]:
    """Members run side by side, a core each. Those of a last, partial round share out all the cores."""
    cores = usable_cores()
    last = members % cores
    return [1] * (members - last) + [cores // max(1, last)] * last


def reuse_freed_memory(megabytes: int = 64) -> None:
    """Let glibc keep this much for reuse. By default each large tensor faults in fresh pages."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, megabytes << 20)
        mallopt(mmap_threshold, 32 << 20)  # the most that it accepts


def return_freed_memory() -> None:
    """glibc keeps what is freed inside its heaps, where a container still counts it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
