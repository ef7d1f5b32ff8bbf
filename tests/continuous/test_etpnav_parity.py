"""Full-size ETPNav checkpoints, against what the authors' code gave. The files are in Habitat's frame."""

import importlib.util
import math
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

import vlnse
from tests.commands import run
from tests.core.authors import write_ensemble
from tests.core.parity import lines
from tests.servers import serving
from vlnse.ensemble.ghost_map import GhostMap
from vlnse.pictures.depth import Waypoint, pick_waypoints
from vlnse_client import Client, Observation

PREDICTOR = "check_cwp_bestdist_hfov90"
CLOCKWISE = -np.arange(12) % 12


@pytest.fixture(scope="module")
def maker(reference):
    spec = importlib.util.spec_from_file_location(
        "continuous_inputs", reference / "continuous/make_inputs.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.pictures = cache(module.pictures)
    return module


@pytest.fixture
def inputs(reference, tmp_path):
    def made(count):
        names = [f"etpnav-{number}" for number in range(count)]
        script = reference / "continuous/make_inputs.py"
        subprocess.run([sys.executable, script, tmp_path, "--members", *names], check=True)
        return write_ensemble(tmp_path, *names, waypoints=PREDICTOR)

    yield made
    shutil.rmtree(tmp_path)  # gigabytes


def recorded(reference, name):
    return lines(reference / "continuous" / f"{name}_etpnav.jsonl")


def ours(position):
    x, y, z = position
    return x, -z, y


def observation(maker, step, attempted=None):
    rgb, depth = maker.pictures(step["label"])
    place = ours(step["position"])
    return Observation(
        -step["heading"],
        0.0,
        [],
        position=place,
        ring=rgb[CLOCKWISE],
        depths=10 * depth[CLOCKWISE],
        attempted=attempted,
    )


def assert_map(decision, step):
    assert decision.options == [*step["ghosts"]]
    positions = [ours(each["position"]) for each in step["ghosts"].values()]
    np.testing.assert_allclose(decision.option_positions, positions, atol=1e-5)


def check_route(navigator, maker, route, expected, between=lambda number: None):
    """`expected` has each member's line."""
    moves, attempted = len(route["steps"]) - 1, None
    with navigator.episode(route["instruction"], truncate=True, max_moves=moves, timeout=300) as episode:
        for number, step in enumerate(route["steps"]):
            between(number)
            decision, attempted = (
                episode.step(observation(maker, step, attempted), 300),
                step["action"] and step["action"]["ghost"],
            )
            assert_map(decision, step)
            np.testing.assert_allclose(
                decision.member_scores, [line["scores"][number] for line in expected], rtol=0, atol=1e-4
            )
        return decision, episode.replays


def test_suppression_picks_the_recorded_waypoints(reference, maker):
    for line in recorded(reference, "suppression"):
        assert pick_waypoints(maker.parity.noise(line["label"], [120, 12])) == [
            *map(tuple, line["waypoints"])
        ]


def test_the_map_has_the_recorded_ghosts_edges_and_routes(reference):
    for line in recorded(reference, "routes") + recorded(reference, "free_run"):
        known, attempted = GhostMap(), None
        for step in line["steps"]:
            x, y, z = here = ours(step["position"])
            ways = [Waypoint(each["row"], each["column"]) for each in step["waypoints"]]
            turns = [(each.metres, each.heading - step["heading"]) for each in ways]
            known = known.after(
                here, [(x + m * math.sin(a), y + m * math.cos(a), z) for m, a in turns], attempted
            )
            assert {*known.edges} == {
                tuple(sorted(map(int, edge))) for edge in step["edges"] if len({*edge}) > 1
            }
            assert [(each.id, [*map(str, each.seen_from)], str(each.front)) for each in known.ghosts] == [
                (name, each["seen_from"], each["front"]) for name, each in step["ghosts"].items()
            ]
            if action := step["action"]:
                attempted = action["ghost"]
                assert [*map(str, known.route(int(action["node"])))] == action["route"]


def test_a_member_scores_a_route_as_recorded(reference, maker, inputs):
    route = min(recorded(reference, "routes"), key=lambda each: len(each["steps"]))
    [line] = (
        each
        for each in recorded(reference, "scores")
        if (each["member"], each["episode_id"]) == ("etpnav-0", route["episode_id"])
    )
    last, _ = check_route(vlnse.load(inputs(1)), maker, route, [line])
    assert last.stop and last.path == line["way_back"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_four_members_through_the_server_and_a_kill(reference, maker, inputs):
    run("vlnse-export", "--ensemble", file := inputs(4))
    bundle, scored = file.with_suffix(".bundle"), recorded(reference, "scores")
    with serving(bundle) as server, Client(server.address) as client:
        for line in recorded(reference, "free_run"):
            with client.episode(line["instruction"], truncate=True, timeout=300) as episode:
                for step in line["steps"]:
                    decision, action = episode.step(observation(maker, step), 300), step["action"]
                    assert_map(decision, step)
                    np.testing.assert_allclose(decision.scores, step["scores"], rtol=0, atol=1e-4)
                    assert decision.probabilities[-1] == pytest.approx(step["stop_probability"], abs=1e-4)
                    assert decision.path == action["route"] + [action["ghost"]] * (not decision.stop)
                    nodes = [ours(step["nodes"][each]) for each in action["route"]]
                    np.testing.assert_allclose(decision.route[: len(nodes)], nodes, atol=1e-5)
            assert decision.stop

        def expected(route):
            own = (each for each in scored if each["episode_id"] == route["episode_id"])
            return sorted(own, key=lambda each: each["member"])

        *routes, last = recorded(reference, "routes")
        for route in routes:
            check_route(client, maker, route, expected(route))
        with ExitStack() as stack:

            def kill(number):
                if number == 9:
                    server.stop()
                    stack.enter_context(serving(bundle, "--port", server.address.rpartition(":")[2]))

            assert check_route(client, maker, last, expected(last), kill)[1] == 1
