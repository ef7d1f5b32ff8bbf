"""The pipeline end to end, on generated houses."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.commands import refusal, run, run_json
from tests.core.authors import write_ensemble
from tests.servers import serving
from tests.training.small_world import brief_run
from vlnse.members.snapshot import read_header, snapshots_of
from vlnse_export.bundling import export_ensemble


def test_the_demo_follows_language_in_unseen_houses(demo):
    assert demo["synthetic"]
    assert len(demo["members"]) >= 3
    assert demo["sr"] >= 80
    assert demo["shuffled_sr"] <= demo["sr"] / 2
    assert {"best.json", "best.bundle", "run", "data"} <= {
        path.name for path in Path(demo["folder"]).iterdir()
    }


def test_the_demo_leaves_other_folders_alone(tmp_path):
    (tmp_path / "best.json").write_text("mine")
    assert "not the demo's" in refusal("vlnse", "demo", "--out", tmp_path)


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
        patch.setenv("VLNSE_ARCHITECTURES", "tests.training.bag_of_words:BagOfWords")
        [snapshot] = brief_run(world, tmp_path / "run", "arch=bag-of-words", "periods=1")
        export_ensemble(write_ensemble(tmp_path, str(snapshot)), tmp_path / "bundle")
    with serving(tmp_path / "bundle") as server:  # which needs no such module
        data = ("--data", world.data, "--features", world.features, "--split", "val_unseen:a")
        served = run_json("vlnse", "eval", "--server", server.address, *data)
    assert served == pytest.approx(read_header(snapshot).history.metrics | {"truncated": 0})
