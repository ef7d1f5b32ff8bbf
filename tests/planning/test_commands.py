"""Planning through calibrate, eval and export."""

import json
import shutil

import numpy as np
import pytest

from tests.commands import refusal, run, run_json
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.planning import open_buildings, open_planner
from vlnse.members.ensemble_file import EnsembleFile, read_ensemble_file, write_chosen
from vlnse.speaker.planning import speaker_of, valid_plan_calibration
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import open_features
from vlnse.world.splits import load_split
from vlnse_export.bundling import export_ensemble


def planned(planning, folder, *options):
    """The metrics, and each episode's success and chance."""
    out = folder / "episodes.jsonl"
    metrics = run_json(
        "vlnse", "eval", "--plan", *planning.inputs, "--split", "val_unseen:b", "--per-episode", out, *options
    )
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert {each["setting"] for each in [metrics, *rows]} == {"planned"}
    return metrics, *np.array([(row["sr"], row["confidence"]) for row in rows]).T


def copy_of(planning, folder):
    shutil.copytree(
        planning.ensemble.parent, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.bundle")
    )
    return folder / "best.json"


def test_the_speaker_finds_the_way_and_a_bundle_plans_as_its_file_does(planning, tmp_path):
    metrics, success, chances = planned(planning, tmp_path, "--ensemble", planning.ensemble)
    assert planning.quality["setting"] == "planned"
    assert metrics["spl"] > metrics["sr"] - 1e-6 > 60
    assert chances[success > 0].mean() > chances[success == 0].mean() + 0.05
    assert 100 * chances.mean() == pytest.approx(metrics["sr"], abs=12)
    exported, _, same = planned(planning, tmp_path, "--bundle", planning.bundle)
    assert exported == metrics
    np.testing.assert_allclose(same, chances, atol=1e-4)
    deaf, _, low = planned(planning, tmp_path, "--bundle", planning.bundle, "--no-speaker")
    assert deaf["sr"] < 40 and low.mean() < 0.4


def test_a_bundle_carries_its_buildings_whole(planning, world):
    buildings, split = open_buildings(load_bundle(planning.bundle)), load_split(world.data, "val_unseen:b")
    assert list(buildings) == split.scans
    features = open_features(world.features)
    for scan, (graph, views) in buildings.items():
        assert graph.digest == split.graphs[scan].digest
        assert graph.shortest_path(0, 8) == split.graphs[scan].shortest_path(0, 8)
        for name in graph.viewpoints:
            np.testing.assert_array_equal(views.panorama(scan, name), features.panorama(scan, name))


def test_a_bundle_without_plan_is_as_before_and_plans_unfitted(planning, tmp_path):
    manifest = export_ensemble(planning.ensemble, tmp_path / "plain.bundle")
    assert manifest.version == 2 and not any("planning" in name for name in manifest.files)
    said = run(
        "vlnse",
        "eval",
        "--plan",
        "--bundle",
        tmp_path / "plain.bundle",
        *planning.inputs,
        "--split",
        "val_unseen:b",
    )
    assert said.stdout.startswith("Setting: planned in a known building") and "no chances" in said.stderr


def test_a_damaged_building_is_refused(planning, tmp_path):
    bundle = shutil.copytree(planning.bundle, tmp_path / "copy.bundle")
    (bundle / "planning/building-0.npz").write_bytes(b"cut off")
    with pytest.raises(InputError, match="damaged"):
        open_planner(load_bundle(bundle))


def test_a_fit_belongs_to_its_members_and_its_speaker(planning, tmp_path):
    file = read_ensemble_file(copy_of(planning, tmp_path))
    fitted = valid_plan_calibration(file)
    assert fitted.with_speaker and file.calibration is None
    assert valid_plan_calibration(file.model_copy(update={"members": file.members[:1]})) is None
    with (tmp_path / "speaker/speaker.safetensors").open("ab") as speaker:
        speaker.write(b" ")
    assert valid_plan_calibration(file) == fitted.model_copy(update={"with_speaker": None})


def test_a_new_choice_of_members_keeps_the_speaker_and_only_a_fit_that_still_holds(planning, tmp_path):
    before = read_ensemble_file(path := copy_of(planning, tmp_path))
    for members, is_kept in ((before.members, True), (before.members[:1], False)):
        write_chosen(path, EnsembleFile(members=members))
        assert json.loads(path.read_text())["speaker"] == {"path": "speaker"}
        assert bool(read_ensemble_file(path).plan_calibration) == is_kept


def test_a_speaker_must_read_the_members_features(planning):
    with pytest.raises(InputError, match="The speaker and the members disagree"):
        speaker_of(read_ensemble_file(planning.ensemble), FeatureIdentity(width=64))


def test_options_that_do_not_go_together(planning, tmp_path):
    evaluate = "vlnse", "eval", "--ensemble", planning.ensemble, *planning.inputs, "--split", "val_unseen"
    assert "Omit --no-revisit" in refusal(*evaluate, "--plan", "--no-revisit")
    assert "goes with --plan" in refusal(*evaluate, "--no-speaker")
    export = "vlnse-export", "--plan", "--ensemble", planning.ensemble, "--out", tmp_path / "new.bundle"
    assert "--data and --features" in refusal(*export)
    assert "holds no building" in refusal(*export, "--data", tmp_path, "--features", planning.inputs[-1])
