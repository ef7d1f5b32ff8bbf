"""Continuous batching: whatever waits when a worker comes free is its next batch, with no timer when idle.

Starts and steps each have a lane and a thread. A start costs five to twelve steps, so its threads
have a lower priority: the operating system then runs steps first, and still leaves starts a share.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from vlnse.protocol.refusals import Refused
from vlnse_server.bundles import Served
from vlnse_server.logs import log
from vlnse_server.metrics import Metrics

STEP_BATCH = 32  # episodes
START_BATCH = 320  # tokens. Episodes that start together go on to step together
LINGER = 0.2  # of the last batch's time
SHORTEST_LINGER, LONGEST_LINGER = 0.002, 0.015  # seconds

Item = TypeVar("Item")
Result = TypeVar("Result")


class Timing(NamedTuple):
    queue_seconds: float
    compute_seconds: float
    batch_size: int


@dataclass(slots=True)
class Job(Generic[Item, Result]):
    served: Served
    item: Item
    cost: int
    answer: asyncio.Future[tuple[Result, Timing]]
    queued_at: float = field(default_factory=time.monotonic)


class Lane(Generic[Item, Result]):
    """Only `work` runs on the worker; all else here belongs to the event loop."""

    def __init__(
        self,
        kind: str,
        work: Callable[[Served, list[Item]], list[Result]],
        worker: Executor,
        budget: int,
        metrics: Metrics,
        others_busy: Callable[[], bool] | None = None,
    ) -> None:
        """Only a lane that is given `others_busy` lingers."""
        self.kind, self._work, self._worker, self._budget = kind, work, worker, budget
        self._others_busy = others_busy
        self._urgent: deque[Job[Item, Result]] = deque()
        self._waiting: deque[Job[Item, Result]] = deque()
        self._running: list[Job[Item, Result]] = []
        self._task: asyncio.Task[None] | None = None
        self._last_seconds = 0.0
        self.busy_seconds = 0.0  # on the present batch; the watchdog adds to it
        self._queue_wait = metrics.queue_wait[kind]
        self._batch_size = metrics.batch_size[kind]
        metrics.queue_depth.labels(kind).set_function(lambda: len(self._urgent) + len(self._waiting))

    @property
    def busy(self) -> bool:
        return self._task is not None

    def submit(
        self, served: Served, item: Item, cost: int = 1, urgent: bool = False
    ) -> asyncio.Future[tuple[Result, Timing]]:
        """Cancelling the future withdraws the job."""
        job: Job[Item, Result] = Job(served, item, cost, asyncio.get_running_loop().create_future())
        (self._urgent if urgent else self._waiting).append(job)
        if self._task is None:
            self._task = asyncio.create_task(self._run_until_empty())
        return job.answer

    def fail_all(self, cause: str, message: str) -> None:
        for job in (*self._running, *self._urgent, *self._waiting):
            if not job.answer.done():
                job.answer.set_exception(Refused(cause, message))
        self._urgent.clear()
        self._waiting.clear()

    def _take(self) -> list[Job[Item, Result]]:
        """The oldest job, and as many more of its bundle as the budget allows."""
        batch: list[Job[Item, Result]] = []
        cost = 0
        for queue in (self._urgent, self._waiting):
            skipped = []
            while queue and (not batch or cost + queue[0].cost <= self._budget):
                job = queue.popleft()
                if job.answer.done():
                    continue
                if batch and job.served is not batch[0].served:
                    skipped.append(job)
                else:
                    batch.append(job)
                    cost += job.cost
            queue.extendleft(reversed(skipped))
        return batch

    async def _run_until_empty(self) -> None:
        try:
            await self._linger()
            while batch := self._take():
                self._running, began = batch, time.monotonic()
                await self._run(batch)
                self._last_seconds = time.monotonic() - began
                await self._linger()
        finally:
            self._task, self._running = None, []

    async def _linger(self) -> None:
        """Let a burst of requests finish arriving, if the cores have other work or two groups take turns.

        Every batch reads all the weights. Without this, the first of several clients that were
        answered together would pay for that alone, and they would stay apart from then on.
        """
        seconds = min(LINGER * self._last_seconds, LONGEST_LINGER)
        if seconds < SHORTEST_LINGER or len(self._waiting) >= self._budget or self._others_busy is None:
            return
        if self._others_busy() or (self._running and self._waiting):
            await asyncio.sleep(seconds)

    async def _run(self, batch: list[Job[Item, Result]]) -> None:
        began = time.monotonic()
        try:
            results = await asyncio.get_running_loop().run_in_executor(
                self._worker, self._work, batch[0].served, [job.item for job in batch]
            )
        except Exception as error:
            self.busy_seconds = 0.0
            log("batch_failed", logging.ERROR, error, kind=self.kind, size=len(batch))
            if len(batch) > 1:  # find the episode at fault, so that the others go on
                for job in batch:
                    await self._run([job])
            elif not batch[0].answer.done():
                message = f"The model raised {type(error).__name__} on this {self.kind}."
                batch[0].answer.set_exception(Refused("model_failure", message))
            return
        self.busy_seconds = 0.0
        seconds = time.monotonic() - began
        self._batch_size.observe(len(batch))
        for job, result in zip(batch, results, strict=True):
            self._queue_wait.observe(began - job.queued_at)
            if not job.answer.done():
                job.answer.set_result((result, Timing(began - job.queued_at, seconds, len(batch))))
