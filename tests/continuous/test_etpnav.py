"""Tiny ETPNavs, from the authors' kind of file through every command that takes them."""

import gzip
import json
import math
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import vlnse
import vlnse_client
from benchmarks.servers import load
from tests.browser import chromium
from tests.commands import refusal, run, run_json
from tests.continuous.support import TEXT, explore, surroundings, write_etpnav, write_members
from tests.core.authors import write_ensemble
from tests.members import make_member
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import record, step_errors
from vlnse.recordings.episodes import Recordings
from vlnse.runtimes.choice import torch_ensemble
from vlnse_client import Candidate, Client, InvalidInput

STAND_IN, EXAMPLE = (
    Path(__file__).with_name("stand_in"),
    Path(__file__).parents[2] / "examples/habitat_loop.py",
)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_members(tmp_path_factory.mktemp("etpnav"))


@pytest.fixture(scope="module")
def bundle(file):
    run("vlnse-export", "--ensemble", file)
    return file.with_suffix(".bundle")


@pytest.fixture(scope="module")
def navigator(bundle):
    return vlnse.load(bundle)


def explored(navigator, steps=6):
    with navigator.episode(TEXT) as episode:
        return [*explore(episode, steps)]


def assert_alike(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.options, ours.option_positions) == (theirs.options, theirs.option_positions)
        np.testing.assert_allclose(ours.member_scores, theirs.member_scores, rtol=0, atol=tolerance)


def first_step(navigator, seen):
    with navigator.episode(TEXT) as episode:
        return episode.step(seen)


def test_torch_the_bundle_and_int8_find_the_same_waypoints(file, navigator, tmp_path):
    expected = explored(vlnse.load(file))
    assert len(expected[-1].options) > 8
    assert_alike(explored(navigator), expected)
    int8 = "--precision", "int8", "--min-agreement", 0.9, "--out", tmp_path / "int8"
    assert "CLIP in int8" in run("vlnse-export", "--ensemble", file, *int8).stdout
    assert_alike(explored(vlnse.load(tmp_path / "int8"), 1), expected[:1], 0.1)
    with serving(file) as server, Client(server.address) as client:
        assert client.describe().needs_depths
        assert_alike(explored(client), expected)


def test_an_episode_survives_a_kill_and_its_recording_needs_no_pictures(bundle, navigator, tmp_path):
    record = "--record", tmp_path / "recorded"
    with (
        serving(bundle, *record) as server,
        Client(server.address) as client,
        client.episode(TEXT) as episode,
    ):
        walk = explore(episode, 6)
        found = [next(walk) for _ in range(4)]
        server.stop()
        with serving(bundle, *record, "--port", server.address.rpartition(":")[2]) as second:
            found += walk
            episode.close()
            assert [n for key, n in second.metrics().items() if "picture_step_seconds_count" in key] == [2]
            second.process.terminate()
            second.process.wait()
    assert episode.replays == 1
    assert_alike(found, explored(navigator), 1e-5)
    [recorded] = Recordings([tmp_path / "recorded"])
    assert (
        len(recorded.steps) == 6 and sum(each.stat().st_size for each in tmp_path.rglob("*.vlnrec")) < 50_000
    )
    assert run_json("vlnse", "replay", tmp_path / "recorded", "--bundle", bundle)["agreement"] == 1

    report = run_json("vlnse", "report", "--recordings", tmp_path / "recorded", "--out", tmp_path / "a.html")
    [shown] = report["viewer"]["episodes"]
    names = shown["map"]["viewpoints"]
    assert [names[shown["ensemble"]["viewpoints"][step["at"]]] for step in shown["steps"]] == [*"012345"]
    with chromium() as browser:
        browser.open(tmp_path / "a.html", "#step=6")
        assert browser.all("#votes th small") == found[-1].options and not browser.errors()


def test_the_load_tester_can_drive_it(bundle):
    with serving(bundle) as server:
        assert load(server.address, "--concurrency", 2, "--duration", 1)["status"] == 0


