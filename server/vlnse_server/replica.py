"""What all the streams of one server share."""

import logging

from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import Source
from vlnse_server.admission import Admission
from vlnse_server.bundles import Bundles
from vlnse_server.limits import Limits
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics
from vlnse_server.peer import Peer
from vlnse_server.refusals import FAULTS
from vlnse_server.workers import HUNG, Workers

DRAINING = "The server is shutting down."


class Replica:
    def __init__(self, source: Source, limits: Limits) -> None:
        self.limits = limits
        self.metrics = metrics = Metrics()
        self.bundles = Bundles(source, limits, metrics)
        self.workers = Workers(metrics, limits.hang_seconds, limits.max_picture_pixels)
        self.admission = Admission(limits, lambda: self.bundles.episode_budget)
        self.peers: set[Peer] = set()
        self.draining = False

        metrics.ready.set_function(lambda: self.ready)
        metrics.hung.set_function(lambda: self.workers.hung)
        metrics.max_episodes.set(limits.max_episodes)
        metrics.open_episodes.set_function(lambda: self.admission.episodes)
        metrics.waiting_episodes.set_function(lambda: len(self.admission.line))
        metrics.episode_bytes.set_function(lambda: self.admission.nbytes)
        metrics.budget_bytes.set_function(lambda: self.bundles.episode_budget)

    @property
    def ready(self) -> bool:
        return not (self.draining or self.workers.hung)

    def check_admitting(self) -> None:
        if not self.ready:
            raise Refused(*self._why_not_ready())

    def tick(self, seconds: float) -> None:
        for peer in self.peers:
            peer.tick(seconds)
        was_hung = self.workers.hung
        self.workers.watch(seconds)
        if self.workers.hung != was_hung:
            log("hung" if self.workers.hung else "recovered", logging.ERROR)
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
