"""Which ensembles to try, and which is best."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations
from math import comb, sqrt
from typing import Literal, TypeAlias

from pydantic import PositiveInt

from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.ensemble.vote import Vote
from vlnse.search.budget import Demand
from vlnse.search.walking import Team

Metrics: TypeAlias = dict[str, int | float]  # so that the count of episodes stays whole in JSON
Metric: TypeAlias = Literal["sr", "spl"]
Rule: TypeAlias = Literal["paper", "steady"]
Evaluate: TypeAlias = Callable[[Sequence[Team], str, bool], list[Metrics]]  # SharedEvaluator.metrics

MOST_ENSEMBLES = 250_000


class Settings(Record):
    beam: PositiveInt = 3
    size: PositiveInt = 4
    min_size: PositiveInt = 1  # smaller ensembles are tried, but not chosen
    exhaustive: bool = False
    metric: Metric = "sr"
    vote: Vote = "sum"
    rule: Rule = "paper"


def merit(metrics: Metrics, metric: Metric, rule: Rule) -> float:
    """Success is all or nothing. nDTW also tells a near miss from a wrong way, so it is less noisy."""
    return metrics[metric] if rule == "paper" else (metrics[metric] + metrics["ndtw"]) / 2


def noise(metrics: Metrics) -> float:
    """The standard error of a success rate, in points."""
    return sqrt(max(0.0, metrics["sr"] * (100 - metrics["sr"])) / metrics["episodes"])


def ranked(
    teams: Iterable[Team], tried: Mapping[Team, Metrics], metric: Metric, rule: Rule = "paper"
) -> list[Team]:
    """Best first. Ties go to the other of SR and SPL, then to fewer members, then to earlier contenders."""
    other = "spl" if metric == "sr" else "sr"
    return sorted(
        teams, key=lambda team: (-merit(tried[team], metric, rule), -tried[team][other], len(team), team)
    )


def best_by_size(tried: Mapping[Team, Metrics], settings: Settings) -> list[Team]:
    """Gains are measured from the first, so it is the one that the metric alone would pick."""
    best = {1: ranked((team for team in tried if len(team) == 1), tried, settings.metric)[0]}
    for team in ranked(tried, tried, settings.metric, settings.rule):
        best.setdefault(len(team), team)
    return sorted(best.values(), key=len)


def choose(tried: Mapping[Team, Metrics], settings: Settings) -> Team:
    """The steady rule takes the most members that are within the noise of the best."""
    metric, rule = settings.metric, settings.rule
    teams = ranked(best_by_size(tried, settings)[settings.min_size - 1 :], tried, metric, rule)
    least = merit(tried[teams[0]], metric, rule) - (noise(tried[teams[0]]) if rule == "steady" else 0)
    return max([teams[0], *(team for team in teams if merit(tried[team], metric, rule) > least)], key=len)


def demand_of(contenders: int, settings: Settings) -> Demand:
    largest = min(settings.size, contenders)
    if settings.min_size > largest:
        raise InputError(
            f"--min-size is {settings.min_size}, but --size and the contenders allow only {largest}."
        )
    rounds = [comb(contenders, size) for size in range(1, largest + 1)]
    if not settings.exhaustive:
        rounds = [min(count, settings.beam * (contenders - smaller)) for smaller, count in enumerate(rounds)]
    if sum(rounds) > MOST_ENSEMBLES:
        raise InputError(
            f"This search of {contenders} contenders would try more than {MOST_ENSEMBLES:,} ensembles. Lower "
            f"--size, or {'leave out --exhaustive' if settings.exhaustive else '--beam'}."
        )
    if settings.exhaustive:
        return Demand(sum(rounds), 0, largest)
    return Demand(max(rounds), sum(rounds[:-1]), largest)


def explore(contenders: int, settings: Settings, evaluate: Evaluate) -> dict[Team, Metrics]:
    """Every ensemble tried, in the order of trying."""
    sizes = range(1, min(settings.size, contenders) + 1)
    if settings.exhaustive:
        teams = [team for size in sizes for team in combinations(range(contenders), size)]
        return dict(zip(teams, evaluate(teams, f"All {len(teams):,} ensembles", True), strict=True))

    tried: dict[Team, Metrics] = {}
    kept: list[Team] = [()]
    for size in sizes:
        teams = sorted(
            {(*sorted([*team, new]),) for team in kept for new in range(contenders) if new not in team}
        )
        label = f"Size {size} of {sizes[-1]}: {len(teams):,} to try"
        tried.update(zip(teams, evaluate(teams, label, size == sizes[-1]), strict=True))
        kept = ranked(teams, tried, settings.metric, settings.rule)[: settings.beam]
    return tried
