"""Driving and looking, under watch. Every wait here ends on a cancel, and none lasts for ever."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from vlnse_client.pictures import picture_bytes
from vlnse_client.robot.interface import Cancelled, NeedsHelp, Photo, Pose, Robot, Settings, Status
from vlnse_client.robot.site import Site

VIEW_ANGLE = math.pi / 6  # between the views that members are trained on
_YAW_TOLERANCE = 0.45  # radians. Nav2's usual 0.25, and some noise
_POLL = 0.01  # seconds

Stamped = TypeVar("Stamped", Pose, Photo)


class Trip:
    """One job's hold on the robot, with its status."""

    def __init__(
        self, robot: Robot, site: Site, settings: Settings, report: Callable[[Status], None]
    ) -> None:
        self.robot, self.site, self.settings, self._report = robot, site, settings, report
        self.status = Status()
        self.cancelled = threading.Event()

    def update(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        self._report(self.status)

    def check_cancelled(self, seconds: float = 0.0) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled

    def pose(self) -> Pose:
        pose = self._next(self.robot.pose, "pose")
        if not all(map(math.isfinite, pose)):
            raise NeedsHelp("stale_pose", "The pose is not a number. Check the robot's localisation.")
        return pose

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
        goal, label = self.site.positions[waypoint], self.site.label(waypoint)
        self._watch()
        self.robot.start_driving(*goal, math.remainder(yaw, math.tau))
        try:
            deadline = time.monotonic() + self.settings.goal_timeout
            while (arrived := self.robot.arrived()) is None:
                self.check_cancelled(_POLL)
                self._watch()
                if time.monotonic() > deadline:
                    raise NeedsHelp(
                        "unreachable", f"{label} was not reached in {self.settings.goal_timeout:g} s."
                    )
        except BaseException:
            self.robot.stop()
            raise
        if not arrived:
            raise NeedsHelp("unreachable", f"The planner found no way to {label}. Is the way blocked?")
        # A planner may settle for the nearest free spot, which can be on the wrong side of a door.
        if (gap := math.dist(self.pose()[:2], goal)) > self.settings.goal_tolerance:
            raise NeedsHelp(
                "unreachable", f"The planner stopped {gap:.1f} m from {label}. Is the way blocked?"
            )

    def _watch(self) -> None:
        self.check_cancelled()
        pose = self.robot.pose()
        if pose is None or abs(self.robot.now() - pose.stamp) > self.settings.max_age:
            raise self._stale("pose", pose)

    def _next(self, read: Callable[[], Stamped | None], what: str) -> Stamped:
        since, deadline = self.robot.now(), time.monotonic() + self.settings.max_age
        while (
            latest := read()
        ) is None or not since <= latest.stamp <= self.robot.now() + self.settings.max_age:
            if time.monotonic() > deadline:
                raise self._stale(what, latest)
            self.check_cancelled(_POLL)
        return latest

    def _stale(self, what: str, latest: Pose | Photo | None) -> NeedsHelp:
        if latest is None:
            return NeedsHelp(f"stale_{what}", f"No {what} has come. Check that its source is running.")
        age = self.robot.now() - latest.stamp
        return NeedsHelp(
            f"stale_{what}", f"The last {what} is {age:.1f} s old. Check its source, and its clock."
        )
