"""How often a cheaper form of an ensemble decides as the exact one does."""

from collections.abc import Callable, Sequence
from itertools import chain

from vlnse.arrays import Floats
from vlnse.bundle.recording import TOLERANCE, Script, play
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.vote import vote
from vlnse.errors import InputError
from vlnse.files import Record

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
        if self.share < least:
            raise InputError(f"Only {self}, and --min-agreement is {least:g}. {remedy}")


def same_decision(found: Floats, exact: Floats) -> bool:
    """Of two votes, (C + 1,). Where the exact one is a tie, either side of it will do."""
    return bool(exact[found.argmax()] >= exact.max() - TOLERANCE)


def agreement_on_scripts(
    ours: Ensemble,
    exact: Ensemble,
    scripts: Sequence[Script],
    advance: Callable[[int], None] = lambda count: None,
) -> Agreement:
    same = []
    for first in range(0, len(scripts), _TOGETHER):
        group, rule = scripts[first : first + _TOGETHER], exact.spec.vote
        for found, expected in zip(chain(*play(ours, group)), chain(*play(exact, group)), strict=True):
            same.append(same_decision(vote(found, rule), vote(expected, rule)))
        advance(len(group))
    return Agreement(decisions=len(same), same=sum(same), episodes="made-up", provider=ours.provider)
