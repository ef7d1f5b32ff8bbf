"""The threads on which batches run, and the watch kept on them."""

import time
from concurrent.futures import ThreadPoolExecutor
from operator import call

from vlnse.base.machine import usable_cores
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import EpisodeState, Outcome
from vlnse.ensemble.instruction import Instruction
from vlnse_server.bundles import Served
from vlnse_server.metrics import Metrics
from vlnse_server.picture_lanes import PictureLanes
from vlnse_server.priority import START_NICENESS, nice_pool
from vlnse_server.scheduler import START_BATCH, STEP_BATCH, Lane

HUNG = "The server's runtime is hung."
PICTURE_PATIENCE = 4  # times as long for a batch, because pictures get what the others leave


class Workers:
    def __init__(self, metrics: Metrics, hang_seconds: float, max_picture_pixels: int) -> None:
        self._hang_seconds = hang_seconds
        self._start_members = nice_pool(usable_cores(), "start-member", START_NICENESS)
        starter, stepper = nice_pool(1, "start", START_NICENESS), ThreadPoolExecutor(1, "step")
        self.starts = Lane("start", self._start, starter, START_BATCH, metrics)
        self.steps = Lane("step", self._step, stepper, STEP_BATCH, metrics, lambda: self.starts.busy)
        self.pictures = PictureLanes(metrics, max_picture_pixels)
        self.hung = False

    def watch(self, seconds: float) -> None:
        """Time is counted in calls of this, so that a process that was paused does not seem hung."""
        pictures = (self.pictures.decodes, self.pictures.encodes)
        lanes = (self.starts, self.steps, *pictures)
        for lane in lanes:
            lane.busy_seconds += seconds * lane.busy / (PICTURE_PATIENCE if lane in pictures else 1)
        self.hung = any(lane.busy_seconds > self._hang_seconds for lane in lanes)
        if self.hung:
            for lane in lanes:
                lane.fail_all("hung", HUNG)

    def _start(self, served: Served, instructions: list[Instruction]) -> list[EpisodeState]:
        began = time.monotonic()
        work = served.ensemble.start_work(instructions)
        states = work.finish(list(self._start_members.map(call, work.parts)))
        served.note_start(sum(each.length for each in instructions), time.monotonic() - began)
        return states

    def _step(self, served: Served, steps: list[tuple[EpisodeState, ActionSpace]]) -> list[Outcome]:
        return served.ensemble.run(served.ensemble.step_work(*zip(*steps, strict=True)))
