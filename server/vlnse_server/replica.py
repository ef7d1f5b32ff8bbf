"""What all the streams of one server share."""

import logging

from vlnse.base.machine import usable_cores
from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import Source
from vlnse_server.admission import Admission
from vlnse_server.bundles import Bundles
from vlnse_server.guard import MemoryGuard
from vlnse_server.limits import Limits
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics
from vlnse_server.pictures import PicturePipeline
from vlnse_server.recording import Recording
from vlnse_server.refusals import FAULTS
from vlnse_server.scheduler import HUNG, Scheduler
from vlnse_server.stream import ClientStream

DRAINING = "The server is shutting down."
REFUSAL_BURST, REFUSALS_A_SECOND = 200, 10  # lines. A flood of refusals must not become a flood of logs


class Replica:
    def __init__(
        self, source: Source, limits: Limits, recording: Recording | None = None, worker: int = 0
    ) -> None:
        self.limits, self.worker = limits, worker
        self.metrics = metrics = Metrics()
        self.recorder = recording.start(metrics, limits.workers) if recording else None
        # Twice, since the queue is copied when it grows.
        self.bundles = Bundles(source, limits, metrics, 2 * self.recorder.max_bytes if self.recorder else 0)
        self.scheduler = Scheduler(usable_cores(), metrics)
        self.pictures = PicturePipeline(self.scheduler, limits.max_picture_pixels)
        self.admission = Admission(limits, lambda: self.bundles.episode_budget)
        self.streams: set[ClientStream] = set()
        self.guard = MemoryGuard(self.bundles, self.scheduler, self.streams)
        self.draining = False
        self._refusal_lines = float(REFUSAL_BURST)

        metrics.ready.set_function(lambda: self.ready)
        metrics.workers.set_function(lambda: self.ready)
        metrics.hung.set_function(lambda: self.scheduler.hung)
        metrics.max_episodes.set(limits.max_episodes)
        metrics.open_episodes.set_function(lambda: self.admission.episodes)
        metrics.waiting_episodes.set_function(lambda: len(self.admission.line))
        metrics.episode_bytes.set_function(lambda: self.admission.nbytes)
        metrics.request_bytes.set_function(lambda: self.guard.requests.used)
        metrics.budget_bytes.set_function(lambda: self.bundles.episode_budget)

    @property
    def ready(self) -> bool:
        return not (self.draining or self.scheduler.hung)

    def check_admitting(self) -> None:
        if not self.ready:
            raise Refused(*self._why_not_ready())

    def tick(self, seconds: float) -> None:
        self._refusal_lines = min(self._refusal_lines + REFUSALS_A_SECOND * seconds, REFUSAL_BURST)
        for stream in self.streams:
            stream.tick(seconds)
        was_hung = self.scheduler.hung
        self.scheduler.watch(seconds, self.limits.hang_seconds)
        if self.scheduler.hung != was_hung:
            log("hung" if self.scheduler.hung else "recovered", logging.ERROR)
        if self.ready:
            self.admission.call_next()  # the budget grows when an old bundle goes
        else:
            self.admission.dismiss_line(*self._why_not_ready())

    def note(self, refusal: Refused, **fields: object) -> None:
        self.metrics.refused[refusal.cause].inc()
        level = logging.DEBUG
        if refusal.cause in FAULTS:
            level = logging.WARNING
        elif self._refusal_lines >= 1:
            level, self._refusal_lines = logging.INFO, self._refusal_lines - 1
        log("refused", level, None, cause=refusal.cause, reason=refusal.logged, **fields)

    def _why_not_ready(self) -> tuple[str, str]:
        return ("draining", DRAINING) if self.draining else ("hung", HUNG)
