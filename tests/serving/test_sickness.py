"""A runtime that fails on every batch is the server's fault, and costs no episode."""

import os
from dataclasses import replace
from urllib.error import HTTPError

import pytest

from benchmarks.painting import make_picture_bundle, scenery
from tests.pictures.support import write_encoder
from tests.servers import serving, wait_until
from tests.serving.episodes import FAULTY, assert_scores, expected_scores, health, make_script, play, start_on
from tests.serving.faulty_server import RAISE
from tests.serving.test_workers import pids
from vlnse.pictures.torch_encoder import load_encoder
from vlnse_client import Candidate, Client, DeadlineExceeded, ModelFailure, Observation

SCRIPT = make_script(0, steps=3)


@pytest.fixture(scope="module")
def cues(tmp_path_factory):
    return tmp_path_factory.mktemp("sickness")


@pytest.fixture(scope="module")
def victim(bundle, cues):
    with serving(bundle, env=os.environ | {"SICKNESS": str(cues)}, **FAULTY) as running:
        yield running


@pytest.mark.parametrize(("sickness", "found_by"), [("raise", "start"), ("raise", "step"), ("nan", "step")])
def test_a_sick_replica_sends_its_episodes_away_until_it_recovers(
    server, victim, cues, ensemble, sickness, found_by
):
    expected, cue = expected_scores(ensemble, SCRIPT), cues / str(victim.process.pid)
    with Client([victim.address, server.address]) as client, Client(victim.address) as only:
        begun = start_on(victim, client, SCRIPT.text)
        decisions = [begun.step(SCRIPT.observations[0])]
        cue.write_text(sickness)
        try:
            for _ in range(4 if found_by == "start" else 0):
                assert_scores(play(client, SCRIPT), expected)
            assert_scores([*decisions, *map(begun.step, SCRIPT.observations[1:])], expected)
            wait_until(lambda: health(victim.address) == "NOT_SERVING")
            with pytest.raises(HTTPError, match="503"):
                victim.get("/ready")
            with pytest.raises(DeadlineExceeded, match="self-check"):
                only.episode("go", timeout=0.5)
            metrics = victim.metrics()
            assert (metrics["vlnse_sick"], metrics['vlnse_errors_total{cause="model_failure"}']) == (1, 0)
        finally:
            cue.write_text("")
        assert_scores(play(only, SCRIPT), expected)
        wait_until(lambda: len(victim.events("sick")) == len(victim.events("recovered")) > 0)


def test_neither_a_passing_fault_nor_a_bad_episode_makes_a_replica_sick(victim, cues, ensemble):
    before = len(victim.events("sick"))
    with Client(victim.address) as client, client.episode(SCRIPT.text) as episode:
        with pytest.raises(ModelFailure):
            episode.step(replace(SCRIPT.observations[0], heading=RAISE))
        (cues / str(victim.process.pid)).write_text("once")
        assert_scores(list(map(episode.step, SCRIPT.observations)), expected_scores(ensemble, SCRIPT))
    assert (episode.replays, len(victim.events("sick"))) == (0, before)


@pytest.mark.slow
def test_a_sick_picture_encoder_is_not_blamed_on_the_picture(cues, tmp_path):
    encoder = load_encoder(str(write_encoder(tmp_path / "encoder")))
    bundle = make_picture_bundle(tmp_path / "bundle", encoder.spec)
    seen = Observation(0.0, 0.0, [Candidate("door", 0.0, 0.0, picture=scenery(320, 240))])
    with (
        serving(bundle, env=os.environ | {"SICKNESS": str(cues)}, **FAULTY) as victim,
        serving(bundle) as sound,
        Client([victim.address, sound.address]) as client,
    ):
        episode = start_on(victim, client, SCRIPT.text)
        (cues / str(victim.process.pid)).write_text("encoder")
        assert episode.step(seen).options == ["door"] and episode.replays == 1


def test_a_sick_worker_is_replaced(bundle, cues, ensemble):
    with (
        serving(bundle, "--workers", 2, env=os.environ | {"SICKNESS": str(cues)}, **FAULTY) as server,
        Client(server.address) as client,
        client.episode(SCRIPT.text) as episode,
    ):
        (cues / str(pids(server)[episode._stream.started.worker])).write_text("raise")
        assert_scores(list(map(episode.step, SCRIPT.observations)), expected_scores(ensemble, SCRIPT))
        wait_until(lambda: server.events("worker_lost"))
    assert server.events("worker_lost")[0]["reason"] == "It failed its self-check."
