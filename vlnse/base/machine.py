"""What this process may use of the machine."""

import ctypes
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_most_cores: int | None = None
_first_pid = os.getpid()


def is_forked() -> bool:
    """Whether this process is a copy of the one that imported vlnse, and so lacks that one's threads."""
    return os.getpid() != _first_pid


@cache
def usable_cores() -> int:
    """Cores after affinity and a container's quota: more threads than that only get throttled."""
    return min(filter(None, [visible_cores(), cpu_quota(), _most_cores]))


def limit_cores(count: int) -> None:
    """For entry points, before they load anything. Every pool of threads takes its size from this."""
    global _most_cores
    _most_cores = count
    usable_cores.cache_clear()
    os.environ["OMP_NUM_THREADS"] = str(usable_cores())  # torch reads it when it is imported


def visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota(root: Path = Path("/")) -> int | None:
    """In cores, rounded up: the tightest quota of this process's control group and those above it."""
    quotas = []
    for folder in cgroup_folders("cpu", root):
        for names in (["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):  # versions 1 and 2
            if (folder / names[0]).exists():
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """Of this process's control groups and those above them. A container sees only some of these."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 names none
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder.relative_to("/") for folder in (Path(group), *Path(group).parents))


def member_threads(members: int) -> list[int]:
    """A core each. With three members on two cores, two run side by side, and the third then uses both."""
    cores = usable_cores()
    last = members % cores
    return [1] * (members - last) + [cores // max(1, last)] * last


def reuse_freed_memory(megabytes: int = 64) -> None:
    """Let glibc keep this much for reuse. By default each large tensor faults in fresh pages."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, megabytes << 20)
        mallopt(mmap_threshold, 32 << 20)  # the most that it accepts


def limit_heaps() -> None:
    """For entry points. glibc gives each thread a heap, and each heap keeps its own peak for reuse.

    It is only worth it where threads handle large requests. Members that share a heap wait for its lock,
    which makes an int8 step nearly half as long again.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        arena_max = -8
        mallopt(arena_max, max(1, usable_cores() // 4))


def return_freed_memory() -> None:
    """glibc keeps what is freed inside its heaps, where a container still counts it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
