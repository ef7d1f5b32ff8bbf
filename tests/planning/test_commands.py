"""Planning through the commands, the server, its clients and `vlnse.load`."""

import asyncio
import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vlnse
from tests.commands import refusal, run, run_json
from tests.members import make_member
from tests.servers import serving, wait_until
from vlnse.base.errors import InputError
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.planning import open_buildings, open_planner
from vlnse.members.ensemble_file import EnsembleFile, read_ensemble_file, write_chosen
from vlnse.planning.routes import Building
from vlnse.speaker.planning import speaker_of, valid_plan_calibration
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import open_features
from vlnse.world.graph import load_graph
from vlnse.world.splits import load_split
from vlnse_client import (
    AsyncClient,
    BundleMismatch,
    Client,
    DeadlineExceeded,
    InvalidInput,
    ServerFull,
    Unauthenticated,
)
from vlnse_export.bundling import Planning, export_ensemble, export_members


def planned(planning, folder, *options):
    """The metrics, and each episode's success and chance."""
    out = folder / "episodes.jsonl"
    metrics = run_json(
        "vlnse", "eval", "--plan", *planning.inputs, "--split", "val_unseen:b", "--per-episode", out, *options
    )
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert {each["setting"] for each in [metrics, *rows]} == {"planned"}
    return metrics, *np.array([(row["sr"], row["confidence"]) for row in rows]).T


def copy_of(planning, folder):
    shutil.copytree(
        planning.ensemble.parent, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.bundle")
    )
    return folder / "best.json"


def test_the_speaker_finds_the_way_and_a_bundle_plans_as_its_file_does(planning, tmp_path):
    metrics, success, chances = planned(planning, tmp_path, "--ensemble", planning.ensemble)
    assert planning.quality["setting"] == "planned"
    assert metrics["spl"] > metrics["sr"] - 1e-6 > 60
    assert chances[success > 0].mean() > chances[success == 0].mean() + 0.05
    assert 100 * chances.mean() == pytest.approx(metrics["sr"], abs=12)
    exported, _, same = planned(planning, tmp_path, "--bundle", planning.bundle)
    assert exported == metrics
    np.testing.assert_allclose(same, chances, atol=1e-4)
    deaf, _, low = planned(planning, tmp_path, "--bundle", planning.bundle, "--no-speaker")
    assert deaf["sr"] < 40 and low.mean() < 0.4


def test_a_bundle_carries_its_buildings_whole(planning, world):
    buildings, split = open_buildings(load_bundle(planning.bundle)), load_split(world.data, "val_unseen:b")
    assert list(buildings) == split.scans
    features = open_features(world.features)
    for scan, (graph, views) in buildings.items():
        assert graph.digest == split.graphs[scan].digest
        assert graph.shortest_path(0, 8) == split.graphs[scan].shortest_path(0, 8)
        for name in graph.viewpoints:
            np.testing.assert_array_equal(views.panorama(scan, name), features.panorama(scan, name))


def test_a_bundle_without_plan_is_as_before_and_plans_unfitted(planning, tmp_path):
    manifest = export_ensemble(planning.ensemble, tmp_path / "plain.bundle")
    assert manifest.version == 2 and not any("planning" in name for name in manifest.files)
    said = run(
        "vlnse",
        "eval",
        "--plan",
        "--bundle",
        tmp_path / "plain.bundle",
        *planning.inputs,
        "--split",
        "val_unseen:b",
    )
    assert said.stdout.startswith("Setting: planned in a known building") and "no chances" in said.stderr


def test_a_damaged_building_is_refused(planning, tmp_path):
    bundle = shutil.copytree(planning.bundle, tmp_path / "copy.bundle")
    (bundle / "planning/building-0.npz").write_bytes(b"cut off")
    with pytest.raises(InputError, match="damaged"):
        open_planner(load_bundle(bundle))


