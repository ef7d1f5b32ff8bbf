"""An ensemble, and perhaps a speaker, that choose where to go before the agent moves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlnse.ensemble.engine import Ensemble, EpisodeState
from vlnse.ensemble.instruction import Instruction
from vlnse.planning.ranking import UNFITTED, Ends, PlanCalibration, Ranking, ends_of, pick
from vlnse.planning.routes import Building, Exploration, Route, explore, explore_together
from vlnse.planning.speaker import RouteSpeaker
from vlnse.world.simulator import Pose

DESTINATIONS = 3  # in a plan, unless its caller says otherwise


class Destination(NamedTuple):
    viewpoint: str
    path: list[str]  # the shortest way there, without the start. Empty if it is the start
    metres: float  # of that way
    support: float  # the share of the tried routes' weight that ends near it, 0 to 1
    chance: float | None  # that it is near the goal, if the planner is calibrated


class Request(NamedTuple):
    instruction: Instruction
    building: Building
    start: Pose


@dataclass(frozen=True)
class Planner:
    """A caller with a scheduler of its own drives `explore`, and then calls `ends` and `destinations`."""

    ensemble: Ensemble
    speaker: RouteSpeaker | None = None
    calibration: PlanCalibration | None = None

    @property
    def ranking(self) -> Ranking:
        if self.calibration is None:
            return UNFITTED
        return (self.calibration.with_speaker or UNFITTED) if self.speaker else self.calibration.members

    def plan(self, request: Request, count: int = DESTINATIONS) -> list[Destination]:
        [ends] = self.try_routes([request])
        return self.destinations(request, ends, count)

    def try_routes(self, requests: Sequence[Request]) -> list[Ends]:
        states = self.ensemble.start([request.instruction for request in requests])
        found = explore_together(self.ensemble, list(map(self.explore, requests, states)))
        return list(map(self.ends, requests, found))

    def explore(self, request: Request, state: EpisodeState) -> Exploration:
        return explore(state, request.building, request.start, self.ensemble.spec.max_moves)

    def ends(self, request: Request, routes: Sequence[Route]) -> Ends:
        """This runs the speaker."""
        instruction, seen = request.instruction, [route.seen for route in routes]
        spoken = self.speaker.log_probabilities(instruction.text, seen) if self.speaker else None
        return ends_of(routes, request.building.graph, len(instruction.words), spoken)

    def destinations(self, request: Request, ends: Ends, count: int = DESTINATIONS) -> list[Destination]:
        """At least one, best first."""
        graph, start = request.building.graph, request.start.viewpoint
        picks, found = pick(ends, self.ranking.weights, count), []
        for each, chance in zip(picks, self.ranking.chances(picks), strict=True):
            end = ends.viewpoints.item(each.route)
            path = [graph.viewpoints[place] for place in graph.shortest_path(start, end) or ()][1:]
            found.append(
                Destination(
                    graph.viewpoints[end], path, graph.distances.item(start, end), each.support, chance
                )
            )
        return found
