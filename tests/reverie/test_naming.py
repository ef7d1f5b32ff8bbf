"""A tiny DUET learns to fetch things in the generated houses, and goes through every command."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import vlnse
from benchmarks.servers import load
from tests.browser import chromium
from tests.commands import refusal, run, run_json
from tests.core.authors import authors_checkpoint, pretraining_file, write_ensemble, write_member
from tests.members import make_member
from tests.search.support import plain_evaluation, save_members
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.bundle.scripts import varied_scripts
from vlnse.bundle.self_check import record, step_errors
from vlnse.evaluation.calibration import UNDECIDED, walk_cases
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.runtimes.choice import torch_ensemble
from vlnse.search.results import read_table
from vlnse.training.config import resolve_config
from vlnse.training.setup import set_up
from vlnse.training.symmetry import Symmetry
from vlnse.training.tasks import TaskStream
from vlnse.world.simulator import Simulator
from vlnse_client import Candidate, Client, InvalidInput, Object, Observation


@pytest.fixture(scope="module")
def given(world):
    return "--data", world.data, "--features", world.features, "--objects", world.objects


@pytest.fixture(scope="module")
def best(given, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fetching")
    settings = "--iterations", 240, "--set", "periods=3", "--val-split", "val_seen"
    run("vlnse", "train", *given, "--arch", "duet", "--preset", "tiny", *settings, "--out", folder / "run")
    chosen = "--split", "val_seen", "--metric", "rgs", "--min-size", 2, "--out", folder / "best.json"
    assert "RGSPL" in run("vlnse", "search", folder / "run", *given, *chosen).stdout
    return folder / "best.json"


@pytest.fixture(scope="module")
def bundle(best):
    run("vlnse-export", "--ensemble", best)
    return best.with_suffix(".bundle")


def room(*objects, here="sofa", features=None):
    things = [
        Object(name, 0.3 * n, 0.1, 80, 60, features or np.eye(32)[10 + n]) for n, name in enumerate(objects)
    ]
    door = Candidate(f"beyond the {here}", 0.0, 0.0, position=(0, 4 if here == "sofa" else 8, 0))
    place = (0, 0 if here == "sofa" else 4, 0)
    return Observation(0.0, 0.0, [door], np.ones((36, 32)), viewpoint=here, position=place, objects=things)


def test_it_learns_to_name_and_every_way_to_run_it_agrees(best, bundle, given, tmp_path):
    unseen, walks = (*given, "--split", "val_unseen"), tmp_path / "walks.json"
    exact = run_json("vlnse", "eval", "--ensemble", best, *unseen, "--out", walks)
    # A guess among the things in the right room would be right 61% of the time.
    assert exact["sr"] > 80 and exact["rgs"] > 0.9 * exact["sr"]
    scored = run_json("vlnse", "score", walks, *given[:2], "--split", "val_unseen")
    assert (scored["rgspl"], scored["leaderboard_faults"]) == (exact["rgspl"], [])
    with serving(bundle, "--record", tmp_path / "recorded") as server:
        assert run_json("vlnse", "eval", "--server", server.address, *unseen) == exact
        assert "with --objects" in refusal(
            "vlnse", "eval", "--server", server.address, *unseen[:4], *unseen[6:]
        )
        server.process.terminate()
        server.process.wait()
    assert run_json("vlnse", "replay", tmp_path / "recorded", "--bundle", bundle)["agreement"] == 1
    int8 = "--ensemble", best, "--precision", "int8", "--out", tmp_path / "int8.bundle"
    assert "agree with fp32" in run("vlnse-export", *int8, *unseen).stdout

    # Members that walk alike, and name the worst object.
    members = [
        load_member(MemberEntry(path=str(best.parent / m["path"])))
        for m in json.loads(best.read_text())["members"]
    ]
    for member in members:
        member.policy.object_head.output.weight.data.neg_()
    run("vlnse-export", "--ensemble", write_ensemble(tmp_path, *map(str, save_members(tmp_path, members))))
    changes = run_json("vlnse", "replay", tmp_path / "recorded", "--bundle", tmp_path / "best.bundle")[
        "changes"
    ]
    assert changes and all(each["recorded"]["object"] != each["replayed"]["object"] for each in changes)


def test_the_answer_survives_a_failover_and_is_that_of_the_place_walked_back_to(bundle):
    text, steps = "Bring me the pillow by the sofa.", [room("a", "b"), room("c", here="beyond the sofa")]
    with vlnse.load(bundle).episode(text, max_moves=1) as episode:
        first, last = map(episode.step, steps)
    scores = first.object_scores
    assert last.object == (max(scores, key=scores.get) if last.path else "c") and scores.keys() == {"a", "b"}
    with (
        serving(bundle) as server,
        Client(server.address) as client,
        client.episode(text, max_moves=1) as episode,
    ):
        assert client.describe().object_width == 32
        episode.step(steps[0])
        server.stop()
        with serving(bundle, "--port", server.address.rpartition(":")[2]):
            again = episode.step(steps[1], 60)
            assert load(server.address, "--concurrency", 2, "--duration", 1)["status"] == 0
    assert (episode.replays, again.object, again.path) == (1, last.object, last.path)
    np.testing.assert_allclose(again.scores, last.scores, atol=1e-5)


def test_bad_objects_are_refused_with_the_cause_and_the_episode_goes_on(bundle):
    def changed(**fields):
        return replace(room(), objects=[replace(room("a").objects[0], **fields)])

    with vlnse.load(bundle).episode("Bring me the pillow by the sofa.", max_moves=1) as episode:
        for seen, cause in [
            (replace(room(), objects=None), "must list the objects in view"),
            (room("a", "a"), "'a' is repeated"),
            (room(*map(str, range(129)), features=[0.1] * 32), "129 objects, and the limit is 128"),
            (changed(features=np.ones(768)), "width 768, and the bundle needs 32"),
            (changed(features=np.full(32, np.nan)), "not finite"),
            (changed(features=np.full(32, 255)), "not on the members' scale"),
            (changed(heading=90), "in degrees"),
            (changed(width=0.2), "size in pixels"),
            (changed(id=7), "text id"),
        ]:
            with pytest.raises(InvalidInput, match=cause):
                episode.step(seen)
        episode.step(room())
        last = episode.step(room(here="beyond the sofa"))
    assert (episode.steps, last.stop, last.object, last.object_scores) == (2, True, None, {})


def test_the_report_and_the_calibration_use_reveries_rules(best, given, tmp_path):
    few = "--split", "val_unseen:a", "--line-points", 0, "--out", (page := tmp_path / "a.html")
    report = run_json("vlnse", "report", "--ensemble", best, *given, *few)
    shown = report["viewer"]["episodes"][0]
    assert shown["near_goal"] == shown["path"][-1:] and "rgs" in report["comparison"]["gain"]
    with chromium() as browser:
        browser.open(page)
        assert f"asked for object {shown['target']}" in browser["#outcome"].text
        assert len(browser.all("#metrics tr:first-child th")) == len(browser.all("#metrics .total > *")) == 13
        assert not browser.all("#map .radius") and not browser.errors()
    assert "Omit --plan" in refusal(
        "vlnse", "eval", "--ensemble", best, *given, "--split", "val_seen", "--plan"
    )
    early = load_member(MemberEntry(path=str(best.parent / "run/snapshots/period-01.safetensors")))
    split = vlnse.open_split(given[1], "REVERIE_val_unseen")
    anywhere = split.subset(replace(e, goals=tuple(split.graphs[e.scan].viewpoints)) for e in split.episodes)
    features = vlnse.open_features(given[3], objects=given[5])
    engine = torch_ensemble([early], calibration=UNDECIDED)
    outcomes = [
        {case.success for case in walk_cases(engine, each, features, (), int)} for each in (split, anywhere)
    ]
    assert outcomes == [{True, False}, {True}]


def test_a_student_learns_the_objects_too(best, given, tmp_path):
    teacher = vlnse.load(best).loaded.ensemble.spec.members[0]
    settings = "--out", tmp_path, "--iterations", 2, "--set", "symmetry=true", "--set", "weight_decay=0"
    first = best.parent / "run/snapshots/period-01.safetensors"
    run("vlnse", "distill", "--ensemble", best, *given, *settings, "--init", first)
    before, after = (
        load_member(MemberEntry(path=str(each))) for each in (first, *tmp_path.glob("snapshots/*"))
    )
    assert after.spec.outputs == teacher.outputs
    assert not torch.equal(before.policy.object_head.output.weight, after.policy.object_head.output.weight)


def test_the_search_equals_a_plain_one_even_beside_a_member_without_objects(world, tmp_path):
    archs = ["duet-reverie", "duet", "duet-reverie"]
    members = [make_member(arch, seed=seed, max_moves=3) for seed, arch in enumerate(archs)]
    split = vlnse.open_split(world.data, "REVERIE_val_unseen:a")
    split = split.subset(replace(each, instruction="go to the sofa") for each in split.episodes)
    features = vlnse.open_features(world.features, objects=world.objects)
    paths = save_members(tmp_path, members)
    vlnse.find_ensemble(paths, split, features, tmp_path / "best.json", exhaustive=True, rule="paper")
    tried = read_table(tmp_path / "best.search.json").ensembles
    for each in tried:
        metrics, unclear = plain_evaluation([members[place] for place in each.members], split, features)
        assert each.metrics == pytest.approx(metrics, abs=1e-7) and not unclear
    assert len({each.metrics["rgs"] for each in tried}) > 2


@pytest.mark.parametrize("object_width", [None, 48])
def test_stacked_members_equal_plain_ones(device, object_width):
    members = [make_member("duet-reverie", seed=seed, object_width=object_width) for seed in range(2)]
    scripts = varied_scripts((plain := torch_ensemble(members)).spec)
    expected = record(plain, scripts)
    stacked = torch_ensemble(members, device=torch.device(device), stacked=True)
    assert step_errors(stacked, scripts, expected, states_too=True).max() < 1e-4


def test_checkpoints_are_told_apart(tmp_path):
    member, entry = write_member(tmp_path, "duet-reverie", width=1024, object_width=768)

    def loaded(**fields):
        return load_member(MemberEntry(**entry, **fields).resolved(tmp_path))

    assert (loaded(arch="duet").spec.max_tokens, loaded().features.objects.width) == (100, 768)
    torch.save(pretraining_file(member), tmp_path / entry["path"])
    with pytest.raises(InputError, match="pre-training file"):
        loaded()
    assert loaded(pretraining=True).spec.arch == "duet-reverie"
    torch.save(authors_checkpoint(make_member("duet-reverie", object_width=2048)), tmp_path / entry["path"])
    with pytest.raises(InputError, match="SOON"):
        loaded()


def test_training_draws_any_goal_and_mirrors_the_objects(world):
    config = resolve_config({"arch": "duet", "preset": "tiny"})
    with pytest.raises(InputError, match="with --objects"):
        set_up(config.model_copy(update={"train_split": "REVERIE_train"}), world.data, world.features)
    with pytest.raises(InputError, match="hamt reads no objects"):
        set_up(config.model_copy(update={"arch": "hamt"}), world.data, world.features, objects=world.objects)
    setup = set_up(config, world.data, world.features, objects=world.objects)
    [first, *_], split = setup.splits[0].episodes, setup.splits[0]
    graph = split.graphs[first.scan]
    one = split.subset([replace(first, goals=tuple(graph.viewpoints[:4]))])
    tasks = TaskStream(one, setup.tokenizer, setup.config, False, 0).batch(0, 40)
    assert {task.path[-1] for task in tasks} == {0, 1, 2, 3}
    assert all(
        task.path == graph.shortest_path(task.path[0], task.course.aims(task.path)[0].target)
        for task in tasks
    )
    [seen] = Simulator(split.graphs, setup.features, [replace(first, path=first.path[-1:])]).observe([0])
    rows, mirrored = (each.parts["objects"].values for each in (seen, Symmetry(True, 1).applied_to(seen)))
    np.testing.assert_array_equal(mirrored, rows * [*[1] * 32, -1, 1, 1, 1])