def test_a_fit_belongs_to_its_members_and_its_speaker(planning, tmp_path):
    file = read_ensemble_file(copy_of(planning, tmp_path))
    fitted = valid_plan_calibration(file)
    assert fitted.with_speaker and file.calibration is None
    assert valid_plan_calibration(file.model_copy(update={"members": file.members[:1]})) is None
    with (tmp_path / "speaker/speaker.safetensors").open("ab") as speaker:
        speaker.write(b" ")
    assert valid_plan_calibration(file) == fitted.model_copy(update={"with_speaker": None})


def test_a_new_choice_of_members_keeps_the_speaker_and_only_a_fit_that_still_holds(planning, tmp_path):
    before = read_ensemble_file(path := copy_of(planning, tmp_path))
    for members, is_kept in ((before.members, True), (before.members[:1], False)):
        write_chosen(path, EnsembleFile(members=members))
        assert json.loads(path.read_text())["speaker"] == {"path": "speaker"}
        assert bool(read_ensemble_file(path).plan_calibration) == is_kept


def test_a_speaker_must_read_the_members_features(planning):
    with pytest.raises(InputError, match="The speaker and the members disagree"):
        speaker_of(read_ensemble_file(planning.ensemble), FeatureIdentity(width=64))


def test_options_that_do_not_go_together(planning, tmp_path):
    evaluate = "vlnse", "eval", "--ensemble", planning.ensemble, *planning.inputs, "--split", "val_unseen"
    assert "Omit --no-revisit" in refusal(*evaluate, "--plan", "--no-revisit")
    assert "goes with --plan" in refusal(*evaluate, "--no-speaker")
    export = "vlnse-export", "--plan", "--ensemble", planning.ensemble, "--out", tmp_path / "new.bundle"
    assert "--data and --features" in refusal(*export)
    assert "holds no building" in refusal(*export, "--data", tmp_path, "--features", planning.inputs[-1])


@pytest.fixture(scope="module")
def server(planning):
    """With no way to import what the serving image lacks."""
    lacking = (
        "import sys; sys.modules.update(torch=None, scipy=None, h5py=None); import vlnse_server.__main__"
    )
    with serving(planning.bundle, "--max-episodes", 2, program=(sys.executable, "-c", lacking)) as running:
        yield running


@pytest.fixture(scope="module")
def asked(world):
    episode = load_split(world.data, "val_unseen:b").episodes[0]
    return {
        "instruction": episode.instruction,
        "viewpoint": episode.path[0],
        "heading": episode.heading,
        "building": episode.scan,
    }


def test_a_server_plans_as_its_bundle_does(planning, server, tmp_path):
    before = server.metrics()
    metrics, _, chances = planned(planning, tmp_path, "--server", server.address, "--concurrency", 3)
    local, _, same = planned(planning, tmp_path, "--bundle", planning.bundle)
    assert metrics == local
    np.testing.assert_allclose(chances, same, atol=1e-4)
    after = server.metrics()
    for name in ('vlnse_episodes_total{kind="plan"}', "vlnse_plan_seconds_count"):
        assert after[name] - before[name] == metrics["episodes"]
    assert after["vlnse_open_episodes"] == after["vlnse_episode_memory_bytes"] == 0
    assert "cannot plan in house" in refusal(
        "vlnse", "eval", "--plan", "--server", server.address, *planning.inputs, "--split", "val_unseen"
    )


