"""A report's numbers, as its JSON holds them. Lists by member follow the ensemble file's order."""

from vlnse.base.files import Record
from vlnse.ensemble.vote import Vote
from vlnse.report.episodes import Viewer
from vlnse.report.line import Line
from vlnse.report.outcomes import Building, Differences, Likeness, LongNavigations, Overlap
from vlnse.search.comparison import Interval
from vlnse.search.results import Table
from vlnse.search.strategy import Metrics

VERSION = 3  # 3 added REVERIE's objects


class Agent(Record):
    name: str
    metrics: Metrics
    long_navigations: LongNavigations
    truncated: int


class Comparison(Record):
    single: Agent
    member: int | None  # its place in the ensemble, if it has one
    chosen_on: str  # the split on which it was the best
    gain: dict[str, Interval]
    held_out: bool
    caveat: str | None  # why it is not


class Report(Record):
    version: int = VERSION
    split: str
    vote: Vote
    ensemble: Agent
    members: list[Agent]
    comparison: Comparison
    differences: Differences
    failure_overlap: list[Overlap]
    buildings: list[Building]
    long_moves: int  # a navigation of this many moves or more is long
    likeness: Likeness
    line: Line | None
    search: Table | None
    viewer: Viewer
