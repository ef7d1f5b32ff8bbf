"""How much memory this process has, and may have."""

import os
import resource
import sys
from pathlib import Path

MB = 2**20


def memory_limit(cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes: the machine's, or the tightest limit of this process's control group and those above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        for folder in (Path(group), *Path(group).parents):
            path = cgroups / controllers / folder.relative_to("/") / name
            if path.exists() and (text := path.read_text().strip()) != "max":
                limits.append(int(text))
    return min(limits)


def resident_bytes() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, which macOS gives in bytes
