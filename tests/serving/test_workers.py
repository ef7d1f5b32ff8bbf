"""Several processes behind one port."""

import asyncio
import os
import secrets
import shutil
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

from tests.commands import refusal
from tests.servers import serving, wait_until
from tests.serving.episodes import FAULTY, assert_scores, expected_scores, make_script, play, point, port_of
from tests.serving.faulty_server import HANG, NO_RELOAD
from vlnse.base.errors import InputError
from vlnse.bundle.manifest import read_manifest
from vlnse.recordings.episodes import Recordings
from vlnse_client import AsyncClient, Client, ServerFull, Unavailable
from vlnse_server.ports import Ports, claim
from vlnse_server.workers.shares import divide, gpus_for

SCRIPT = make_script(0)


def pids(server):
    return {line["worker"]: line["pid"] for line in server.events("worker_ready")}


def by_worker(server, count):
    wait_until(lambda: len(server.events("episode")) >= count)
    return Counter(line["worker"] for line in server.events("episode"))


def one_on_each(client, stack):
    """An open episode for each of two workers."""
    episodes = {}
    for _ in range(30):
        episode = stack.enter_context(client.episode(SCRIPT.text))
        episodes[episode._stream.started.worker] = episode
        if len(episodes) == 2:
            return episodes
    raise AssertionError("one worker got every episode")


def test_one_client_reaches_both_and_sees_one_server(bundle, ensemble, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    flags = "--workers", 2, "--threads", 2, "--max-episodes", 100, "--memory-mb", 1000, "--record", tmp_path
    scripts = [make_script(seed) for seed in range(160)]

    async def fleet(address):
        waiting, got = iter(enumerate(scripts)), {}

        async def robot(client):
            for seed, script in waiting:
                async with client.episode(script.text) as episode:
                    got[seed] = [await episode.step(seen) for seen in script.observations]

        async with AsyncClient(address) as client:
            await asyncio.gather(*(robot(client) for _ in range(8)))
            return got, await client.describe()

    with serving(bundle, *flags, env=os.environ | {"TMPDIR": str(temporary)}) as server:
        got, described = asyncio.run(fleet(server.address))
        assert min(by_worker(server, 160)[index] for index in (0, 1)) > 16
        metrics = server.metrics()
        assert metrics['vlnse_episodes_total{kind="new"}'] == 160
        assert metrics["vlnse_step_seconds_count"] == metrics['vlnse_step_seconds_bucket{le="+Inf"}'] == 800
        assert (metrics["vlnse_ready"], metrics["vlnse_workers"], metrics["vlnse_max_episodes"]) == (
            1,
            2,
            100,
        )
        assert 0 < metrics["vlnse_episode_memory_budget_bytes"] < 0.8 * 700 * 2**20
        assert (described.workers, described.limits.max_episodes) == (2, 100)
        assert [line["threads"] for line in server.events("worker_ready")] == [1, 1]

        mapped = [
            {
                line.split()[-1]
                for line in Path(f"/proc/{pid}/maps").read_text().splitlines()
                if str(temporary) in line
            }
            for pid in pids(server).values()
        ]
        assert mapped[0] == mapped[1] and len(mapped[0]) == 4  # two graphs of two members

        for count in (1, 2):
            assert "in use" in refusal(
                "vlnse-server", "--bundle", bundle, "--port", port_of(server.address), "--workers", count
            )
        server.process.terminate()
        assert server.process.wait(30) == 0
    for seed, script in enumerate(scripts[:20]):
        assert_scores(got[seed], expected_scores(ensemble, script))
    assert [len(each.steps) for each in Recordings([tmp_path])] == [5] * 160
    assert list(temporary.glob("vlnse-*")) == []


def test_reload_and_drain_reach_every_worker(bundle, twin_bundle, ensemble, tmp_path):
    link, settings = point(tmp_path / "live", bundle), os.environ | {"TMPDIR": str(tmp_path)}
    with serving(link, "--workers", 2, env=settings) as server, Client(server.address, retries=0) as client:
        before = set(tmp_path.glob("vlnse-*/*/"))
        point(link, twin_bundle)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(server.events("unloaded")) == 2 and not any(map(Path.exists, before)))
        with ExitStack() as stack:
            episodes = one_on_each(client, stack).values()
            assert {each.bundle for each in episodes} == {read_manifest(twin_bundle).id}
            for pid in (server.process.pid, *pids(server).values()):  # as systemd and Ctrl-C do
                os.kill(pid, signal.SIGINT)
            wait_until(lambda: server.metrics()["vlnse_ready"] == 0)
            with pytest.raises(Unavailable, match="shutting down"):
                client.episode("go")
            for episode in episodes:
                assert_scores(list(map(episode.step, SCRIPT.observations)), expected_scores(ensemble, SCRIPT))
        assert server.process.wait(30) == 0
    assert len(before) == 4 and not server.events("worker_lost")


