"""Walks every compared policy through the held-out half, and sets each beside a single snapshot."""

import json
from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from study.design import ARCHS, BACK_TRANSLATED, CONTROL, PLANNERS, RUNS, SEEDS, Study
from vlnse.base.files import Record, key_of, read_json, read_text, sha256, write_json
from vlnse.evaluation.calibration import Quality, judge
from vlnse.evaluation.local import evaluate
from vlnse.evaluation.walks import PLANNED_LABEL
from vlnse.members.ensemble_file import MemberEntry, read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.snapshot import read_header, snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse.search.comparison import Interval, paired_gain
from vlnse.search.results import provenance_of
from vlnse.world.features import ViewFeatures
from vlnse.world.metrics import Scores, summarise
from vlnse.world.splits import Split, halves

Team = Sequence[Path]


class Row(Record):
    group: str
    policy: str
    members: float
    metrics: dict[str, float]  # the mean over the runs
    successes: list[float]  # of each run
    gains: list[float]  # in success, of each run, over the group's first row
    gain: Interval | None  # their mean


class PlanRow(Record):
    """Its lists are by run."""

    group: str
    policy: str
    sr: list[float]
    spl: list[float]
    gains: list[float]  # in success, over the same member's single run
    aurocs: list[float]  # of the chance before the first move, in the runs that have one
    calibration_errors: list[float]


class Searched(NamedTuple):
    team: Team
    single: Team  # the best snapshot alone, on the episodes that chose the team


class Judge:
    """Scores are kept on disk by the content of the members, so that a second look costs nothing."""

    def __init__(self, split: Split, features: ViewFeatures, folder: Path):
        self.half, self.features, self.folder = halves(split)[1], features, folder

    def scores(self, *teams: Team) -> list[Scores]:
        """Of each episode. For several teams, their mean."""
        tables = []
        for team in teams:
            key = key_of(self.half.digest, self.features.digest, *map(sha256, team))
            if not (file := self.folder / f"{key}.json").exists():
                members = load_members([MemberEntry(path=str(path.absolute())) for path in team])
                walked = evaluate(torch_ensemble(members), self.half, self.features)
                write_json(file, walked.scores(), indent=None)
            tables.append(read_json(file))
        return [Scores(*values) for values in np.mean(tables, axis=0).tolist()]

    def gain(self, ours: Sequence[Team], theirs: Sequence[Team]) -> Interval:
        return paired_gain(self.half, self.scores(*ours), self.scores(*theirs))["sr"]

    def row(
        self, group: str, policy: str, teams: Sequence[Team], singles: Sequence[Team], across: bool = False
    ) -> Row:
        """Each team is set against its own run's single, or, if it is `across` runs, against their mean."""
        successes = [summarise(self.scores(team))["sr"] for team in teams]
        before = np.array([summarise(self.scores(single))["sr"] for single in singles])
        return Row(
            group=group,
            policy=policy,
            members=sum(map(len, teams)) / len(teams),
            metrics=summarise(self.scores(*teams)),
            successes=successes,
            gains=(successes - (before.mean() if across else before)).tolist(),
            gain=None if teams is singles else self.gain(teams, singles),
        )

    def rows(self, group: str, runs: Sequence[dict[str, Team]]) -> list[Row]:
        """Each run has the same policies, and the one to compare with first."""
        teams = {policy: [run[policy] for run in runs] for policy in runs[0]}
        first = next(iter(teams.values()))
        return [self.row(group, policy, own, first) for policy, own in teams.items()]


def searched(study: Study, name: str) -> Searched:
    path = study.ensemble(name)
    found = provenance_of(file := read_ensemble_file(path), path)
    assert found is not None
    return Searched([Path(entry.path) for entry in file.members], [path.parent / found.single.path])


def choice_table(study: Study, judge: Judge) -> list[Row]:
    rows = []
    for arch in ARCHS:
        runs = [
            {
                "best snapshot": searched(study, name).single,
                "the paper's search": searched(study, f"{name}-paper").team,
                "last four, voting": study.last_four(name, arch),
                "last four, averaged": [study.average(f"{name}-last")],
                "the default search": searched(study, name).team,
            }
            for name in study.runs_of(arch)
        ]
        rows += judge.rows(arch, runs)
        if len(runs) > 1:
            singles = [run["best snapshot"] for run in runs]
            across: dict[str, Sequence[Team]] = {
                "two runs' averages": list(combinations([run["last four, averaged"][0] for run in runs], 2)),
                "all runs' best snapshots": [[single[0] for single in singles]],
                "the default search of all runs": [searched(study, f"{arch}-all").team],
            }
            rows += [judge.row(arch, policy, teams, singles, across=True) for policy, teams in across.items()]
    return rows


