"""Robots with default settings, some with photos and one on a slow link, while every replica fails."""

import asyncio
import time
from contextlib import AsyncExitStack, ExitStack

import pytest

from benchmarks.painting import saved, scenery
from tests.pictures.steps import with_panorama
from tests.servers import serving, wait_until
from tests.serving.episodes import Script, assert_scores, make_script, play, port_of
from tests.serving.wires import wire_to
from vlnse_client import AsyncClient, Client

OUTAGE_SECONDS, UPLINK = 20, 500_000  # bytes a second
ROBOTS, ROOM = 12, 4  # three replicas hold them all, and one does not


def photo_script(seed, nbytes, steps):
    photos = (saved(scenery(128, 64, seed + step), "JPEG").ljust(nbytes, b"\0") for step in range(steps))
    return Script("Pass the sofa and stop.", [with_panorama(photo) for photo in photos])


@pytest.mark.alone
def test_no_episode_is_lost_to_an_outage_a_full_survivor_or_a_slow_link(picture_bundle):
    overflowed = asyncio.Event()  # robots keep their room on the survivor until it has turned one away
    scripts = [photo_script(0, 5_000_000, steps=1)]
    scripts += [
        photo_script(seed, 300_000, 3) if seed % 2 else make_script(seed, 3) for seed in range(1, ROBOTS)
    ]

    def wreak_havoc():
        wait_until(lambda: sum(each.metrics()["vlnse_open_episodes"] for each in replicas) == ROBOTS)
        time.sleep(0.7)  # into their walks
        for replica in replicas:
            replica.stop()
        time.sleep(OUTAGE_SECONDS)
        survivor = stack.enter_context(
            serving(picture_bundle, *flags, "--port", port_of(replicas[0].address))
        )
        wait_until(lambda: survivor.metrics()['vlnse_refusals_total{cause="episodes"}'])
        return survivor

    async def havoc():
        try:
            return await asyncio.to_thread(wreak_havoc)
        finally:
            overflowed.set()

    async def robot(client, script, timeout):
        async with client.episode(script.text, wait=True) as episode:
            decisions = []
            for seen in script.observations:
                decisions.append(await episode.step(seen, timeout))
                await (overflowed.wait() if episode.replays else asyncio.sleep(0.6))  # it drives
            return decisions, episode.replays

    async def fleet():
        async with AsyncExitStack() as clients:
            slow = await clients.enter_async_context(AsyncClient(uplink.address))
            rest = await clients.enter_async_context(AsyncClient([each.address for each in replicas]))
            # The outage and the upload take 30 s between them, which is the whole default deadline.
            first = asyncio.create_task(robot(slow, scripts[0], 120))
            await asyncio.sleep(0.5)
            others = (robot(rest, script, None) for script in scripts[1:])
            return await asyncio.gather(havoc(), first, *others)

    with ExitStack() as stack:
        flags = ("--max-episodes", ROOM)
        replicas = [stack.enter_context(serving(picture_bundle, *flags)) for _ in range(3)]
        uplink = stack.enter_context(wire_to(replicas[0].address, UPLINK))
        survivor, *played = asyncio.run(fleet())
        with Client(survivor.address) as client:
            for script, (decisions, replays) in zip(scripts, played, strict=True):
                assert_scores(decisions, [each.scores for each in play(client, script)])
                assert replays == 1
