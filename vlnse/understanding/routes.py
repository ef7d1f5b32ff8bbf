"""Where a described route ends: by its distances if it gives them, and otherwise by what it passes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlnse.base.arrays import Doubles
from vlnse.planning.planner import Planner, Request
from vlnse.planning.routes import Building
from vlnse.understanding.answers import Spot
from vlnse.understanding.grammar import Clause
from vlnse.understanding.layout import Layout, Stop
from vlnse.world.observation import nearest_view
from vlnse.world.simulator import Pose

_SNAP = 0.5  # metres by which a measured move may end in an obstacle's margin
_SAMPLES = 1000  # points of a measured move that are looked up on the floor
_LONGEST = 60.0  # metres of a described route
_MOST_ENDS = 100  # that are weighed, by their last landmark
_LOOK_AHEAD = 2.5  # metres of a way that give its direction
_NEAR, _APART = 2.0, 2.5  # metres within which an end counts as right, and between two that are offered
_STEP = 0.5  # metres between the points of a way that are compared with the words


class Weights(NamedTuple):
    """Log-odds of an end, for each unit of a sign."""

    last_landmark: float = 2.3
    landmarks: float = 1.2
    first_turn: float = 2.0
    turns: float = 1.4
    too_short: float = 1.0
    members: float = 0.3


WEIGHTS = Weights()


class Directions(NamedTuple):
    """Each landmark is (V,): how much less it shows at each waypoint than at its best, in log-odds."""

    first_turn: float | None  # radians anticlockwise, if it begins with a turn or says to go straight
    events: list[float | Doubles]  # the later turns and the landmarks, in order
    last_landmark: Doubles
    support: Doubles | None  # (V,): the chance that the members give each end, if they can plan


def measured(layout: Layout, start: Spot, clauses: Sequence[Clause]) -> list[Stop] | str:
    """The stops of a route of turns and distances, or why it cannot be driven."""
    floor, stops = layout.floor, list[Stop]()
    at, yaw, driven, is_clear = np.array(start[:2]), start.yaw, 0.0, True
    for clause in clauses:
        yaw += clause.turn or 0.0
        if clause.metres:
            way = yaw + clause.sideways
            before, at = at, at + clause.metres * np.array([math.cos(way), math.sin(way)])
            is_clear &= bool(floor.clear[floor.cells(np.linspace(before, at, _SAMPLES))].all())
            driven += clause.metres
            if spot := floor.nearest_reachable(at.item(0), at.item(1), _SNAP):
                stops.append(Stop(layout.nearest(*spot), "[{:.1f}, {:.1f}]".format(*spot), spot, yaw))
    label = "[{:.1f}, {:.1f}]".format(*at)
    if not (end := floor.nearest_reachable(at.item(0), at.item(1), _SNAP)):
        return f"That would end at {label}, where the robot cannot be."
    last = Stop(layout.nearest(*end), label, end, yaw)
    # The way round a sofa is a little longer, and the way round a wall far longer.
    if not is_clear and sum(each.metres for each in layout.goals(start, [last]) or ()) > 1.5 * driven + 3:
        return f"That would end at {label}, behind a wall."
    return [*stops[:-1], last]


def members_support(
    planner: Planner, building: Building, layout: Layout, text: str, start: int, yaw: float
) -> Doubles:
    """(V,): the share of the members' routes that end near each waypoint."""
    view = int(nearest_view(math.pi / 2 - yaw, 0.0))
    pose = Pose(building.graph.index[layout.ids[start]], view)
    support = np.zeros(len(layout.ids))
    for end in planner.plan(Request(planner.ensemble.tokenize(text, truncate=True), building, pose), 5):
        near = layout.gaps(*layout.site.positions[end.viewpoint]) <= _NEAR
        support[near] = np.maximum(support[near], end.support)
    return support


def signs_of_ends(layout: Layout, start: Spot, directions: Directions) -> tuple[list[int], Doubles]:
    """Some waypoints, and the signs (ends, Weights) of the shortest way to each."""
    ways = layout.ways(layout.nearest(*start[:2]), most=_LONGEST)
    ends = sorted(ways.metres, key=lambda each: -directions.last_landmark[each])[:_MOST_ENDS]
    return ends, np.array([_signs(layout, start, ways.to(end), directions) for end in ends])


def likeliest_ends(layout: Layout, ends: list[int], signs: Doubles) -> list[tuple[int, float]]:
    """Up to three, each with the chance that the route ends near it."""
    logits = signs @ WEIGHTS
    left = np.exp(logits - np.logaddexp.reduce(logits))
    gaps = np.linalg.norm(layout.positions[ends, None] - layout.positions[ends], axis=2)
    found, offered = list[tuple[int, float]](), np.ones(len(ends), bool)
    while len(found) < 3 and offered.any():
        # Among neighbours that cover the same ends, the likeliest itself.
        best = int(np.where(offered, (gaps <= _NEAR) @ left + 0.3 * left, -1).argmax())
        found.append((ends[best], float(left[gaps[best] <= _NEAR].sum())))
        left, offered = left * (gaps[best] > _NEAR), offered & (gaps[best] > _APART)
    return found


def _signs(layout: Layout, start: Spot, path: list[int], directions: Directions) -> Weights:
    corners = np.array([complex(*start[:2]), *(complex(*layout.positions[each]) for each in path)])
    if len(path) > 1 and abs(corners[0] - corners[2]) < abs(corners[1] - corners[2]):  # it is past the first
        corners, path = np.delete(corners, 1), path[1:]
    reached = np.cumsum(np.abs(np.diff(corners, prepend=corners[0])))
    along = np.append(np.arange(0, reached[-1], _STEP), reached[-1])
    before, here, after = (
        np.interp(along + shift, reached, corners) for shift in (-_LOOK_AHEAD, 0, _LOOK_AHEAD)
    )
    bends = np.angle((after - here) * np.conj(here - before))

    # The best order-keeping match of the events to points of the way, and the part of it that turns earn.
    best = np.zeros((len(along), 2))
    for event in directions.events:
        if isinstance(event, float):
            fit = np.cos(bends - event) - 1
            best[:, 1] += fit
        else:
            best[:, 0] += np.interp(along, reached[1:], event[path])
        totals = best @ (WEIGHTS.landmarks, WEIGHTS.turns)
        peaks = np.where(totals >= np.maximum.accumulate(totals), np.arange(len(along)), 0)
        best = best[np.maximum.accumulate(peaks)]
    miss = np.angle(after[0] - here[0]) - start.yaw - (directions.first_turn or 0.0)
    return Weights(
        last_landmark=directions.last_landmark[path[-1]],
        landmarks=best[-1, 0],
        first_turn=(math.cos(miss) - 1) * (0.3 if directions.first_turn is None else 1),
        turns=best[-1, 1],
        too_short=min(0.0, reached[-1] - 5),
        members=0.0 if directions.support is None else math.log(directions.support[path[-1]] + 0.02),
    )