def test_a_dead_or_hung_worker_is_replaced(bundle, twin_bundle, ensemble, tmp_path):
    link, steps = point(tmp_path / "live", bundle), "vlnse_step_seconds_count"
    with (
        serving(link, "--workers", 2, "--hang-seconds", 1, **FAULTY) as server,
        Client(server.address) as client,
    ):
        with ExitStack() as stack:
            episode = one_on_each(client, stack)[1]
            decisions = [episode.step(SCRIPT.observations[0])]
            assert server.metrics()[steps] == 1
            point(link, twin_bundle)
            os.kill(pids(server)[1], signal.SIGKILL)
            decisions += map(episode.step, SCRIPT.observations[1:])
        assert_scores(decisions, expected_scores(ensemble, SCRIPT))
        wait_until(lambda: len(server.events("worker_ready")) == 3 and server.events("reload"))
        metrics = server.metrics()
        assert (metrics[steps], metrics["vlnse_worker_restarts_total"], metrics["vlnse_workers"]) == (6, 1, 2)
        # The replacement found another bundle, and the rest have followed it.
        assert [read_manifest(twin_bundle).id in name for name in metrics if "bundle_info" in name] == [True]
        with ExitStack() as stack:
            one_on_each(client, stack)

        with Client(server.address, retries=0) as once, pytest.raises(Unavailable):
            once.episode("go").step(replace(SCRIPT.observations[0], heading=HANG))
        wait_until(lambda: len(server.events("worker_ready")) == 4)
        assert [line["reason"] for line in server.events("worker_lost")] == [None, "It hung."]
        with ThreadPoolExecutor(4) as pool:
            assert [len(each) for each in pool.map(lambda _: play(client, SCRIPT), range(8))] == [5] * 8
    # The supervisor has been killed, and its workers have given up the port.
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(port_of(server.address))))


def test_no_episode_waits_for_a_full_worker_while_another_has_room(bundle, ensemble):
    def open_episodes():
        return server.metrics()["vlnse_open_episodes"]

    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        server = stack.enter_context(serving(bundle, "--workers", 2, "--max-episodes", 8))
        robots = [stack.enter_context(Client(server.address)) for _ in range(10)]
        episodes = [robot.episode(SCRIPT.text) for robot in robots[:8]]  # wherever the kernel puts them
        with pytest.raises(ServerFull):
            robots[8].episode("go")

        # Those in one worker's line get the places that come free on the other.
        places = {
            index: [each for each in episodes if each._stream.started.worker == index] for index in (0, 1)
        }
        waiting = pool.submit(places[0][0]._transport.episode, SCRIPT.text, wait=True, timeout=30)
        wait_until(lambda: server.metrics()["vlnse_waiting_episodes"] == 1)
        places[1].pop().close()
        episodes = [*places[0], *places[1], waiting.result()]

        # While the replacement loads, every robot connects to the survivor, which has room for one replay.
        os.kill(pids(server)[1], signal.SIGKILL)
        for decisions in pool.map(lambda each: list(map(each.step, SCRIPT.observations)), episodes):
            assert_scores(decisions, expected_scores(ensemble, SCRIPT))
        wait_until(lambda: open_episodes() == 8)
        assert server.metrics()['vlnse_refusals_total{cause="other_worker"}'] > 0


