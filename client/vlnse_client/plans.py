"""Where to go, chosen before the first move, in a building that the bundle holds."""

from __future__ import annotations

from dataclasses import dataclass

from vlnse_client import navigator_pb2 as wire
from vlnse_client.episode_id import episode_id_or_new
from vlnse_client.errors import InvalidInput
from vlnse_client.security import is_on


@dataclass(frozen=True)
class Destination:
    viewpoint: str
    path: list[str]  # the shortest way there, without the start. Empty if it is the start
    metres: float  # of that way
    support: float  # the share of the tried routes' weight that ends within 3 m of it, 0 to 1
    chance: float | None  # that it is within 3 m of the goal; None unless plans are calibrated


@dataclass(frozen=True)
class Plan:
    destinations: list[Destination]  # best first, and at least 3 m apart. Never empty
    bundle: str
    building: str
    truncated: bool  # these three are as an episode's
    unknown_words: list[str]
    unfamiliar: str | None
    id: str  # in the server's log


def encode_plan(
    instruction: str,
    viewpoint: str,
    heading: float,
    building: str | None,
    destinations: int,
    truncate: bool,
    bundle: str | None,
    wait: bool,
    allow_unfamiliar: bool,
    episode_id: str | None,
) -> wire.PlanRequest:
    try:
        if destinations < 1:
            raise InvalidInput(f"destinations must be at least 1, not {destinations}.")
        return wire.PlanRequest(
            instruction=instruction,
            viewpoint=viewpoint,
            heading=float(heading),
            building=building or "",
            destinations=destinations,
            truncate=is_on("truncate", truncate),
            bundle=bundle or "",
            wait=is_on("wait", wait),
            allow_unfamiliar=is_on("allow_unfamiliar", allow_unfamiliar),
            episode_id=episode_id_or_new(episode_id),
        )
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            "The instruction, viewpoint, building and bundle must be text, heading a number, and "
            f"destinations a whole number: {error}"
        ) from None


def decode_plan(message: wire.Planned, id: str) -> Plan:
    destinations = [
        Destination(
            each.viewpoint,
            each.path[:],
            each.metres,
            each.support,
            each.chance if each.HasField("chance") else None,
        )
        for each in message.destinations
    ]
    return Plan(
        destinations,
        message.bundle,
        message.building,
        message.truncated,
        message.unknown_words[:],
        message.unfamiliar or None,
        id,
    )
