"""--memory-mb holds while large requests arrive, whichever client sends them."""

import asyncio
from contextlib import AsyncExitStack

import grpc
import pytest

from benchmarks.painting import saved, scenery
from tests.pictures.steps import with_panorama
from tests.servers import serving
from tests.serving.episodes import START, assert_scores, make_script, play
from vlnse_client import AsyncClient, Client
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import encode_step
from vlnse_client.transport import NAVIGATE

# Cameras put data of their own after the pixels. It makes the file large, and keeps decoding quick.
PHOTO = saved(scenery(256, 128), "JPEG").ljust(5_000_000, b"\0")
SEEN = with_panorama(PHOTO)
STEP = encode_step(SEEN, 1, 1)
TEXT = wire.Request.FromString(START).start.instruction
TENFOLD = pytest.param(10, marks=pytest.mark.slow)


def length_delimited(number, data):
    return bytes([number << 3 | 2]) + wire.Piece(data=data).SerializeToString()[1:]


async def answer(call):
    while (reply := await call.read()) is not grpc.aio.EOF and reply.HasField("working"):
        pass
    return reply


async def plain_robot(channel, request, ready):
    """As navigator.proto asks: it replays when its stream breaks. It sends each request whole."""
    start = wire.Start(instruction=TEXT, wait=True)
    for attempt in range(20):
        call = channel.stream_stream(NAVIGATE, response_deserializer=wire.Reply.FromString)()
        try:
            await call.write(wire.Request(start=start).SerializeToString())
            start.replay.features_identity = (await answer(call)).started.features_identity
            if not attempt:
                await ready()
            await call.write(request)
            return await answer(call)
        except (grpc.RpcError, asyncio.InvalidStateError):
            await asyncio.sleep(0.05)
        finally:
            call.cancel()
    raise AssertionError("it was sent away 20 times")


async def our_robot(client, ready):
    async with client.episode(TEXT, wait=True) as episode:
        await ready()
        decision = await episode.step(SEEN, timeout=300)
        assert episode.replays == 0
        return decision


async def burst(server, count, robot, connect):
    """Robots on 40 connections. All that the server admits wait for each other, and then send at once."""
    started, go = [], asyncio.Event()

    async def ready():
        started.append(True)
        await go.wait()

    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(connect(server.address)) for _ in range(40)]
        robots = asyncio.gather(*(robot(connections[index % 40], ready) for index in range(count)))
        while len(started) + server.metrics()["vlnse_waiting_episodes"] < count and not robots.done():
            await asyncio.sleep(0.1)
        go.set()
        return await robots


def plain_channel(address):
    return grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])


@pytest.mark.parametrize("load", [1, TENFOLD])
@pytest.mark.parametrize("client", ["ours", "plain"])
def test_robots_that_all_send_a_photo_at_once_are_served_within_the_limit(picture_bundle, client, load):
    async def plain(channel, ready):
        return (await plain_robot(channel, STEP, ready)).decision

    robots = {"ours": (our_robot, AsyncClient), "plain": (plain, plain_channel)}[client]
    with serving(picture_bundle, "--memory-mb", 800) as server, Client(server.address) as alone:
        decisions = asyncio.run(burst(server, 80 * load, *robots))
        print(f"peak {server.memory_mb('VmHWM'):.0f} MB", server.events("memory_full"))
        assert server.memory_mb("VmHWM") < 800
        assert server.metrics()["vlnse_request_memory_bytes"] == 0
        assert_scores(decisions, [alone.episode(TEXT).step(SEEN).scores] * len(decisions))


@pytest.mark.parametrize("load", [1, 10])
def test_millions_of_empty_candidates_are_refused_unparsed(picture_bundle, load):
    step = wire.Step(tag=7).SerializeToString() + length_delimited(3, b"\x1a\x00" * 15_000_000)
    request, script = length_delimited(2, step), make_script(0)
    with serving(picture_bundle, "--memory-mb", 720) as server, Client(server.address) as bystander:
        expected = [each.scores for each in play(bystander, script)]
        episode = bystander.episode(script.text)
        replies = asyncio.run(
            burst(server, load, lambda channel, ready: plain_robot(channel, request, ready), plain_channel)
        )
        print(f"peak {server.memory_mb('VmHWM'):.0f} MB", server.events("memory_full"))
        assert all(each.refusal.tag == 7 and "64 candidates" in each.refusal.message for each in replies)
        assert server.memory_mb("VmHWM") < 720
        assert_scores([episode.step(seen) for seen in script.observations], expected)
        assert episode.replays == 0


def test_on_the_smallest_budget_photos_wait_their_turn_and_are_not_charged_once_answered(
    picture_bundle, picture_server
):
    limit = round(picture_server.memory_mb() + 260)
    with serving(picture_bundle, "--memory-mb", limit, "--max-picture-pixels", 10**6) as server:
        assert len(asyncio.run(burst(server, 8, our_robot, AsyncClient))) == 8
        with Client(server.address) as client, client.episode(TEXT) as episode:
            before = server.metrics()["vlnse_episode_memory_bytes"]
            episode.step(SEEN)
            after = server.metrics()
        assert after["vlnse_episode_memory_bytes"] + after["vlnse_request_memory_bytes"] < before + 50_000
        assert server.memory_mb("VmHWM") < limit