def test_both_clients_and_load_give_one_plan(planning, server, asked, world):
    async def ask():
        async with AsyncClient(server.address) as client:
            return await client.plan(**asked)

    with Client(server.address) as client:
        first, *_ = plans = [
            client.plan(**asked, episode_id="errand"),
            client.plan(**asked),
            asyncio.run(ask()),
        ]
        assert len(client.plan(**asked, destinations=1).destinations) == 1
        assert client.describe().buildings == load_split(world.data, "val_unseen:b").scans
    plans.append(vlnse.load(planning.bundle).plan(**asked))
    plans.append(vlnse.load(planning.ensemble, data=world.data, features=world.features).plan(**asked))
    chances = [each.chance for each in first.destinations]
    assert len(chances) == 3 and chances == sorted(chances, reverse=True)
    for plan in plans:
        assert [each.path for each in plan.destinations] == [each.path for each in first.destinations]
        assert [each.chance for each in plan.destinations] == pytest.approx(chances, abs=1e-4)
    wait_until(lambda: any(each["episode"] == "errand" for each in server.events("plan")))
    with pytest.raises(BundleMismatch, match="holds no building"):
        vlnse.load(planning.ensemble).plan(**asked)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"building": None}, InvalidInput, "several buildings"),
        ({"building": "barn"}, BundleMismatch, "no building 'barn'"),
        ({"viewpoint": "moat"}, InvalidInput, "no viewpoint 'moat'"),
        ({"viewpoint": 3}, InvalidInput, "must be text"),
        ({"heading": 90}, InvalidInput, "degrees"),
        ({"heading": float("nan")}, InvalidInput, "heading"),
        ({"destinations": 0}, InvalidInput, "at least 1"),
        ({"instruction": " "}, InvalidInput, "blank"),
        ({"instruction": "go on . " * 99}, InvalidInput, "truncate=True"),
        ({"instruction": "gehe zum Klavier"}, InvalidInput, "too few"),
        ({"bundle": "another"}, BundleMismatch, "pinned"),
    ],
)
def test_a_bad_plan_is_refused_with_its_cause(server, asked, change, error, message):
    with Client(server.address) as client, pytest.raises(error, match=message):
        client.plan(**asked | change)


def test_a_plan_takes_an_episodes_place_and_may_wait_for_one(server, asked):
    with Client(server.address) as client, ThreadPoolExecutor() as pool, client.episode("go left"):
        with client.episode("go right"):
            with pytest.raises(ServerFull):
                client.plan(**asked)
            with pytest.raises(DeadlineExceeded):
                client.plan(**asked, wait=True, timeout=0.3)
            wait_until(lambda: server.metrics()["vlnse_waiting_episodes"] == 0)
            waiting = pool.submit(client.plan, **asked, wait=True)
            wait_until(lambda: server.metrics()["vlnse_waiting_episodes"] == 1)
            time.sleep(1.5)  # by when a stream would have been sent a Working
        assert waiting.result().destinations


def test_plans_go_by_model_and_token(planning, asked, tmp_path):
    for name in ("office", "depot"):
        (tmp_path / f"{name}.bundle").symlink_to(planning.bundle)
    (tokens := tmp_path / "tokens").write_text("a-long-secret name=robot models=office\n")
    with serving(tmp_path, "--token-file", tokens) as running:
        for token, model in (("a-long-secret", "depot"), ("a-wrong-secret", "office")):
            with Client(running.address, token=token, model=model) as client, pytest.raises(Unauthenticated):
                client.plan(**asked)
        with Client(running.address, token="a-long-secret", model="office") as client:
            assert client.plan(**asked).building == asked["building"]
        assert running.metrics()['vlnse_episodes_total{kind="plan",model="office"}'] == 1


def test_a_plan_of_members_with_a_map_goes_to_the_replica_that_can_answer(world, planning, asked, tmp_path):
    scan, members = asked["building"], [make_member("duet", seed=seed, max_moves=4) for seed in range(2)]
    building = Building(load_graph(world.data, scan), open_features(world.features))
    export_members(members, "sum", bundle := tmp_path / "duet.bundle", {}, planning=Planning([building]))
    local = vlnse.load(bundle)
    expected, pinned = local.plan(**asked | {"building": None}), local.describe().bundle
    with (
        serving(bundle) as own,
        serving(planning.bundle) as other,
        Client([own.address, other.address]) as client,
    ):
        plans = [client.plan(**asked, bundle=pinned) for _ in range(2)]
        other.stop()
        plans += [client.plan(**asked) for _ in range(2)]
    for plan in plans:
        assert [each.path for each in plan.destinations] == [each.path for each in expected.destinations]
        assert plan.destinations[0].support == pytest.approx(expected.destinations[0].support, abs=1e-4)
        assert plan.destinations[0].chance is None
