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
from vlnse_server.refusals import FAULTS
from vlnse_server.scheduler import HUNG, Scheduler
from vlnse_server.stream import ClientStream

DRAINING = "The server is shutting down."


class Replica:
    def __init__(self, source: Source, limits: Limits) -> None:
        self.limits = limits
        self.metrics = metrics = Metrics()
        self.bundles = Bundles(source, limits, metrics)
        self.scheduler = Scheduler(usable_cores(), metrics)
        self.pictures = PicturePipeline(self.scheduler, limits.max_picture_pixels)
        self.admission = Admission(limits, lambda: self.bundles.episode_budget)
        self.streams: set[ClientStream] = set()
        self.guard = MemoryGuard(self.bundles, self.scheduler, self.streams)
        self.draining = False

        metrics.ready.set_function(lambda: self.ready)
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

    def note(self, cause: str) -> None:
        self.metrics.refused[cause].inc()
        # A flood of refusals must not become a flood of logs.
        log("refused", logging.WARNING if cause in FAULTS else logging.DEBUG, cause=cause)

    def _why_not_ready(self) -> tuple[str, str]:
        return ("draining", DRAINING) if self.draining else ("hung", HUNG)
