import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from vlnse_client import Candidate, Observation

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SEEN = Observation(
    heading=0.5,
    elevation=0.0,
    candidates=[
        Candidate(id=str(n), heading=0.3 * n, elevation=0.0, features=[0.1 * n] * 32) for n in (1, 2)
    ],
)


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def succeed(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def new_venv(folder):
    """Its bin folder."""
    succeed(sys.executable, "-m", "venv", folder)
    return folder / "bin"


def outside_environment(programs):
    """With no way back to the checkout or its venv. pip's own settings stay, to reach the package index."""
    ours = ("PYTHON", "VIRTUAL_ENV", "VLNSE_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return kept | {"PATH": f"{programs}:{os.defpath}", "VLNSE_CACHE": str(programs.parent / "cache")}


def make_secrets(folder, *names):
    """The script writes beside itself, so a copy of it runs."""
    program("openssl")
    succeed(shutil.copy(DEPLOY / "make-secrets.sh", folder), *names)
    return folder / "secrets"


def compose_arguments():
    return [
        word.replace("${VLNSE_BUNDLE:-best.bundle}", "best.bundle")
        for word in read_yaml("compose.yaml")["services"]["server-1"]["command"]
    ]


def pod():
    return read_yaml("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
