"""`--bundles`: every bundle of a folder behind one port, each under its name."""

import asyncio
import os
import random
import shutil
import signal
from concurrent import futures

import grpc
import pytest

from tests.commands import refusal, run_json
from tests.members import make_bundle
from tests.servers import serving, wait_until
from tests.serving.episodes import FAULTY, assert_scores, expected_scores, make_script, play, point
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import read_manifest
from vlnse_client import AsyncClient, BundleMismatch, Client, InvalidInput, ServerFull
from vlnse_client import navigator_pb2 as wire

SCRIPT = make_script(0)
pytestmark = pytest.mark.xdist_group("models")


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """No two give the same scores."""
    return [make_bundle(tmp_path_factory.mktemp("building"), members=1, seed=seed) for seed in range(21)]


@pytest.fixture(scope="module")
def right_scores(bundles):
    """Of SCRIPT, by the bundle's id."""
    loaded = (load_bundle(each, "cpu") for each in bundles)
    return {each.id: expected_scores(each.ensemble, SCRIPT) for each in loaded}


def folder_of(tmp_path, **bundles):
    (folder := tmp_path / "models").mkdir(parents=True, exist_ok=True)
    for name, bundle in bundles.items():
        point(folder / f"{name}.bundle", bundle)
    return folder


def id_of(bundle):
    return read_manifest(bundle).id


def reload(server, lines):
    """Each model's result."""
    before = len(server.events("reload"))
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: len(server.events("reload")) >= before + lines, 120)
    return {each["model"]: each["result"] for each in server.events("reload")[before:]}


@pytest.mark.parametrize("workers", [1, 2])
def test_twenty_bundles_under_load_lose_no_episode_and_no_score_through_reloads(
    bundles, right_scores, tmp_path, workers
):
    names = [f"site-{number}" for number in range(20)]
    on_disk, spare = dict(zip(names, bundles, strict=False)), bundles[20]
    folder, draw, played = folder_of(tmp_path, **on_disk), random.Random(0), []
    ever = {name: {id_of(bundle)} for name, bundle in on_disk.items()}

    async def robot(name, is_over):
        async with AsyncClient(server.address, model=name) as client:
            while not is_over.is_set():
                async with client.episode(SCRIPT.text) as episode:
                    decisions = []
                    for seen in SCRIPT.observations:
                        decisions.append(await episode.step(seen))
                        await asyncio.sleep(draw.random() * 0.1)
                played.append((name, decisions, episode.replays))

    async def scene():
        nonlocal spare
        is_over = asyncio.Event()
        robots = asyncio.gather(*(robot(name, is_over) for name in names * 2))
        for _ in range(3):
            await asyncio.sleep(0.5)
            for name in (changed := draw.sample(names, 5)):  # each gets what another had
                on_disk[name], spare = spare, on_disk[name]
                ever[name].add(id_of(on_disk[name]))
            folder_of(tmp_path, **on_disk)
            results = await asyncio.to_thread(reload, server, 20 * workers)
            assert results == {name: "loaded" if name in changed else "unchanged" for name in names}
        count = len(played)
        while len(played) < count + 120 and not robots.done():
            await asyncio.sleep(0.1)
        is_over.set()
        await robots

    with serving(folder, "--workers", workers) as server:
        asyncio.run(scene())
        for name in names:
            with Client(server.address, model=name) as client:
                assert client.describe().bundle == id_of(on_disk[name])
        wait_until(lambda: server.metrics()["vlnse_loaded_bundles"] == 20)
        metrics = server.metrics()
    for name, decisions, replays in played:
        [bundle] = {each.bundle for each in decisions}
        assert bundle in ever[name] and not replays
        assert_scores(decisions, right_scores[bundle])
    for name in names:
        own = [decisions for model, decisions, _ in played if model == name]
        assert {each[0].bundle for each in own} >= {id_of(on_disk[name])}
        assert metrics[f'vlnse_episodes_total{{kind="new",model="{name}"}}'] == len(own)
        assert metrics[f'vlnse_step_seconds_count{{model="{name}"}}'] == 5 * len(own)


