"""The oldest release of each dependency that pyproject.toml allows must really work."""

import json
import re
import sys

import pytest

from tests.deploy.support import PROJECT, ROOT, new_venv, outside_environment, succeed
from tests.pictures.support import write_encoder


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="the oldest releases lack wheels for newer Pythons"
)
def test_the_lowest_stated_versions_run_the_demo_and_encode_pictures(tmp_path):
    from benchmarks.painting import scenery

    lowest = [re.sub(r">=([\d.]+)[^;]*", r"==\1", line) for line in PROJECT["project"]["dependencies"]]
    assert all("==" in line.partition(";")[0] for line in lowest), "every dependency needs a floor"
    programs = new_venv(tmp_path / "venv")
    outside = {"env": outside_environment(programs), "cwd": tmp_path}
    succeed("pip", "install", "--no-compile", ROOT, *lowest, **outside)
    for command in PROJECT["project"]["scripts"]:
        assert command in succeed(command, "--help", **outside)

    demo = json.loads(succeed("vlnse", "demo", "--out", "demo", "--json", **outside))
    assert demo["sr"] > demo["shuffled_sr"]
    inputs = ["--data", "demo/data", "--features", "demo/features.tsv", "--split", "val_unseen:a"]
    report = succeed("vlnse", "report", "--ensemble", "demo/best.json", *inputs, "--json", **outside)
    assert len(json.loads(report)["members"]) == len(demo["members"])
    int8 = ["--precision", "int8", "--min-agreement", "0", "--out", "int8"]  # only that it loads and runs
    assert "in int8" in succeed("vlnse-export", "--ensemble", "demo/best.json", *int8, **outside)

    (tmp_path / "photos/flat").mkdir(parents=True)
    scenery(64, 32).save(tmp_path / "photos/flat/hall.jpg")
    options = ["--encoder", write_encoder(tmp_path / "encoder"), "--out", "views.hdf5", "--json"]
    assert json.loads(succeed("vlnse", "features", "photos", *options, **outside))["encoded"] == 1
