"""A beam search over routes. States are immutable, so routes that begin alike share those steps."""

from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from vlnse.base.errors import InputError
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.engine import Ensemble, EpisodeState, Outcome
from vlnse.world.graph import Graph
from vlnse.world.observation import Observation
from vlnse.world.simulator import Panoramas, Pose, follow, observe

BEAM = 8  # routes that take a step in each round
_MARGIN = 16.0  # a route is given up once its log-probability is this far below the likeliest end's
# Log-probability that a route loses for being longer than the shortest to its end, and for each metre more.
_DETOUR_COST, _METRE_COST = 4.0, 1.0
ROUNDING = 1e-6  # metres by which two equal ways may differ
_LEAST_PROBABILITY = 1e-12


class Building(NamedTuple):
    graph: Graph
    features: Panoramas


class Choice(NamedTuple):
    """What the members thought of one move, or of STOP."""

    log_probability: float  # the vote's
    score: float  # the members' mean, before softmax


class Route(NamedTuple):
    """A way from the start, and a stop at its end."""

    seen: tuple[Observation, ...]  # at each of its viewpoints
    metres: float
    moves: tuple[Choice, ...]
    stop: Choice
    progress: float  # how far through the instruction the members' attention is at its end, 0 to 1


class _Prefix(NamedTuple):
    """A route whose last viewpoint the members have not seen yet."""

    state: EpisodeState
    pose: Pose
    seen: tuple[Observation, ...] = ()
    metres: float = 0.0
    moves: tuple[Choice, ...] = ()
    merit: float = 0.0  # its log-probability, less the cost of its detour


class NotFiniteError(InputError):
    pass


Round: TypeAlias = tuple[list[EpisodeState], list[ActionSpace]]  # the arguments of `Ensemble.step_work`
Exploration: TypeAlias = Generator[Round, Sequence[Outcome], list[Route]]


def explore(state: EpisodeState, building: Building, start: Pose, max_moves: int) -> Exploration:
    """Yields each round's steps, and is sent their outcomes, so its caller decides how they are batched.

    `state` is that of an episode before its first step. Every step gives one route, which stops there.
    """
    graph, features = building
    beam, routes, best_end = [_Prefix(state, start)], list[Route](), -np.inf
    while beam:
        spaces = [each.state.space.after(observe(graph, features, each.pose)) for each in beam]
        outcomes = yield [each.state for each in beam], spaces
        onward: list[_Prefix] = []
        for prefix, space, outcome in zip(beam, spaces, outcomes, strict=True):
            if not outcome.finite:
                raise NotFiniteError(
                    f"The members' scores at viewpoint {space.seen.viewpoint} are not finite. Check the "
                    "features for very large values, and the members for diverged training."
                )
            (*moves, stop), attention = _choices(outcome), outcome.attention()
            progress = float(attention @ np.linspace(0, 1, len(attention)))
            routes.append(Route((*prefix.seen, space.seen), prefix.metres, prefix.moves, stop, progress))
            best_end = max(best_end, prefix.merit + stop.log_probability)
            if space.may_move(space.steps, max_moves):
                onward += _extended(prefix, outcome.state, moves, graph, start)
        best_ways: dict[int, _Prefix] = {}  # one to each viewpoint, so that the beam stays varied
        for each in sorted(onward, key=lambda each: -each.merit):
            best_ways.setdefault(each.pose.viewpoint, each)
        beam = [each for each in best_ways.values() if each.merit > best_end - _MARGIN][:BEAM]
    return routes


def _extended(
    prefix: _Prefix, state: EpisodeState, moves: Sequence[Choice], graph: Graph, start: Pose
) -> Iterator[_Prefix]:
    """By each neighbour that it has not passed. Members that keep a map could jump, but a route cannot."""
    here, shortest, space = prefix.pose.viewpoint, graph.distances[start.viewpoint], state.space
    passed, seen = {each.viewpoint for each in prefix.seen}, (*prefix.seen, space.seen)
    for name in space.seen.ids:
        if name not in passed:
            [pose], move = follow(graph, prefix.pose, [name]), moves[space.options.index(name)]
            leg = graph.distances.item(here, pose.viewpoint)
            metres, taken = prefix.metres + leg, (*prefix.moves, move)
            detour = metres - shortest.item(pose.viewpoint)
            cost = _DETOUR_COST * (detour > ROUNDING) + _METRE_COST * detour
            merit = sum(each.log_probability for each in taken) - cost
            yield _Prefix(state, pose, seen, metres, taken, merit)


def explore_together(ensemble: Ensemble, explorations: Sequence[Exploration]) -> list[list[Route]]:
    """Run them to their ends in this thread. The steps of a round form one batch."""
    waiting = {place: next(each) for place, each in enumerate(explorations)}
    found: list[list[Route]] = [[] for _ in explorations]
    while waiting:
        states, spaces = (
            [each for own in part for each in own] for part in zip(*waiting.values(), strict=True)
        )
        outcomes = iter(ensemble.run(ensemble.step_work(states, spaces)))
        for place, (own, _) in list(waiting.items()):
            try:
                waiting[place] = explorations[place].send([next(outcomes) for _ in own])
            except StopIteration as ended:
                found[place] = ended.value
                del waiting[place]
    return found


def _choices(outcome: Outcome) -> list[Choice]:
    """For each option, and then for STOP."""
    logs = np.log(np.maximum(outcome.probabilities, _LEAST_PROBABILITY)).tolist()
    return list(map(Choice, logs, outcome.member_scores.mean(0).tolist()))
