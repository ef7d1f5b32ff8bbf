"""A user's own sentences, tried from every start with no robot, beside a table of names."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, FiniteFloat, model_validator

from vlnse.base.errors import InputError, unknown_name
from vlnse.base.files import Record, parse
from vlnse.base.terminal import progress
from vlnse.commissioning.build import build_site, bundle_of, current_layout, write_thresholds
from vlnse.protocol.sources import BundleSource
from vlnse.site.floor_file import read_floor
from vlnse.site.yaml_files import Position, read_yaml
from vlnse.understanding.answers import Spot, Understanding
from vlnse.understanding.interpreter import Interpreter
from vlnse.understanding.layout import Layout
from vlnse.understanding.places import Thresholds

NEAR = 2.0  # metres from a goal that count as being there
STILL = 1.5  # metres that a robot may drive on a sentence that has no goal
MOST_STARTS = 50
WRONG = 0.02  # the share of a kind's runs that may go wrong under a threshold that is set here
ENOUGH = 20  # sentences of a kind, before its threshold may be lowered
_LOWEST = 50  # percent

Outcome = Literal["right", "asked", "wrong"]
Point = tuple[float, float]
_Start = tuple[FiniteFloat, FiniteFloat, FiniteFloat]  # x, y and the yaw in degrees


def _with_start(line: Any) -> Any:
    if not (isinstance(line, list) and len(line) in (2, 3)):
        raise ValueError("give [text, goal] or [text, goal, [x, y, degrees]], and quote a text with a comma")
    return [*line, None][:3]


_Line = Annotated[
    tuple[Annotated[str, Field(max_length=2000)], str | Position, _Start | None], BeforeValidator(_with_start)
]


class _Sentences(Record):
    version: int = Field(1, le=1)
    places: dict[str, Position] = {}
    spots: dict[str, Position] = {}
    starts: list[_Start] = []
    kinds: dict[str, list[_Line]]

    @model_validator(mode="before")
    @classmethod
    def _in_any_form(cls, value: Any) -> Any:
        """The shortest file has a line `text: goal` for each sentence."""
        if isinstance(value, dict) and "kinds" not in value:
            value = [list(each) for each in value.items()]
        return {"kinds": {"sentences": value}} if isinstance(value, list) else value


class Case(NamedTuple):
    kind: str
    text: str
    stops: list[list[Point]]  # in order, each with the points that will do. Empty if it should stay
    start: Spot


class Run(NamedTuple):
    case: Case
    answer: Understanding
    outcome: Outcome
    by_table: Outcome
    offered: bool  # whether one of its errands is right


def try_site(site: Path, sentences: Path, set_thresholds: bool = False) -> tuple[list[Run], Thresholds]:
    if not (bundle := bundle_of(site)).exists() or not (loaded := BundleSource(bundle, "cpu").load().site):
        raise InputError(f"{site} has no bundle of its own yet. Run `vlnse site build {site}`.")
    if not read_floor(site).is_current or loaded.checksum != current_layout(site).site.checksum:
        raise InputError(f"{site} has changed since its bundle was built. Run `vlnse site build {site}`.")
    interpreter = loaded.interpreter
    cases = read_cases(sentences, interpreter.places.layout)
    if set_thresholds:
        interpreter = replace(interpreter, thresholds=fit_thresholds(interpreter, cases))
        write_thresholds(site, interpreter.thresholds)
        build_site(site)
    return try_cases(interpreter, cases), interpreter.thresholds


def read_cases(path: Path, layout: Layout) -> list[Case]:
    sentences = parse(_Sentences, read_yaml(path) or {}, path)
    positions, known = layout.site.positions, dict[str, list[Point]]()
    for name, waypoints in ({id: [number] for id, number in layout.index.items()} | layout.places).items():
        known[name.casefold()] = [positions[layout.ids[each]] for each in waypoints]
    known |= {name.casefold(): [at] for name, at in (sentences.places | sentences.spots).items()}

    def points(names: str) -> Iterator[Point]:
        for name in (each.strip().casefold() for each in names.split("|")):
            if name not in known:
                raise InputError(
                    f"{path}: {unknown_name('goal', name, [*layout.places, *sentences.spots, 'none'])}"
                )
            yield from known[name]

    everywhere = [(*at, 0.0) for at in list(positions.values())[:: math.ceil(len(positions) / MOST_STARTS)]]
    cases = []
    for kind, lines in sentences.kinds.items():
        for text, goal, start in lines:
            if not isinstance(goal, str):
                stops = [[goal]]
            else:
                stops = [] if goal.casefold() == "none" else [list(points(each)) for each in goal.split(">")]
            starts = [start] if start else sentences.starts or everywhere
            cases += [Case(kind, text, stops, Spot(x, y, math.radians(degrees))) for x, y, degrees in starts]
    if not cases:
        raise InputError(
            f"{path} has no sentences. Write a line for each, such as `Go to the kitchen.: kitchen`."
        )
    return cases


def try_cases(interpreter: Interpreter, cases: Sequence[Case]) -> list[Run]:
    runs = []
    with progress("Trying", len(cases)) as advance:
        for case in cases:
            answer = interpreter.understand(case.text, case.start)
            ways = [[(goal.x, goal.y) for goal in each.goals] for each in answer.errands]
            outcome = _judge(case, ways[0] if answer.sure and ways else None)
            table = _judge(case, _by_table(interpreter.places.layout, case.text))
            runs.append(Run(case, answer, outcome, table, any(_judge(case, way) == "right" for way in ways)))
            advance(1)
    return runs


def fit_thresholds(interpreter: Interpreter, cases: Sequence[Case]) -> Thresholds:
    """For each kind of reading, the lowest at which few enough of these runs go wrong."""
    bold = replace(interpreter, thresholds=Thresholds(**dict.fromkeys(Thresholds.model_fields, 0)))
    runs, fitted = [each for each in try_cases(bold, cases) if each.answer.sure], {}
    for kind, default in Thresholds():
        own = [each for each in runs if each.answer.kind == kind]
        wrong = [each.answer.errands[0].chance for each in own if each.outcome == "wrong"]
        lowest = _LOWEST if len({each.case.text for each in own}) >= ENOUGH else round(100 * default)
        safe = (n for n in range(lowest, 100) if sum(each >= n / 100 for each in wrong) <= WRONG * len(own))
        fitted[kind] = next(safe, 100) / 100
    return Thresholds(**fitted)


def _by_table(layout: Layout, text: str) -> list[Point] | None:
    """The simplest thing to do instead: drive to the last place that the text names."""
    named = [
        (text.casefold().rfind(name.casefold()), waypoints[0]) for name, waypoints in layout.places.items()
    ]
    last, waypoint = max(named, default=(-1, 0))
    return [layout.site.positions[layout.ids[waypoint]]] if last >= 0 else None


def _judge(case: Case, way: Sequence[Point] | None) -> Outcome:
    """`way` has the goals that are driven to, unless the robot stays."""
    if not case.stops:
        metres = sum(math.dist(*pair) for pair in pairwise([case.start[:2], *(way or ())]))
        return "wrong" if metres > STILL else "right"
    if way is None:
        return "asked"

    def is_at(point: Point, stop: list[Point]) -> bool:
        return any(math.dist(point, each) <= NEAR for each in stop)

    passed = iter([case.start[:2], *way])
    in_order = all(any(is_at(point, stop) for point in passed) for stop in case.stops[:-1])
    return "right" if in_order and is_at(way[-1], case.stops[-1]) else "wrong"
