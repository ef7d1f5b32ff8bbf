"""With default settings, only its deadline ends a call, and a token never meets a proxy."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import grpc
import numpy as np
import pytest

from tests.commands import command_line
from tests.servers import serving, wait_until
from tests.serving.episodes import (
    FAULTY,
    assert_scores,
    expected_scores,
    free_port,
    make_script,
    play,
    port_of,
)
from tests.serving.faulty_server import BUSY, CRAMP
from tests.serving.wires import wire_to
from tests.world import building
from vlnse.base.errors import InputError
from vlnse.evaluation import remote
from vlnse_client import AsyncClient, Client, DeadlineExceeded, InvalidInput
from vlnse_client.episode_stream import EpisodeStream
from vlnse_client.transport import NO_PROXY

SCRIPT = make_script(0, steps=3)
SEEN = SCRIPT.observations


def test_more_addresses_do_not_end_the_trying_sooner(bundle, ensemble):
    dead = [f"127.0.0.1:{free_port()}" for _ in range(7)]
    with serving(bundle) as first, Client([first.address, *dead]) as client, ThreadPoolExecutor() as pool:
        episode = client.episode(SCRIPT.text)
        decisions = [episode.step(SEEN[0])]
        first.stop()
        with pytest.raises(DeadlineExceeded, match=f"Cannot connect to {first.address}"):
            episode.step(SEEN[1], timeout=1.5)
        pending = pool.submit(episode.step, SEEN[1], 120)
        with serving(bundle, "--port", port_of(first.address)):
            decisions += [pending.result(), episode.step(SEEN[2])]
    assert_scores(decisions, expected_scores(ensemble, SCRIPT))


def test_episodes_wait_for_a_full_survivor_and_a_deadline_says_that_it_was_full(bundle, ensemble):
    def finish(episode):
        with episode:
            return [episode.step(seen, 120) for seen in SEEN]

    with (
        serving(bundle, "--max-episodes", 2) as victim,
        serving(bundle, "--max-episodes", 2) as survivor,
        Client([victim.address, survivor.address]) as client,
        ThreadPoolExecutor() as pool,
    ):
        episodes = [client.episode(SCRIPT.text) for _ in range(4)]
        victim.stop()
        with pytest.raises(DeadlineExceeded, match="it has 3 open episodes"):
            for episode in episodes:  # there is headroom for one of the two that must move
                with pytest.raises(InvalidInput):
                    episode.step(replace(SEEN[0], heading=90), timeout=2)
        for decisions in pool.map(finish, episodes):
            assert_scores(decisions, expected_scores(ensemble, SCRIPT))


def test_an_episode_that_outgrows_one_server_moves_to_another(mixed_bundle):
    script = make_script(0, steps=4, width=16, panorama=True)
    script.observations[2] = replace(script.observations[2], heading=CRAMP)
    with (
        serving(mixed_bundle, **FAULTY) as cramped,
        serving(mixed_bundle) as roomy,
        Client([cramped.address, roomy.address]) as client,
    ):
        walks = [play(client, script) for _ in range(2)]  # one begins on each
        assert cramped.metrics()['vlnse_refusals_total{cause="moved"}'] == 1
    assert_scores(walks[0], [each.scores for each in walks[1]])


def test_a_server_with_a_long_queue_of_slow_work_is_not_hung(bundle):
    async def fleet(address):
        async def robot():
            async with client.episode("go " * 70 + "busy") as episode:
                await episode.step(replace(SEEN[0], heading=BUSY))
                return episode.replays

        async with AsyncClient(address) as client:
            return await asyncio.gather(*(robot() for _ in range(24)))

    with serving(bundle, "--hang-seconds", 1.5, **FAULTY) as server:
        assert asyncio.run(fleet(server.address)) == [0] * 24
        assert server.metrics()['vlnse_start_seconds_bucket{le="2.5"}'] < 24  # some waited longer than that
        assert not server.events("hung")


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_upload_is_sent_once_and_is_no_stall(server, blocking):
    """It is refused for its width, once all of it has arrived."""
    large = replace(SEEN[0], panorama=np.zeros((36, 14_000), "f4"))

    async def step(address):
        async with AsyncClient(address, stall_timeout=2.5) as client, client.episode("go") as episode:
            await episode.step(large)

    with wire_to(server.address, 500_000) as wire, pytest.raises(InvalidInput, match="width 14000"):
        began = time.monotonic()
        if blocking:
            with Client(wire.address, stall_timeout=2.5) as client:
                client.episode("go").step(large)
        else:
            asyncio.run(step(wire.address))
    assert time.monotonic() - began > 3 and wire.sent < 1.1 * large.panorama.nbytes


def test_loopback_never_goes_through_a_proxy(server):
    script = """
