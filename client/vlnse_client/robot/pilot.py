"""Gives the robot one job at a time, in the background."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from vlnse_client.client import Client
from vlnse_client.robot.following import follow
from vlnse_client.robot.interface import Cancelled, NeedsHelp, Robot, Settings, Status
from vlnse_client.robot.site import Site
from vlnse_client.robot.survey import survey
from vlnse_client.robot.trip import Trip


class Pilot:
    """A new job replaces the old one. `report` hears of every change of status, on the job's thread."""

    def __init__(
        self,
        robot: Robot,
        site: Site,
        settings: Settings | None = None,
        report: Callable[[Status], None] = lambda _: None,
    ) -> None:
        self._parts = robot, site, settings or Settings(), report
        self._trip = Trip(*self._parts)
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def follow(self, client: Client, instruction: str) -> None:
        self._start(lambda trip: follow(trip, client, instruction))

    def survey(self, photos: str | os.PathLike[str]) -> None:
        self._start(lambda trip: survey(trip, Path(photos).expanduser()))

    def cancel(self) -> None:
        self._trip.cancelled.set()

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self, timeout: float | None = None) -> Status:
        """The latest job's status, once it has ended or the time is up."""
        if self._thread:
            self._thread.join(timeout)
        return self._trip.status

    def _start(self, job: Callable[[Trip], None]) -> None:
        with self._lock:
            self.cancel()
            self._trip = Trip(*self._parts)
            thread = threading.Thread(target=_run, args=(job, self._trip, self._thread), name="vlnse-pilot")
            thread.start()
            self._thread = thread


def _run(job: Callable[[Trip], None], trip: Trip, earlier: threading.Thread | None) -> None:
    if earlier:
        earlier.join()  # it has stopped the robot by then
    try:
        trip.check_cancelled()
        job(trip)
    except Cancelled:
        trip.update(state="cancelled", path=(), message="")
    except NeedsHelp as error:
        trip.update(state="needs_help", path=(), reason=error.reason, message=str(error))
    except Exception as error:  # such as a full disk. Somebody must hear why the robot stands still
        logging.getLogger(__name__).exception("The job failed")
        trip.update(state="needs_help", path=(), reason="error", message=f"{type(error).__name__}: {error}")