def recipe_table(study: Study, r2r: Judge, r4r: Judge) -> list[Row]:
    def policies(name: str) -> dict[str, Team]:
        team, single = searched(study, name)
        found = {"best snapshot": single, "ensemble": team, "its weights averaged": [study.average(name)]}
        student = {"distilled": snapshots_of(study.run(f"{name}-student"))[-1:]} if name in SEEDS else {}
        return found | student

    rows = r2r.rows("prevalent, seeds 0 to 2", list(map(policies, SEEDS)))
    for name in sorted({*RUNS, *BACK_TRANSLATED} - {*SEEDS}):
        rows += r2r.rows(f"{name}, seed 0", [policies(name)])
    team, single = searched(study, "r4r")
    return rows + r4r.rows("R4R", [{"best snapshot": single, "ensemble": team}])


def plan_table(study: Study, judge: Judge) -> list[PlanRow]:
    rows = []
    for arch, planner in product(ARCHS, PLANNERS):
        names = study.runs_of(arch)
        singles = [summarise(judge.scores([study.average(f"{name}-last")]))["sr"] for name in names]
        runs = [_episodes(study.plans(name, planner)) for name in names]
        sr, spl = ([fmean(line[key] for line in lines) for lines in runs] for key in ("sr", "spl"))
        qualities = list(filter(None, map(_quality, runs)))
        rows.append(
            PlanRow(
                group=arch,
                policy=planner,
                sr=sr,
                spl=spl,
                gains=np.subtract(sr, singles).tolist(),
                aurocs=[each.auroc for each in qualities if each.auroc is not None],
                calibration_errors=[each.calibration_error for each in qualities],
            )
        )
    return rows


def as_markdown(rows: Sequence[Row]) -> str:
    head = ["Runs", "Policy", "Members", "SR", "SPL", "Gain in SR", "95% interval"]
    lines = [
        [
            "" if row.gain else row.group,
            row.policy,
            f"{row.members:.2g}",
            _spread(row.successes),
            f"{row.metrics['spl']:.1f}",
            _spread(row.gains, "+.1f") if row.gain else "",
            f"{row.gain.low:+.1f} to {row.gain.high:+.1f}" if row.gain else "",
        ]
        for row in rows
    ]
    return _table(head, lines)


def plans_as_markdown(rows: Sequence[PlanRow]) -> str:
    head = ["Runs", "Policy", "SR", "SPL", "Gain in SR", "AUROC", "Calibration error"]
    lines = [
        [
            row.group,
            row.policy,
            _spread(row.sr),
            _spread(row.spl),
            _spread(row.gains, "+.1f"),
            _spread(row.aurocs, ".3f"),
            _spread(row.calibration_errors, ".3f"),
        ]
        for row in rows
    ]
    return f"{PLANNED_LABEL}\n\n{_table(head, lines)}"


def claims(study: Study, r2r: Judge) -> dict[str, Any]:
    """The figures of --recipes that are not rows of its table."""
    differing, confidence = {}, dict.fromkeys(SEEDS)  # None where it was no better than chance
    for name in (*SEEDS, CONTROL):
        best = _by_validation(snapshots_of(study.run(name)))[:2]
        first, second = (np.array([scores.sr for scores in r2r.scores([path])]) for path in best)
        differing[name] = 100 * float(np.mean(first != second))
    wanted: Any = {"auroc": True, "calibration_error": True, "thresholds": {4: {"confidence", "at_end"}}}
    for name in SEEDS:
        if quality := _quality(_episodes(study.per_episode(name))):
            confidence[name] = quality.model_dump(include=wanted)
    ensembles, last = [searched(study, name).team for name in SEEDS], snapshots_of(study.run(CONTROL))[-1:]
    return {
        "percent_on_which_the_two_best_snapshots_differ": differing,
        "success_of_the_controls_last_snapshot": summarise(r2r.scores(last))["sr"],
        "ensembles_over_that_snapshot": r2r.gain(ensembles, [last]).model_dump(),
        "back_translation_over_the_run_without": {
            name: r2r.gain([searched(study, name).team], [searched(study, plain).team]).model_dump()
            for name, (plain, _) in BACK_TRANSLATED.items()
        },
        "confidence": confidence,
    }


def _by_validation(snapshots: Team) -> Team:
    return sorted(snapshots, key=lambda path: -read_header(path).history.metrics["sr"])


def _episodes(per_episode: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, read_text(per_episode).splitlines()))


def _quality(episodes: Sequence[dict[str, Any]]) -> Quality | None:
    """Of their confidences. None if calibration was refused, so that they have none."""
    if episodes[0]["confidence"] is None:
        return None
    ends = [np.array([each["confidence"]]) for each in episodes]
    return judge(ends, np.array([each["sr"] > 0 for each in episodes]))


def _spread(values: Sequence[float], form: str = ".1f") -> str:
    if not values:
        return ""
    mean, low, high = (format(each(values), form) for each in (fmean, min, max))
    return f"{mean} ({low} to {high})" if len(values) > 1 else mean


def _table(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *lines])