def test_own_waypoints_replace_the_predicted_ones(navigator):
    east = Candidate("door", math.pi / 2 - 0.5, 0.0, position=(2, 0, 0))
    assert first_step(navigator, surroundings(0, candidates=[east])).option_positions == [(2, 0, 0)]
    assert first_step(navigator, surroundings(0, own_waypoints=True)).stop_reason == "no_candidates"


def test_holes_are_read_as_in_training_and_no_waypoint_leads_into_a_blind_view(navigator):
    def changed(value, where=np.s_[:, 100:140]):
        seen = surroundings(0, heading=0.0)
        seen.depths[where] = value
        return first_step(navigator, seen)

    assert_alike(
        [changed(np.nan), changed(-np.inf), changed(np.inf)], [changed(0), changed(0), changed(10)], 0
    )
    assert not np.array_equal(changed(0).scores, changed(10).scores)
    for view in range(12):
        seen = [
            round(math.atan2(x, y) * 6 / math.pi + 1e-6) % 12 for x, y, _ in changed(0, view).option_positions
        ]
        assert view not in seen


def test_bad_observations_are_refused_with_the_cause_and_the_episode_goes_on(bundle, navigator):
    good = surroundings(0)
    with serving(bundle) as server, Client(server.address) as client, client.episode(TEXT) as episode:
        for fields, cause in [
            ({"depths": good.depths / 10}, "scaled from 0 to 1"),
            ({"depths": good.depths * 100}, "millimetres or centimetres"),
            ({"depths": (good.depths * 1000).astype(np.uint16)}, "are they millimetres"),
            ({"depths": -good.depths}, "negative"),
            ({"depths": good.depths * np.nan}, "12 of the 12 depth views have next to no readings"),
            ({"depths": good.depths * 0}, "next to no readings"),
            ({"depths": good.depths[:, :224, :224]}, r"shape \(12, 224, 224\)"),
            ({"depths": None}, "need the ring's depths"),
            ({"ring": good.ring[:8]}, "ring has 8"),
            ({"ring": good.ring[:, :168]}, "224 x 168 pixels. Each view must be square"),
            ({"ring": None, "depths": None}, "needs a ring of 12 pictures"),
            ({"position": None}, "needs a position"),
            ({"position": (0, math.nan, 0)}, "not finite"),
            ({"heading": 90}, "in degrees"),
            ({"elevation": 0.5}, "must be level"),
            ({"attempted": "g0"}, "is set at the first step"),
            ({"candidates": [Candidate("a", 0, 0)]}, "'a' needs a position"),
            ({"candidates": [Candidate("a", 0, 0, position=(0, -2, 0))]}, "its position lies at"),
        ]:
            with pytest.raises(InvalidInput, match=cause):
                episode.step(replace(good, **fields))
        larger = replace(good, ring=good.ring.repeat(2, 1).repeat(2, 2))
        assert_alike([episode.step(larger)], [first_step(navigator, good)], 0.05)
    assert not server.events("batch_failed")


