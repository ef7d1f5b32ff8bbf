"""The rules that choose an ensemble, and the averaged model that is offered beside it."""

import json
from pathlib import Path

import pytest

from tests.search.support import plain_evaluation
from vlnse.base.distributed import Group
from vlnse.cli.commands.average import command as write_average
from vlnse.members.snapshot import load_snapshot, snapshots_of
from vlnse.search import summary
from vlnse.search.results import Table
from vlnse.search.run import search
from vlnse.search.strategy import Settings, choose
from vlnse.world.features import open_features
from vlnse.world.splits import halves, load_split

STEADY = Settings(rule="steady")


def tried(*rows):
    return {team: {"sr": sr, "spl": sr, "ndtw": ndtw, "episodes": 1000} for team, sr, ndtw in rows}


def test_the_steady_rule_takes_more_members_only_within_the_noise():  # which is 1.6 points here
    close = tried([(0,), 45, 55], [(0, 1), 50, 60], [(0, 1, 2), 49, 59], [(0, 1, 2, 3), 48, 58])
    assert choose(close, STEADY) == (0, 1, 2)
    assert choose(close, Settings()) == (0, 1)
    assert choose(tried([(0,), 100, 100], [(0, 1), 100, 100]), STEADY) == (0,)


def test_the_steady_rule_distrusts_success_off_the_path():
    pairs = tried([(0,), 40, 50], [(0, 1), 50, 55], [(0, 2), 49, 60])
    assert (choose(pairs, STEADY), choose(pairs, Settings())) == ((0, 2), (0, 1))


def test_a_released_table_was_chosen_by_the_papers_rule():
    [file] = (Path(__file__).parents[1] / "released" / "0.1.0").rglob("best.search.json")
    assert Table.model_validate(json.loads(file.read_text())).settings.rule == "paper"


def test_the_averaged_model_is_the_one_that_the_command_writes(world, trained_run, tmp_path):
    whole, out = load_split(world.data, "val_unseen"), tmp_path / "best.json"
    first, second = halves(whole.subset(whole.episodes[::3]))
    early, settings = snapshots_of(trained_run)[:3], Settings(min_size=3)  # which differ, and still fail
    findings = search(early, first, world.features, out, settings, Group(), holdout=second)
    write_average(out)
    mean = load_snapshot(tmp_path / "best.average.safetensors", "mean")
    metrics, offered = (
        plain_evaluation([mean], second, open_features(world.features))[0],
        findings.provenance.average,
    )
    assert offered.metrics == pytest.approx(metrics)
    assert offered.gain["sr"].gain == pytest.approx(
        metrics["sr"] - findings.provenance.holdout.ensemble["sr"]
    )
    assert ("at 1/3 of the cost" in summary.as_text(findings, out)) == offered.as_good


def test_members_of_different_kinds_have_no_average(houses, split, seeded, tmp_path):
    findings = search([seeded], split, houses.features, tmp_path / "best.json", Settings(min_size=4), Group())
    assert findings.provenance.average is None
