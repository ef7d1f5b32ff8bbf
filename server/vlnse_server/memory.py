"""How much memory this process has, and may have."""

import os
import resource
import sys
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
