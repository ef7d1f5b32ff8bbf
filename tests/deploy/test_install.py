"""The project as users get it: from a wheel or a git URL, outside the checkout."""

import json
import sys
import zipfile
from pathlib import PurePosixPath

import pytest

from tests.deploy.support import PROJECT, ROOT, new_venv, outside_environment, succeed


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [built] = folder.iterdir()
    return built


def tracked(*folders):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return succeed("git", "ls-files", "-z", *folders, cwd=ROOT).split("\0")[:-1]


def test_the_wheel_holds_every_tracked_file_of_the_four_packages(wheel):
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    for package in ("vlnse", "client/vlnse_client", "server/vlnse_server", "export/vlnse_export"):
        above = PurePosixPath(package).parent
        wanted = {str(PurePosixPath(path).relative_to(above)) for path in tracked(package)}
        assert wanted
        assert wanted - held == set()


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_the_demo(source, request, tmp_path):
    """The git URL gives what is committed, and the wheel what is in the working tree."""
    assert tracked("pyproject.toml")
    wanted = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    programs = new_venv(tmp_path / "venv")
    outside = {"env": outside_environment(programs), "cwd": tmp_path}
    succeed("pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", wanted, **outside)
    assert succeed("python", "-c", "import vlnse; print(vlnse.__file__)", **outside).startswith(str(tmp_path))
    for command in PROJECT["project"]["scripts"]:
        assert command in succeed(command, "--help", **outside)

    report = json.loads(succeed("vlnse", "demo", "--json", **outside))
    assert report["sr"] > report["shuffled_sr"]  # the served ensemble follows its instructions
    assert (tmp_path / report["folder"] / "best.bundle/manifest.json").is_file()


def test_both_wheels_hold_the_protocol(wheel, tmp_path):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT / "client")
    for built in (wheel, *tmp_path.iterdir()):
        with zipfile.ZipFile(built) as archive:
            assert (
                archive.read("vlnse_client/navigator.proto") == (ROOT / "proto/navigator.proto").read_bytes()
            )
