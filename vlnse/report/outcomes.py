"""What the members' and the ensemble's walks have in common, and where they part."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from vlnse.base.arrays import Bools, Ints
from vlnse.base.files import Record
from vlnse.ensemble.engine import Outcome
from vlnse.ensemble.vote import softmax
from vlnse.world.splits import Split


class Differences(Record):
    episodes: list[str]  # on which some members succeed and others fail
    pairs: list[list[int]]  # (M, M): on how many just one of the two succeeds


class Overlap(Record):
    failed: list[bool]  # by member
    episodes: int  # on which exactly those members fail
    ensemble_succeeds: int  # on how many of them


class Building(Record):
    scan: str
    episodes: int
    members: list[int]  # successes
    ensemble: int


class LongNavigations(Record):
    count: int
    failed: int


class Likeness(Record):
    """Of the members' outputs at each step of the ensemble's walks, where all have seen the same."""

    steps: int
    correlation: list[list[float | None]]  # (M, M) of probabilities; None where a member's never vary
    same_choice: list[list[float]]  # (M, M) percent of steps


def differ(members: Bools) -> Bools:
    """`members` is (M, episodes), here and below: who succeeded where."""
    return np.asarray(members.any(0) & ~members.all(0))


def differences(split: Split, members: Bools) -> Differences:
    return Differences(
        episodes=[split.episodes[place].id for place in np.flatnonzero(differ(members))],
        pairs=[(members != own).sum(1).tolist() for own in members],
    )


def overlaps(members: Bools, ensemble: Bools) -> list[Overlap]:
    """The regions of the Venn diagram of failures that are not empty, from fewest failing to most."""
    failed = list(map(tuple, (~members.T).tolist()))
    counts = Counter(failed)
    saved = Counter(each for each, success in zip(failed, ensemble, strict=True) if success)
    return [
        Overlap(failed=list(each), episodes=counts[each], ensemble_succeeds=saved[each])
        for each in sorted(counts, key=lambda each: (sum(each), -counts[each]))
    ]


def buildings(split: Split, members: Bools, ensemble: Bools) -> list[Building]:
    scans = np.array([episode.scan for episode in split.episodes])
    return [
        Building(
            scan=scan,
            episodes=int((here := scans == scan).sum()),
            members=members[:, here].sum(1).tolist(),
            ensemble=int(ensemble[here].sum()),
        )
        for scan in split.scans
    ]


def long_moves(split: Split, max_moves: int) -> int:
    """The paper's 15 on R2R, whose paths take up to 6 moves. Longer paths raise it, up to the limit."""
    return min(max_moves, math.ceil(2.5 * max(len(episode.path) - 1 for episode in split.episodes)))


def long_navigations(moves: Ints, succeeded: Bools, least: int) -> LongNavigations:
    long = moves >= least
    return LongNavigations(count=int(long.sum()), failed=int((long & ~succeeded).sum()))


class LikenessMeter:
    def __init__(self, members: int):
        self._steps = 0
        self._moments = np.zeros((members + 1, members + 1))  # the last row and column belong to a 1
        self._same = np.zeros((members, members))

    def add(self, outcome: Outcome) -> None:
        values = np.ones((len(self._moments), outcome.member_scores.shape[1]))
        values[:-1] = softmax(outcome.member_scores)
        choices = outcome.member_scores.argmax(1)
        self._moments += values @ values.T
        self._same += choices == choices[:, None]
        self._steps += 1

    def result(self) -> Likeness:
        moments = self._moments / self._moments[-1, -1]
        covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
        spread = np.sqrt(covariance.diagonal().clip(0))
        scales: Sequence[Sequence[float]] = np.outer(spread, spread).tolist()
        return Likeness(
            steps=self._steps,
            correlation=[
                [value / scale if scale > 1e-12 else None for value, scale in zip(*rows, strict=True)]
                for rows in zip(covariance.tolist(), scales, strict=True)
            ],
            same_choice=(100 * self._same / self._steps).tolist(),
        )
