"""The default models, which these tests download."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from benchmarks.building import ROOMS
from tests.commands import run, run_json
from tests.robot.support import write_site
from tests.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MEANT = {
    "Take me where I can bake a cake.": "kitchen",
    "I want to borrow a book.": "library",
    "Go to the stockroom.": "store room",
    "Go to where things get repaired.": "workshop",
    "We need you in the office.": "office",
}
NO_ERRANDS = ["Go to the bathroom.", "Find the swimming pool.", "Is the kitchen open?", "Play some jazz."]


def test_meanings_reach_names_and_nothing_else(tmp_path):
    site = write_site(tmp_path / "site")
    run("vlnse", "site", "build", site)
    lines = [
        [text, goal, [9.0, 6.2, 0]] for text, goal in (MEANT | dict.fromkeys(NO_ERRANDS, "none")).items()
    ]
    (tmp_path / "sentences.yaml").write_text(yaml.dump(lines))
    tried = run_json("vlnse", "site", "try", site, tmp_path / "sentences.yaml")["all"]
    assert set(MEANT.values()) <= ROOMS.keys()
    assert tried["wrong"] == 0 and tried["offered"] == tried["asked"] <= 2


def test_the_furnished_house(reference, tmp_path):
    pytest.importorskip("moderngl")
    house, site = reference / "house", tmp_path / "site"
    run("vlnse", "site", "map", house / "map.yaml", "--out", site, "--robot-radius", 0.22)
    shutil.copy(house / "places.yaml", site)
    run("vlnse", "site", "map", house / "map.yaml", "--out", site)
    subprocess.run([sys.executable, house / "trial.py", "survey", site], check=True)
    run("vlnse", "site", "build", site)
    with serving(site / "best.bundle") as server:
        trial = [sys.executable, house / "trial.py", "run", site, server.address, "--json", "--day"]
        same, changed = (json.loads(subprocess.check_output([*trial, day]))["all"] for day in ("same", "all"))
    runs = same["runs"]
    assert same["right"] >= 0.78 * runs and same["wrong"] <= 0.02 * runs and same["nav2_goals"] <= 4 * runs
    assert changed["right"] >= same["right"] - 0.03 * runs
