"""What a walk earns."""

import math
from collections.abc import Sequence

from vlnse.training.course import Course
from vlnse.world.graph import Graph
from vlnse.world.metrics import SUCCESS_RADIUS, dtw_row


def rewards(
    graph: Graph, path: Sequence[int], course: Course, walk: Sequence[int], stopped: bool, kind: str
) -> list[float]:
    """One for each move of `walk`, and one more if it ended with STOP."""
    remaining = [aim.remaining for aim in course.aims(walk)]
    shaped = kind != "plain"
    fidelity = _ndtw_so_far(graph, path, walk, kind == "ndtw-hops") if shaped else [0.0] * len(walk)
    earned = []
    for step in range(1, len(walk)):
        before, after = remaining[step - 1], remaining[step]
        reward = (1.0 if after < before else -1.0) + fidelity[step] - fidelity[step - 1]
        if shaped and before <= 1 and after > before:
            reward -= 2 * (1 - before)
        earned.append(reward)
    if stopped:
        earned.append(2 + 2 * fidelity[-1] if remaining[-1] < SUCCESS_RADIUS else -2.0)
    return earned


def discounted_returns(earned: Sequence[float], discount: float, last_value: float) -> list[float]:
    """`last_value` stands for all that would have followed."""
    returns = []
    for reward in reversed(earned):
        returns.append(last_value := reward + discount * last_value)
    return returns[::-1]


def _ndtw_so_far(graph: Graph, path: Sequence[int], walk: Sequence[int], in_hops: bool) -> list[float]:
    table = graph.hops if in_hops else graph.distances
    row, values = None, []
    for costs in table.take(walk, axis=0).take(path, axis=1).tolist():
        row = dtw_row(row, costs)
        values.append(math.exp(-row[-1] / (SUCCESS_RADIUS * len(path))))
    return values
