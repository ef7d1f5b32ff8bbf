"""Following one instruction: as an errand where the bundle knows the site, or else step by step."""

from __future__ import annotations

import math
from dataclasses import replace
from difflib import get_close_matches

from vlnse_client.answers import Decision, Description
from vlnse_client.client import Client
from vlnse_client.errors import BundleMismatch, InvalidInput, UsageError, VlnseError
from vlnse_client.frames import observation_from_pose
from vlnse_client.observation import Observation
from vlnse_client.robot.errand import run_errand
from vlnse_client.robot.interface import NeedsHelp, Settings
from vlnse_client.robot.site import Site
from vlnse_client.robot.trip import VIEW_ANGLE, Trip
from vlnse_client.robot.words import BareErrand, asks_to_stop, bare_errand

_AT_PLACE = 3.0  # metres from a named place, as success is counted
_REPEATS = 3  # moves that it has made before. One or two can be a wrong turn that it puts right
_LIKELY = 0.5  # whatever the calibration allows, it claims no arrival that is more likely false than true
_LISTED_NAMES = 12


def follow(trip: Trip, client: Client, instruction: str) -> None:
    if asks_to_stop(instruction):
        return trip.stop_as_asked()
    trip.update(state="looking")
    try:
        described = client.describe(trip.settings.server_timeout)
        if not described.site or trip.settings.mode == "steps":
            return _step_by_step(trip, client, instruction, described)
        if described.site != trip.site.checksum:  # a place may have been renamed since the robot started
            trip.site = Site.load(trip.site.folder)
        run_errand(trip, client, instruction)
    except VlnseError as error:
        is_refusal = isinstance(error, (InvalidInput, BundleMismatch, UsageError))
        raise NeedsHelp("refused" if is_refusal else "server", str(error)) from None


def _step_by_step(trip: Trip, client: Client, instruction: str, described: Description) -> None:
    timeout = trip.settings.server_timeout
    errand = bare_errand(instruction, trip.site)
    if errand and not errand.waypoints:  # members that know the word from elsewhere would go somewhere
        raise _not_understood(trip, f"The site has no place called {errand.place!r}.", errand.place)
    if described.members and not described.encoder:
        raise InvalidInput("The server's bundle takes no pictures. Train on features from `vlnse features`.")
    with client.episode(instruction, timeout=timeout) as episode:
        trip.update(episode=episode.id)
        if unknown := episode.unknown_words:
            raise _not_understood(trip, f"It does not know {', '.join(map(repr, unknown))}.", unknown[-1])
        here = _join_graph(trip)
        moves: list[tuple[str, str]] = []
        while True:
            trip.update(state="looking")
            decision = episode.step(_observe(trip, here, described), timeout)
            trip.check_cancelled()
            _check_decision(trip, decision, episode.max_moves, described)
            if decision.candidate:
                moves.append((here, decision.candidate))
                _check_for_loop(trip, moves)
            for number, there in enumerate(decision.path):
                trip.update(state="driving", path=tuple(decision.path[number:]))
                # Facing along the edge, however the planner got there, as the members did in training.
                trip.drive(there, trip.site.bearing(here, there))
                trip.update(visited=(*trip.status.visited, there), path=())
                here = there
            if decision.stop:
                _check_arrival(trip, here, errand)
                return trip.update(state="arrived", message=f"Stopped at {trip.site.label(here)}.")


def _not_understood(trip: Trip, fault: str, word: str) -> NeedsHelp:
    names = sorted(trip.site.all_names())
    for close in get_close_matches(word, [name for name in names if word not in name.split()], 1, 0.75):
        fault += f" Did you mean {close}?"
    more = f" and {len(names) - _LISTED_NAMES} more" * (len(names) > _LISTED_NAMES)
    places = f" The places are {', '.join(names[:_LISTED_NAMES])}{more}." * bool(names)
    return NeedsHelp("not_understood", fault + places)


