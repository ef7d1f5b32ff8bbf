"""How often a cheaper form of an ensemble decides as the exact one does."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import NamedTuple

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.bundle.self_check import TOLERANCE, Script, outcomes_of
from vlnse.ensemble.action_space import best_option
from vlnse.ensemble.engine import Ensemble, Outcome

MIN_AGREEMENT = 0.99
_TOGETHER = 16  # scripts


class Agreement(Record):
    decisions: int
    same: int
    episodes: str  # a split's name, or "made-up"
    provider: str
    success: dict[str, float] = {}  # percent, of "exact" and "exported", where the episodes have goals

    @property
    def share(self) -> float:
        return self.same / self.decisions

    def __str__(self) -> str:
        return f"{self.share:.2%} of {self.decisions:,} decisions on {self.episodes} episodes agree with fp32"

    def require(self, least: float, remedy: str) -> None:
        if not self.share >= least:
            raise InputError(f"Only {self}, and --min-agreement is {least:g}. {remedy}")


class Voted(NamedTuple):
    """One step's decision, without the episode's state."""

    scores: Floats  # (options + 1,)
    named: str | None = None  # the object, on STOP

    @classmethod
    def of(cls, outcome: Outcome) -> "Voted":
        return cls(outcome.scores, outcome.named if outcome.votes_to_stop else None)


def same_decision(found: Voted, exact: Voted) -> bool:
    """Where the exact vote is a tie, either side of it will do. Two that stop must name the same object."""
    choice = best_option(found.scores)
    if choice == best_option(exact.scores):
        return found.named == exact.named
    return bool(exact.scores[choice] >= exact.scores.max() - TOLERANCE)


def agreement_on_scripts(
    ours: Ensemble,
    exact: Ensemble,
    scripts: Sequence[Script],
    advance: Callable[[int], None] = lambda count: None,
) -> Agreement:
    found, expected = list[Voted](), list[Voted]()
    for first in range(0, len(scripts), _TOGETHER):
        group = scripts[first : first + _TOGETHER]
        found += map(Voted.of, chain(*outcomes_of(ours, group)))
        expected += map(Voted.of, chain(*outcomes_of(exact, group)))
        advance(len(group))
    return agreement_of(ours, found, expected)


def agreement_of(ours: Ensemble, found: Sequence[Voted], expected: Sequence[Voted]) -> Agreement:
    """On made-up episodes."""
    same = [same_decision(own, theirs) for own, theirs in zip(found, expected, strict=True)]
    return Agreement(decisions=len(same), same=sum(same), episodes="made-up", provider=ours.provider)
