"""Starts the workers, passes signals on to them, replaces any that dies, and serves their metrics."""

import logging
import os
import signal
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from threading import Lock

from prometheus_client import CollectorRegistry, Metric, ProcessCollector

from vlnse.base.errors import InputError
from vlnse.base.machine import usable_cores
from vlnse.protocol.limits import Limits
from vlnse.runtimes.shared_weights import remove_unused, weights_folder
from vlnse_server.logs import log
from vlnse_server.metrics import serve_http, worker_restarts
from vlnse_server.ports import Ports, address_of, claim
from vlnse_server.workers import totals
from vlnse_server.workers.process import Worker
from vlnse_server.workers.reloads import Reloads
from vlnse_server.workers.rooms import NO_ROOM, Rooms
from vlnse_server.workers.shares import Share, divide

TICK_SECONDS = 0.1
SCRAPE_SECONDS = 1.0  # for the workers to answer. One that is later counts with its last answer
RETRY_SECONDS = 5.0  # before another try, if a replacement could not start
SILENT_SECONDS = 5.0  # on top of --hang-seconds, before a worker that says nothing is replaced
EXIT_SECONDS = 4.0  # for a worker to end once its drain is over


def supervise(
    count: int, gpus: list[str], shares_weights: bool, ports: Ports, limits: Limits, reload: bool
) -> None:
    with ExitStack() as stack:
        weights = stack.enter_context(weights_folder()) if shares_weights else None
        supervisor = Supervisor(
            divide(count, usable_cores(), sorted(os.sched_getaffinity(0)), gpus, weights), limits, reload
        )
        stack.callback(supervisor.kill)
        if supervisor.wait_for("bundle"):
            port, lock = claim(ports)
            stack.enter_context(lock)
            supervisor.serve(ports, port, weights)


class Supervisor:
    def __init__(self, shares: list[Share], limits: Limits, reload: bool) -> None:
        self._limits, self._signals = limits, deque[int]([signal.SIGHUP] if reload else [])
        for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, _: self._signals.append(number))
        self._own = CollectorRegistry()
        ProcessCollector(registry=self._own)
        self._restarts = worker_restarts(self._own)
        self._gone: totals.Snapshot = []  # what those had counted
        self._changing = Lock()  # so that a scrape counts a worker once, as there or as gone
        self._rooms, self._reloads = Rooms.create(len(shares)), Reloads()
        self._workers = [Worker(replace(share, rooms=self._rooms.descriptor)) for share in shares]
        self._due: list[tuple[float, Share]] = []  # when to start each replacement
        self._stop_at: float | None = None  # once it drains

    def wait_for(self, key: str) -> bool:
        """Until that is set in every worker's status. False if it is told to stop meanwhile."""
        while not all(each.status.get(key) for each in self._workers):
            if failed := next((each for each in self._workers if each.has_gone), None):
                raise _could_not_start(failed)
            if set(self._signals.copy()) - {signal.SIGHUP}:
                return False
            time.sleep(TICK_SECONDS)
        return True

    def serve(self, ports: Ports, port: int, weights: Path | None) -> None:
        metrics = None
        if ports.metrics_port is not None:
            registry = CollectorRegistry()
            registry.register(self)
            http = serve_http(ports.metrics_host, ports.metrics_port, registry, self._is_ready)
            metrics = address_of(ports.metrics_host, http.server_port)
        for each in self._workers:
            each.tell("listen", port=port)
            each.has_port = True
        if not self.wait_for("ready"):
            return
        described = self._workers[0].status["described"]
        log(
            "ready",
            address=address_of(ports.host, port),
            metrics=metrics,
            **described,
            workers=len(self._workers),
        )
        while self._workers or (self._due and self._stop_at is None):
            while self._signals:
                self._obey(self._signals.popleft())
            if self._stop_at is None:
                self._reloads.advance(self._workers)
            for each in self._workers.copy():
                self._watch(each, port)
            self._start_replacements()
            if weights:
                remove_unused(weights)
            time.sleep(TICK_SECONDS)

    def kill(self) -> None:
        for each in self._workers:
            each.process.kill()
            each.process.wait()

    def collect(self) -> Iterable[Metric]:
        deadline, asked = time.monotonic() + SCRAPE_SECONDS, self._workers.copy()
        for each in asked:
            each.ask_for_metrics()
        for each in asked:
            each.has_answered.wait(deadline - time.monotonic())
        with self._changing:
            snapshots = [totals.snapshot(self._own), self._gone, *(each.metrics for each in self._workers)]
        return totals.as_metrics(totals.total(snapshots))

    def _is_ready(self) -> bool:
        return self._stop_at is None and any(each.ready for each in self._workers.copy())

    def _obey(self, number: int) -> None:
        """As in a single server, a second signal to stop ends the wait."""
        if number == signal.SIGHUP:
            self._reloads.is_wanted = True
            return
        do, seconds = ("drain", self._limits.drain_seconds) if self._stop_at is None else ("stop", 0.0)
        self._stop_at = time.monotonic() + seconds + EXIT_SECONDS
        for each in self._workers:
            each.tell(do)

    def _watch(self, worker: Worker, port: int) -> None:
        worker.silent_seconds += TICK_SECONDS  # in ticks, so that a paused container does not seem hung
        if worker.has_gone:
            self._retire(worker)
        elif self._stop_at is not None:
            if not worker.has_port or time.monotonic() > self._stop_at:
                worker.process.kill()
        elif worker.has_port:
            worker.has_served |= worker.ready
            # The kernel would go on giving it a share of the new connections.
            is_silent = worker.silent_seconds > self._limits.hang_seconds + SILENT_SECONDS
            if is_silent or worker.status["hung"] or worker.status["sick"]:
                worker.error = "It failed its self-check." if worker.status["sick"] else "It hung."
                worker.process.kill()
        elif self._reloads.may_listen(worker, self._workers):
            worker.tell("listen", port=port)
            worker.has_port = True

    def _retire(self, worker: Worker) -> None:
        self._rooms.publish(worker.share.index, NO_ROOM)
        with self._changing:
            self._workers.remove(worker)
            self._gone = totals.total([self._gone, totals.lasting(worker.metrics)])
        if self._stop_at is not None:
            return
        if not (worker.has_served or worker.is_leaving or self._workers):
            raise _could_not_start(worker)
        self._restarts.inc()
        status = worker.process.returncode
        log("worker_lost", logging.ERROR, worker=worker.share.index, status=status, reason=worker.error)
        self._due.append((time.monotonic() + (0 if worker.has_served else RETRY_SECONDS), worker.share))

    def _start_replacements(self) -> None:
        for due, share in self._due.copy():
            if self._stop_at is None and time.monotonic() >= due:
                self._due.remove((due, share))
                self._workers.append(Worker(share))


def _could_not_start(worker: Worker) -> InputError:
    status = worker.process.returncode
    hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
    return InputError(
        worker.error or f"Worker {worker.share.index} ended with status {status} as it started.{hint}"
    )
