"""A site in the simulated building, and a way to run ROS where it can reach nothing else."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.building import ROOMS, Building
from tests.isolation import ISOLATED, require_isolation
from vlnse.site.mapping import map_site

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
