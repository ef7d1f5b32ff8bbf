"""What a person's words ask of a robot, in the site that the bundle holds. Yaws are ROS's."""

from __future__ import annotations

from dataclasses import dataclass, field

from vlnse_client import navigator_pb2 as wire
from vlnse_client.episode_id import episode_id_or_new
from vlnse_client.errors import InvalidInput
from vlnse_client.security import is_on


@dataclass(frozen=True)
class Goal:
    x: float
    y: float
    yaw: float
    waypoint: str  # the one that it lies at, or else the nearest
    label: str
    metres: float  # along the graph, from the goal before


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


def encode_question(
    instruction: str,
    x: float,
    y: float,
    yaw: float,
    site: str | None,
    bundle: str | None,
    wait: bool,
    episode_id: str | None,
) -> wire.UnderstandRequest:
    try:
        return wire.UnderstandRequest(
            instruction=instruction,
            x=float(x),
            y=float(y),
            yaw=float(yaw),
            site=site or "",
            bundle=bundle or "",
            wait=is_on("wait", wait),
            episode_id=episode_id_or_new(episode_id),
        )
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"The instruction, site and bundle must be text, and the pose numbers: {error}"
        ) from None


def decode_understanding(message: wire.Understanding, id: str) -> Understanding:
    errands = [
        Errand(
            each.label,
            [Goal(goal.x, goal.y, goal.yaw, goal.waypoint, goal.label, goal.metres) for goal in each.goals],
            each.chance,
            each.photo,
        )
        for each in message.errands
    ]
    return Understanding(message.kind, message.sure, errands, message.why, message.bundle, id)
