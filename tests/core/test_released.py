"""What each release wrote still opens, and gives the same walks.

tests/released/<version> holds the files of a few iterations on three generated houses, as that version's
own commands wrote them. Never write them again with later code.
"""

import json
import shutil
from pathlib import Path

import pytest

import vlnse
from vlnse.base.files import read_json
from vlnse.members.snapshot import read_header
from vlnse.report.record import Report
from vlnse.search.results import read_table
from vlnse.training.config import read_config_file
from vlnse_export.bundling import Options, export_ensemble


@pytest.fixture(
    params=sorted(Path(__file__).parents[1].glob("released/*/run")), ids=lambda run: run.parent.name
)
def stored(request, tmp_path):
    return shutil.copytree(request.param.parent, tmp_path / "stored")


@pytest.fixture
def inputs(stored):
    return vlnse.open_split(stored / "data", "val_unseen"), vlnse.open_features(stored / "views.hdf5")


@pytest.mark.parametrize("source", ["best.json", "best.bundle", "exported again"])
def test_ensembles_and_bundles_walk_as_they_did(stored, inputs, source):
    if source == "exported again":
        export_ensemble(stored / "best.json", stored / (source := "best.bundle"), Options(encoder=False))
    vlnse.evaluate(stored / source, *inputs, out=stored / "again.json")
    assert read_json(stored / "again.json") == read_json(stored / "walks.json")


def test_a_feature_file_keeps_its_encoder(stored, inputs):
    recorded = read_header(stored / "run" / "snapshots" / "period-01.safetensors").features
    assert inputs[1].identity.encoder == recorded.encoder is not None
    assert inputs[1].identity.probes == recorded.probes


def test_a_search_of_the_run_gives_the_stored_table(stored, inputs):
    before = read_table(stored / "best.search.json")
    found = vlnse.find_ensemble(
        stored / "run", *inputs, stored / "best.json", holdout=True, min_size=2, rule="paper"
    )
    assert found["holdout"]["held_out"]
    for old, new in zip(before.ensembles, read_table(stored / "best.search.json").ensembles, strict=True):
        assert (new.members, new.metrics) == (old.members, pytest.approx(old.metrics))


def test_a_run_resumes(stored, inputs):
    """Its state is moved back to the last period's start, as if it had been stopped there."""
    state, last = stored / "run" / "state.safetensors", stored / "run" / "snapshots" / "period-02.safetensors"
    state.write_bytes(state.read_bytes().replace(rb"\"iteration\":4", rb"\"iteration\":2"))
    last.unlink()
    settings = read_config_file(stored / "run" / "run.json")
    assert vlnse.train(stored / "data", inputs[1], stored / "run", **settings)[-1] == last
    assert read_header(last).history.iteration == 4


def test_a_report_is_read_whole(stored):
    value = read_json(stored / "best.report.json")
    assert json.loads(Report.model_validate(value).model_dump_json(exclude_unset=True)) == value
