"""Runs what the policy chooses on worker threads, and answers on the event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, NamedTuple

from vlnse.ensemble.engine import Work
from vlnse.protocol.refusals import Refused
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics
from vlnse_server.policy import Batch, Job, Part, Policy

HUNG = "The server's runtime is hung."


class Timing(NamedTuple):
    queue_seconds: float
    compute_seconds: float
    batch_size: int


class _Order(NamedTuple):
    """A job's payload."""

    make_work: Callable[[list[Any]], Work[Any]]  # from the items of a batch
    item: Any
    answer: asyncio.Future[tuple[Any, Timing]]
    queued_at: float


@dataclass(slots=True)
class _Progress:
    """A batch's payload."""

    work: Work[Any] | None = None
    results: dict[int, Any] = field(default_factory=dict)  # by part
    error: Exception | None = None
    parts_left: int = 0
    making: Lock = field(default_factory=Lock)


class Scheduler:
    def __init__(self, cores: int, metrics: Metrics) -> None:
        self._policy, self._metrics = Policy(cores), metrics
        self._lock = Lock()  # for the policy
        self._parts: SimpleQueue[Part] = SimpleQueue()
        self._threads = 0
        self._dispatch_due = False
        self.hung = False
        for kind, queue in self._policy.queues.items():
            metrics.queue_depth.labels(kind).set_function(lambda queue=queue: queue.count)  # type: ignore[misc]

    async def run(
        self, job: Job, make_work: Callable[[list[Any]], Work[Any]], item: Any
    ) -> tuple[Any, Timing]:
        """The item's result. Cancelling this withdraws the job."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[tuple[Any, Timing]] = loop.create_future()
        job.payload = _Order(make_work, item, answer, time.monotonic())
        with self._lock:
            self._policy.add(job)
        self._dispatch_soon()
        try:
            return await answer
        except BaseException:
            with self._lock:
                self._policy.withdraw(job)
            raise

    def expect_one_fewer(self) -> None:
        with self._lock:
            self._policy.expect_one_fewer()
        self._dispatch_soon()

    def picture_work(self) -> tuple[int, int]:
        """The pixels that are being decoded, and the views that are being encoded."""
        with self._lock:
            return self._policy.running_size("decode"), self._policy.running_size("encode")

    def watch(self, seconds: float, hang_seconds: float) -> None:
        """Time is counted in calls of this, so that a process that was paused does not seem hung."""
        self._dispatch()  # a rest may have ended during a long step
        with self._lock:
            self.hung = self._policy.is_hung(seconds, hang_seconds)
            if not self.hung:
                return
            jobs = [job for part in self._policy.running for job in part.batch.jobs]
            for queue in self._policy.queues.values():
                jobs += queue.batch.jobs if queue.batch else []
                jobs += [job for own in queue.turns.values() for job in own]
        for job in jobs:
            _fail(job, Refused("hung", HUNG))

    def _dispatch_soon(self) -> None:
        """After the other requests that have already arrived."""
        if not self._dispatch_due:
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        with self._lock:
            self._hand_out(self._due_parts())

    def _due_parts(self) -> list[Part]:
        parts = list(iter(lambda: self._policy.next_part(time.monotonic()), None))
        for part in parts:
            if part.index == 0:
                part.batch.payload = _Progress(parts_left=part.batch.workload.parts)
        return parts

    def _hand_out(self, parts: list[Part]) -> None:
        while self._threads < len(self._policy.running):
            self._threads += 1
            Thread(target=self._work, name="worker", daemon=True).start()
        for part in parts:
            self._parts.put(part)

    def _work(self) -> None:
        while True:
            part: Part | None = self._parts.get()
            while part:
                part = self._run_part(part)

    def _run_part(self, part: Part) -> Part | None:
        """Returns this thread's next part, so that its core does not wait for the event loop."""
        batch, progress = part.batch, part.batch.payload
        orders: list[_Order] = [job.payload for job in batch.jobs]
        try:
            with progress.making:
                progress.work = progress.work or orders[0].make_work([order.item for order in orders])
            progress.results[part.index] = progress.work.parts[part.index]()
        except Exception as error:
            progress.error = error
        with self._lock:
            progress.parts_left -= 1
            if progress.parts_left:
                self._policy.end(part, time.monotonic())
                due = self._due_parts()
                self._hand_out(due[1:])
                return due[0] if due else None
        results = []
        try:
            if progress.error is None:
                results = progress.work.finish([result for _, result in sorted(progress.results.items())])
        except Exception as error:
            progress.error = error
        orders[0].answer.get_loop().call_soon_threadsafe(self._finish, part, results)
        return None

    def _finish(self, last: Part, results: list[Any]) -> None:
        batch, now = last.batch, time.monotonic()
        with self._lock:
            self._policy.end(last, now)
        if batch.payload.error is None:
            self._answer(batch, results, now)
        else:
            self._retry(batch, batch.payload.error)
        batch.payload = None  # an error's traceback leads back to the batch
        self._dispatch()
        if self._policy.gather_until > now:
            asyncio.get_running_loop().call_later(self._policy.gather_until - now + 1e-4, self._dispatch)

    def _answer(self, batch: Batch, results: list[Any], now: float) -> None:
        kind, count = batch.workload.kind, len(batch.jobs)
        self._metrics.batch_size[kind].observe(count)
        for job, result in zip(batch.jobs, results, strict=True):
            order: _Order = job.payload
            waited = max(0.0, batch.began - order.queued_at)
            self._metrics.queue_wait[kind].observe(waited)
            if not order.answer.done():
                order.answer.set_result((result, Timing(waited, now - batch.began, count)))

    def _retry(self, batch: Batch, error: Exception) -> None:
        """One job at a time, so that only the episode at fault gets the error."""
        kind = batch.workload.kind
        log("batch_failed", logging.ERROR, error, kind=kind, size=len(batch.jobs))
        for job in batch.jobs:
            if len(batch.jobs) == 1:
                _fail(
                    job, Refused("model_failure", f"The model raised {type(error).__name__} on this {kind}.")
                )
            elif not job.payload.answer.done():
                job.alone = True
                with self._lock:
                    self._policy.add(job)


def _fail(job: Job, refusal: Refused) -> None:
    if not job.payload.answer.done():
        job.payload.answer.set_exception(refusal)
