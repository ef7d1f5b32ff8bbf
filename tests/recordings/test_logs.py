"""An episode's id, from the caller to the server's log."""

import json
import subprocess
from dataclasses import replace

import pytest

import vlnse
from tests.commands import command_line
from tests.servers import serving, wait_until
from tests.serving.episodes import START, make_script, next_answer, play, raw_stream
from vlnse_client import Client, InvalidInput


@pytest.fixture(scope="module")
def server(bundle):
    with serving(bundle) as running:
        yield running


def lines(server, event, episode_id):
    def found():
        return [each for each in server.events(event) if each["episode"] == episode_id]

    wait_until(found)
    return found()


@pytest.mark.parametrize("in_process", [False, True])
def test_the_id_is_in_decisions_and_errors(bundle, server, in_process):
    script = make_script(0)
    with vlnse.load(bundle) if in_process else Client(server.address) as client:
        with client.episode(script.text, episode_id="küche/7") as episode:
            assert episode.step(script.observations[0]).episode_id == episode.id == "küche/7"
            with pytest.raises(InvalidInput, match=r"degrees.*\(episode küche/7\)") as raised:
                episode.step(replace(script.observations[0], heading=90))
            assert raised.value.episode_id == "küche/7"
        with pytest.raises(InvalidInput, match=r"blank.*episode 8"):
            client.episode(" ", episode_id="8")
        assert len({play(client, script)[0].episode_id for _ in range(3)}) == 3
        for bad in ("", "a\nb", " a", "x" * 129, 7):
            with pytest.raises(InvalidInput, match="episode_id must be"):
                client.episode(script.text, episode_id=bad)


def test_the_log_says_how_an_episode_went_and_never_what_was_asked(server):
    script = make_script(1)
    with Client(server.address) as client:
        with client.episode(script.text, max_moves=2, episode_id="job") as episode:
            with pytest.raises(InvalidInput):
                episode.step(replace(script.observations[0], heading=90))
            for seen in script.observations:
                episode.step(seen)
        with pytest.raises(InvalidInput, match="geheimnis"):
            client.episode("geheimnis im tresor", episode_id="foreign")
    [end], [refused] = lines(server, "episode", "job"), lines(server, "refused", "job")
    assert (end["bundle"], end["outcome"], end["steps"], end["refused"]) == (
        episode.bundle,
        "move_limit",
        5,
        1,
    )
    assert 0 < end["mean_step_ms"] <= end["slowest_step_ms"] <= 1000 * end["seconds"] + 1
    assert "127.0.0.1" in end["peer"]
    assert refused["step"] == 1 and "is it in degrees" in refused["reason"]
    assert "too few" in lines(server, "refused", "foreign")[0]["reason"]
    assert not any(secret in "".join(server.lines) for secret in ("geheimnis", script.text))


def test_a_client_that_gives_no_id_gets_one_and_a_vanished_one_is_logged(server):
    with raw_stream(server.address) as (send, call):
        send(START)
        episode_id = next_answer(call).started.episode_id
        call.cancel()
    assert lines(server, "episode", episode_id)[0]["outcome"] == "unfinished"


def test_a_log_that_nobody_reads_holds_up_nothing(bundle):
    command = command_line("vlnse-server", "--bundle", bundle, "--port", 0)
    with subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096) as process:
        try:
            with Client(json.loads(process.stderr.readline())["address"]) as client:
                for seed in range(100):
                    assert len(play(client, make_script(seed, steps=1), timeout=30)) == 1
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
