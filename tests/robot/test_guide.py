"""docs/robot.md from start to end in the simulated building, with its own commands and the ROS node."""

import json
import os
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
from vlnse.world.graph import load_graph
from vlnse.world.metrics import SUCCESS_RADIUS

GUIDE = (ROOT / "docs" / "robot.md").read_text().partition("## Starting from")[0]
HUES = np.array([each / np.linalg.norm(each) for each in product((-1, 0, 1), repeat=3) if any(each)])


def drive(folder, *arguments):
    return json.loads(run_with_ros(folder, "-m", "drive", *arguments).splitlines()[-1])


def follow_guide(folder, camera, encoder):
    """The stand-ins in drive.py take the place of the `ros2` commands, and start the server."""
    Building().write_map(folder / "office.yaml")
    for kind, block in re.findall(r"```(sh|yaml)\n(.*?)```", GUIDE, re.DOTALL):
        if kind == "yaml":
            (folder / "site" / "places.yaml").write_text(block)
        for line in block.replace("\\\n", " ").splitlines() if kind == "sh" else []:
            if "/vlnse/survey" in line:
                assert drive(folder, "survey", folder / "site", camera)["state"] == "surveyed"
            elif line.startswith(("vlnse ", "vlnse-export ")):
                words = [encoder or word if "dinov2" in word else word for word in shlex.split(line)]
                print(f"$ {line}\n{run(*words, cwd=folder).stdout}")


def outcomes(folder, camera, doors):
    graph = load_graph(folder / "site", "office")

    def outcome(end):
        if end["state"] != "arrived":
            return f"asked: {end['reason']}"
        gap = graph.distances[graph.index[end["at"]], graph.index[end["goal"]]]
        return "wrong place" if gap >= SUCCESS_RADIUS else "near the goal" if gap else "at the goal"

    ends = drive(folder, doors, folder / "site", camera, folder / "best.bundle")
    counts = Counter(map(outcome, ends))
    print(camera, doors, counts.total(), dict(counts))
    return counts


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("camera", "least"), [("panorama", 0.9), ("forward", 0.8)])
def test_the_guide_leads_to_a_robot_that_arrives(tmp_path, camera, least):
    """VLNSE_REAL_ENCODER=1 downloads the guide's encoder, which is far slower than one that sees colours."""
    require_ros()
    encoder = write_colour_encoder(tmp_path / "encoder", HUES, least=0.3, shortest_edge=16)
    follow_guide(tmp_path, camera, None if os.environ.get("VLNSE_REAL_ENCODER") else encoder)
    clear, blocked = (outcomes(tmp_path, camera, doors) for doors in ("open", "blocked"))
    assert min(clear.total(), blocked.total()) >= 30
    assert clear["at the goal"] + clear["near the goal"] >= least * clear.total()
    assert blocked["wrong place"] <= 0.1 * blocked.total()
