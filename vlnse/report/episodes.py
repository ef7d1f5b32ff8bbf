"""What the episode viewer draws. Viewpoints are numbered as in their building's graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vlnse.base.arrays import Bools
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import Record
from vlnse.ensemble.action_space import Decision
from vlnse.ensemble.engine import Outcome
from vlnse.report.walked import Walked
from vlnse.world.graph import Graph
from vlnse.world.metrics import goals_of
from vlnse.world.objects import OBJECT_SCORES
from vlnse.world.splits import Split


# Fields with defaults are those that older reports lack.
class Step(Record):
    """Scores follow `options`, and end with STOP's."""

    vote: list[float]
    member_scores: list[list[float]]
    attention: list[float]  # to each word
    at: int | None = None  # where in the walk's viewpoints it was taken. In version 1, the step's own number
    options: list[int] | None = None  # in version 1, the viewpoint's `Map.neighbours`
    path: list[int] | None = None  # the way to the choice; on STOP, any way back
    stop_reason: str | None = None
    confidence: float | None = None
    objects: dict[str, float] = {}  # the summed scores of those in view, by id
    named: str | None = None  # the object, on STOP


class Walk(Record):
    viewpoints: list[int]
    success: bool
    error: float
    moves: int | None = None  # a DUET's move may pass several viewpoints, and its walk back is no move
    named: str | None = None


class Shown(Record):
    id: str
    scan: str
    words: list[str]
    path: list[int]
    members: list[Walk]  # each on its own
    ensemble: Walk
    steps: list[Step]  # of the ensemble
    near_goal: list[int] = []  # where a walk must end to succeed
    target: str | None = None  # on REVERIE, the object to name


class Map(Record):
    viewpoints: list[str]
    positions: list[list[float]]
    neighbours: list[list[int]]


class Viewer(Record):
    episodes: list[Shown]
    maps: dict[str, Map]


def places_of(split: Split, ids: Sequence[str]) -> set[int]:
    places = {episode.id: place for place, episode in enumerate(split.episodes)}
    if unknown := set(ids) - places.keys():
        raise InputError(
            f"{split.name} has no episode {some_of(unknown)}. Its ids look like {split.episodes[0].id}."
        )
    return {places[each] for each in ids}


def sample(differ: Bools, count: int) -> set[int]:
    """Half from the episodes on which members' outcomes differ, as far as those go; the rest from any."""
    order = np.random.default_rng(0).permutation(len(differ))
    differing = order[differ[order]][: count // 2]
    return set(list(dict.fromkeys([*differing.tolist(), *order.tolist()]))[:count])


def rounded(values: ArrayLike) -> Any:
    return np.asarray(values, float).round(3).tolist()


def step_of(outcome: Outcome, decision: Decision, graph: Graph, earlier: Sequence[Step]) -> Step:
    objects = outcome.outputs.get(OBJECT_SCORES)
    return Step(
        vote=rounded(outcome.scores),
        member_scores=rounded(outcome.member_scores),
        attention=rounded(outcome.attention()),
        at=sum(len(step.path or ()) for step in earlier),
        options=[graph.index[each] for each in decision.options],
        path=[graph.index[each] for each in decision.path],
        stop_reason=decision.stop_reason,
        confidence=decision.confidence,
        objects=dict(zip(objects.ids, rounded(objects.values), strict=True)) if objects else {},
        named=decision.object,
    )


def viewer(split: Split, steps: dict[int, list[Step]], walked: Sequence[Walked]) -> Viewer:
    """`walked` has each member's walks, and last the ensemble's."""
    episodes = []
    for place in sorted(steps):
        episode = split.episodes[place]
        *members, ensemble = (
            Walk(
                viewpoints=[pose.viewpoint for pose in each.evaluation.walks[place]],
                success=bool(each.succeeded[place]),
                error=round(each.scores[place].ne, 2),
                moves=each.moves.item(place),
                named=each.evaluation.named[place],
            )
            for each in walked
        )
        graph = split.graphs[episode.scan]
        path = [graph.index[viewpoint] for viewpoint in episode.path]
        # The move limit may end a walk on a move, whose own confidence counted on more to come.
        last = steps[place][-1].model_copy(update={"confidence": walked[-1].evaluation.confidences[place]})
        episodes.append(
            Shown(
                id=episode.id,
                scan=episode.scan,
                words=episode.instruction.split(),
                path=path,
                members=members,
                ensemble=ensemble,
                steps=[*steps[place][:-1], last],
                near_goal=goals_of(graph, episode),
                target=episode.target,
            )
        )
    scans = sorted({episode.scan for episode in episodes})
    return Viewer(episodes=episodes, maps={scan: _map(split.graphs[scan]) for scan in scans})


def _map(graph: Graph) -> Map:
    return Map(
        viewpoints=graph.viewpoints,
        positions=graph.positions.round(2).tolist(),
        neighbours=[each.viewpoints.tolist() for each in graph.neighbours],
    )