def test_files_that_cannot_run_are_refused_with_the_cause(file, world, tmp_path):
    first, predictor = write_etpnav(tmp_path, 0), str(file.with_name("predictor"))
    for entries, fields, cause in [
        ([first], {}, "need their waypoint predictor"),
        ([first], {"waypoints": first["path"]}, "is not a waypoint predictor"),
        (
            [first, write_etpnav(tmp_path, 1, encoder_seed=1)],
            {"waypoints": predictor},
            "different colour or depth",
        ),
        ([write_etpnav(tmp_path, 2, settings={"loc_noise": 1})], {"waypoints": predictor}, "IL.loc_noise 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            vlnse.load(write_ensemble(tmp_path, *entries, **fields))
    assert "habitat" not in sys.modules
    given = "--data", world.data, "--features", world.features
    for command in [
        ("eval", "--ensemble", file, "--split", "val_seen"),
        ("search", file, "--split", "val_seen", "--out", tmp_path / "found.json"),
        ("train", "--init", tmp_path / first["path"], "--preset", "tiny", "--out", tmp_path / "run"),
    ]:
        assert "a simulator such as Habitat" in refusal("vlnse", *command, *given)


def test_their_average_carries_the_encoders(file, navigator, tmp_path):
    run("vlnse", "average", "--ensemble", file, "--out", tmp_path / "mean.safetensors")
    averaged = vlnse.load(
        write_ensemble(tmp_path, "mean.safetensors", waypoints=str(file.with_name("predictor")))
    )
    assert averaged.describe().features_identity == navigator.describe().features_identity
    assert explored(averaged, 1)[0].option_positions == explored(navigator, 1)[0].option_positions


def test_stacked_planners_equal_plain_ones(device):
    members = [make_member("etpnav", seed=seed, depth_width=8) for seed in range(2)]
    scripts = varied_scripts((plain := torch_ensemble(members)).spec)
    expected = record(plain, scripts)
    stacked = torch_ensemble(members, device=torch.device(device), stacked=True)
    assert step_errors(stacked, scripts, expected, states_too=True).max() < 1e-4


def test_the_habitat_example_sees_and_drives_in_the_right_frame(bundle, navigator, tmp_path, monkeypatch):
    """VLNSE_HABITAT_PYTHON may name a Python 3.6 that has numpy and grpcio-tools."""
    if python := os.environ.get("VLNSE_HABITAT_PYTHON"):
        proto = EXAMPLE.parents[1] / "proto"
        protoc = "-m", "grpc_tools.protoc", "-I", proto, f"--python_out={tmp_path}", proto / "navigator.proto"
        subprocess.run([python, *protoc], check=True)
    else:
        (tmp_path / "navigator_pb2.py").symlink_to(vlnse_client.navigator_pb2.__file__)
    episodes = [
        {
            "episode_id": number,
            "scene_id": "house.glb",
            "start_position": [number + 0.01, 0.5, -2.01],
            "start_rotation": [0, math.sin(number), 0, math.cos(number)],
            "instruction": {"instruction_text": TEXT},
            "goals": [{"position": [number, 0.5, 0]}],
        }
        for number in (1, 2)
    ]
    (tmp_path / "val.json.gz").write_bytes(gzip.compress(json.dumps({"episodes": episodes}).encode()))
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{STAND_IN}"}
    with serving(bundle, "--record", tmp_path / "recorded") as server:
        command = python or sys.executable, EXAMPLE, server.address, "val.json.gz", "scenes", "out.json"
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        server.process.terminate()
        server.process.wait()
    assert (result.returncode, result.stderr) == (0, "") and json.loads(result.stdout)["osr"] == 100
    submission = json.loads((tmp_path / "out.json").read_text())

    monkeypatch.syspath_prepend(STAND_IN)
    with patch.dict(sys.modules):
        view_at = runpy.run_path(STAND_IN / "habitat/sims/__init__.py")["view_at"]
    for episode, recorded in zip(episodes, Recordings([tmp_path / "recorded"]), strict=True):
        (x, y, z), heading, walk = (
            episode["start_position"],
            2 * episode["episode_id"],
            submission[recorded.name],
        )
        rgb, depths = zip(
            *(view_at((x, y, z), heading - view * math.pi / 6) for view in range(12)), strict=True
        )
        seen = surroundings(0, (x, -z, y), -heading, ring=rgb, depths=np.array(depths))
        np.testing.assert_allclose(
            recorded.steps[0].decision.scores, first_step(navigator, seen).scores, atol=1e-4
        )
        assert len(recorded.steps) > 2 and not recorded.incidents
        for step, following in pairwise(recorded.steps):  # turns are 15 degrees, and steps 0.25 m
            goal, reached = step.decision.route[-1], following.seen.position
            assert math.dist((goal.x, goal.y, goal.z), (reached.x, reached.y, reached.z)) < 0.7
        assert [each["stop"] for each in walk] == [False] * (len(walk) - 1) + [True]
        assert walk[0]["position"] == pytest.approx([x, y, z]) and all(
            abs(e["heading"]) <= math.pi for e in walk
        )
