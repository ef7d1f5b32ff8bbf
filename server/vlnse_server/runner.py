"""Runs what the scheduler chooses on worker threads, and answers on the event loop."""

import asyncio
import logging
import time
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, NamedTuple

from vlnse.protocol.refusals import Refused
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics
from vlnse_server.scheduler import Batch, BatchPart, Job, Scheduler

HUNG = "The server's runtime is hung."


class Timing(NamedTuple):
    queue_seconds: float
    compute_seconds: float
    batch_size: int


class Runner:
    def __init__(self, cores: int, metrics: Metrics) -> None:
        self._scheduler, self._metrics = Scheduler(cores), metrics
        self._lock = Lock()  # for the scheduler
        self._parts: SimpleQueue[BatchPart] = SimpleQueue()
        self._threads = 0
        self._dispatch_due = False
        self.hung = False
        for kind, queue in self._scheduler.queues.items():
            metrics.queue_depth.labels(kind).set_function(lambda queue=queue: queue.count)  # type: ignore[misc]

    async def run(self, job: Job) -> tuple[Any, Timing]:
        """The result for the job's item. Cancelling this withdraws the job."""
        job.answer, job.queued_at = asyncio.get_running_loop().create_future(), time.monotonic()
        with self._lock:
            self._scheduler.add(job)
        self._dispatch_soon()
        try:
            return await job.answer
        except BaseException:
            with self._lock:
                self._scheduler.withdraw(job)
            raise

    def expect_one_fewer(self) -> None:
        with self._lock:
            self._scheduler.expect_one_fewer()
        self._dispatch_soon()

    def picture_work(self) -> tuple[int, int]:
        """The pixels that are being decoded, and the views that are being encoded."""
        with self._lock:
            return self._scheduler.running_size("decode"), self._scheduler.running_size("encode")

    def watch(self, seconds: float, hang_seconds: float) -> None:
        """Time is counted in calls of this, so that a process that was paused does not seem hung."""
        self._dispatch()  # a rest may have ended during a long step
        with self._lock:
            self.hung = self._scheduler.is_hung(seconds, hang_seconds)
            stuck = self._scheduler.unfinished_jobs() if self.hung else []
        for job in stuck:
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

    def _due_parts(self) -> list[BatchPart]:
        return list(iter(lambda: self._scheduler.next_part(time.monotonic()), None))

    def _hand_out(self, parts: list[BatchPart]) -> None:
        while self._threads < len(self._scheduler.running):
            self._threads += 1
            Thread(target=self._work, name="worker", daemon=True).start()
        for part in parts:
            self._parts.put(part)

    def _work(self) -> None:
        while True:
            part: BatchPart | None = self._parts.get()
            while part:
                part = self._run_part(part)

    def _run_part(self, part: BatchPart) -> BatchPart | None:
        """Returns this thread's next part, so that its core does not wait for the event loop."""
        batch, result = part.batch, None
        try:
            with batch.making:
                batch.work = batch.work or batch.workload.make_work([job.item for job in batch.jobs])
            result = batch.work.parts[part.index]()
        except Exception as error:
            batch.error = error
        with self._lock:
            batch.results[part.index] = result
            if len(batch.results) < batch.workload.parts:
                self._scheduler.end(part, time.monotonic())
                due = self._due_parts()
                self._hand_out(due[1:])
                return due[0] if due else None
        results = []
        try:
            if batch.work and batch.error is None:
                results = batch.work.finish([result for _, result in sorted(batch.results.items())])
        except Exception as error:
            batch.error = error
        batch.jobs[0].answer.get_loop().call_soon_threadsafe(self._finish, part, results)
        return None

    def _finish(self, last: BatchPart, results: list[Any]) -> None:
        batch, now = last.batch, time.monotonic()
        with self._lock:
            self._scheduler.end(last, now)
        if batch.error is None:
            self._answer(batch, results, now)
        else:
            self._retry(batch, batch.error)
        batch.work = batch.error = None  # an error's traceback leads back to the batch
        self._dispatch()
        if self._scheduler.gather_until > now:
            asyncio.get_running_loop().call_later(self._scheduler.gather_until - now + 1e-4, self._dispatch)

    def _answer(self, batch: Batch, results: list[Any], now: float) -> None:
        kind, count = batch.workload.kind, len(batch.jobs)
        self._metrics.batch_size[kind].observe(count)
        for job, result in zip(batch.jobs, results, strict=True):
            waited = max(0.0, batch.began - job.queued_at)
            self._metrics.queue_wait[kind].observe(waited)
            if not job.answer.done():
                job.answer.set_result((result, Timing(waited, now - batch.began, count)))

    def _retry(self, batch: Batch, error: Exception) -> None:
        """One job at a time, so that only the episode at fault gets the error."""
        kind = batch.workload.kind
        log("batch_failed", logging.ERROR, error, kind=kind, size=len(batch.jobs))
        for job in batch.jobs:
            if len(batch.jobs) == 1:
                _fail(
                    job, Refused("model_failure", f"The model raised {type(error).__name__} on this {kind}.")
                )
            elif not job.answer.done():
                job.alone = True
                with self._lock:
                    self._scheduler.add(job)


def _fail(job: Job, refusal: Refused) -> None:
    if not job.answer.done():
        job.answer.set_exception(refusal)
