import asyncio
import gc
import itertools
import os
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
from tests.serving.episodes import (
    FAULTY,
    START,
    assert_scores,
    expected_scores,
    make_script,
    play,
    raw_stream,
)
from vlnse.base import terminal
from vlnse.base.machine import cpu_quota
from vlnse.bundle.loading import open_graphs
from vlnse.bundle.manifest import read_manifest
from vlnse.protocol.limits import Limits
from vlnse.protocol.refusals import Refused
from vlnse.protocol.sources import Contents, LoadedEnsemble
from vlnse_client import Client, DeadlineExceeded, InvalidInput, ServerFull
from vlnse_client import navigator_pb2 as wire
from vlnse_client.observation import encode_step
from vlnse_client.transport import NAVIGATE
from vlnse_server import served
from vlnse_server.admission import Admission, GpuTables, Reservation
from vlnse_server.journal import Journal
from vlnse_server.memory import MB, memory_limit
from vlnse_server.replica import Replica
from vlnse_server.security import Security
from vlnse_server.service import NavigateCall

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
    places = [Reservation(MB, 0.01, replay=False) for _ in range(100)]
    with pytest.raises(Refused) as refusal:
        for place in places:
            admission.admit(place, wait=False)
    assert (refusal.value.cause, admission.total.episodes) == (cause, admitted)
    places.append(Reservation(MB, 0.01, replay=True))
    admission.admit(places[-1], wait=False)
    with pytest.raises(Refused, match="no memory left"):
        admission.resize(places[0], 100 * MB, 0)
    for place in places:
        admission.release(place)
    assert (admission.total.episodes, admission.total.nbytes) == (0, 0)


def test_an_episode_that_can_never_fit_holds_up_no_line():
    async def scene():
        budget, lent = [100 * MB], [0]
        admission = Admission(Limits(max_episodes=2), lambda: budget[0], lambda: lent[0])

        def come(megabytes):
            return (wanted := Reservation(megabytes * MB, 0, replay=False)), admission.admit(
                wanted, wait=True
            )

        for _ in range(2):  # an empty server, and then one with an episode
            with pytest.raises(Refused, match="even when it is empty") as refusal:
                come(80)
            assert refusal.value.cause == "invalid_input" and come(1)[1] is None
        (_, large), (_, small) = come(60), come(1)
        budget[0], lent[0] = 50 * MB, 50 * MB  # as in a reload
        admission.call_next()
        assert large.exception().cause != "invalid_input" and not small.done()
        assert admission.waiting == 1
        with pytest.raises(Refused, match="full"):
            come(60)

    asyncio.run(scene())


def test_an_instruction_that_a_server_has_no_memory_for_is_refused_and_others_go_on(bundle):
    settings = os.environ | {"EPISODE_BUDGET": "400000"}
    with serving(bundle, env=settings, **FAULTY) as server, Client(server.address) as client:
        with pytest.raises(InvalidInput, match="--memory-mb"):
            client.episode("go " * 78, wait=True, timeout=5)
        assert client.episode("go").step(SCRIPT.observations[0]).options


def test_gpu_tables_count_as_doubled_and_as_never_shrinking():
    def fill(tables, host_bytes, gpu_bytes):
        admitted = []
        with pytest.raises(Refused, match="memory"):
            for _ in range(1000):
                admission.admit(wanted := Reservation(host_bytes, 0, False, gpu_bytes, tables), wait=False)
                admitted.append(wanted)
        for each in admitted:
            admission.release(each)
        return len(admitted)

    admission, tables = Admission(Limits(), lambda: 100 * MB), GpuTables()
    assert fill(tables, 0, MB) == fill(tables, 0, MB) == 37  # rows that were left are used again
    assert fill(GpuTables(), MB, 0) == 100 - 2 * 37  # but not for anything else
    del tables  # as when their bundle is unloaded
    gc.collect()
    assert fill(GpuTables(), MB, 0) == 75
    assert fill(GpuTables(limit=16 * MB), 0, MB) == 6


