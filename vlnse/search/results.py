"""What a search writes: the provenance in the ensemble file, and the table of all that it tried."""

from collections.abc import Callable, Mapping, Sequence
from math import comb
from pathlib import Path

from vlnse.base.files import Record, check_version, parse, read_json
from vlnse.members.ensemble_file import EnsembleFile, MemberEntry
from vlnse.search.comparison import Interval
from vlnse.search.strategy import Metrics, Settings, ranked
from vlnse.search.walking import Team

VERSION = 2  # 2 added the rule and the average


class Side(Record):
    """The chosen ensemble and the best single contender, on one split."""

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


class Provenance(Record):
    version: int = VERSION
    vlnse: str
    settings: Settings
    features_digest: str
    candidates: int
    names: list[str]  # of the members
    digests: list[str | None]  # of their files, to tell whether somebody has edited the list since
    single: MemberEntry  # the best contender alone, on the selection side; relative to the ensemble file
    single_name: str
    selection: Side
    holdout: Side | None
    average: Averaged | None = None
    work: Work
    table: str  # the name of a file beside this one
    table_key: str


class Contender(Record):
    name: str
    entry: MemberEntry  # relative to the table
    arch: str
    period: int | None


class Tried(Record):
    members: Team  # places among the contenders
    metrics: Metrics


class BestOfSize(Tried):
    gain: dict[str, Interval]  # over the best single contender
    holdout_metrics: Metrics | None
    holdout_gain: dict[str, Interval] | None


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
    settings: Settings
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
    periods = [each.period for each in candidates if each.period]
    if len(periods) < len(candidates):
        return []
    singles = ranked([(place,) for place in range(len(candidates))], tried, settings.metric)
    rows: dict[int, BestOfPeriods] = {}
    for merged in range(1, max(periods) + 1):
        count = -(-max(periods) // merged)
        if count in rows:
            continue
        best: dict[tuple[Path, int], int] = {}
        for (place,) in singles:
            best.setdefault(
                (Path(candidates[place].entry.path).parent, (periods[place] - 1) // merged), place
            )
        kept = set(best.values())
        teams = ranked(filter(kept.issuperset, tried), tried, settings.metric, settings.rule)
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
