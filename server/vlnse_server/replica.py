"""What all the streams of one server share."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from vlnse.base.machine import usable_cores
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import FAULTS, Refused
from vlnse.protocol.sources import Source
from vlnse_server.admission import Admission, Reservation
from vlnse_server.bundles import Bundles
from vlnse_server.guard import MemoryGuard
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics
from vlnse_server.pictures import PicturePipeline
from vlnse_server.policy import Job
from vlnse_server.recording import Recording
from vlnse_server.scheduler import HUNG, Scheduler
from vlnse_server.served import ServedBundle
from vlnse_server.stream import ClientStream
from vlnse_server.workers.rooms import FOR_ALL, FOR_REPLAYS, NO_ROOM, Rooms

DRAINING = "The server is shutting down."
SICK = "The server's runtime fails its self-check."
RECHECK_SECONDS = 1.0  # while it is sick
REFUSAL_BURST, REFUSALS_A_SECOND = 200, 10  # lines. A flood of refusals must not become a flood of logs


class Replica:
    def __init__(
        self, source: Source, limits: Limits, recording: Recording | None = None, worker: int = 0
    ) -> None:
        self.limits, self.recording, self.worker = limits, recording, worker
        self.metrics = metrics = Metrics()
        self.recorder = recording.start(metrics, limits.workers) if recording else None
        # Twice, since the queue is copied when it grows.
        self.bundles = Bundles(source, limits, metrics, 2 * self.recorder.max_bytes if self.recorder else 0)
        self.scheduler = Scheduler(usable_cores(), metrics)
        self.pictures = PicturePipeline(self.scheduler, limits.max_picture_pixels)
        self.admission = Admission(
            limits, lambda: self.bundles.episode_budget, lambda: self.bundles.passing_bytes, self.publish_room
        )
        self.rooms: Rooms | None = None  # once it listens, if it is one of several workers
        self.streams: set[ClientStream] = set()
        self.guard = MemoryGuard(self.bundles, self.scheduler, self.streams)
        self.draining = False
        self._refusal_lines = float(REFUSAL_BURST)

        metrics.ready.set_function(lambda: self.ready)
        metrics.workers.set_function(lambda: self.ready)
        metrics.hung.set_function(lambda: self.scheduler.hung)
        metrics.sick.set_function(lambda: self.bundles.current.sick)
        metrics.max_episodes.set(limits.max_episodes)
        metrics.open_episodes.set_function(lambda: self.admission.episodes)
        metrics.waiting_episodes.set_function(lambda: len(self.admission.line))
        metrics.episode_bytes.set_function(lambda: self.admission.nbytes)
        metrics.request_bytes.set_function(lambda: self.guard.requests.used)
        metrics.budget_bytes.set_function(lambda: self.bundles.episode_budget)

    @property
    def ready(self) -> bool:
        return not (self.draining or self.scheduler.hung or self.bundles.current.sick)

    def check_admitting(self) -> None:
        if not self.ready:
            raise Refused(*self._why_not_ready())

    def admit(self, wanted: Reservation, wait: bool) -> asyncio.Future[None] | None:
        return self.admission.admit(wanted, wait and not self.others_with_room(wanted.replay))

    def others_with_room(self, replay: bool) -> list[int]:
        return [each for each in self.rooms.with_room(replay) if each != self.worker] if self.rooms else []

    def publish_room(self) -> None:
        """Room is for the longest instruction, so that no client is sent here in vain."""
        if self.rooms is None:
            return
        bundle, admission = self.bundles.current, self.admission

        def fits(replay: bool) -> bool:
            longest = bundle.reservation(bundle.loaded.spec.max_tokens, replay)
            return self.ready and not (admission.episodes and admission.refusal(longest))

        self.rooms.publish(self.worker, FOR_ALL if fits(False) else FOR_REPLAYS if fits(True) else NO_ROOM)

    async def check(self, bundle: ServedBundle) -> None:
        """Tells a bad server from a bad episode. Raises Refused if the bundle fails its self-check."""
        is_sound, _ = await self.scheduler.run(Job(bundle.checks, "check", 1), bundle.check_work, None)
        if bundle.sick == is_sound:
            bundle.sick = not is_sound
            log("sick" if bundle.sick else "recovered", logging.ERROR, bundle=bundle.id)
        if bundle.sick:
            raise Refused("sick", SICK)

    async def recheck_while_sick(self) -> NoReturn:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            if self.bundles.current.sick:
                with suppress(Refused):
                    await self.check(self.bundles.current)

    def tick(self, seconds: float) -> None:
        self._refusal_lines = min(self._refusal_lines + REFUSALS_A_SECOND * seconds, REFUSAL_BURST)
        for stream in self.streams:
            stream.tick(seconds)
        was_hung = self.scheduler.hung
        self.scheduler.watch(seconds, self.limits.hang_seconds)
        if self.scheduler.hung != was_hung:
            log("hung" if self.scheduler.hung else "recovered", logging.ERROR)
        admission = self.admission
        while admission.line and not self.ready:
            admission.dismiss_first(Refused(*self._why_not_ready()))
        if admission.line and self.others_with_room(admission.line[0][0].replay):
            admission.dismiss_first(Refused("queue", "This worker is full, and another has room."))
        admission.call_next()  # the budget grows when an old bundle goes

    def note(self, refusal: Refused, **fields: object) -> None:
        self.metrics.refused[refusal.cause].inc()
        level = logging.DEBUG
        if refusal.cause in FAULTS:
            level = logging.WARNING
        elif self._refusal_lines >= 1:
            level, self._refusal_lines = logging.INFO, self._refusal_lines - 1
        log("refused", level, None, cause=refusal.cause, reason=refusal.logged, **fields)

    def _why_not_ready(self) -> tuple[str, str]:
        if self.draining:
            return "draining", DRAINING
        return ("hung", HUNG) if self.scheduler.hung else ("sick", SICK)
