"""Success along the straight line between two members' weights. A dip means separate basins."""

from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path

from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.members.averaging import average, of_one_run, why_not_averageable
from vlnse.members.member import Member
from vlnse.search.strategy import Metrics


class Point(Record):
    share: float  # of the second member
    metrics: Metrics


class Line(Record):
    members: tuple[int, int]  # places in the ensemble file, from 0
    points: list[Point]


def possible_ends(
    members: Sequence[Member], paths: Sequence[Path], asked: tuple[int, int] | None
) -> list[tuple[int, int]]:
    """The pairs that have a line between them; those of one run, if there are any.

    `asked` counts from 1, as the page does.
    """
    if asked is not None:
        if asked[0] == asked[1] or not all(1 <= number <= len(members) for number in asked):
            raise InputError(f"--between takes two different members' numbers, from 1 to {len(members)}.")
        first, second = asked[0] - 1, asked[1] - 1
        if reason := why_not_averageable(members[first], members[second]):
            raise InputError(f"No line joins {members[first].name} and {members[second].name}: {reason}.")
        return [(first, second)]
    pairs = [
        (first, second)
        for first, second in combinations(range(len(members)), 2)
        if not why_not_averageable(members[first], members[second])
    ]
    related = [
        pair
        for pair in pairs
        if of_one_run([paths[end] for end in pair], [members[end].history for end in pair])
    ]
    return related or pairs


def trace_line(
    members: Sequence[Member],
    metrics: Sequence[Metrics],
    pairs: Sequence[tuple[int, int]],
    points: int,
    evaluate: Callable[[Member], Metrics],
) -> Line:
    """Between the most successful of `pairs`, with `points` between the ends."""
    first, second = max(pairs, key=lambda pair: sum(metrics[place]["sr"] for place in pair))
    shares = [number / (points + 1) for number in range(1, points + 1)]
    ends = [members[first], members[second]]
    between = [Point(share=share, metrics=evaluate(average(ends, [1 - share, share]))) for share in shares]
    return Line(
        members=(first, second),
        points=[Point(share=0, metrics=metrics[first]), *between, Point(share=1, metrics=metrics[second])],
    )
