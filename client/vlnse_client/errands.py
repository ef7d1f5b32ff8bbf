"""What a person's words ask of a robot, in the site that the bundle holds. Yaws are ROS's."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Goal:
    x: float
    y: float
    yaw: float
    waypoint: str  # the one that it lies at, or else the nearest
    label: str


@dataclass(frozen=True)
class Errand:
    """One reading of an instruction."""

    label: str
    goals: list[Goal]  # in order: its stops, and any that keep the planner away from closed places
    chance: float  # that this is what was meant, 0 to 1
    photo: bytes = field(repr=False)  # a small JPEG from the survey, or empty


@dataclass(frozen=True)
class Understanding:
    kind: str  # stop, place, use, thing, route, stops or nothing
    sure: bool  # whether the robot may set out on the first errand without asking
    errands: list[Errand]  # up to three, best first
    why: str  # for a person
    bundle: str
    id: str  # in the server's log
