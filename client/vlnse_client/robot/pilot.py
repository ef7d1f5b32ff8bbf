"""Gives the robot one job at a time, in the background, and stops it when the program is told to end.

A signal may interrupt the caller's thread anywhere, and its handler may call `cancel`. So that thread takes
no lock: it only appends to a queue, and looks at how long the queue is.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from vlnse_client.client import Client
from vlnse_client.errors import UsageError
from vlnse_client.robot.errand import run_choice
from vlnse_client.robot.following import follow
from vlnse_client.robot.interface import Cancelled, NeedsHelp, Robot, Settings, Status
from vlnse_client.robot.site import Site
from vlnse_client.robot.survey import survey
from vlnse_client.robot.trip import POLL, Trip, describe_error

_log = logging.getLogger(__name__)
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_pilots: WeakSet[Pilot] = WeakSet()


class _Job(NamedTuple):
    work: Callable[[Trip], None] | None  # None for a cancel
    instruction: str | None = None


class Pilot:
    """A new job replaces the old one. `report` hears of every change of status, on the job's thread."""

    def __init__(
        self,
        robot: Robot,
        site: Site,
        settings: Settings | None = None,
        report: Callable[[Status], None] = lambda _: None,
    ) -> None:
        self._jobs: deque[_Job] = deque()  # the first is running, and is cancelled by any behind it
        self._running: _Job | None = None
        self._turn = threading.Lock()
        self._trip = Trip(robot, site, settings or Settings(), report, lambda: len(self._jobs) > 1)
        _pilots.add(self)

    def follow(self, client: Client, instruction: str) -> None:
        self._add(_Job(lambda trip: follow(trip, client, instruction), instruction))

    def choose(self, number: int) -> None:
        """Answer the robot's question with one of `status.choices`, counted from 1."""
        if (offer := self._trip.offer) is None:
            raise UsageError("The robot is not waiting for a choice.")
        if number not in range(1, len(errands := offer.answer.errands) + 1):
            raise UsageError(f"There is no choice {number!r}. Give a number from 1 to {len(errands)}.")
        self._add(_Job(lambda trip: run_choice(trip, offer, errands[int(number) - 1]), offer.instruction))

    def survey(self, photos: str | os.PathLike[str]) -> None:
        self._add(_Job(lambda trip: survey(trip, Path(photos).expanduser())))

    def cancel(self) -> None:
        """End the job. If the robot could not be stopped before, this tries again."""
        self._add(_Job(None))

    @property
    def site(self) -> Site:
        """It is read again from its folder when the server's bundle is for another version of it."""
        return self._trip.site

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def wait(self, timeout: float | None = None) -> Status:
        """The latest job's status, once it has ended or the time is up.

        If Ctrl-C or another signal ends the wait, the robot is stopped before the exception leaves.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with _signals_as_exits():
            try:
                self._wait_while(lambda: time.monotonic() < deadline)
            except BaseException:
                self.cancel()
                self._wait_while(lambda: self._trip.may_be_moving)
                raise
        latest = next((job for job in reversed(self._jobs.copy()) if job.work), None)
        if latest is None or latest is self._running or self._trip.may_be_moving:
            return self._trip.status
        return Status(instruction=latest.instruction)  # the status is still that of the job before

    def _add(self, job: _Job) -> None:
        self._trip.offer = None
        self._jobs.append(job)
        self._wake()

    def _wake(self) -> None:
        threading.Thread(target=self._work, name="vlnse-pilot", daemon=True).start()

    def _wait_while(self, condition: Callable[[], bool]) -> None:
        while self._jobs and condition():
            time.sleep(POLL)
            if self._jobs and not self._turn.locked():  # `_add` was interrupted
                self._wake()

    def _work(self) -> None:
        with self._turn:
            while self._jobs:
                try:
                    self._run(self._jobs[0])
                finally:
                    self._jobs.popleft()

    def _run(self, job: _Job) -> None:
        trip = self._trip
        trip.offer = None
        if not (job.work or trip.may_be_moving or trip.status.choices):
            return
        if job.work:  # until a stop has worked, the state goes on saying that it has not
            fresh = replace(trip.status, visited=(), episode=None) if trip.may_be_moving else Status()
            trip.status, self._running = replace(fresh, instruction=job.instruction), job
        try:
            if trip.may_be_moving:
                trip.stop()
                trip.status = replace(trip.status, state="idle", reason=None, message="")
            if not job.work:
                raise Cancelled
            trip.check_cancelled()
            job.work(trip)
        except Cancelled as cancelled:
            trip.update(state="cancelled", reason=None, path=(), choices=(), message=str(cancelled))
        except NeedsHelp as error:
            choices = tuple(trip.offer.answer.errands) if trip.offer else ()
            trip.update(state="needs_help", path=(), reason=error.reason, message=str(error), choices=choices)
        except BaseException as error:  # such as a full disk. Somebody must hear why the robot stands still
            _log.exception("The job failed")
            trip.update(state="needs_help", path=(), reason="error", message=describe_error(error))


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """Signals that the program does not handle would end it on the spot, with the robot still driving."""
    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [each for each in _ENDING_SIGNALS if is_main and signal.getsignal(each) == signal.SIG_DFL]
    try:
        for each in unhandled:
            signal.signal(each, lambda number, _: sys.exit(128 + number))
        yield
    finally:
        for each in unhandled:
            signal.signal(each, signal.SIG_DFL)


@atexit.register
def _stop_robots() -> None:
    for pilot in list(_pilots):
        pilot._jobs.append(_Job(None))
        if pilot._trip.may_be_moving:
            pilot._work()  # on this thread, since Python may start no other by now
