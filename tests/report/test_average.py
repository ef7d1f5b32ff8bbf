"""`vlnse average`, whose arithmetic the report's line shares."""

import json
from dataclasses import replace

import pytest
import torch

from tests.members import make_member
from vlnse.base.errors import InputError
from vlnse.cli.commands.average import command
from vlnse.members.averaging import average
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.member import History
from vlnse.members.snapshot import load_snapshot, read_header, save_snapshot
from vlnse.world.text import tokenizer_from_texts


def test_the_command_writes_the_mean(made):
    command(made.ensemble)
    members = load_members(read_ensemble_file(made.ensemble).members)
    averaged = load_snapshot(made.ensemble.with_name("best.average.safetensors"), "average")
    for key, weight in averaged.policy.state_dict().items():
        torch.testing.assert_close(
            weight, torch.stack([each.policy.state_dict()[key] for each in members]).mean(0)
        )
    assert averaged.history.trained_on == members[0].history.trained_on
    assert averaged.history.selected_on == made.findings.provenance.selection.buildings
    assert averaged.features == members[0].features


def test_it_replaces_only_an_earlier_average(tmp_path):
    for name in "abc":
        member = replace(make_member(seed=ord(name)), history=History(trained_on=[name], selected_on=[]))
        save_snapshot(tmp_path / name, member)
    (ensemble := tmp_path / "two.json").write_text(json.dumps({"members": ["a", "b"]}))
    for _ in range(2):
        command(ensemble, tmp_path / "mean")
    history = read_header(tmp_path / "mean").history
    assert (history.trained_on, history.selected_on) == (
        ["a", "b"],
        None,
    )  # who knows how these two were picked
    for name, message in [("a", "also an input"), ("c", "not an earlier average")]:
        with pytest.raises(InputError, match=message):
            command(ensemble, tmp_path / name)


def test_unlike_members_are_refused():
    member = make_member()
    for other, reason in [
        (make_member("past-action"), "prevalent and past-action"),
        (make_member(heads=2), "heads is 1 and 2"),
        (
            replace(member, tokenizer=tokenizer_from_texts("word-pieces", ["other words"], 1)),
            "vocabularies differ",
        ),
    ]:
        with pytest.raises(InputError, match=reason):
            average([member, other])
    assert average([member, make_member(max_moves=30, dropout=0.5)]).spec.max_moves == 30
