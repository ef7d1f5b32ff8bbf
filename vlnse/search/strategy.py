"""Which ensembles to try, and which is best."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, combinations, zip_longest
from math import comb
from typing import Literal, NamedTuple, TypeAlias

from pydantic import PositiveInt

from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.ensemble.vote import Vote
from vlnse.search.budget import Demand
from vlnse.search.comparison import Lead
from vlnse.search.walking import Team

Metrics: TypeAlias = dict[str, int | float]  # so that the count of episodes stays whole in JSON
Metric: TypeAlias = Literal["sr", "spl", "rgs", "rgspl"]
Rule: TypeAlias = Literal["paper", "steady"]
Evaluate: TypeAlias = Callable[[Sequence[Team], str, bool], list[Metrics]]  # SharedEvaluator.metrics
LeadOf: TypeAlias = Callable[[Team, Team], Lead]  # of the first over the second

MOST_ENSEMBLES = 250_000
_TIE_BREAKERS: dict[Metric, Metric] = {"sr": "spl", "spl": "sr", "rgs": "rgspl", "rgspl": "rgs"}


class Settings(Record):
    beam: PositiveInt = 3
    size: PositiveInt = 4
    min_size: PositiveInt = 1  # smaller ensembles are tried, but not chosen
    exhaustive: bool = False
    metric: Metric = "sr"
    vote: Vote = "sum"
    rule: Rule = "steady"


class Run(NamedTuple):
    """Places among the contenders."""

    snapshots: Team  # in the order of training
    average: int  # of their later half


class Doubt(NamedTuple):
    """The choice that needs no search, against the best that the search found."""

    unsearched: Team
    rival: Team
    lead: Lead


class Chosen(NamedTuple):
    team: Team
    by_size: list[Team]  # `team` among them
    doubt: Doubt | None  # None where the highest metric decided


def ranked(teams: Iterable[Team], tried: Mapping[Team, Metrics], metric: Metric) -> list[Team]:
    """Best first. Ties go to its twin, as SR has SPL, then to fewer members, then to earlier contenders."""
    return sorted(teams, key=lambda team: (*(-tried[team][key] for key in in_turn(metric)), len(team), team))


def in_turn(metric: Metric) -> tuple[Metric, Metric]:
    return metric, _TIE_BREAKERS[metric]


def without_search(runs: Sequence[Run], size: int, tried: Mapping[Team, Metrics], metric: Metric) -> Team:
    """The averages of the best `size` runs, or, with fewer runs, their last snapshots. Empty if too few."""
    runs = sorted(runs, key=lambda run: -tried[(run.average,)][metric])
    if size <= len(runs):
        return tuple(sorted(run.average for run in runs[:size]))
    in_turns = chain.from_iterable(zip_longest(*(reversed(run.snapshots) for run in runs)))
    latest = [place for place in in_turns if place is not None]
    return tuple(sorted(latest[:size])) if size <= len(latest) else ()


def choose(tried: Mapping[Team, Metrics], settings: Settings, runs: Sequence[Run], lead_of: LeadOf) -> Chosen:
    """The best that was tried replaces the no-search choice only with a lead that noise cannot explain.

    That goes for each size, and then for the whole search. Without `runs`, the best always wins.
    """
    best: dict[int, Team] = {}
    for team in ranked(tried, tried, settings.metric):
        best.setdefault(len(team), team)

    def doubt(size: int, rivals: Iterable[Team]) -> Doubt | None:
        """With the best rival that wins, if one does."""
        if not (usual := without_search(runs, size, tried, settings.metric)):
            return None
        doubts = [Doubt(usual, rival, lead_of(rival, usual)) for rival in rivals]
        return next(filter(_rival_wins, doubts), doubts[0])

    def winner(doubt: Doubt | None, otherwise: Team) -> Team:
        if doubt is None:
            return otherwise
        return doubt.rival if _rival_wins(doubt) else doubt.unsearched

    by_size = {size: winner(doubt(size, [team]), team) for size, team in sorted(best.items())}
    allowed = [team for size, team in best.items() if size >= settings.min_size]
    overall = doubt(max(settings.min_size, min(len(runs), settings.size)), allowed)
    team = winner(overall, allowed[0])
    return Chosen(team, list((by_size | {len(team): team}).values()), overall)


def _rival_wins(doubt: Doubt) -> bool:
    """Where the two do just the same in every episode, the cheaper wins."""
    if doubt.lead.noise == 0:
        return len(doubt.rival) < len(doubt.unsearched)
    return doubt.lead.points > doubt.lead.noise


def worth_having(chosen: Chosen, tried: Mapping[Team, Metrics], settings: Settings) -> list[Team]:
    """The choice, and each other size that is allowed and does better than all the cheaper ones."""
    allowed = chosen.by_size[settings.min_size - 1 :]
    return [
        team
        for place, team in enumerate(allowed)
        if team == chosen.team or ranked(allowed[: place + 1], tried, settings.metric)[0] == team
    ]


def demand_of(contenders: int, settings: Settings) -> Demand:
    largest = min(settings.size, contenders)
    if settings.min_size > largest:
        raise InputError(
            f"--min-size is {settings.min_size}, but --size and the contenders allow only {largest}."
        )
    rounds = [comb(contenders, size) for size in range(1, largest + 1)]
    if not settings.exhaustive:
        # The one more is the no-search choice.
        rounds = [min(count, settings.beam * (contenders - less) + 1) for less, count in enumerate(rounds)]
    if sum(rounds) > MOST_ENSEMBLES:
        raise InputError(
            f"This search of {contenders} contenders would try more than {MOST_ENSEMBLES:,} ensembles. Lower "
            f"--size, or {'leave out --exhaustive' if settings.exhaustive else '--beam'}."
        )
    if settings.exhaustive:
        return Demand(sum(rounds), 0, largest)
    return Demand(max(rounds), sum(rounds[:-1]), largest)


def explore(
    contenders: int, settings: Settings, evaluate: Evaluate, runs: Sequence[Run] = ()
) -> dict[Team, Metrics]:
    """Every ensemble tried, in the order of trying. The no-search choice of each size is among them."""
    sizes = range(1, min(settings.size, contenders) + 1)
    if settings.exhaustive:
        teams = [team for size in sizes for team in combinations(range(contenders), size)]
        return dict(zip(teams, evaluate(teams, f"All {len(teams):,} ensembles", True), strict=True))

    tried: dict[Team, Metrics] = {}
    kept: list[Team] = [()]
    for size in sizes:
        grown = {(*sorted([*team, new]),) for team in kept for new in range(contenders) if new not in team}
        if size > 1 and (usual := without_search(runs, size, tried, settings.metric)):
            grown.add(usual)
        teams = sorted(grown)
        label = f"Size {size} of {sizes[-1]}: {len(teams):,} to try"
        tried.update(zip(teams, evaluate(teams, label, size == sizes[-1]), strict=True))
        kept = ranked(teams, tried, settings.metric)[: settings.beam]
    return tried
