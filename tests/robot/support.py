"""A site in the simulated building, a scripted server, and a way to run ROS in isolation."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from benchmarks.building import ROOMS, Building
from tests.isolation import ISOLATED, require_isolation
from vlnse.site.mapping import map_site
from vlnse_client import Description

ROOT = Path(__file__).parents[2]


def write_site(folder):
    folder.mkdir(exist_ok=True)
    (folder / "places.yaml").write_text(yaml.dump({"add": {name: list(at) for name, at in ROOMS.items()}}))
    map_site(Building().write_map(folder / "office.yaml"), folder, 0.25)
    return folder


def require_ros():
    if not os.environ.get("VLNSE_ROS_PYTHON"):
        pytest.skip("VLNSE_ROS_PYTHON is unset: `make test-ros` installs ROS, and sets it")
    require_isolation()


def run_with_ros(folder, *arguments, **variables):
    """Run ROS's Python with only loopback, since DDS sends multicast. Returns its standard output."""
    paths = [ROOT, ROOT / "client", ROOT / "ros" / "vlnse_ros", ROOT / "tests" / "robot" / "inside"]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*paths, os.environ.get("PYTHONPATH", ROOT)])),
        "ROS_HOME": str(folder),
        "VLNSE_SERVER": str(Path(sys.executable).with_name("vlnse-server")),
        **{name: str(value) for name, value in variables.items()},
    }
    command = [*ISOLATED, os.environ["VLNSE_ROS_PYTHON"], *map(str, arguments)]
    result = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-8000:]
    return result.stdout


class Script:
    """A client whose steps answer with these changes to a confident STOP, or raise them."""

    id, max_moves, encoder, needs_panorama, unknown_words = "job", 15, "tiny", False, ()
    site, members = "", ("one",)
    false_arrivals, confidence_for = (), Description.confidence_for

    def __init__(self, *answers):
        self.answers, self.seen = [*answers, {}], []

    def describe(self, timeout):
        return self

    def episode(self, instruction, timeout):
        return nullcontext(self)

    def step(self, observation, timeout):
        self.seen.append(observation)
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        stop = {"stop": True, "stop_reason": "chosen", "candidate": None, "path": []}
        return SimpleNamespace(**stop | {"confidence": 0.9, "agreement": 1.0} | answer)


def move(*path, **changes):
    return {"stop": False, "stop_reason": None, "candidate": path[-1], "path": list(path)} | changes
