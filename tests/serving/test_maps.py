"""Members that keep a map or a history, through the server, the load tester and the examples."""

import sys
from dataclasses import replace

import pytest

import vlnse
from benchmarks.servers import load
from tests.commands import run
from tests.members import make_bundle
from tests.servers import serving
from tests.serving.episodes import assert_scores, port_of
from tests.serving.relay import relay
from tests.serving.test_examples import EXAMPLES, check_the_mattersim_loop, output
from vlnse_client import Client, DeadlineExceeded, InvalidInput
from vlnse_client.load.traffic import synthetic_walk

TEXT = "walk past the sofa"


@pytest.fixture(scope="module", params=["duet", "hamt"])
def bundle(request, tmp_path_factory):
    return make_bundle(tmp_path_factory.mktemp(request.param), members=1, seed=1, archs=[request.param])


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


def test_a_step_without_what_the_bundle_needs_is_refused_and_describe_names_it(server, client):
    described = client.describe()
    [needs] = [
        line
        for line in run("vlnse-client", "describe", server.address).stdout.splitlines()
        if "step needs" in line
    ]
    assert "the panorama, the viewpoint's id" in needs and ("positions" in needs) == described.keeps_map
    with pytest.raises(InvalidInput, match="viewpoint"):
        client.episode(TEXT).step(replace(synthetic_walk(described, 4)[0], viewpoint=None))


@pytest.mark.parametrize("candidates", [1, 4, 64])
def test_the_load_tester_drives_it(server, candidates):
    flags = ("--steps", 20, "--candidates", candidates, "--duration", 0.5, "--warmup", 0)
    report = load(server.address, "--concurrency", 2, *flags)
    assert (report["status"], report["errors"]) == (0, {})


def test_take_backs_and_failover_change_no_decision(bundle):
    with vlnse.load(bundle) as navigator, navigator.episode(TEXT) as episode:
        walk = synthetic_walk(navigator.describe(), 4)
        expected = [episode.step(seen) for seen in walk[:5]]
    with (
        serving(bundle) as first,
        relay(first.address, lambda reply: reply.decision.tag != 3) as address,
        Client(address) as client,
        client.episode(TEXT) as episode,
    ):
        decisions = [episode.step(seen) for seen in walk[:2]]
        with pytest.raises(DeadlineExceeded):  # the server puts these places on the map, and must forget them
            episode.step(walk[9], timeout=0.5)
        decisions.append(episode.step(walk[2]))
        assert episode.replays == 0
        first.stop()
        with serving(bundle, "--port", port_of(first.address)):
            decisions += [episode.step(seen) for seen in walk[3:5]]
        assert episode.replays == 1
    assert_scores(decisions, [each.scores for each in expected])
    assert [(each.options, each.path) for each in decisions] == [
        (each.options, each.path) for each in expected
    ]


def test_the_examples(server, tmp_path):
    assert "step 1:" in output(sys.executable, EXAMPLES / "robot_loop.py", server.address)
    check_the_mattersim_loop(server, tmp_path)
