"""Walks every compared policy through the held-out half, and sets each beside a single snapshot."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from study.design import BACK_TRANSLATED, CONTROL, RUNS, SEEDS, Study
from vlnse.base.files import Record, key_of, read_json, read_text, sha256, write_json
from vlnse.evaluation.calibration import judge
from vlnse.evaluation.local import evaluate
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
MEAN = "mean of the three seeds"


class Row(Record):
    group: str
    policy: str
    members: float
    metrics: dict[str, float]
    gain: Interval | None  # in success, over the group's first row


class Searched(NamedTuple):
    team: Team
    single: Team  # the best contender alone, on the episodes that chose the team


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

    def rows(self, group: str, runs: Sequence[dict[str, Team]]) -> list[Row]:
        """Each run has the same policies, and the one to compare with first."""
        teams = {policy: [run[policy] for run in runs] for policy in runs[0]}
        first = next(iter(teams.values()))
        return [
            Row(
                group=group,
                policy=policy,
                members=sum(map(len, own)) / len(own),
                metrics=summarise(self.scores(*own)),
                gain=None if own is first else self.gain(own, first),
            )
            for policy, own in teams.items()
        ]


def searched(study: Study, name: str) -> Searched:
    path = study.ensemble(name)
    found = provenance_of(file := read_ensemble_file(path), path)
    assert found is not None
    return Searched([Path(entry.path) for entry in file.members], [path.parent / found.single.path])


def policies(study: Study, name: str) -> dict[str, Team]:
    team, single = searched(study, name)
    found = {"best snapshot": single, "ensemble": team, "its weights averaged": [study.average(name)]}
    return found | ({"distilled": snapshots_of(study.run(f"{name}-student"))[-1:]} if name in SEEDS else {})


def table(study: Study, r2r: Judge, r4r: Judge) -> list[Row]:
    others = [name for name in (*RUNS, *BACK_TRANSLATED) if name not in SEEDS]
    groups = (
        {name: [name] for name in SEEDS} | {MEAN: list(SEEDS)} | {name: [name] for name in sorted(others)}
    )
    rows = [
        row for group, runs in groups.items() for row in r2r.rows(group, [policies(study, n) for n in runs])
    ]
    team, single = searched(study, "r4r")
    return rows + r4r.rows("R4R", [{"best snapshot": single, "ensemble": team}])


def claims(study: Study, r2r: Judge) -> dict[str, Any]:
    """The figures that are not rows of the table."""
    differing, confidence = {}, {}
    for name in (*SEEDS, CONTROL):
        best = _by_validation(snapshots_of(study.run(name)))[:2]
        first, second = (np.array([scores.sr for scores in r2r.scores([path])]) for path in best)
        differing[name] = 100 * float(np.mean(first != second))
    for name in SEEDS:
        lines = list(map(json.loads, read_text(study.per_episode(name)).splitlines()))
        ends = [np.array([line["confidence"]]) for line in lines]
        confidence[name] = judge(ends, np.array([line["sr"] > 0 for line in lines])).model_dump(
            include={"auroc": True, "calibration_error": True, "thresholds": {4: {"confidence", "at_end"}}}
        )
    ensembles, last = [searched(study, name).team for name in SEEDS], snapshots_of(study.run(CONTROL))[-1:]
    return {
        "percent_on_which_the_two_best_snapshots_differ": differing,
        "success_of_the_controls_last_snapshot": summarise(r2r.scores(last))["sr"],
        "ensembles_over_that_snapshot": r2r.gain(ensembles, [last]).model_dump(),
        "back_translation_over_the_run_without": {
            name: r2r.gain([searched(study, name).team], [searched(study, plain).team]).model_dump()
            for name, (plain, _) in BACK_TRANSLATED.items()
        },
        "success_of_all_of_a_runs_snapshots_together": {
            name: summarise(r2r.scores(snapshots_of(study.run(name))))["sr"] for name in SEEDS
        },
        "success_of_the_seeds_best_snapshots_together": summarise(
            r2r.scores([searched(study, name).single[0] for name in SEEDS])
        )["sr"],
        "confidence": confidence,
        "cpu_minutes": {file.stem: read_json(file)["cpu_seconds"] / 60 for file in study.logs.glob("*.json")},
    }


def _by_validation(snapshots: Team) -> Team:
    return sorted(snapshots, key=lambda path: -read_header(path).history.metrics["sr"])