def _check_arrival(trip: Trip, here: str, errand: BareErrand | None) -> None:
    positions = trip.site.positions
    gap = min(math.dist(positions[here], positions[id]) for id in errand.waypoints) if errand else 0
    if errand and gap > _AT_PLACE:
        label = trip.site.label(here)
        raise NeedsHelp("wrong_place", f"It has stopped at {label}, {gap:.0f} m from {errand.place!r}.")


def _check_for_loop(trip: Trip, moves: list[tuple[str, str]]) -> None:
    """Members can be sure of every move of a circle, so their confidence does not show one."""
    if len(moves) - len(set(moves)) >= _REPEATS:
        here, there = map(trip.site.label, moves[-1])
        raise NeedsHelp("loop", f"It is going round in circles, and would go from {here} to {there} again.")


def _join_graph(trip: Trip) -> str:
    """Drive to the nearest waypoint. The robot keeps its yaw, which "turn left" is counted from."""
    pose, here = trip.place()
    if math.dist(pose[:2], trip.site.positions[here]) > trip.settings.goal_tolerance:
        trip.update(state="driving", path=(here,))
        trip.drive(here, pose.yaw)
    trip.update(visited=(here,), path=())
    return here


def _observe(trip: Trip, here: str, described: Description) -> Observation:
    """Every neighbour is offered, blocked or not. Without the right one, members choose a wrong one."""
    site, pose, picture = trip.site, *trip.look()
    seen = observation_from_pose(
        site.positions[here],  # not the robot's, so that each candidate gets the view that it had in training
        (0.0, 0.0, math.sin(pose.yaw / 2), math.cos(pose.yaw / 2)),
        {there: site.positions[there] for there in site.neighbours[here]},
        picture,
        trip.settings.camera_yaw,
        here,
    )
    if trip.settings.camera == "panorama":
        return seen
    seen = replace(seen, panorama_picture=None, panorama_heading=None)

    def photo(turn: float) -> bytes:
        heading = VIEW_ANGLE * math.floor((seen.heading + turn) / VIEW_ANGLE + 0.5 + 1e-6)
        return trip.look_towards(here, math.pi / 2 - heading)[1]

    if described.needs_panorama:
        return replace(seen, ring=[photo(number * VIEW_ANGLE) for number in range(12)])
    clockwise = sorted(seen.candidates, key=lambda each: each.heading % math.tau)
    pictures = {each.id: photo(each.heading) for each in clockwise}
    return replace(seen, candidates=[replace(each, picture=pictures[each.id]) for each in seen.candidates])


def _least_confidence(settings: Settings, described: Description, stop: bool) -> float:
    if settings.min_confidence is not None:
        return settings.min_confidence
    # On the way, the confidence of many good runs dips, and only a stop can be a false arrival.
    return max(_LIKELY, described.confidence_for(settings.false_arrivals) or 0) if stop else 0.0


def _check_decision(trip: Trip, decision: Decision, max_moves: int, described: Description) -> None:
    confidence = decision.confidence
    trip.update(confidence=confidence)
    if decision.stop_reason == "move_limit":
        raise NeedsHelp("move_limit", f"It has made {max_moves} moves, and has not found the goal.")
    if decision.stop_reason == "no_candidates":
        raise NeedsHelp("no_candidates", "There is no waypoint left to go to.")
    plan = f"go to {trip.site.label(decision.candidate)}" if decision.candidate else "stop"
    least = _least_confidence(trip.settings, described, decision.stop)
    if confidence is not None and confidence < least:
        raise NeedsHelp(
            "low_confidence",
            f"It would {plan}, but its confidence is only {confidence:.0%}. It needs {least:.0%}.",
        )
    # A calibration that saw few failures is confident of everything, so the members' own vote counts too.
    if decision.agreement < trip.settings.min_agreement:
        raise NeedsHelp(
            "low_confidence", f"It would {plan}, but only {decision.agreement:.0%} of members agree."
        )
