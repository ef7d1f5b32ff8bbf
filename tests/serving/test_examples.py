import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import run
from tests.world import building

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"


def output(*command, **options):
    return subprocess.check_output(list(map(str, command)), text=True, **options)


def test_the_robot_loop(server):
    assert "step 1:" in output(sys.executable, EXAMPLES / "robot_loop.py", server.address)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_the_grpcurl_call(server):
    assert '"decision"' in output("sh", EXAMPLES / "grpcurl.sh", server.address)


def test_the_mattersim_loop_walks_as_eval_does(server, tmp_path):
    check_the_mattersim_loop(server, tmp_path)


def check_the_mattersim_loop(server, tmp_path):
    data, features, out = building.write_data(tmp_path), tmp_path / "views.tsv", tmp_path / "walked.json"
    # Strong features of both signs, so that some moves outscore STOP.
    rows = [(scan, name, 100 * (views - 1)) for scan, name, views in building.panoramas(width=32)]
    features.write_text("\n".join(building.tsv_lines(rows)))
    paths = ("ab", "bc", "cd", "de", "ed", "fb")  # seeded members stop at once from some of these
    building.save(data / "R2R_val.json", [building.entry(n, path, ["go up"]) for n, path in enumerate(paths)])
    flags = ("--data", data, "--features", features, "--split", "val", "--out", out)
    run("vlnse", "eval", "--server", server.address, *flags)
    expected = max((entry["trajectory"] for entry in json.loads(out.read_text())), key=len)

    command = (
        sys.executable,
        EXAMPLES / "mattersim_loop.py",
        server.address,
        data / "connectivity",
        features,
    )
    env = {**os.environ, "PYTHONPATH": f"{Path(__file__).parent / 'stand_in'}:{ROOT}:{ROOT / 'client'}"}
    lines = output(*command, "house", expected[0][0], 1.5, "go up", env=env).splitlines()
    walked = [
        [name, *(pytest.approx(float(each)) for each in angles)] for name, *angles in map(str.split, lines)
    ]
    assert len(walked) > 1 and walked == expected


def test_the_light_client_on_python_39_with_protobuf_4(server, tmp_path):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [
        os.environ.get("VLNSE_PYTHON39"),
        *pyenv.glob("versions/3.9*/bin/python"),
        shutil.which("python3.9"),
    ]
    if not (old := next(filter(None, found), None)):
        pytest.skip("no Python 3.9 in VLNSE_PYTHON39, pyenv or PATH")
    output(old, "-m", "venv", tmp_path)
    oldest = ("protobuf==4.21.12", "grpcio==1.49.1", "numpy==1.21.6")
    output(tmp_path / "bin/pip", "install", "--no-compile", ROOT / "client", *oldest)
    assert "step 1:" in output(tmp_path / "bin/python", "-I", EXAMPLES / "robot_loop.py", server.address)
    output(
        tmp_path / "bin/vlnse-client",
        "load",
        server.address,
        "--concurrency",
        2,
        "--duration",
        1,
        "--warmup",
        0,
    )
