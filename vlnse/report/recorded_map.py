"""A map of one recorded episode, from nothing but what its observations tell."""

import math
from collections.abc import Sequence
from itertools import pairwise

from vlnse.ensemble.ghost_map import GhostMap
from vlnse.recordings.episodes import RecordedStep
from vlnse.report.episodes import Map
from vlnse_client import navigator_pb2 as wire

SKETCH_METRES = 2.0  # to every candidate, where there are no positions
_FARTHEST = 1e9  # metres. A server does not check positions that its members do not read


class RecordedMap(Map):
    sketch: bool  # whether positions are guessed from headings


class Tracing:
    """Draws each step in turn. Without viewpoints or positions, it must assume that advice was followed."""

    def __init__(self, steps: Sequence[RecordedStep]) -> None:
        seen = [step.seen for step in steps]
        placed = all(_is_placed(own) and all(map(_is_placed, own.candidates)) for own in seen)
        linked = any(b.viewpoint == each.id for a, b in pairwise(seen) for each in a.candidates)
        # Whether an id names one place for the whole episode. Otherwise "door" may be a new one each step.
        self._lasting_ids = all(own.viewpoint for own in seen) and (placed or linked or len(seen) == 1)
        self.map = RecordedMap(viewpoints=[], positions=[], neighbours=[], sketch=not placed)
        self.walk: list[int] = []
        self.numbers: dict[str, int] = {}  # of the places that the latest step may name
        self.strayed = False  # whether the latest step was taken at a known place other than the advised one
        self._advised: list[int] = []

    def add(self, step: RecordedStep) -> None:
        seen, here = step.seen, self._arrive(step.seen)
        x, y, z = self.map.positions[here]
        for each in seen.candidates:
            heading = seen.heading + each.heading
            guess = [x + SKETCH_METRES * math.sin(heading), y + SKETCH_METRES * math.cos(heading), z]
            there = self._place(each.id, guess if self.map.sketch else _position(each))
            self._join(here, there)
        self._advised = [self.numbers[each] for each in step.decision.path]

    def _join(self, here: int, there: int) -> None:
        for one, other in ((here, there), (there, here)):
            if other not in self.map.neighbours[one]:
                self.map.neighbours[one].append(other)

    def _arrive(self, seen: wire.Observation) -> int:
        expected = (self.walk + self._advised)[-1:]
        if not self._lasting_ids:
            self.numbers = {}
        if self.map.sketch and expected and not self._lasting_ids:
            here = expected[0]
        else:
            guess = self.map.positions[expected[0]] if expected else [0.0, 0.0, 0.0]
            here = self._place(seen.viewpoint, guess if self.map.sketch else _position(seen))
        if not self._lasting_ids:
            self.numbers = {}  # a candidate may have the viewpoint's id
        self.strayed = self._lasting_ids and expected not in ([], [here])
        if [here] == expected:
            self.walk += self._advised
        elif [here] != self.walk[-1:]:
            self.walk.append(here)
        return here

    def _place(self, name: str, position: list[float]) -> int:
        if name not in self.numbers:
            self.numbers[name] = len(self.map.viewpoints)
            self.map.viewpoints.append(name)
            self.map.positions.append([round(each, 2) for each in position])
            self.map.neighbours.append([])
        return self.numbers[name]


def _position(placed: wire.Observation | wire.Candidate) -> list[float]:
    return [placed.position.x, placed.position.y, placed.position.z]


def _is_placed(placed: wire.Observation | wire.Candidate) -> bool:
    return placed.HasField("position") and all(abs(each) < _FARTHEST for each in _position(placed))


class GhostTracing(Tracing):
    """For an agent that has no graph. It builds the same map from the steps as the server did."""

    def __init__(self) -> None:
        super().__init__([])
        self._known = GhostMap()

    def add(self, step: RecordedStep) -> None:
        seen, before = step.seen, self._known
        positions = [seen.position, *(each.position for each in seen.candidates)]
        here, *waypoints = ((each.x, each.y, each.z) for each in positions)
        self._known = known = before.after(here, waypoints, seen.attempted)
        node = self._place(step.place, [*here])
        if taken := next((each for each in before.ghosts if each.id == seen.attempted), None):
            self.walk += [self.numbers[str(each)] for each in before.route(taken.front)]
        self.walk.append(node)
        self.strayed = bool(before.nodes) and self._advised != ([self.numbers[taken.id]] if taken else [])
        for one, other in known.edges[len(before.edges) :]:
            self._join(self.numbers[str(one)], self.numbers[str(other)])
        for ghost in known.ghosts:
            if ghost.waypoints:  # it moves a little as they merge, and is drawn where it was last
                self.map.positions[self._place(ghost.id, [])] = [round(each, 2) for each in ghost.position]
                self._join(node, self.numbers[ghost.id])
        self._advised = [self.numbers[step.decision.candidate]] if step.decision.candidate else []
