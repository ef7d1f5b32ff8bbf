"""docs/robot.md from start to end in the simulated building, with its own commands and the ROS node."""

import json
import re
import shlex
from collections import Counter
from itertools import product

import numpy as np
import pytest

from benchmarks.building import Building
from tests.commands import run
from tests.pictures.support import write_colour_encoder
from tests.robot.support import ROOT, require_ros, run_with_ros
from tests.understanding.support import write_sights_model, write_words_model
from vlnse.world.graph import load_graph
from vlnse.world.metrics import SUCCESS_RADIUS

GUIDE = (ROOT / "docs" / "robot.md").read_text()
OWN_MEMBERS = (ROOT / "docs" / "robot-reference.md").read_text().partition("## Step by step")[2]
HUES = np.array([each / np.linalg.norm(each) for each in product((-1, 0, 1), repeat=3) if any(each)])


def drive(folder, *arguments):
    return json.loads(run_with_ros(folder, "-m", "drive", *arguments).splitlines()[-1])


def follow(text, folder, camera):
    """The stand-ins in drive.py take the place of the `ros2` commands, and start the server."""
    for kind, block in re.findall(r"```(sh|yaml)\n(.*?)```", text, re.DOTALL):
        if kind == "yaml":
            (folder / ("site/places.yaml" if "name:" in block else "sentences.yaml")).write_text(block)
        for line in block.replace("\\\n", " ").splitlines() if kind == "sh" else []:
            if "/vlnse/survey" in line:
                assert drive(folder, "survey", folder / "site", camera)["state"] == "surveyed"
            elif line.startswith(("vlnse ", "vlnse-export ")):
                words = ["encoder" if "dinov2" in word else word for word in shlex.split(line)]
                words += ["--words", "words", "--sights", "sights", "--encoder", "encoder"] * (
                    "build" in words
                )
                words += ["--iterations", "0"] * ("build" in words and text != GUIDE)
                print(f"$ {line}\n{run(*words, cwd=folder).stdout}")


def outcomes(folder, camera, doors, bundle, mode):
    graph = load_graph(folder / "site", "office")

    def outcome(end):
        if end["state"] != "arrived":
            return f"asked: {end['reason']}"
        gap = graph.distances[graph.index[end["at"]], graph.index[end["goal"]]]
        return "wrong place" if gap >= SUCCESS_RADIUS else "near the goal" if gap else "at the goal"

    ends = drive(folder, doors, folder / "site", camera, bundle, mode)
    counts = Counter(map(outcome, ends))
    print(camera, mode, doors, counts.total(), dict(counts))
    return counts


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("members", "camera", "least"),
    [("built", "panorama", 0.9), ("built", "forward", 0.8), ("duet", "forward", 0.8)],
)
def test_the_guide_leads_to_a_robot_that_arrives(tmp_path, members, camera, least):
    """Its models are tiny, and its encoder only tells colours apart."""
    require_ros()
    write_colour_encoder(tmp_path / "encoder", HUES, least=0.3, shortest_edge=16)
    write_words_model(tmp_path / "words")
    write_sights_model(tmp_path / "sights")
    Building().write_map(tmp_path / "office.yaml")
    follow(GUIDE if members == "built" else GUIDE + OWN_MEMBERS, tmp_path, camera)
    run("vlnse", "site", "routes", tmp_path / "site")
    bundle = tmp_path / "site" / "best.bundle"
    assert outcomes(tmp_path, camera, "open", bundle, "auto").keys() == {"at the goal"}

    bundle = bundle if members == "built" else tmp_path / "best.bundle"
    clear, blocked = (outcomes(tmp_path, camera, doors, bundle, "steps") for doors in ("open", "blocked"))
    assert min(clear.total(), blocked.total()) >= 30
    assert clear["at the goal"] + clear["near the goal"] >= least * clear.total()
    assert blocked["wrong place"] <= 0.1 * blocked.total()
