"""How often a cheaper form of an ensemble decides as the exact one does."""

from collections.abc import Callable, Sequence
from itertools import chain

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.bundle.self_check import TOLERANCE, Script, play
from vlnse.ensemble.action_space import best_option
from vlnse.ensemble.engine import Ensemble
from vlnse.ensemble.vote import vote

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


def same_decision(found: Floats, exact: Floats) -> bool:
    """Of two votes, (C + 1,). Where the exact one is a tie, either side of it will do."""
    return bool(exact[best_option(found)] >= exact.max() - TOLERANCE)


def agreement_on_scripts(
    ours: Ensemble,
    exact: Ensemble,
    scripts: Sequence[Script],
    advance: Callable[[int], None] = lambda count: None,
) -> Agreement:
    found: list[Floats] = []
    expected: list[Floats] = []
    for first in range(0, len(scripts), _TOGETHER):
        group = scripts[first : first + _TOGETHER]
        found += chain(*play(ours, group))
        expected += chain(*play(exact, group))
        advance(len(group))
    return agreement_of(ours, found, expected)


def agreement_of(ours: Ensemble, found: Sequence[Floats], expected: Sequence[Floats]) -> Agreement:
    """From each step's member scores, (M, C + 1), on made-up episodes."""
    rule = ours.spec.vote
    same = [same_decision(vote(a, rule), vote(b, rule)) for a, b in zip(found, expected, strict=True)]
    return Agreement(decisions=len(same), same=sum(same), episodes="made-up", provider=ours.provider)