import grpc, sys, vlnse_client
port = sys.argv[1]
for host in ("127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1") if sys.argv[2] == "ours" else ():
    vlnse_client.Client(f"{host}:{port}", token="secret").describe()
if sys.argv[2] == "plain":
    grpc.channel_ready_future(grpc.insecure_channel(f"127.0.0.1:{port}")).result(30)
"""
    with wire_to(server.address, proxy=True) as proxy:
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env["http_proxy"] = f"http://{proxy.address}"
        for client, proxied in (("ours", False), ("plain", True)):
            subprocess.run(
                [sys.executable, "-c", script, port_of(server.address), client], env=env, check=True
            )
            assert bool(proxy.connections) == proxied


@pytest.mark.parametrize(
    ("settings", "direct"),
    [({"token": "secret", "insecure": True}, True), ({"token": "secret", "tls": True}, False), ({}, False)],
)
def test_a_token_crosses_a_proxy_only_inside_tls(monkeypatch, settings, direct):
    """No channel is opened."""
    for name in ("insecure_channel", "secure_channel"):
        monkeypatch.setattr(grpc, name, lambda *arguments: arguments[-1])
    options = Client("robot.invalid:1", **settings)._channel("robot.invalid:1")
    assert (set(NO_PROXY) <= set(options)) == direct


def test_eval_waits_for_servers_that_are_loading_and_for_room_on_them(bundle, tmp_path):
    data, features = building.write_data(tmp_path), tmp_path / "views.tsv"
    features.write_text("\n".join(building.tsv_lines(building.panoramas(width=32))))
    building.save(data / "R2R_val.json", [building.entry(n, "ab", ["go up"]) for n in range(60)])
    ports = [free_port() for _ in range(3)]
    flags = ("--data", data, "--features", features, "--split", "val", "--json")
    command = command_line(
        "vlnse", "eval", "--server", ",".join(f"127.0.0.1:{port}" for port in ports), *flags
    )
    with ExitStack() as stack, (log := tmp_path / "log").open("w") as errors:
        evaluation = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors))
        stack.callback(evaluation.kill)
        wait_until(lambda: "Waiting up to 120 s" in log.read_text())
        for port in ports:
            stack.enter_context(serving(bundle, "--port", port, "--max-episodes", 2))
        assert json.load(evaluation.stdout)["episodes"] == 60


def test_eval_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(remote, "LOADING_SECONDS", 1)
    with pytest.raises(InputError, match="Cannot connect"):
        remote.RemoteEnsemble(f"127.0.0.1:{free_port()}")


@pytest.mark.parametrize("blocking", [True, False])
def test_a_call_that_waits_out_an_outage_keeps_no_dead_streams(blocking, monkeypatch):
    addresses, alive = [f"127.0.0.1:{free_port()}" for _ in range(2)], []

    class Counting(Client if blocking else AsyncClient):
        async def sleep(self, seconds):
            await super().sleep(0.002)
            if len(alive) % 20 == 0:
                gc.collect()
            alive.append(len(streams))
            if len(alive) > 60:
                raise KeyboardInterrupt if blocking else asyncio.CancelledError

    streams, opened = weakref.WeakSet(), EpisodeStream.__init__
    monkeypatch.setattr(
        EpisodeStream, "__init__", lambda self, *given: opened(self, *given) or streams.add(self)
    )

    async def start():
        async with Counting(addresses) as client:
            await client.episode("go", wait=True)

    with pytest.raises((KeyboardInterrupt, asyncio.CancelledError)):
        Counting(addresses).episode("go", wait=True) if blocking else asyncio.run(start())
    assert alive[60] <= 2


def test_a_client_left_open_is_closed_while_its_threads_still_run(server):
    """Later, an exit hangs whenever it has frozen one of them inside gRPC."""
    script = """
import atexit, sys
atexit.register(lambda: print(client.closed))
from vlnse_client import Client
episode = (client := Client(sys.argv[1])).episode("go")
"""
    command = [sys.executable, "-c", script, server.address]
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "True\n"
