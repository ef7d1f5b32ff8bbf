"""The buildings on which members were chosen follow them into every command."""

import json
from dataclasses import replace

import pytest
import torch

from tests.members import make_member
from tests.search.support import save_members
from vlnse.base.distributed import Group
from vlnse.cli.commands.average import command as average
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.member import History
from vlnse.members.snapshot import read_header
from vlnse.report.study import Options, study
from vlnse.report.subject import load_subject
from vlnse.search.run import search
from vlnse.search.strategy import Settings
from vlnse.training.teacher import Teacher
from vlnse.world.splits import halves
from vlnse_export.bundling import export_ensemble


@pytest.fixture
def members(features, tmp_path):
    history = History(trained_on=["elsewhere"], selected_on=[])
    made = [make_member(hidden=32, layers=1, width=features.width, seed=n, max_moves=2) for n in range(2)]
    return save_members(tmp_path, [replace(member, history=history) for member in made])


@pytest.fixture
def searched(houses, split, tmp_path):
    """The file, and why half b is not held out."""

    def searched(name, sources, whole=False):
        on, holdout = (split, None) if whole else halves(split)
        out, settings = tmp_path / name, Settings(min_size=2)
        side = search(
            sources, on, houses.features, out, settings, Group(), holdout=holdout
        ).provenance.holdout
        return out, side and side.caveat

    return searched


def edit(file, change):
    value = json.loads(file.read_text())
    change(value)
    file.write_text(json.dumps(value))


def report_caveat(file, split, features):
    options = Options(episodes=0, line_points=0)
    return study(
        load_subject(file), halves(split)[1], features, torch.device("cpu"), options
    ).comparison.caveat


@pytest.mark.parametrize("released", [False, True])
def test_a_choice_on_the_whole_split_follows_the_members(
    members, searched, split, features, tmp_path, released
):
    first, _ = searched("first.json", members, whole=True)
    if released:
        edit(first, lambda file: file["provenance"].pop("choice"))
    second, caveat = searched("second.json", [first])
    third, later_caveat = searched("third.json", [*members, second])
    assert caveat == later_caveat == "the contenders were chosen on these buildings"
    assert report_caveat(third, split, features) == "the ensemble was chosen on these buildings"

    average(third, tmp_path / "mean")
    assert read_header(tmp_path / "mean").history.selected_on == split.scans
    assert Teacher(third).history.selected_on == split.scans


def test_choices_on_one_half_leave_the_other_held_out(members, searched, split, features, tmp_path):
    (tmp_path / "list.json").write_text(json.dumps({"members": [path.name for path in members]}))
    first, caveat = searched("first.json", [tmp_path / "list.json"])
    second, later_caveat = searched("second.json", [first])
    assert caveat is later_caveat is report_caveat(second, split, features) is None
    provenance = export_ensemble(second, tmp_path / "bundle").provenance
    assert provenance["history"] == {"trained_on": ["elsewhere"], "selected_on": halves(split)[0].scans}
    assert provenance["search"]["search"]["holdout"]["held_out"]

    edit(second, lambda file: file["members"].pop())
    provenance = export_ensemble(second, tmp_path / "bundle").provenance
    assert (provenance["history"]["selected_on"], provenance["search"], provenance["metrics"]) == (
        None,
        {},
        {},
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file["members"].append(file["members"][0] | {"max_moves": 1}),
        lambda file: file.update(vote="mean-probability"),
        lambda file: file.pop("provenance"),
    ],
    ids=["members", "vote", "provenance"],
)
def test_an_edit_by_hand_makes_the_buildings_unknown(members, searched, split, features, change):
    first, _ = searched("first.json", members)
    edit(first, change)
    assert read_ensemble_file(first).chosen_on is None
    assert "it is not known" in report_caveat(first, split, features)
    second, caveat = searched("second.json", [first])
    assert caveat == "it is not known on which buildings the contenders were chosen"
    assert read_ensemble_file(second).chosen_on is None