def test_a_reload_adds_replaces_and_retires_and_a_damaged_bundle_spoils_no_other(
    bundles, right_scores, tmp_path
):
    folder = folder_of(tmp_path, office=bundles[0], depot=bundles[1], **{"hôpital 2": bundles[2]})
    (folder / "._office.bundle").touch()
    (folder / "notes.txt").touch()
    damaged = shutil.copytree(bundles[5], tmp_path / "damaged")
    (damaged / "episode.npz").write_bytes(b"")
    with serving(folder) as server, Client(server.address, model="depot") as depot:
        assert [each["model"] for each in server.events("ready")[0]["models"]] == depot.models()
        episode = depot.episode(SCRIPT.text)
        decisions = [episode.step(SCRIPT.observations[0])]
        (folder / "depot.bundle").unlink()
        folder_of(tmp_path, office=bundles[3], shop=bundles[4], **{"hôpital 2": damaged})
        expected = {"depot": "retired", "office": "loaded", "shop": "loaded", "hôpital 2": "failed"}
        assert reload(server, 4) == expected

        assert server.metrics()['vlnse_model_episodes{model="depot"}'] == 1
        decisions += [episode.step(seen) for seen in SCRIPT.observations[1:]]
        assert_scores(decisions, right_scores[id_of(bundles[1])])
        episode.close()
        for call in (depot.describe, lambda: depot.episode("go")):
            with pytest.raises(BundleMismatch, match=r"no model 'depot'. It offers: hôpital 2, office, shop"):
                call()
        for name, bundle in {"office": bundles[3], "shop": bundles[4], "hôpital 2": bundles[2]}.items():
            with Client(server.address, model=name) as client:
                assert_scores(play(client, SCRIPT), right_scores[id_of(bundle)])
        wait_until(lambda: {each["model"] for each in server.events("unloaded")} == {"depot", "office"})
        assert server.events("episode")[0]["model"] == "depot"

        folder.rename(tmp_path / "unmounted")
        assert set(reload(server, 3).values()) == {"failed"} and len(depot.models()) == 3


def test_one_bundle_needs_no_name_and_its_episodes_outlive_the_arrival_of_another(
    bundles, right_scores, tmp_path
):
    folder = folder_of(tmp_path, office=bundles[0])
    with serving(folder, "--idle-seconds", 1) as server, Client(server.address) as client:
        assert client.describe().model == "office"
        episode = client.episode(SCRIPT.text)
        folder_of(tmp_path, depot=bundles[1])
        reload(server, 2)
        wait_until(lambda: server.events("episode"))  # its stream is dropped
        decisions = [episode.step(seen) for seen in SCRIPT.observations]
        assert_scores(decisions, right_scores[id_of(bundles[0])])
        assert episode.replays
        with pytest.raises(InvalidInput, match=r"several models.*depot, office"):
            client.episode("go")

        describe = "vlnse-client", "describe", server.address
        assert run_json(*describe) == {"models": ["depot", "office"]}
        assert run_json(*describe, "--model", "depot")["bundle"] == id_of(bundles[1])
        assert run_json(*describe, env=os.environ | {"VLNSE_MODEL": "office"})["bundle"] == id_of(bundles[0])
        load = "--model", "depot", "--concurrency", 2, "--duration", 1, "--warmup", 0
        assert not run_json("vlnse-client", "load", server.address, *load)["errors"]


