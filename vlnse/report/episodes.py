"""What the episode viewer draws. Viewpoints are numbered as in their building's graph."""

from collections.abc import Sequence

import numpy as np

from vlnse.base.arrays import Bools
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import Record
from vlnse.ensemble.engine import Outcome
from vlnse.evaluation.walks import Evaluation
from vlnse.world.graph import Graph
from vlnse.world.metrics import Scores
from vlnse.world.splits import Split


class Step(Record):
    """The choices are the viewpoint's neighbours, in the order of `Map.neighbours`, then STOP."""

    vote: list[float]
    member_scores: list[list[float]]
    attention: list[float]  # to each word


class Walk(Record):
    viewpoints: list[int]
    success: bool
    error: float


class Shown(Record):
    id: str
    scan: str
    words: list[str]
    path: list[int]
    members: list[Walk]  # each on its own
    ensemble: Walk
    steps: list[Step]  # of the ensemble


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


def step_of(outcome: Outcome) -> Step:
    def rounded(values: np.ndarray) -> np.ndarray:
        return values.astype(float).round(3)

    return Step(
        vote=rounded(outcome.scores).tolist(),
        member_scores=rounded(outcome.member_scores).tolist(),
        attention=rounded(outcome.attention()).tolist(),
    )


def viewer(
    split: Split, steps: dict[int, list[Step]], walked: Sequence[tuple[Evaluation, list[Scores]]]
) -> Viewer:
    """`walked` has each member's walks, and last the ensemble's."""
    episodes = []
    for place in sorted(steps):
        episode = split.episodes[place]
        *members, ensemble = (
            Walk(
                viewpoints=[pose.viewpoint for pose in evaluation.walks[place]],
                success=bool(scores[place].sr),
                error=round(scores[place].ne, 2),
            )
            for evaluation, scores in walked
        )
        path = [split.graphs[episode.scan].index[viewpoint] for viewpoint in episode.path]
        episodes.append(
            Shown(
                id=episode.id,
                scan=episode.scan,
                words=episode.instruction.split(),
                path=path,
                members=members,
                ensemble=ensemble,
                steps=steps[place],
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
