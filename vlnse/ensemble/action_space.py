"""The one rule for a decision: what an agent may choose at a step, where that leads, and when it must stop.

Scores always follow `options`, and end with STOP's.
"""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.ensemble.ghost_map import GhostMap
from vlnse.ensemble.topological_map import TopologicalMap
from vlnse.world.observation import Observation

StopReason = Literal["chosen", "no_candidates", "move_limit"]


class Decision(NamedTuple):
    options: Sequence[str]
    scores: Floats  # (options + 1,)
    choice: int  # among the options; their number on STOP
    path: Sequence[str]  # the places to drive through, ending at the choice; on STOP, any way back
    stop_reason: StopReason | None
    confidence: float | None = None  # that the episode will end in success, if the ensemble is calibrated
    object: str | None = None  # on STOP, the id of the object that it names, if its members name any

    @property
    def stop(self) -> bool:
        return self.stop_reason is not None


class ActionSpace:
    """An agent's options after all that it has seen. Here they are the step's candidates.

    It is immutable, and does not depend on the members: ensembles that walk alike can share it.
    """

    __slots__ = ("before", "options", "seen", "steps")
    chooses_among: ClassVar[str] = "the places next to it"
    # Whether it may end elsewhere than where it stops. It then needs a step at its last place too.
    walks_back: ClassVar[bool] = False

    steps: int  # this one included
    seen: Observation  # at this step
    before: Observation | None  # at the step before
    options: Sequence[str]

    def __init__(self) -> None:
        """As it is before the first step."""
        self.steps, self.before, self.options = 0, None, ()

    def after(self, seen: Observation) -> Self:
        """Raises InputError for an observation that contradicts the earlier ones."""
        following = object.__new__(type(self))
        following.steps, following.before = self.steps + 1, self.seen if self.steps else None
        following.seen, following.options = seen, seen.ids
        return following

    @property
    def nbytes(self) -> int:
        return (self.seen.nbytes if self.steps else 0) + (self.before.nbytes if self.before else 0)

    @property
    def nodes(self) -> int:
        """The length of a Ragged axis of "nodes"."""
        return 1

    def path_to(self, option: int) -> Sequence[str]:
        return (self.options[option],)

    def end_step(self, stop_probabilities: Sequence[float]) -> int:
        """The step, from 0, at whose place the episode should end, given STOP's probability at each."""
        return len(stop_probabilities) - 1

    def way_back(self, stop_probabilities: Sequence[float]) -> Sequence[str]:
        """The path to that place."""
        return ()

    @staticmethod
    def may_move(step: Any, max_moves: Any) -> Any:
        """Whether step number `step` may be answered with a move. Either may be an array."""
        return step <= max_moves

    @classmethod
    def most_steps(cls, max_moves: Any) -> Any:
        """No later step can change the walk."""
        return max_moves + cls.walks_back

    def decide(self, scores: Floats, max_moves: int, stop_probabilities: Sequence[float]) -> Decision:
        options, choice = self.options, int(best_option(scores))
        reason: StopReason
        if not self.may_move(self.steps, max_moves):
            reason = "move_limit"
        elif choice == len(options):
            reason = "chosen" if options else "no_candidates"
        else:
            return Decision(options, scores, choice, self.path_to(choice), None)
        return Decision(options, scores, len(options), self.way_back(stop_probabilities), reason)


class MapActionSpace(ActionSpace):
    """The options are all the unvisited places on the agent's map, however far away."""

    __slots__ = ("known_before", "map", "unvisited")
    chooses_among = "all the unvisited places on its map"
    walks_back = True

    def __init__(self) -> None:
        super().__init__()
        self.map = TopologicalMap()
        self.known_before = 0  # nodes that the map had at the step before
        self.unvisited: list[int] = []  # the options' nodes

    def after(self, seen: Observation) -> Self:
        following = super().after(seen)
        following.map, following.known_before = self.map.after(seen), len(self.map.numbers)
        following.before = None  # the map has all that matters of it
        following.unvisited = (following.map.last_steps == 0).nonzero()[0].tolist()
        following.options = following._ids(following.unvisited)
        return following

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.map.nbytes

    @property
    def nodes(self) -> int:
        return 1 + len(self.map.numbers)

    def path_to(self, option: int) -> Sequence[str]:
        return self._ids(self.map.route(self.map.trail[-1], self.unvisited[option]))

    def end_step(self, stop_probabilities: Sequence[float]) -> int:
        """Where STOP was likeliest; the earliest of equals. A place's last visit counts."""
        last_visits = {node: step for step, node in enumerate(self.map.trail)}
        return max(last_visits.values(), key=stop_probabilities.__getitem__)

    def way_back(self, stop_probabilities: Sequence[float]) -> Sequence[str]:
        trail = self.map.trail
        return self._ids(self.map.route(trail[-1], trail[self.end_step(stop_probabilities)]))

    def _ids(self, nodes: list[int]) -> list[str]:
        ids = list(self.map.numbers)
        return [ids[node] for node in nodes]


class GhostActionSpace(ActionSpace):
    """The options are all the waypoints that the agent has seen and not yet set out for, oldest first."""

    __slots__ = ("map",)
    chooses_among = "the waypoints that it has predicted"
    walks_back = True

    def __init__(self) -> None:
        super().__init__()
        self.map = GhostMap()

    def after(self, seen: Observation) -> Self:
        assert seen.positions is not None
        here, *waypoints = map(tuple, seen.positions.tolist())
        following = super().after(seen)
        following.map, following.before = self.map.after(here, waypoints, seen.attempted), None
        following.options = [ghost.id for ghost in following.map.ghosts]
        return following

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.map.nbytes

    @property
    def nodes(self) -> int:
        return 1 + self.steps + len(self.options)

    def path_to(self, option: int) -> Sequence[str]:
        return [*map(str, self.map.route(self.map.ghosts[option].front)), self.options[option]]

    def end_step(self, stop_probabilities: Sequence[float]) -> int:
        """Where STOP was likeliest; the earliest of equals."""
        return stop_probabilities.index(max(stop_probabilities))

    def way_back(self, stop_probabilities: Sequence[float]) -> Sequence[str]:
        return [*map(str, self.map.route(self.end_step(stop_probabilities)))]


def first_action_space(keeps_map: bool) -> ActionSpace:
    """For a client, which has a server's description and not its members."""
    return MapActionSpace() if keeps_map else ActionSpace()


def best_option(scores: Floats) -> Any:
    """(..., options + 1) to (...,). The first of equals wins, so STOP loses a tie."""
    return scores.argmax(-1)


def best_unvisited(options: Sequence[str], scores: Floats, visited: Collection[str]) -> Sequence[str]:
    """The path, empty for STOP, with which an agent that may not go back overrules a move to a neighbour."""
    choice = int(best_option(np.where([*(option in visited for option in options), False], -np.inf, scores)))
    return options[choice : choice + 1]