def test_failover_finds_the_replica_with_the_model_and_recordings_know_its_name(
    bundles, right_scores, tmp_path
):
    both, kept = folder_of(tmp_path / "a", office=bundles[0], depot=bundles[1]), tmp_path / "kept"
    with (
        serving(both, "--record", kept) as victim,
        serving(folder_of(tmp_path / "b", depot=bundles[1])) as elsewhere,
        serving(point(tmp_path / "office.bundle", bundles[0])) as single,
    ):
        for name in ("office", "depot", "depot"):
            with Client(victim.address, model=name) as client:
                play(client, SCRIPT)
        with Client([victim.address, elsewhere.address, single.address], model="office") as client:
            assert {client.describe().bundle for _ in range(3)} == {id_of(bundles[0])}
            episode = next(
                e for _ in range(6) if (e := client.episode(SCRIPT.text))._stream.address == victim.address
            )
            decisions = [episode.step(seen) for seen in SCRIPT.observations[:2]]
            victim.process.terminate()
            victim.process.send_signal(signal.SIGINT)
            victim.process.wait()
            decisions += [episode.step(seen) for seen in SCRIPT.observations[2:]]
            assert_scores(decisions, right_scores[id_of(bundles[0])])
            assert episode._stream.address == single.address and not elsewhere.events("episode")

    replayed = run_json("vlnse", "replay", kept, "--bundle", both / "depot.bundle")
    assert (replayed["episodes"], replayed["agreement"]) == (2, 1)
    assert "depot, office. Choose one with --model" in refusal(
        "vlnse", "replay", kept, "--bundle", bundles[0]
    )
    assert run_json("vlnse", "replay", kept, "--bundle", bundles[0], "--model", "office")["steps"] == 7


def test_a_server_that_ignores_the_name_is_not_taken_for_the_model():
    """As servers before 0.3 do, whose one bundle may be another building's."""

    def navigate(requests, _):
        for _ in requests:
            yield wire.Reply(started=wire.Started(bundle="another")).SerializeToString()

    handlers = {
        "Navigate": grpc.stream_stream_rpc_method_handler(navigate),
        "Describe": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
    }
    service = grpc.method_handlers_generic_handler("vlnse.v1.Navigator", handlers)
    server = grpc.server(futures.ThreadPoolExecutor(4), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"127.0.0.1:{port}", model="office") as client:
            for call in (client.describe, lambda: client.episode("go")):
                with pytest.raises(BundleMismatch, match="does not know models by name"):
                    call()
    finally:
        server.stop(0)


def test_a_busy_model_leaves_room_and_time_for_another(bundles, right_scores, tmp_path):
    folder = folder_of(tmp_path, busy=bundles[0], quiet=bundles[1])

    async def scene():
        async with (
            AsyncClient(server.address, model="busy") as busy,
            AsyncClient(server.address, model="quiet") as quiet,
        ):
            # Each of these takes a quarter of a second to start, and is too long for one batch to hold many.
            starts = [asyncio.ensure_future(busy.episode("go " * 50 + "busy")) for _ in range(40)]
            await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
            async with quiet.episode(SCRIPT.text) as episode:
                assert not all(each.done() for each in starts)  # it did not queue behind them
                decisions = [await episode.step(seen) for seen in SCRIPT.observations]
            assert_scores(decisions, right_scores[id_of(bundles[1])])
            results = await asyncio.gather(*starts, return_exceptions=True)
            refused = [each for each in results if isinstance(each, ServerFull)]
            assert len(refused) == 20 and "the model 'busy' has its share" in str(refused[0])

    with serving(folder, "--max-episodes", 30, **FAULTY) as server:
        asyncio.run(scene())


def test_what_cannot_be_served_is_named_and_a_flag_wins_over_the_images_variable(bundles, tmp_path):
    assert "No such file" in refusal("vlnse-server", "--bundles", tmp_path / "missing")
    assert "give --bundle" in refusal("vlnse-server", "--bundles", bundles[0])
    folder = folder_of(tmp_path, office=bundles[0])
    assert "exactly one" in refusal("vlnse-server", "--bundles", folder, "--bundle", bundles[0])
    with serving(folder, env=os.environ | {"VLNSE_BUNDLE": "/bundle"}) as server:
        assert len(server.events("ready")[0]["models"]) == 1
    folder_of(tmp_path, depot=tmp_path / "gone")
    assert "depot.bundle is not a bundle" in refusal("vlnse-server", "--bundles", folder)
