"""`import vlnse`."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import vlnse
from tests.commands import run
from tests.core.authors import write_ensemble, write_member
from tests.servers import serving
from vlnse.bundle.scripts import random_walk
from vlnse.evaluation.remote import to_client
from vlnse_client import BundleMismatch, Client, InvalidInput, UsageError
from vlnse_export.bundling import export_ensemble


@pytest.fixture(scope="module", params=[("prevalent", "hamt"), ("duet",)], ids="+".join)
def ways_in(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    ensemble = write_ensemble(folder, *(write_member(folder, arch)[1] for arch in request.param))
    export_ensemble(ensemble, folder / "best.bundle")
    with serving(folder / "best.bundle") as server, Client(server.address) as client:
        yield client, vlnse.load(folder / "best.bundle"), vlnse.load(str(ensemble))


def robot_loop(navigator):
    served, decisions = navigator.describe(), []
    with navigator.episode("walk past the zebra and stop", max_moves=3, attention=True) as episode:
        assert (episode.unknown_words, episode.max_moves, episode.truncated) == (["zebra"], 3, False)
        for seen in random_walk(np.random.default_rng(0), 32, [3, 4, 0, 2], True):
            good = to_client(seen, served)
            for bad, cause in [
                (replace(good, heading=90), "degrees"),
                (replace(good, viewpoint=None), "viewpoint"),
            ]:
                with pytest.raises(InvalidInput, match=cause):
                    episode.step(bad)
            decisions.append(episode.step(good, timeout=60))
    assert (episode.steps, decisions[-1].stop_reason) == (4, "move_limit")
    with pytest.raises(UsageError, match="closed"):
        episode.step(good)
    with pytest.raises(InvalidInput, match="do not know 'поверните', 'налево'"):
        navigator.episode("поверните налево")
    with pytest.raises(BundleMismatch):
        navigator.episode("stop", bundle="another")
    return decisions


def test_a_loop_for_the_client_runs_in_process(ways_in):
    served, *local = map(robot_loop, ways_in)
    for decisions in local:
        for ours, theirs in zip(decisions, served, strict=True):
            for name in ("stop_reason", "candidate", "choice", "options", "path", "agreement", "confidence"):
                assert getattr(ours, name) == getattr(theirs, name)
            for name in ("scores", "member_scores", "probabilities"):
                np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), rtol=0, atol=1e-4)
            assert dict(ours.attention) == pytest.approx(dict(theirs.attention), abs=1e-4)


def test_a_notebook_trains_searches_evaluates_and_scores(world, tmp_path):
    features, split = vlnse.open_features(str(world.features)), vlnse.open_split(world.data, "val_unseen:a")
    settings = {
        "iterations": 4,
        "periods": 2,
        "batch": 4,
        "val_split": "val_unseen:a",
        "model": {"hidden": 16},
    }
    assert (
        len(vlnse.train(world.data, features, tmp_path / "run", arch="oscar", preset="tiny", **settings)) == 2
    )
    found = vlnse.find_ensemble(tmp_path / "run", split, features, tmp_path / "best.json", min_size=2)
    metrics = vlnse.evaluate(tmp_path / "best.json", split, features, out=tmp_path / "walks.json").metrics()
    assert metrics == vlnse.score(tmp_path / "walks.json", split) == pytest.approx(found["metrics"])
    with pytest.raises(vlnse.InputError, match="beem"):
        vlnse.find_ensemble(tmp_path / "run", split, features, tmp_path / "best.json", beem=2)
    with pytest.raises(vlnse.InputError, match="would be lost"):
        vlnse.evaluate(tmp_path / "best.json", split, features, out=tmp_path / "best.json")


def test_importing_is_light_and_leaves_the_process_alone(ways_in, tmp_path_factory):
    code = """
import os, sys
before = dict(os.environ)
import vlnse
assert "numpy" not in sys.modules
vlnse.load(sys.argv[1]).episode("stop"), vlnse.evaluate
assert "torch" not in sys.modules and dict(os.environ) == before
"""
    bundle = next(tmp_path_factory.getbasetemp().glob("api*/best.bundle"))
    subprocess.run([sys.executable, "-c", code, bundle], check=True)


FORKING = """
import os, signal, sys
import numpy as np, vlnse
from vlnse.base import machine
from vlnse.runtimes import onnx_backend
from vlnse_client.load.traffic import synthetic_walk

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()  # in good order, which frees what it inherited
    assert os.waitpid(child, 0)[1] == 0

machine.visible_cores = lambda: 4
machine.usable_cores.cache_clear()
onnx_backend.THREADED_BYTES = int(sys.argv[2])
navigator, text = vlnse.load(sys.argv[1]), "go left " * 30
walk = synthetic_walk(navigator.describe(), 4)[:3]
first, begun = navigator.episode(text), navigator.episode(text)
expected = [first.step(seen).scores for seen in walk]

def check(episode):
    np.testing.assert_allclose([episode.step(seen).scores for seen in walk], expected, rtol=0, atol=1e-4)

in_child(int)
in_child(lambda: check(begun))
in_child(lambda: check(vlnse.load(sys.argv[1]).episode(text)))
check(begun)
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with an ensemble file and its bundle, of two members, and `one.json`."""
    folder = tmp_path_factory.mktemp("small")
    entries = [write_member(folder, name=f"m{seed}", hidden=128, seed=seed)[1] for seed in range(2)]
    write_ensemble(folder, entries[0]).rename(folder / "one.json")
    export_ensemble(write_ensemble(folder, *entries), folder / "best.bundle")
    return folder


def run_python(code, *arguments):
    threads = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", code, *map(str, arguments)], check=True, env=threads)


@pytest.mark.parametrize(
    ("name", "threaded_bytes"), [("best.bundle", 10**9), ("best.bundle", 0), ("one.json", 0)]
)
def test_a_navigator_and_its_open_episodes_work_in_a_forked_child(small, name, threaded_bytes):
    run_python(FORKING, small / name, threaded_bytes)


def test_an_ensemble_file_leaves_the_programs_torch_threads_alone(small):
    code = """
import sys, torch, vlnse
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(7)
navigator, used = vlnse.load(sys.argv[1]), []
backend = navigator.loaded.ensemble.runtimes[0].backend
backend.policy.text.register_forward_hook(lambda *_: used.append(torch.get_num_threads()))
navigator.episode("stop")
assert used == [backend.threads] != [7]
assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 7
"""
    run_python(code, small / "best.json")


@pytest.mark.parametrize("program", ["vlnse", "vlnse-export", "vlnse-server", "vlnse-client"])
def test_every_program_gives_its_version(program):
    assert vlnse.__version__ in run(program, "--version").stdout
