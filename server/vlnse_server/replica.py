"""What all the streams of one server share."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from operator import attrgetter
from typing import NoReturn, TypeVar, TypeVarTuple

from vlnse.base.machine import usable_cores
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import FAULTS, Refused, invalid
from vlnse.protocol.sources import Source
from vlnse_server.admission import CLIENT_RATIO, MODEL_RATIO, Admission, Reservation, Share, Usage
from vlnse_server.bundles import BundleFolder, Bundles
from vlnse_server.guard import MemoryGuard
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics
from vlnse_server.pictures import PicturePipeline
from vlnse_server.recording import Recording
from vlnse_server.runner import HUNG, Runner
from vlnse_server.scheduler import Job
from vlnse_server.security import Security
from vlnse_server.served import ServedBundle
from vlnse_server.stream import ClientStream
from vlnse_server.workers.rooms import FOR_ALL, FOR_REPLAYS, NO_ROOM, Rooms

DRAINING = "The server is shutting down."
SICK = "The server's runtime fails its self-check."
REVOKED = "The bearer token has been revoked."
LISTED_CHARS = 1000  # of models' names in a refusal
RECHECK_SECONDS = 1.0  # while it is sick
REFUSAL_BURST, REFUSALS_A_SECOND = 200, 10  # lines. A flood of refusals must not become a flood of logs

T = TypeVar("T")
Given = TypeVarTuple("Given")


class Replica:
    def __init__(
        self,
        served: BundleFolder | Mapping[str, Source],
        limits: Limits,
        security: Security,
        recording: Recording | None = None,
        worker: int = 0,
    ) -> None:
        self.limits, self.security, self.recording, self.worker = limits, security, recording, worker
        self.has_folder = isinstance(served, BundleFolder)
        self.metrics = metrics = Metrics(by_model=self.has_folder)
        self.recorder = recording.start(metrics, limits.workers) if recording else None
        find = served.sources if isinstance(served, BundleFolder) else lambda: served
        # Twice, since the queue is copied when it grows.
        self.bundles = Bundles(find, limits, metrics, 2 * self.recorder.max_bytes if self.recorder else 0)
        self.runner = Runner(usable_cores(), metrics)
        self.pictures = PicturePipeline(self.runner, limits.max_picture_pixels)
        self.admission = Admission(
            limits, lambda: self.bundles.episode_budget, lambda: self.bundles.passing_bytes, self.publish_room
        )
        self.rooms: Rooms | None = None  # once it listens, if it is one of several workers
        self.streams: set[ClientStream] = set()
        self.guard = MemoryGuard(limits, self.bundles, self.runner, self.streams)
        self.draining = False
        self._refusal_lines = float(REFUSAL_BURST)

        metrics.ready.set_function(lambda: self.ready)
        metrics.workers.set_function(lambda: self.ready)
        metrics.hung.set_function(lambda: self.runner.hung)
        metrics.sick.set_function(lambda: self.sick)
        metrics.max_episodes.set(limits.max_episodes)
        metrics.open_episodes.set_function(lambda: self.admission.total.episodes)
        metrics.waiting_episodes.set_function(lambda: self.admission.waiting)
        metrics.episode_bytes.set_function(lambda: self.admission.total.nbytes)
        metrics.request_bytes.set_function(lambda: self.guard.requests.used)
        metrics.budget_bytes.set_function(lambda: self.bundles.episode_budget)
        metrics.count_open_episodes("model", self.bundles.open_episodes)
        metrics.count_open_episodes("client", self._clients_episodes)

    @property
    def sick(self) -> bool:
        return any(each.sick for each in self.bundles.current.values())

    @property
    def ready(self) -> bool:
        return not (self.draining or self.runner.hung or self.sick)

    def choose(self, asked: str, stream: ClientStream) -> tuple[ServedBundle, str]:
        """The bundle for a request's `model`, and the `model` to answer with."""
        caller, current = self.security.caller(stream), self.bundles.current
        if asked and not caller.may_use(asked):
            raise Refused("forbidden", f"This token is not for the model {asked[:64]!r}.")
        if (model := asked) not in current:
            names = caller.allowed(current)
            listed = ", ".join(names)[:LISTED_CHARS] or "none"
            if asked or not names:
                wanted = f"no model {asked[:64]!r}" if asked else "none of this token's models"
                raise Refused("bundle_mismatch", f"The server has {wanted}. It offers: {listed}.")
            if len(names) > 1:
                raise invalid(
                    f"The server has several models. Name one, with model= or VLNSE_MODEL: {listed}."
                )
            [model] = names
        stream.model = model
        # Replicas of one bundle may each call it what they like, so that name is not for clients to keep.
        return current[model], model if self.has_folder else asked

    def check_admitting(self, bundle: ServedBundle | None = None) -> None:
        if refusal := self._why_not_admitting(bundle):
            raise refusal

    def admit(self, wanted: Reservation, stream: ClientStream, wait: bool) -> asyncio.Future[None] | None:
        caller = self.security.caller(stream)
        most = math.ceil(caller.max_episodes / self.limits.workers) if caller.max_episodes else math.inf
        wanted.shares = (
            Share(caller.name, None, CLIENT_RATIO if len(self.security.clients) > 1 else math.inf, most),
            Share(caller.name, stream.model, MODEL_RATIO if len(self.bundles.current) > 1 else math.inf),
        )
        return self.admission.admit(wanted, wait and not self.others_with_room(wanted.replay))

    @asynccontextmanager
    async def one_call(
        self, bundle: ServedBundle, wanted: Reservation, stream: ClientStream, wait: bool
    ) -> AsyncIterator[None]:
        """A call with one answer counts as a start for as long as it runs, so the queue's limits bound it."""
        bundle.episodes += 1
        try:
            if turn := self.admit(wanted, stream, wait):
                await turn
            yield
        finally:
            bundle.episodes -= 1
            self.admission.release(wanted)

    def reread_security(self) -> None:
        self.security.reread()
        for stream in self.streams:
            try:
                caller = self.security.caller(stream)
                if stream.model and not caller.may_use(stream.model):
                    stream.interrupt("forbidden", f"This token is no longer for the model {stream.model!r}.")
            except Refused:
                stream.interrupt("unauthenticated", REVOKED)

    def others_with_room(self, replay: bool) -> list[int]:
        return [each for each in self.rooms.with_room(replay) if each != self.worker] if self.rooms else []

    def publish_room(self) -> None:
        """Room is for the longest instruction, so that no client is sent here in vain."""
        if self.rooms is None:
            return
        admission = self.admission
        bundle = max(self.bundles.current.values(), key=attrgetter("longest_text_bytes"))

        def fits(replay: bool) -> bool:
            longest = bundle.largest_reservation(replay)
            return self.ready and not (admission.total.episodes and admission.refusal(longest))

        self.rooms.publish(self.worker, FOR_ALL if fits(False) else FOR_REPLAYS if fits(True) else NO_ROOM)

    async def check(self, bundle: ServedBundle) -> None:
        """Tells a bad server from a bad episode. Raises Refused if the bundle fails its self-check."""
        is_sound, _ = await self.runner.run(Job(bundle.checks, "check", 1))
        if bundle.sick == is_sound:
            bundle.sick = not is_sound
            log("sick" if bundle.sick else "recovered", logging.ERROR, model=bundle.model, bundle=bundle.id)
        if bundle.sick:
            raise Refused("sick", SICK)

    async def unless_sick(
        self, bundle: ServedBundle, attempt: Callable[[*Given], Awaitable[T]], *given: *Given
    ) -> T:
        """The episode is blamed only if it fails both before and after the bundle passes its self-check."""
        try:
            return await attempt(*given)
        except Refused as refusal:
            if refusal.cause != "model_failure":
                raise
        await self.check(bundle)
        return await attempt(*given)

    async def recheck_while_sick(self) -> NoReturn:
        while True:
            await asyncio.sleep(RECHECK_SECONDS)
            for model in list(self.bundles.current) if self.sick else ():
                with suppress(Refused, KeyError):  # a reload may have retired it meanwhile
                    await self.check(self.bundles.current[model])

    def tick(self, seconds: float) -> None:
        self._refusal_lines = min(self._refusal_lines + REFUSALS_A_SECOND * seconds, REFUSAL_BURST)
        for stream in self.streams:
            stream.tick(seconds)
        was_hung = self.runner.hung
        self.runner.watch(seconds, self.limits.hang_seconds)
        if self.runner.hung != was_hung:
            log("hung" if self.runner.hung else "recovered", logging.ERROR)
        self.admission.call_next(self._why_leave_line)  # besides, the budget grows when an old bundle goes

    def note(self, refusal: Refused, **fields: object) -> None:
        self.metrics.refused[refusal.cause].inc()
        level = logging.DEBUG
        if refusal.cause in FAULTS:
            level = logging.WARNING
        elif self._refusal_lines >= 1:
            level, self._refusal_lines = logging.INFO, self._refusal_lines - 1
        log("refused", level, None, cause=refusal.cause, reason=refusal.logged, **fields)

    def _why_not_admitting(self, bundle: ServedBundle | None) -> Refused | None:
        if self.draining:
            return Refused("draining", DRAINING)
        if self.runner.hung:
            return Refused("hung", HUNG)
        return Refused("sick", SICK) if bundle and bundle.sick else None

    def _why_leave_line(self, wanted: Reservation) -> Refused | None:
        if refusal := self._why_not_admitting(self.bundles.current.get(wanted.shares[-1].model or "")):
            return refusal
        if self.security.asks_for_token and wanted.shares[0].client not in self.security.clients:
            return Refused("unauthenticated", REVOKED)
        if self.others_with_room(wanted.replay):
            return Refused("queue", "This worker is full, and another has room.")
        return None

    def _clients_episodes(self) -> dict[str, int]:
        usage = self.admission.usage
        return {name: usage.get((name, None), Usage()).episodes for name in self.security.clients if name}
