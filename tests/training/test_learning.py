"""The pipeline end to end, on generated houses."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.commands import refusal, run, run_json
from tests.core.authors import write_ensemble
from tests.servers import serving
from tests.training.small_world import brief_run
from vlnse.base.errors import InputError
from vlnse.base.locks import locked
from vlnse.demo.pipeline import run_demo
from vlnse.evaluation.local import evaluate
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import joint_history, load_members
from vlnse.members.snapshot import read_header, snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.features import open_features
from vlnse.world.splits import load_split
from vlnse_export.bundling import export_ensemble


def test_the_demo_follows_language_in_unseen_houses(demo):
    folder = Path(demo["folder"])
    file, unseen = read_ensemble_file(folder / "best.json"), load_split(folder / "data", "val_unseen")
    members = load_members(file.members)
    history = joint_history(file, members)
    assert not {*history.trained_on, *history.selected_on} & set(unseen.scans)
    in_torch = evaluate(torch_ensemble(members), unseen, open_features(folder / "features.tsv")).metrics()
    assert demo["sr"] == pytest.approx(in_torch["sr"])
    assert len(demo["members"]) == len(members) >= 3
    assert demo["sr"] >= 80
    assert demo["shuffled_sr"] <= demo["sr"] / 2
    assert {"best.json", "best.bundle", "run", "data"} <= {
        path.name for path in Path(demo["folder"]).iterdir()
    }


def test_the_demo_leaves_other_folders_alone(tmp_path):
    (tmp_path / "best.json").write_text("mine")
    assert "not the demo's" in refusal("vlnse", "demo", "--out", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    with locked(tmp_path / "busy"), pytest.raises(InputError, match="Another process"):
        run_demo(tmp_path / "busy")


def test_the_other_architectures_learn_too(world, tmp_path):
    def best_success(arch):
        data = ("--data", world.data, "--features", world.features, "--out", tmp_path / arch)
        run("vlnse", "train", "--arch", arch, "--preset", "tiny", *data)
        return max(read_header(path).history.metrics["sr"] for path in snapshots_of(tmp_path / arch))

    with ThreadPoolExecutor(2) as pool:
        results = {arch: pool.submit(best_success, arch) for arch in ("past-action", "oscar", "envdrop")}
    assert all(result.result() >= 80 for result in results.values()), {
        a: r.result() for a, r in results.items()
    }


def test_a_fifth_architecture_takes_one_module(world, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("VLNSE_ARCHITECTURES", "examples.bag_of_words:BagOfWords")
        [snapshot] = brief_run(world, tmp_path / "run", "arch=bag-of-words", "periods=1")
        export_ensemble(write_ensemble(tmp_path, str(snapshot)), tmp_path / "bundle")
    with serving(tmp_path / "bundle") as server:  # which needs no such module
        data = ("--data", world.data, "--features", world.features, "--split", "val_unseen:a")
        served = run_json("vlnse", "eval", "--server", server.address, *data)
    assert served == pytest.approx(read_header(snapshot).history.metrics | {"truncated": 0, "unfamiliar": 0})
