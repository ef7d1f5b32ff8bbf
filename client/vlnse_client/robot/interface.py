"""What passes between the loop and a robot. Metres and radians in the map's frame, with ROS's yaw."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from vlnse_client.errands import Errand
from vlnse_client.errors import UsageError
from vlnse_client.pictures import Picture


class Pose(NamedTuple):
    x: float
    y: float
    yaw: float  # anticlockwise from +x
    stamp: float  # when it was measured, by `Robot.now`


class Photo(NamedTuple):
    picture: Picture
    stamp: float  # when it was taken, by `Robot.now`


class Robot(Protocol):
    """The loop calls these from a thread of its own. Only `stop` may take long.

    Any of them may raise, and the robot is then stopped. `NeedsHelp` gives a person the reason in your words.
    """

    def now(self) -> float:
        """Seconds, on the clock that stamps poses and photos."""

    def pose(self) -> Pose | None:
        """The latest, if there has been any."""

    def photo(self) -> Photo | None:
        """The latest, if there has been any."""

    def start_driving(self, x: float, y: float, yaw: float) -> None:
        """Give the planner this goal. It finds its own way, round obstacles too."""

    def arrived(self) -> bool | None:
        """None while it drives, and then whether the planner reached its goal."""

    def stop(self) -> None:
        """Give up the goal, if there is one. Return once the robot stands still, or else raise."""


@dataclass(frozen=True)
class Settings:
    camera: str = "panorama"  # or "forward"
    camera_yaw: float = 0.0  # how far the middle of the picture is to the left of the robot's front
    # For a calibrated bundle. None checks only at the end, against the threshold that the calibration gives
    # for `false_arrivals`. A number is checked at every step instead.
    min_confidence: float | None = None
    min_agreement: float = 0.5  # the share of members that must back a decision
    max_age: float = 2.0  # seconds that a pose may be old, and that a new pose or photo may take to come
    goal_tolerance: float = 0.5  # metres from a waypoint that count as being there
    goal_timeout: float = 120.0  # seconds for one goal, or for each 10 m of a longer one
    server_timeout: float = 10.0  # seconds for one decision
    false_arrivals: float = 0.1  # the share of all instructions that may end `arrived` at a wrong place
    # With a site's bundle, it decides where to go before it moves. "steps" decides at each waypoint instead,
    # from live pictures, as it always does with other bundles.
    mode: str = "auto"

    def __post_init__(self) -> None:
        if self.camera not in ("panorama", "forward"):
            raise UsageError(f"camera is {self.camera!r}. Give panorama, for a 360 camera, or forward.")
        if self.mode not in ("auto", "steps"):
            raise UsageError(f"mode is {self.mode!r}. Give auto or steps.")
        if not abs(self.camera_yaw) <= math.tau:
            raise UsageError(f"camera_yaw is {self.camera_yaw:g}, past 2 pi: is it in degrees? Give radians.")
        for name in ("min_confidence", "min_agreement", "false_arrivals"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise UsageError(f"{name} is {getattr(self, name):g}. Give a number from 0 to 1.")
        for name in ("max_age", "goal_tolerance", "goal_timeout", "server_timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise UsageError(f"{name} is {getattr(self, name):g}. Give a number above 0.")


@dataclass(frozen=True)
class Status:
    # At work: looking, driving or surveying. At rest: idle, arrived, surveyed, cancelled or needs_help.
    state: str = "idle"
    # Why it needs help: unsure, not_understood, low_confidence, loop, wrong_place, move_limit,
    # no_candidates, server, refused, stale_pose, stale_picture, unreachable, off_graph or error. With
    # not_stopped, it may still be moving.
    reason: str | None = None
    message: str = ""  # for a person
    instruction: str | None = None
    episode: str | None = None  # its id in the server's log and recordings
    visited: tuple[str, ...] = ()  # the waypoints reached so far
    path: tuple[str, ...] = ()  # those that it is about to drive through
    confidence: float | None = None  # of the last decision; None for steps that are not calibrated
    understood: str | None = None  # the `Understanding.kind` of the instruction
    why: str = ""  # what it took the instruction to mean, and on what grounds
    choices: tuple[Errand, ...] = ()  # while it is unsure. `Pilot.choose` answers


class NeedsHelp(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Cancelled(Exception):
    pass
