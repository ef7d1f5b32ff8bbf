import asyncio
import itertools
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from benchmarks.fleet import soak
from benchmarks.servers import load
from tests.commands import command_line
from tests.servers import serving, wait_until
from tests.serving.episodes import START, assert_scores, expected_scores, make_script, play, raw_stream
from vlnse.protocol.refusals import Refused
from vlnse_client import Client, DeadlineExceeded, ServerFull
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import encode_step
from vlnse_client.transport import NAVIGATE
from vlnse_server.admission import Admission, Place
from vlnse_server.limits import Limits
from vlnse_server.memory import MB, memory_limit
from vlnse_server.metrics import Metrics
from vlnse_server.scheduler import Lane

SCRIPT = make_script(0)


def test_a_full_server_refuses_new_episodes_but_not_open_ones_or_replays(bundle, ensemble):
    with (
        serving(bundle, "--max-episodes", 2) as server,
        Client(server.address) as client,
        ThreadPoolExecutor() as pool,
    ):

        def in_line(count):
            wait_until(lambda: server.metrics()["vlnse_waiting_episodes"] == count)

        first, second = client.episode(SCRIPT.text), client.episode("go")
        with pytest.raises(ServerFull, match="2 open episodes"):
            client.episode("go")
        assert_scores([first.step(seen) for seen in SCRIPT.observations], expected_scores(ensemble, SCRIPT))

        replay = wire.Replay(features_identity=client.describe().features_identity)
        with raw_stream(server.address) as (send, call):
            send(wire.Request(start=wire.Start(instruction="go", replay=replay)).SerializeToString())
            assert next(call).HasField("started")

        with pytest.raises(DeadlineExceeded):
            client.episode("go", wait=True, timeout=0.2)
        in_line(0)
        waiting = []
        for place in (1, 2):
            waiting.append(pool.submit(client.episode, "go", wait=True))
            in_line(place)
        first.close()
        waiting[0].result()
        assert not waiting[1].done()
        second.close()
        assert len(waiting[1].result().step(SCRIPT.observations[0]).scores) > 1


@pytest.mark.parametrize(
    ("limits", "cause", "admitted"),
    [
        (Limits(), "memory", 75),
        (Limits(max_queue=8), "queue", 8),
        (Limits(max_queue_seconds=0.035), "queue", 4),
    ],
)
def test_each_limit_leaves_headroom_for_replays_and_is_given_back(limits, cause, admitted):
    admission = Admission(limits, lambda: 100 * MB)
    places = [Place(MB, 0.01, replay=False) for _ in range(100)]
    with pytest.raises(Refused) as refusal:
        for place in places:
            admission.admit(place, wait=False)
    assert (refusal.value.cause, admission.episodes) == (cause, admitted)
    places.append(Place(MB, 0.01, replay=True))
    admission.admit(places[-1], wait=False)
    with pytest.raises(Refused, match="no memory left"):
        admission.resize(places[0], 100 * MB)
    for place in places:
        admission.release(place)
    assert (admission.episodes, admission.nbytes) == (0, 0)


def test_batches_keep_to_one_bundle_and_the_budget_and_replays_go_first():
    old, new, batches = SimpleNamespace(), SimpleNamespace(), []

    def work(_, items):
        batches.append("".join(items))
        return items

    async def schedule():
        with ThreadPoolExecutor(1) as worker:
            lane = Lane("start", work, worker, 10, Metrics())
            jobs = [
                (old, "a", 4),
                (new, "b", 4),
                (old, "c", 4),
                (old, "d", 4),
                (new, "e", 50),
                (old, "r", 1, True),
            ]
            answers = [lane.submit(*job) for job in jobs]
            lane.submit(old, "withdrawn").cancel()
            return [result for result, _ in await asyncio.gather(*answers)]

    assert asyncio.run(schedule()) == list("abcder")
    assert batches == ["rac", "b", "d", "e"]


@pytest.mark.parametrize(
    ("line", "folder", "name", "unlimited"),
    [
        ("0::/pod/box", "", "memory.max", "max"),
        ("4:memory:/pod/box", "memory", "memory.limit_in_bytes", 2**63),
    ],
)
def test_the_budget_respects_the_containers_limit(tmp_path, line, folder, name, unlimited):
    box = tmp_path / folder / "pod" / "box"
    box.mkdir(parents=True)
    (box / name).write_text(f"{unlimited}\n")
    (box.parent / name).write_text(f"{300 * MB}\n")
    (tmp_path / "own").write_text(f"2:cpu:/\n{line}\n")
    assert memory_limit(tmp_path, tmp_path / "own") == 300 * MB


def test_clients_that_flood_stall_or_vanish_leak_nothing(bundle, ensemble):
    step = encode_step(SCRIPT.observations[0], 0, 1)
    with (
        serving(bundle, "--idle-seconds", 1.5) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel,
        raw_stream(server.address) as (_, silent),
    ):
        before = server.memory_mb()
        # These send without end, and read nothing.
        floods = [
            channel.stream_stream(NAVIGATE)(itertools.chain([START], itertools.repeat(step)))
            for _ in range(2)
        ]
        command = command_line("vlnse-client", "load", server.address, "--concurrency", 20, "--duration", 120)
        with subprocess.Popen([*command, "--think", "0.3"]) as vanishing:
            try:
                wait_until(lambda: server.metrics()["vlnse_open_episodes"] >= 20)
                assert_scores(play(client, SCRIPT), expected_scores(ensemble, SCRIPT))
            finally:
                vanishing.send_signal(signal.SIGKILL)
        wait_until(lambda: server.metrics()["vlnse_open_episodes"] == 0, 120)
        assert server.metrics()["vlnse_episode_memory_bytes"] == 0
        assert server.memory_mb() < before + 40
        assert silent.code() == grpc.StatusCode.UNAVAILABLE
        assert len(floods) == 2 and all(line.startswith("{") for line in server.lines)


def test_under_overload_admitted_episodes_finish_within_the_memory_limit(bundle, server):
    limit = round(server.memory_mb("VmRSS") + 64)
    with serving(bundle, "--memory-mb", limit) as small:
        with Client(small.address) as client:
            places = client.describe().limits.episode_memory_bytes / (200 * 1024)
        report = load(small.address, "--rate", 300, "--duration", 2, "--think", places / 100, "--steps", 1)
        assert set(report["errors"]) == {"server_full"}
        assert small.metrics()['vlnse_refusals_total{cause="memory"}'] == report["errors"]["server_full"]
        assert small.memory_mb("VmHWM") < limit


def test_memory_is_flat_over_abandoned_streams(bundle):
    result = soak(bundle, steps=4000)
    assert result["open_episodes"] == result["episode_memory_bytes"] == 0
    assert result["growth_mb"] < 6  # the episodes abandoned in that time held several times as much
