"""Members that keep a map or a history, through the server, the load tester and the examples."""

import asyncio
import sys
from dataclasses import replace

import numpy as np
import pytest

import vlnse
from benchmarks.servers import load
from tests.commands import run
from tests.members import make_bundle
from tests.servers import serving
from tests.serving.episodes import assert_scores, port_of
from tests.serving.relay import relay
from tests.serving.test_examples import EXAMPLES, check_the_mattersim_loop, output
from vlnse_client import AsyncClient, Candidate, Client, DeadlineExceeded, InvalidInput, Observation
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


def test_a_large_map_or_long_history_pads_no_small_one_and_keeps_within_the_memory(bundle, server):
    panorama = np.random.default_rng(0).random((36, 32), "f4")

    def place(step, count):
        ahead = [
            Candidate(f"{step + 1}.{n}", n / 30, 0.0, position=(step + 1, n / 9, 0)) for n in range(count)
        ]
        return Observation(0.0, 0.0, ahead, panorama, viewpoint=f"{step}.0", position=(step, 0, 0))

    async def fleet(address):
        async with AsyncClient(address) as client:
            is_map, large = (await client.describe()).keeps_map, await client.episode(TEXT)
            walk = (
                [place(step, 63) for step in range(8)] if is_map else [place(step, 2) for step in range(66)]
            )
            for seen in walk:  # 505 places, or 66 steps
                await large.step(seen)
            small, rounds = [await client.episode(TEXT) for _ in range(24)], []
            for step in range(4):
                steps = [each.step(place(step, 4)) for each in small]
                rounds.append(await asyncio.gather(*steps[:12], large.step(walk[-1]), *steps[12:]))
            return rounds, sum(each.replays for each in (large, *small))

    limit = round(server.memory_mb() + 160)
    with serving(bundle, "--memory-mb", limit) as tight:
        rounds, replays = asyncio.run(fleet(tight.address))
        assert tight.memory_mb("VmHWM") < limit
    assert replays == 0 and {own[12].batch_size for own in rounds} == {1}
    assert max(each.batch_size for own in rounds for each in own) > 1


def test_the_examples(server, tmp_path):
    assert "step 1:" in output(sys.executable, EXAMPLES / "robot_loop.py", server.address)
    check_the_mattersim_loop(server, tmp_path)
