"""How much memory this process has, and may have."""

import os
import resource
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

from vlnse.base.machine import cgroup_folders

MB = 2**20


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes: the machine's, or the tightest limit of this process's control group and those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in cgroup_folders("memory", root):
        for path in (folder / "memory.limit_in_bytes", folder / "memory.max"):  # versions 1 and 2
            if path.exists() and (text := path.read_text().strip()) != "max":
                limits.append(int(text))
    return min(limits)


def resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which macOS gives in bytes


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them, in the order in which cuda:N counts them."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return list(takewhile(lambda name: name and name[0] != "-", map(str.strip, listed.split(","))))
    return _ask_driver("uuid").split()


def free_gpu_bytes(number: int = 0) -> int | None:
    """Of cuda:`number`. None where the driver does not say, as on a Jetson, whose GPU uses main memory."""
    gpu = [*visible_gpus()[number:], str(number)][0]
    free = _ask_driver("memory.free", f"--id={gpu}").strip()
    return MB * int(free) if free.isdigit() else None


def _ask_driver(field: str, *flags: str) -> str:
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", *flags]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
