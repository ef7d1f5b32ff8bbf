"""Driving and looking, under watch. Every wait here ends on a cancel, and none lasts for ever."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from vlnse_client.errands import Goal, Understanding
from vlnse_client.pictures import picture_bytes
from vlnse_client.robot.interface import Cancelled, NeedsHelp, Photo, Pose, Robot, Settings, Status
from vlnse_client.robot.site import Site

VIEW_ANGLE = math.pi / 6  # between the views that members are trained on
_YAW_TOLERANCE = 0.45  # radians. Nav2's usual 0.25, and some noise
_OFF_GRAPH = 3.0  # metres from a waypoint
_TIMED_METRES = 10.0  # of a goal, for which `goal_timeout` is allowed
POLL = 0.01  # seconds
_STOP_TRIES, _STOP_PAUSE = 3, 0.05  # seconds between them

Stamped = TypeVar("Stamped", Pose, Photo)


class Offer(NamedTuple):
    """A question that waits for a person's answer."""

    pose: Pose
    answer: Understanding
    instruction: str


class Trip:
    """The hold on the robot that each job has in its turn, with the status."""

    def __init__(
        self,
        robot: Robot,
        site: Site,
        settings: Settings,
        report: Callable[[Status], None],
        is_cancelled: Callable[[], bool],
    ) -> None:
        self.robot, self.site, self.settings = robot, site, settings
        self._report, self._is_cancelled = report, is_cancelled
        self.status = Status()
        self.offer: Offer | None = None
        self.may_be_moving = False  # from before a goal is handed over until it is known to have ended

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        try:
            self._report(self.status)
        except Exception:  # a listener must not come between the robot and a stop
            logging.getLogger(__name__).exception("The report of a status failed")

    def check_cancelled(self, after_seconds: float = 0.0) -> None:
        if after_seconds and not self._is_cancelled():
            time.sleep(after_seconds)
        if self._is_cancelled():
            raise Cancelled

    def pose(self) -> Pose:
        """One that was measured after this call."""
        return _finite(self._next(self.robot.pose, "pose"))

    def place(self) -> tuple[Pose, str]:
        """The pose, and the waypoint at which the robot would join the graph."""
        pose = self.pose()
        here = self.site.nearest(pose.x, pose.y)
        if (gap := math.dist(pose[:2], self.site.positions[here])) > _OFF_GRAPH:
            raise NeedsHelp(
                "off_graph", f"The robot is {gap:.1f} m from {self.site.label(here)}. Bring it nearer."
            )
        return pose, here

    def look(self) -> tuple[Pose, bytes]:
        """The pose, and a picture that was taken after the robot came to a stand."""
        picture = picture_bytes(self._next(self.robot.photo, "picture").picture)
        return self.pose(), picture

    def look_towards(self, waypoint: str, yaw: float) -> tuple[Pose, bytes]:
        """Turn on the spot until the camera points that way, and look."""
        yaw -= self.settings.camera_yaw
        self.drive(waypoint, yaw)
        pose, picture = self.look()
        if (miss := abs(math.remainder(pose.yaw - yaw, math.tau))) > _YAW_TOLERANCE:
            raise NeedsHelp(
                "unreachable",
                f"A turn at {self.site.label(waypoint)} ended {math.degrees(miss):.0f} degrees off. The "
                "planner must keep to a goal's yaw within 15 degrees.",
            )
        return pose, picture

    def drive(self, waypoint: str, yaw: float) -> None:
        self.drive_to(Goal(*self.site.positions[waypoint], yaw, waypoint, self.site.label(waypoint), 0.0))

    def drive_to(self, goal: Goal) -> None:
        """The only place where the robot moves. However it ends, the robot stands, or `stop` has raised."""
        label, seconds = goal.label, self.settings.goal_timeout * max(1, goal.metres / _TIMED_METRES)
        self._watch()
        state = self.status.state
        if state != "surveying":
            self.update(state="driving")
        try:
            self.may_be_moving = True
            self.check_cancelled()  # after that, so that whoever has cancelled is seen here or sees the flag
            self.robot.start_driving(goal.x, goal.y, math.remainder(goal.yaw, math.tau))
            deadline = time.monotonic() + seconds
            while (arrived := self.robot.arrived()) is None:
                self.check_cancelled(POLL)
                self._watch()
                if time.monotonic() > deadline:
                    raise NeedsHelp("unreachable", f"{label} was not reached in {round(seconds, 2):g} s.")
        except BaseException:
            self.stop()
            raise
        self.may_be_moving = False
        if state == "looking":
            self.update(state=state)
        if not arrived:
            raise NeedsHelp("unreachable", f"The planner found no way to {label}. Is the way blocked?")
        # A planner may settle for the nearest free spot, which can be on the wrong side of a door.
        if (gap := math.dist(self.pose()[:2], (goal.x, goal.y))) > self.settings.goal_tolerance:
            raise NeedsHelp(
                "unreachable", f"The planner stopped {gap:.1f} m from {label}. Is the way blocked?"
            )

    def stop_as_asked(self) -> None:
        self.stop()
        self.update(state="cancelled", understood="stop", message="Stopped, as asked.")

    def stop(self) -> None:
        for tries in range(1, _STOP_TRIES + 1):
            try:
                self.robot.stop()
            except BaseException as error:
                self.may_be_moving = True
                failure = f"The robot could not be stopped, and may be moving. {describe_error(error)}"
                if tries == _STOP_TRIES:
                    raise NeedsHelp("not_stopped", failure) from error
                time.sleep(_STOP_PAUSE)
            else:
                self.may_be_moving = False
                return

    def _watch(self) -> None:
        self.check_cancelled()
        pose = self.robot.pose()
        if pose is None or not abs(self.robot.now() - _finite(pose).stamp) <= self.settings.max_age:
            raise self._stale("pose", pose)

    def _next(self, read: Callable[[], Stamped | None], what: str) -> Stamped:
        since, deadline = self.robot.now(), time.monotonic() + self.settings.max_age
        while (
            latest := read()
        ) is None or not since <= latest.stamp <= self.robot.now() + self.settings.max_age:
            if time.monotonic() > deadline:
                raise self._stale(what, latest)
            self.check_cancelled(POLL)
        return latest

    def _stale(self, what: str, latest: Pose | Photo | None) -> NeedsHelp:
        if latest is None:
            return NeedsHelp(f"stale_{what}", f"No {what} has come. Check that its source is running.")
        age = self.robot.now() - latest.stamp
        return NeedsHelp(
            f"stale_{what}", f"The last {what} is {age:.1f} s old. Check its source, and its clock."
        )


def _finite(pose: Pose) -> Pose:
    if not all(map(math.isfinite, pose)):
        raise NeedsHelp("stale_pose", "The pose is not a number. Check the robot's localisation.")
    return pose


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, NeedsHelp) else f"{type(error).__name__}: {error}"
