"""Deciding where to go before moving: ask the server what was meant, and drive there or ask a person."""

from __future__ import annotations

import math

from vlnse_client.client import Client
from vlnse_client.errands import Errand
from vlnse_client.robot.interface import NeedsHelp
from vlnse_client.robot.trip import Offer, Trip

_MOVED = 1.0  # metres from where a choice was offered, past which its goals no longer hold


def run_errand(trip: Trip, client: Client, instruction: str) -> None:
    pose, here = trip.place()
    answer = client.understand(
        instruction,
        pose.x,
        pose.y,
        math.remainder(pose.yaw, math.tau),
        site=trip.site.checksum,
        timeout=trip.settings.server_timeout,
    )
    trip.check_cancelled()
    trip.update(episode=answer.id, understood=answer.kind, why=answer.why, visited=(here,))
    if answer.kind == "stop":
        return trip.stop_as_asked()
    if not answer.errands:
        raise NeedsHelp("not_understood", answer.why)
    if answer.sure:
        return _carry_out(trip, answer.errands[0])
    trip.offer = Offer(pose, answer, instruction)
    listed = " ".join(f"{number}: {each.label}." for number, each in enumerate(answer.errands, 1))
    raise NeedsHelp("unsure", f"{answer.why} Choose one, or say it another way. {listed}")


def run_choice(trip: Trip, offer: Offer, errand: Errand) -> None:
    trip.update(
        state="looking", episode=offer.answer.id, understood=offer.answer.kind, why="A person chose it."
    )
    pose, here = trip.place()
    if (gap := math.dist(pose[:2], offer.pose[:2])) > _MOVED:
        raise NeedsHelp(
            "refused", f"The robot has moved {gap:.1f} m since it asked. Give the instruction again."
        )
    trip.update(visited=(here,))
    _carry_out(trip, errand)


def _carry_out(trip: Trip, errand: Errand) -> None:
    for number, goal in enumerate(errand.goals):
        ahead = tuple(each.waypoint for each in errand.goals[number:])
        trip.update(
            state="driving", path=ahead, confidence=errand.chance, message=f"Going to {errand.label}."
        )
        trip.drive_to(goal)
        trip.update(visited=(*trip.status.visited, goal.waypoint), path=ahead[1:])
    trip.update(state="arrived", message=f"Stopped at {errand.goals[-1].label}.")
