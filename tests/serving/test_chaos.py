"""Three replicas behind deploy/haproxy.cfg, and 200 clients with default settings."""

import asyncio
import itertools
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path

import pytest

import vlnse
from tests.servers import serving, wait_until
from tests.serving.episodes import free_port, make_script, play, point, port_of
from tests.serving.relay import relay
from vlnse_client import AsyncClient, Client

CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
HAPROXY = shutil.which("haproxy", path=os.environ["PATH"] + ":/usr/sbin")
CLIENTS, EPISODES, LOAD = 200, 1000, 0.6
SCRIPTS = [make_script(seed, steps=3 + seed % 6) for seed in range(2 * CLIENTS)]


@contextmanager
def haproxy(addresses, replicas):
    env = {"VLNSE_BIND": f"127.0.0.1:{free_port()}"}
    for number, (address, replica) in enumerate(zip(addresses, replicas, strict=True), 1):
        env[f"VLNSE_REPLICA_{number}"] = address
        env[f"VLNSE_METRICS_PORT_{number}"] = port_of(replica.metrics_address)
    with subprocess.Popen([HAPROXY, "-db", "-f", CONFIG], env=env) as process:
        try:
            with Client(env["VLNSE_BIND"]) as client:
                client.episode("go", wait=True, timeout=60).close()
            yield env["VLNSE_BIND"]
        finally:
            process.kill()


async def drive(address, go_on, period=0.0):
    """Each client takes the next script while `go_on(index)`, and spreads its steps over `period` seconds."""
    played, indices = [], itertools.count()

    async def robot(client, delay):
        await asyncio.sleep(delay)
        while go_on(index := next(indices)):
            script, began, decisions = SCRIPTS[index % len(SCRIPTS)], time.monotonic(), []
            async with client.episode(script.text) as episode:
                for number, seen in enumerate(script.observations, 1):
                    await asyncio.sleep(began + period * number / len(script.observations) - time.monotonic())
                    decisions.append(await episode.step(seen))
            played.append((index % len(SCRIPTS), decisions, episode.replays))

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AsyncClient(address)) for _ in range(CLIENTS)]
        await asyncio.gather(*(robot(client, period * n / CLIENTS) for n, client in enumerate(clients)))
    return played


@pytest.mark.skipif(not HAPROXY, reason="haproxy is not installed")
@pytest.mark.alone
def test_no_episode_is_lost_or_changed(bundle, new_bundle, tmp_path):
    link = point(tmp_path / "live", bundle)
    chance, harm, harmed = random.Random(0), {"drop": 0.0, "delay": 0.0}, Counter()

    def passes(_):
        if chance.random() < harm["delay"]:
            harmed["delay"] += 1
            time.sleep(chance.uniform(0.05, 1.5))
        dropped = chance.random() < harm["drop"]
        harmed["drop"] += dropped
        return not dropped

    def restart(old):
        ports = ("--port", port_of(old.address), "--metrics-port", port_of(old.metrics_address))
        return stack.enter_context(serving(link, *ports))

    def when_busy(replica):
        wait_until(lambda: replica.metrics()["vlnse_open_episodes"] >= 20, 120)
        return replica

    def wreak_havoc():
        harm.update(drop=0.01, delay=0.03)
        when_busy(first).stop()  # SIGKILL
        reborn = restart(first)

        point(link, new_bundle)
        when_busy(third).process.send_signal(signal.SIGHUP)

        when_busy(second).process.send_signal(signal.SIGSTOP)
        time.sleep(7)  # past the clients' stall timeout
        second.process.send_signal(signal.SIGCONT)

        when_busy(reborn).process.terminate()
        assert reborn.process.wait(120) == 0
        harm.update(drop=0, delay=0)
        wait_until(lambda: third.events("unloaded"), 120)

    async def disturbed(period):
        havoc = asyncio.create_task(asyncio.to_thread(wreak_havoc))
        try:
            return await drive(address, lambda index: index < EPISODES or not havoc.done(), period)
        finally:
            await havoc

    with ExitStack() as stack:
        first, second, third = replicas = [stack.enter_context(serving(link)) for _ in range(3)]
        lossy = stack.enter_context(relay(third.address, passes))
        address = stack.enter_context(haproxy([first.address, second.address, lossy], replicas))

        began = time.monotonic()
        calm = asyncio.run(drive(address, lambda index: index < len(SCRIPTS)))
        capacity = len(calm) / (time.monotonic() - began)
        played = asyncio.run(disturbed(CLIENTS / (LOAD * capacity)))

    # Whichever bundle makes a decision, it is the one that it would have made had it had the whole episode.
    newer = vlnse.load(new_bundle)
    undisturbed = [(index, decisions) for index, decisions, _ in calm]
    undisturbed += [(index, play(newer, script)) for index, script in enumerate(SCRIPTS)]
    expected = {(index, own[0].bundle): [each.scores for each in own] for index, own in undisturbed}
    worst = max(
        abs(each.scores - expected[index, each.bundle][step]).max()
        for index, decisions, _ in played
        for step, each in enumerate(decisions)
    )
    replayed = sum(replays > 0 for *_, replays in played)
    print(
        f"capacity {capacity:.0f}/s, {len(played)} episodes, {replayed} replayed, worst {worst:.1e}, {harmed}"
    )
    assert worst <= 1e-5
    assert len(played) >= EPISODES and replayed >= 40
    assert harmed["drop"] and harmed["delay"]
    assert len({each.bundle for _, decisions, _ in played for each in decisions}) == 2
