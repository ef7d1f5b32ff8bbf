"""Walks every compared policy through the whole split, and sets each beside a single snapshot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from study.design import AVERAGED, LAST, RUNS, SEEDS, Study
from study.jobs import record_of
from vlnse.base.files import Record, key_of, read_json, sha256, write_json
from vlnse.ensemble.vote import Vote
from vlnse.evaluation.local import evaluate
from vlnse.members.ensemble_file import MemberEntry, read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.snapshot import SUFFIX, read_header, snapshots_of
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
    members: int
    whole: dict[str, float]
    held_out: dict[str, float]
    # In success, over the group's first row.
    whole_gain: Interval | None
    held_out_gain: Interval | None


class Searched(NamedTuple):
    team: Team
    single: Team  # the best candidate alone, on the episodes that chose the team


class Judge:
    """Scores are kept on disk by the content of the members, so that a second look costs nothing."""

    def __init__(self, split: Split, features: ViewFeatures, folder: Path):
        self.split, self.features, self.folder = split, features, folder
        self.half = halves(split)[1]
        self.in_half = np.array([episode.scan in self.half.scans for episode in split.episodes])

    def scores(self, team: Team, vote: Vote = "sum", held_out: bool = False) -> list[Scores]:
        key = key_of(self.split.digest, self.features.digest, vote, *map(sha256, team))
        if not (file := self.folder / f"{key}.json").exists():
            members = load_members([MemberEntry(path=str(path.absolute())) for path in team])
            walked = evaluate(torch_ensemble(members, vote), self.split, self.features)
            write_json(file, walked.scores(), indent=None)
        rows = zip(read_json(file), self.in_half, strict=True)
        return [Scores(*values) for values, in_half in rows if in_half or not held_out]

    def success(self, team: Team, held_out: bool = False) -> float:
        return summarise(self.scores(team, held_out=held_out))["sr"]

    def gain(self, team: Team, single: Team, vote: Vote = "sum", held_out: bool = False) -> Interval:
        ours, theirs = self.scores(team, vote, held_out), self.scores(single, held_out=held_out)
        return paired_gain(self.half if held_out else self.split, ours, theirs)["sr"]

    def rows(self, group: str, single: Team, others: dict[str, Team]) -> list[Row]:
        rows = []
        for policy, team in {"best snapshot": single, **others}.items():
            vote: Vote = "mean-probability" if "mean probabilities" in policy else "sum"
            compared = policy in others
            rows.append(
                Row(
                    group=group,
                    policy=policy,
                    members=len(team),
                    whole=summarise(self.scores(team, vote)),
                    held_out=summarise(self.scores(team, vote, held_out=True)),
                    whole_gain=self.gain(team, single, vote) if compared else None,
                    held_out_gain=self.gain(team, single, vote, held_out=True) if compared else None,
                )
            )
        return rows


def searched(study: Study, name: str) -> Searched:
    path = study.ensemble(name)
    found = provenance_of(file := read_ensemble_file(path), path)
    assert found is not None
    return Searched([Path(entry.path) for entry in file.members], [path.parent / found.single.path])


def table(study: Study, r2r: Judge, r4r: Judge) -> list[Row]:
    rows = []
    for name in RUNS:
        team, single = searched(study, name)
        last = study.last_snapshots(name)
        others = {"searched": team, f"last {LAST}": last}
        if name in AVERAGED:
            average = study.ensemble(f"last-{name}").with_suffix(f".average{SUFFIX}")
            others |= {f"last {LAST}, mean probabilities": last, f"last {LAST}, weights averaged": [average]}
        rows += r2r.rows(name, single, others)

    bests = [searched(study, name).single[0] for name in SEEDS]
    rows += r2r.rows("three seeds", _by_validation(bests)[:1], {"each seed's best": bests})
    team, single = searched(study, "mixed")
    others = {
        "searched": team,
        "searched, mean probabilities": team,
        "exhaustive": searched(study, "exhaustive").team,
        "distilled": snapshots_of(study.run("student"))[-1:],
    }
    rows += r2r.rows("mixed", single, others)
    team, single = searched(study, "r4r")
    return rows + r4r.rows("R4R", single, {"searched": team})


def claims(study: Study, r2r: Judge) -> dict[str, Any]:
    """The figures that are not rows of the table."""
    differing = {}
    for name in SEEDS:
        best = _by_validation(snapshots_of(study.run(name)))[:2]
        first, second = (np.array([scores.sr for scores in r2r.scores([path])]) for path in best)
        differing[name] = 100 * float(np.mean(first != second))

    team = searched(study, "mixed").team
    strongest = max(team, key=lambda path: r2r.success([path], held_out=True))
    chosen_on_all = searched(study, "as-the-paper")
    began = record_of(f"train-{SEEDS[0]}", study.logs)["began"]
    return {
        "percent_on_which_the_two_best_snapshots_differ": differing,
        "mixed_members": [f"{path.parents[1].name}/{path.stem}" for path in team],
        "mixed_over_its_best_member_on_the_held_out_half": r2r.gain(
            team, [strongest], held_out=True
        ).model_dump(),
        "mixed_over_one_runs_ensemble_on_the_held_out_half": r2r.gain(
            team, searched(study, SEEDS[0]).team, held_out=True
        ).model_dump(),
        "chosen_and_reported_on_the_whole_split": {
            "sr": r2r.success(chosen_on_all.team),
            **r2r.gain(*chosen_on_all).model_dump(),
        },
        # Minutes are right only for a run that was not interrupted.
        "first_snapshots": [
            {"minutes": (path.stat().st_mtime - began) / 60, "sr": r2r.success([path])}
            for path in snapshots_of(study.run(SEEDS[0]))[:4]
        ],
        "minutes": {name: record_of(f"train-{name}", study.logs)["seconds"] / 60 for name in (*RUNS, "r4r")},
    }


def _by_validation(snapshots: Team) -> Team:
    return sorted(snapshots, key=lambda path: -read_header(path).history.metrics["sr"])