def test_what_is_counted_for_the_gpu_covers_its_real_tables(bundle, monkeypatch):
    monkeypatch.setattr(served, "free_gpu_bytes", lambda _: 1000 * MB)
    monkeypatch.setattr(served, "measure_batches", lambda ensemble, least, room: least)  # not by the clock
    ensemble = open_graphs(bundle, read_manifest(bundle).ensemble, "cpu", on_device=True)
    source = SimpleNamespace(
        device="cpu",
        contents=lambda: Contents("id", 0),
        load=lambda: LoadedEnsemble(Contents("id", 0), "fp32", ensemble, None),
    )
    stores = [runtime.memories for runtime in ensemble.runtimes]

    async def fill():
        replica = Replica({"": source}, Limits(), Security(None, None))
        stream = SimpleNamespace(write=lambda *_: asyncio.sleep(0), read=lambda *_: asyncio.Event().wait())
        tasks, tables = [], replica.bundles.current[""].tables
        for count in range(1, 121):
            episode = NavigateCall(
                replica, stream, wire.Start(instruction="go left " * 35), Journal(replica, "test")
            )
            tasks.append(asyncio.create_task(episode.run()))
            while replica.metrics.registry.get_sample_value("vlnse_start_seconds_count") < count:
                await asyncio.sleep(0.001)
        real = sum(table.numpy().nbytes for store in stores for table in store._tables.values())
        assert tables.peak / 2 < real <= tables.peak < tables.limit < 800 * MB
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        assert (replica.admission.total.nbytes, replica.admission.committed_bytes) == (0, tables.peak)

    asyncio.run(fill())


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 300 * MB, "cpu.max": "350000 100000"}),
        (
            "0::/pod/box",
            {"pod/box/memory.max": "max", "pod/memory.max": 300 * MB}
            | {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "400000 100000", "cpu.max": "9 1"},
        ),
        (
            "4:memory:/pod/box\n3:cpuset:/other\n2:cpu,cpuacct:/pod/box\n0::/",
            {"memory/pod/box/memory.limit_in_bytes": 2**63, "memory/pod/memory.limit_in_bytes": 300 * MB}
            | {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}
            | {"cpu/pod/box/cpu.cfs_quota_us": 200000, "cpu/pod/box/cpu.cfs_period_us": 50000},
        ),
        (  # in a container, the group's own folder is mounted as the root
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            {"memory/memory.limit_in_bytes": 300 * MB}
            | {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000},
        ),
    ],
)
def test_a_containers_limits_are_found_in_any_control_group(tmp_path, groups, files):
    assert cpu_quota(tmp_path) is None
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        (path := (tmp_path / "sys/fs/cgroup" / name).resolve()).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert (memory_limit(tmp_path), cpu_quota(tmp_path)) == (300 * MB, 4)


@pytest.mark.parametrize(("chosen", "threads"), [({}, "4"), ({"OMP_NUM_THREADS": "9"}, "9")])
def test_commands_keep_torch_to_the_quota_unless_the_user_chose(monkeypatch, chosen, threads):
    monkeypatch.setattr(os, "environ", dict(chosen))
    for name, stand_in in {
        "usable_cores": lambda: 4,
        "visible_cores": lambda: 64,
        "reuse_freed_memory": int,
    }.items():
        monkeypatch.setattr(terminal, name, stand_in)
    seen = []
    terminal.run(lambda: seen.append(os.environ["OMP_NUM_THREADS"]))
    assert seen == [threads]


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
        for flood in floods:
            with pytest.raises(grpc.RpcError):
                list(flood)
        assert server.metrics()['vlnse_refusals_total{cause="idle"}'] >= 3  # the floods, and the silent one
        assert all(line.startswith("{") for line in server.lines)


def test_under_overload_admitted_episodes_finish_within_the_memory_limit(bundle):
    with serving(bundle) as fresh:  # one that other tests have used may have grown, and leave too much room
        limit = round(fresh.memory_mb("VmRSS") + 128)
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
