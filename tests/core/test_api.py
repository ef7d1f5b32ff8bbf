"""`import vlnse`."""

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


@pytest.mark.parametrize("program", ["vlnse", "vlnse-export", "vlnse-server", "vlnse-client"])
def test_every_program_gives_its_version(program):
    assert vlnse.__version__ in run(program, "--version").stdout
