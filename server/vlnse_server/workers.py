"""The threads on which batches run, and the watch kept on them."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from vlnse.ensemble.engine import EpisodeState, Instruction, Outcome
from vlnse.machine import usable_cores
from vlnse.observation import Observation
from vlnse_server.bundles import Served
from vlnse_server.metrics import Metrics
from vlnse_server.scheduler import START_BATCH, START_NICENESS, STEP_BATCH, Lane

HUNG = "The server's runtime is hung."


class Workers:
    def __init__(self, metrics: Metrics, hang_seconds: float) -> None:
        self._hang_seconds = hang_seconds
        self._start_members = ThreadPoolExecutor(usable_cores(), "start-member", _lower_priority)
        starter, stepper = ThreadPoolExecutor(1, "start", _lower_priority), ThreadPoolExecutor(1, "step")
        self.starts = Lane("start", self._start, starter, START_BATCH, metrics)
        self.steps = Lane("step", self._step, stepper, STEP_BATCH, metrics, lambda: self.starts.busy)
        self.hung = False

    def watch(self, seconds: float) -> None:
        """Time is counted in calls of this, so that a process that was paused does not seem hung."""
        lanes = (self.starts, self.steps)
        for lane in lanes:
            lane.busy_seconds += seconds * lane.busy
        self.hung = any(lane.busy_seconds > self._hang_seconds for lane in lanes)
        if self.hung:
            for lane in lanes:
                lane.fail_all("hung", HUNG)

    def _start(self, served: Served, instructions: list[Instruction]) -> list[EpisodeState]:
        began = time.monotonic()
        states = served.ensemble.start(instructions, self._start_members)
        served.note_start(sum(each.length for each in instructions), time.monotonic() - began)
        return states

    def _step(self, served: Served, steps: list[tuple[EpisodeState, Observation]]) -> list[Outcome]:
        return served.ensemble.step([state for state, _ in steps], [seen for _, seen in steps])


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere a priority is the whole process's
        thread = threading.get_native_id()
        with suppress(OSError):  # some sandboxes forbid it
            os.setpriority(os.PRIO_PROCESS, thread, os.getpriority(os.PRIO_PROCESS, thread) + START_NICENESS)
