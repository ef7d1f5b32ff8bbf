"""The navigation metrics. Every distance is along the graph."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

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


_IN_METRES = ("tl", "ne")
_LABELS = {"ndtw": "nDTW", "sdtw": "SDTW"}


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


def score_walk(graph: Graph, episode: Episode, walk: Sequence[int], midstop: int | None = None) -> Scores:
    """Score the viewpoints that an agent visited, start included. Turns on the spot do not count.

    `midstop` is for R2R-Back: the viewpoint of the agent's first stop, if it stopped twice.
    """
    walk = [viewpoint for viewpoint, _ in groupby(walk)]
    path = [graph.index[viewpoint] for viewpoint in episode.path]
    distances = graph.distances
    costs: list[list[float]] = distances.take(walk, axis=0).take(path, axis=1).tolist()  # (walk, path)

    length = sum(map(distances.item, pairwise(walk)), 0.0)
    true_length = sum(map(distances.item, pairwise(path)))
    closest = list(map(min, zip(*costs, strict=True)))
    shortest, error = costs[0][-1], costs[-1][-1]
    if episode.midstop is None:
        success, oracle = float(error < SUCCESS_RADIUS), float(closest[-1] < SUCCESS_RADIUS)
    else:
        # As its authors score it (Chen et al. 2021). The goal is the start, so SPL takes the true path.
        near = distances[graph.index[episode.midstop]] <= SUCCESS_RADIUS
        success = float(midstop is not None and near[midstop] and error <= SUCCESS_RADIUS)
        turn = next((step for step, viewpoint in enumerate(walk) if near[viewpoint]), len(walk))
        oracle = float(any(step_costs[-1] <= SUCCESS_RADIUS for step_costs in costs[turn:]))
        shortest = true_length
    spl = success * (shortest / length if length > shortest else 1.0)

    row = dtw_row(None, costs[0])
    for step_costs in costs[1:]:
        row = dtw_row(row, step_costs)
    ndtw = math.exp(-row[-1] / (SUCCESS_RADIUS * len(path)))

    coverage = sum([math.exp(-distance / SUCCESS_RADIUS) for distance in closest]) / len(path)
    expected = coverage * true_length
    length_score = 1.0 if expected == length else expected / (expected + abs(expected - length))

    return Scores(length, error, success, oracle, spl, ndtw, success * ndtw, coverage * length_score)


def summarise(scores: Sequence[Scores]) -> dict[str, float]:
    """Means over episodes, with rates as percentages. The sums are exact, so order changes nothing."""
    summary: dict[str, float] = {"episodes": len(scores)}
    for key, values in zip(Scores._fields, zip(*scores, strict=True), strict=True):
        summary[key] = math.fsum(values) * (1 if key in _IN_METRES else 100) / len(scores)
    return summary


def print_metrics(metrics: Mapping[str, float]) -> None:
    cells = {"episodes": f"{metrics['episodes']:,.0f}"}
    for key in Scores._fields:
        cells[f"{_LABELS.get(key, key.upper())} {'m' if key in _IN_METRES else '%'}"] = f"{metrics[key]:.2f}"
    for line in (cells.keys(), cells.values()):
        print(" ".join(f"{cell:>8}" for cell in line))
