"""The navigation metrics. Every distance is along the graph."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, TypeAlias

from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph

SUCCESS_RADIUS = 3.0  # metres


class Scores(NamedTuple):
    """Of one episode. `tl` and `ne` are metres; the others lie between 0 and 1."""

    tl: float  # trajectory length
    ne: float  # navigation error
    sr: float  # success
    osr: float  # success at the closest viewpoint visited
    spl: float  # success weighted by path length
    ndtw: float  # normalised dynamic time warping
    sdtw: float  # success weighted by nDTW
    cls: float  # coverage weighted by length score


class ObjectScores(NamedTuple):
    """Of a REVERIE episode. It succeeds on a viewpoint that sees its object, and `ne` is to the nearest."""

    tl: float
    ne: float
    sr: float
    osr: float
    spl: float
    ndtw: float
    sdtw: float
    cls: float
    rgs: float  # remote grounding success: it names the object, wherever it ends, as DUET's scorer has it
    rgspl: float  # that, weighted by path length
    rgs_at_goal: float  # ScaleVLN's scorer also asks for success
    rgspl_at_goal: float


AnyScores: TypeAlias = Scores | ObjectScores

_IN_METRES = ("tl", "ne")
_LABELS = {"ndtw": "nDTW", "sdtw": "SDTW"}


def scores_kind(episode: Episode) -> type[AnyScores]:
    return ObjectScores if episode.seeks_object else Scores


def goals_of(graph: Graph, episode: Episode) -> list[int]:
    """The viewpoints on which a walk must end to succeed."""
    if episode.seeks_object:
        return [graph.index[each] for each in episode.goals]
    near: list[int] = (graph.distances[graph.index[episode.path[-1]]] < SUCCESS_RADIUS).nonzero()[0].tolist()
    return near


def dtw_row(previous_row: Sequence[float] | None, costs: Sequence[float]) -> list[float]:
    """Extend a walk by a viewpoint whose distances to the true path's viewpoints are `costs`.

    Entry j of a row is the DTW between the walk so far and the true path up to j; the last entry is
    the walk's DTW. The walk's first viewpoint has no previous row.
    """
    if previous_row is None:
        return list(accumulate(costs))
    row = []
    best = diagonal = math.inf
    for cost, above in zip(costs, previous_row, strict=True):
        # Comparisons, since min() doubles the time of a search's innermost loop.
        if above < best:
            best = above
        if diagonal < best:
            best = diagonal
        best += cost
        row.append(best)
        diagonal = above
    return row


def score_walk(
    graph: Graph, episode: Episode, walk: Sequence[int], midstop: int | None = None, named: str | None = None
) -> AnyScores:
    """Score the viewpoints that an agent visited, start included. Turns on the spot do not count.

    `midstop` is for R2R-Back: the viewpoint of the agent's first stop, if it stopped twice. `named` is for
    REVERIE: the id of the object that the agent gave as its answer.
    """
    walk = [viewpoint for viewpoint, _ in groupby(walk)]
    path = [graph.index[viewpoint] for viewpoint in episode.path]
    distances = graph.distances
    costs: list[list[float]] = distances.take(walk, axis=0).take(path, axis=1).tolist()  # (walk, path)

    length = sum(map(distances.item, pairwise(walk)), 0.0)
    true_length = sum(map(distances.item, pairwise(path)))
    closest = list(map(min, zip(*costs, strict=True)))
    shortest, error = costs[0][-1], costs[-1][-1]
    if episode.seeks_object:
        goals = goals_of(graph, episode)
        success, oracle = float(walk[-1] in goals), float(not set(goals).isdisjoint(walk))
        shortest, error = true_length, distances[walk[-1]].take(goals).min().item()
    elif episode.midstop is None:
        success, oracle = float(error < SUCCESS_RADIUS), float(closest[-1] < SUCCESS_RADIUS)
    else:
        # As its authors score it (Chen et al. 2021). The goal is the start, so SPL takes the true path.
        near = distances[graph.index[episode.midstop]] <= SUCCESS_RADIUS
        success = float(midstop is not None and near[midstop] and error <= SUCCESS_RADIUS)
        turn = next((step for step, viewpoint in enumerate(walk) if near[viewpoint]), len(walk))
        oracle = float(any(step_costs[-1] <= SUCCESS_RADIUS for step_costs in costs[turn:]))
        shortest = true_length
    directness = shortest / length if length > shortest else 1.0
    spl = success * directness

    row = dtw_row(None, costs[0])
    for step_costs in costs[1:]:
        row = dtw_row(row, step_costs)
    ndtw = math.exp(-row[-1] / (SUCCESS_RADIUS * len(path)))

    coverage = sum([math.exp(-distance / SUCCESS_RADIUS) for distance in closest]) / len(path)
    expected = coverage * true_length
    length_score = 1.0 if expected == length else expected / (expected + abs(expected - length))

    scores = Scores(length, error, success, oracle, spl, ndtw, success * ndtw, coverage * length_score)
    if not episode.seeks_object:
        return scores
    found = float(named == episode.target)
    return ObjectScores(*scores, found, found * directness, found * success, found * spl)


def summarise(scores: Sequence[AnyScores]) -> dict[str, float]:
    """Means over episodes, with rates as percentages. The sums are exact, so order changes nothing."""
    summary: dict[str, float] = {"episodes": len(scores)}
    for key, values in zip(scores[0]._fields, zip(*scores, strict=True), strict=True):
        summary[key] = math.fsum(values) * (1 if key in _IN_METRES else 100) / len(scores)
    return summary


def print_metrics(metrics: Mapping[str, float]) -> None:
    cells = {"episodes": f"{metrics['episodes']:,.0f}"}
    for key in (*Scores._fields, *("rgs", "rgspl") * ("rgs" in metrics)):
        cells[f"{_LABELS.get(key, key.upper())} {'m' if key in _IN_METRES else '%'}"] = f"{metrics[key]:.2f}"
    for line in (cells.keys(), cells.values()):
        print(" ".join(f"{cell:>8}" for cell in line))
    if "rgs" in metrics:
        print(
            "RGS counts the right object wherever the walk ends, as DUET's scorer does. ScaleVLN's also asks "
            f"for success, and gives RGS {metrics['rgs_at_goal']:.2f} and "
            f"RGSPL {metrics['rgspl_at_goal']:.2f}."
        )
