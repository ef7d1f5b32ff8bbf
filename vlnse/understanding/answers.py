"""What comes of an instruction. Metres and radians in the map's frame, with ROS's yaw."""

from typing import Literal, NamedTuple

Kind = Literal["stop", "place", "use", "thing", "route", "stops", "nothing"]


class Spot(NamedTuple):
    x: float
    y: float
    yaw: float  # anticlockwise from +x


class Goal(NamedTuple):
    """One goal for the robot's own planner."""

    x: float
    y: float
    yaw: float
    waypoint: str  # the one that it lies at, or else the nearest
    label: str  # for a person
    metres: float  # along the graph, from the goal before


class Errand(NamedTuple):
    """One reading of an instruction."""

    label: str
    goals: list[Goal]  # in order: its stops, and any that keep the planner away from closed places
    chance: float  # that this is what was meant, 0 to 1
    photo: bytes  # a small JPEG from the survey, or empty


class Understanding(NamedTuple):
    kind: Kind
    sure: bool  # whether the robot may set out on the first errand without asking
    errands: list[Errand]  # up to three, best first. None for `stop`, and perhaps none for `nothing`
    why: str  # what was understood, and on what grounds, in a sentence or two
