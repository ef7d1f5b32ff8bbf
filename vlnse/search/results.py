"""What a search writes: the provenance in the ensemble file, and the table of all that it tried."""

from collections.abc import Callable, Mapping, Sequence
from math import comb
from pathlib import Path

from vlnse.base.files import Record, check_version, parse, read_json
from vlnse.members.ensemble_file import EnsembleFile, MemberEntry
from vlnse.members.snapshot import SUFFIX
from vlnse.search.comparison import Interval, Lead
from vlnse.search.strategy import Metrics, Rule, Settings, ranked
from vlnse.search.walking import Team

# 2 added the rule and the average. 3 added averages as contenders, the verdict and each size's file.
# In 2, the steady rule ranked by SR and nDTW, and took the most members within the noise.
VERSION = 3


class StoredSettings(Settings):
    rule: Rule = "paper"  # version 1 had no other


class Side(Record):
    """An ensemble and the best snapshot, on one split."""

    split: str
    digest: str
    buildings: list[str]
    ensemble: Metrics
    single: Metrics
    gain: dict[str, Interval]
    truncated: int  # instructions that were cut for the ensemble
    held_out: bool
    caveat: str | None  # why it is not


class Work(Record):
    """Member-encodes and member-steps on the selection side."""

    ensembles: int
    encodes: int
    steps: int
    resumed_steps: int  # of those, the ones that an interrupted search had saved
    seconds: float


class Averaged(Record):
    """One model with the mean of the chosen members' weights, on the split that is reported last."""

    split: str
    metrics: Metrics
    gain: dict[str, Interval]  # over the ensemble
    as_good: bool  # it is behind the ensemble by less than the noise, or ahead


class Verdict(Record):
    """The no-search choice against the best that the search found, on the selection side."""

    unsearched: list[str]  # names of members
    rival: list[str]
    lead: Lead  # of the rival
    kept: bool  # the no-search choice is the one to serve


class Provenance(Record):
    version: int = VERSION
    vlnse: str
    settings: StoredSettings
    features_digest: str
    candidates: int
    names: list[str]  # of the members
    digests: list[str | None]  # of their files, to tell whether somebody has edited the list since
    single: MemberEntry  # the best snapshot alone, on the selection side; relative to the ensemble file
    single_name: str
    selection: Side
    holdout: Side | None
    verdict: Verdict | None = None  # None where the highest metric decided
    average: Averaged | None = None  # only under the paper's rule, where no average is a contender
    work: Work
    table: str  # the name of a file beside this one
    table_key: str


class Contender(Record):
    name: str
    entry: MemberEntry | None  # relative to the table; None for an average that was not kept
    arch: str
    period: int | None
    average_of: Team = ()  # the contenders that the search averaged into this one


class Tried(Record):
    members: Team  # places among the contenders
    metrics: Metrics


class BestOfSize(Tried):
    """What the rule takes among the ensembles of one size."""

    gain: dict[str, Interval]  # over the best snapshot
    holdout_metrics: Metrics | None
    holdout_gain: dict[str, Interval] | None
    weights: int | None = None  # of all its members
    file: str | None = None  # its ensemble file, beside the table, if it is worth having


class BestOfPeriods(Tried):
    periods: int  # in the longest run, once neighbours are merged
    candidates: list[int]  # each merged period's best snapshot
    tried: int  # ensembles of only those contenders
    possible: int
    gain: dict[str, Interval]


class Table(Record):
    version: int = VERSION
    key: str  # of the members, features, episodes and settings
    split: str
    holdout_split: str | None
    settings: StoredSettings
    candidates: list[Contender]
    by_size: list[BestOfSize]
    by_periods: list[BestOfPeriods]
    ensembles: list[Tried]  # in the order of trying


def provenance_of(file: EnsembleFile, source: Path) -> Provenance | None:
    """None unless a search chose just these members."""
    if (value := file.provenance.get("search")) is None:
        return None
    check_version(value, VERSION, source)
    found = parse(Provenance, value, f"{source}, provenance")
    return found if file.choice else None


def table_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.search.json")


def size_path(out: Path, size: int | str) -> Path:
    return out.with_name(f"{out.stem}.size-{size}.json")


def average_path(out: Path, digest: str) -> Path:
    """Named by its content, so that a later search never changes a member of an earlier one's file."""
    return out.with_name(f"{out.stem}.mean-{digest[:8]}{SUFFIX}")


def read_table(path: Path) -> Table:
    value = read_json(path)
    check_version(value, VERSION, path)
    return parse(Table, value, path)


def by_periods(
    candidates: Sequence[Contender],
    tried: Mapping[Team, Metrics],
    settings: Settings,
    gain: Callable[[Team], dict[str, Interval]],
) -> list[BestOfPeriods]:
    """The best of the ensembles tried, had each run kept one snapshot for every 1, 2, 3... of its periods."""
    periods = {place: each.period or 0 for place, each in enumerate(candidates) if not each.average_of}
    if not all(periods.values()):
        return []
    folders = [each.entry and Path(each.entry.path).parent for each in candidates]
    singles, last = ranked([(place,) for place in periods], tried, settings.metric), max(periods.values())
    rows: dict[int, BestOfPeriods] = {}
    for merged in range(1, last + 1):
        count = -(-last // merged)
        if count in rows:
            continue
        best: dict[object, int] = {}
        for (place,) in singles:
            best.setdefault((folders[place], (periods[place] - 1) // merged), place)
        kept = set(best.values())
        teams = ranked(filter(kept.issuperset, tried), tried, settings.metric)
        rows[count] = BestOfPeriods(
            members=teams[0],
            metrics=tried[teams[0]],
            periods=count,
            candidates=sorted(kept),
            gain=gain(teams[0]),
            tried=len(teams),
            possible=sum(comb(len(kept), size) for size in range(1, min(settings.size, len(kept)) + 1)),
        )
    return list(rows.values())[::-1]