def test_a_reload_that_one_worker_has_no_room_for_changes_no_worker(bundle, new_bundle, tmp_path):
    def served():
        with Client(server.address) as client, ExitStack() as stack:
            return {each.bundle for each in one_on_each(client, stack).values()}

    link, (old, new) = (
        point(tmp_path / "live", bundle),
        (read_manifest(each).id for each in (bundle, new_bundle)),
    )
    with serving(link, "--workers", 2, "--drain-seconds", 0, **FAULTY) as server:
        with Client(server.address) as client:
            episode = client.episode("go")
            cramped = episode._stream.started.worker
            episode.step(replace(SCRIPT.observations[0], heading=NO_RELOAD))
        point(link, new_bundle)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(server.events("reload")) == 2)
        assert served() == {old}
        reasons = {line["worker"]: line["reason"] for line in server.events("reload")}
        assert "will not fit" in reasons[cramped] and "Another worker" in reasons[1 - cramped]

        # A replacement loads the new bundle, so the worker that cannot follow it is replaced too.
        os.kill(pids(server)[1 - cramped], signal.SIGKILL)
        wait_until(lambda: len(server.events("worker_ready")) == 4, 60)
        assert served() == {new}


def test_weights_that_a_crash_left_go_at_the_next_start(bundle, tmp_path):
    settings = os.environ | {"TMPDIR": str(tmp_path)}
    with serving(bundle, "--workers", 2, env=settings) as crashing:
        wait_until(lambda: len(pids(crashing)) == 2)
        for number in (signal.SIGSTOP, signal.SIGKILL):  # all at once, so that none can tidy up
            for pid in (crashing.process.pid, *pids(crashing).values()):
                os.kill(pid, number)
    [left] = tmp_path.glob("vlnse-*")
    mine = shutil.copytree(left, tmp_path / "vlnse-weights-of-mine")
    with serving(bundle, "--workers", 2, env=settings):
        [in_use] = set(tmp_path.glob("vlnse-*")) - {mine}
        with serving(bundle, env=settings):
            assert (left.exists(), in_use.exists(), mine.exists()) == (False, True, True)


@pytest.mark.parametrize("held", ["127.0.0.1", "::1"])
def test_a_port_is_taken_whichever_address_has_it(bundle, held):
    def ports(host):
        return Ports(host=host, port=port, metrics_host="127.0.0.1", metrics_port=None)

    try:
        family = socket.AF_INET6 if ":" in held else socket.AF_INET
        listener = socket.create_server((held, 0), family=family, reuse_port=True)  # as workers do
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listener:
        port, everywhere = listener.getsockname()[1], "0.0.0.0" if ":" in held else "::"
        for count in (1, 2):
            flags = "--port", port, "--host", everywhere, "--insecure", "--workers", count
            settings = os.environ | {"VLNSE_TOKEN": secrets.token_hex()}
            assert "in use" in refusal("vlnse-server", "--bundle", bundle, *flags, env=settings, timeout=60)
    with claim(ports(held))[1]:  # a server none of whose workers listens just now
        for host in (held, "::", "0.0.0.0"):
            with pytest.raises(InputError, match="in use"):
                claim(ports(host))
        claim(ports("127.0.0.2"))[1].close()


def test_workers_that_cannot_start_say_why_once(bundle):
    message = refusal("vlnse-server", "--bundle", bundle, "--port", 0, "--workers", 2, "--memory-mb", 300)
    assert message.count("will not fit") == 1 and "lower --workers" in message


def test_cores_and_gpus_are_divided(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    shares = divide(3, 8, list(range(2, 10)), gpus_for("auto"), None)
    assert [(each.cores, each.gpu, each.gpu_sharers) for each in shares] == [
        (3, "3", 2),
        (3, "5", 1),
        (2, "3", 2),
    ]
    assert gpus_for("cuda:1") == gpus_for("cpu") == []
    assert [each.cpus for each in shares] == [[2, 3, 4], [5, 6, 7], [8, 9]]
    for cores, cpus in ((2, [0, 1]), (3, [0, 1, 2, 3])):  # too few cores, and a container's quota
        assert [(each.cores, each.cpus, each.gpu_sharers) for each in divide(3, cores, cpus, [], None)] == [
            (1, [], 3)
        ] * 3
