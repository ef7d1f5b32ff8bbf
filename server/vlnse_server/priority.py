"""Steps come first, then starts, then pictures. The operating system does the sharing."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

START_NICENESS = 9  # an eighth of a core that a step also wants
PICTURE_NICENESS = 10  # a tenth


def nice_pool(threads: int, name: str, niceness: int) -> ThreadPoolExecutor:
    """Threads that these start, as ONNX Runtime does for a new session, get the same priority."""
    return ThreadPoolExecutor(threads, name, _lower_priority, (niceness,))


def _lower_priority(niceness: int) -> None:
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        thread = threading.get_native_id()
        with suppress(OSError):  # some sandboxes forbid it
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + niceness)
