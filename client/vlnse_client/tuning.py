"""Settings for a process that does little but pass messages: the server, the load tester and `eval --server`.

The clients never apply them, since a robot's process is its own.
"""

import gc
import os
import sys
from contextlib import suppress


def tune_for_messages() -> None:
    """Call it before threads start, because they inherit the scheduling policy."""
    gc.freeze()  # so that full collections do not pause steps to walk the imports
    gc.set_threshold(10_000)  # at the default, every batch's live objects set off a collection
    if sys.platform == "linux":
        # Or gRPC's threads preempt the event loop for every message: four times the context switches.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
