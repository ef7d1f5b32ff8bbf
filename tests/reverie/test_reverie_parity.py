"""Full-size checkpoints and REVERIE's real files, against what the authors' agents and scorers gave."""

import json
import shutil
import subprocess
import sys
from itertools import chain

import numpy as np
import pytest

import vlnse
from tests.commands import run, run_json
from tests.core.parity import lines, served
from tests.core.test_map_parity import assert_scores, unvisited_scores
from vlnse.evaluation.local import evaluate
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.features import features_for
from vlnse.world.object_files import open_object_file
from vlnse.world.splits import load_split
from vlnse_client import Candidate, Client, Object, Observation

VIEWS = {
    "reverie": "R2R/features/pth_vit_base_patch16_224_imagenet.hdf5",
    "scalevln": "R2R/features/clip_vit-h14_mp3d_original.hdf5",
}
OBJECTS = "REVERIE/features/obj.avg.top3.min80_vit_base_patch16_224_imagenet.hdf5"
FOUR = [f"reverie-{number}" for number in range(4)]


def make_inputs(reference, folder, *members):
    script = reference / "reverie" / "make_inputs.py"
    subprocess.run([sys.executable, script, folder, "--members", *members], check=True)


@pytest.fixture(scope="module")
def inputs(reference, tmp_path_factory):
    """As DUET's users lay it out."""
    make_inputs(reference, folder := tmp_path_factory.mktemp("reverie"), "reverie-0")
    yield folder
    shutil.rmtree(folder)


def recorded(reference, name, family="reverie"):
    return lines(reference / "reverie" / f"{name}_{family}.jsonl")


def one_for_each_entry(inputs, runs):
    """A split of the recorded episodes, with one instruction in each entry."""
    episodes = {each.id: each for each in load_split(inputs / "REVERIE", "val_unseen").episodes}
    fields = ("scan", "path", "heading", "instruction")
    entries = [
        {"instr_id": line["instr_id"], **{name: getattr(episodes[line["instr_id"]], name) for name in fields}}
        for line in runs
    ]
    (path := inputs / "REVERIE/annotations/REVERIE_chosen.json").write_text(json.dumps(entries))
    return path


def assert_objects(found, expected):
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[each] for each in expected], [*expected.values()], rtol=0, atol=1e-4)


def drive(navigator, route, views, objects):
    """Its last step is forced to stop, as the recorded one was."""
    moves = len(route["steps"]) - 1
    with navigator.episode(route["instruction"], truncate=True, max_moves=moves, timeout=300) as episode:
        for step in route["steps"]:
            stored = objects.read(f"{route['scan']}_{step['viewpoint']}")
            rows = dict(zip(stored.ids, stored.features[:, :768], strict=True)) if stored else {}
            seen = Observation(
                step["heading"],
                step["elevation"],
                [
                    Candidate(
                        each["viewpoint"], each["heading"], each["elevation"], position=each["position"]
                    )
                    for each in step["candidates"]
                ],
                views.panorama(route["scan"], step["viewpoint"]),
                viewpoint=step["viewpoint"],
                position=step["position"],
                objects=[
                    Object(
                        *map(each.get, ("id", "heading", "elevation", "width", "height")), rows[each["id"]]
                    )
                    for each in step["objects"]
                ],
            )
            yield episode.step(seen, 300)


def test_a_member_walks_and_answers_as_recorded(reference, inputs):
    runs = [line for line in recorded(reference, "free_run") if line["members"] == ["reverie-0"]]
    split = load_split(inputs / "REVERIE", str(one_for_each_entry(inputs, runs)))
    ensemble = torch_ensemble([load_member(MemberEntry(path=str(inputs / "reverie-0")))])
    features = features_for(ensemble.spec.features, inputs / VIEWS["reverie"], objects=inputs / OBJECTS)
    outcomes = [[] for _ in runs]
    walked = evaluate(ensemble, split, features, on_step=lambda row, each: outcomes[row].append(each))
    assert walked.named == [line["object"] for line in runs] and any(walked.named)
    for line, episode, walk, own in zip(runs, split.episodes, walked.walks, outcomes, strict=True):
        names = split.graphs[episode.scan].viewpoints
        assert [names[pose.viewpoint] for pose in walk] == [*chain(*line["trajectory"])]
        for step, outcome in enumerate(own):
            assert_scores(outcome.state.space.options, outcome.scores, unvisited_scores(line, step))
            scores, ids = outcome.outputs["object_scores"]
            assert_objects(dict(zip(ids, scores, strict=True)), line["object_scores"][step])


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("family", "names"), [("reverie", FOUR), ("reverie", FOUR[:1]), ("scalevln", ["scalevln-0"])]
)
def test_through_the_server(reference, inputs, family, names):
    if missing := [name for name in names if not (inputs / name).exists()]:
        make_inputs(reference, inputs, *missing)
    runs = [line for line in recorded(reference, "free_run", family) if line["members"] == names]
    given = "--data", inputs / "REVERIE", "--split", one_for_each_entry(inputs, runs)
    given += "--features", inputs / VIEWS[family], "--objects", inputs / OBJECTS
    objects = open_object_file(inputs / OBJECTS)
    with served(inputs, *names) as server, Client(server.address) as client:
        assert client.describe().max_tokens == {"reverie": 200, "scalevln": 100}[family]
        run("vlnse", "eval", "--server", server.address, *given, "--out", inputs / "walked.json")
        views = vlnse.open_features(inputs / VIEWS[family], drop_logits=family == "reverie")
        driven = {
            route["instr_id"]: [*drive(client, route, views, objects)]
            for route in recorded(reference, "routes")
        }
    for line, walk in zip(runs, json.loads((inputs / "walked.json").read_text()), strict=True):
        assert [step[0] for step in walk["trajectory"]] == [*chain(*line["trajectory"])]
        assert walk["predObjId"] == (line["object"] and int(line["object"]))
    scored = [line for line in recorded(reference, "scores", family) if line["member"] in names]
    for name, decisions in driven.items():
        own = [line for line in scored if line["instr_id"] == name]
        assert len(own) == len(names)
        for step, decision in enumerate(decisions):
            for line in own:
                found = decision.member_scores[names.index(line["member"])]
                assert_scores(decision.options, found, unvisited_scores(line, step))
            each = [line["object_scores"][step] for line in own]
            assert_objects(decision.object_scores, {key: sum(e[key] for e in each) for key in each[0]})
        if len(names) == 1:
            assert (decisions[-1].path, decisions[-1].object) == (own[0]["way_back"], own[0]["object"])


def test_the_metrics_are_both_scorers_and_duets_own_file_is_converted(reference, inputs, tmp_path):
    walks, given = reference / "reverie/walks_reverie.json", ("--data", inputs, "--split", "val_unseen")
    theirs = run_json("vlnse", "score", walks, *given)
    converted = run_json("vlnse", "score", walks, *given, "--out", out := tmp_path / "submission.json")
    assert "first item of each step" in theirs["leaderboard_faults"][1]
    assert len(converted["leaderboard_faults"]) == 1  # it has only 300 of the episodes
    assert run_json("vlnse", "score", out, *given) == converted
    for family, suffix in (("reverie", ""), ("scalevln", "_at_goal")):
        expected = json.loads((reference / f"reverie/walks_expected_{family}.json").read_text())
        for key in expected.keys() - {"by_episode"}:
            assert theirs[key + suffix * key.startswith("rgs")] == pytest.approx(expected[key], abs=1e-4)
    for entry in json.loads(out.read_text()):
        assert entry.keys() == {"instr_id", "trajectory", "predObjId"}
        assert isinstance(entry["predObjId"], int | None)
        assert all(isinstance(heading, float) for _, heading, _ in entry["trajectory"])


def test_the_real_splits_open_from_any_of_the_folders_that_users_name(inputs):
    sizes = {"train": 10_290, "val_seen": 1423, "val_unseen": 3521, "test": 6292}
    folders = (inputs, inputs / "R2R", inputs / "REVERIE", inputs / "REVERIE/annotations")
    for folder, (name, size) in zip(folders, sizes.items(), strict=True):
        split = load_split(folder, name)
        assert (len(split.episodes), split.seeks_objects, split.has_goals) == (size, True, name != "test")
    assert split.episodes[0].id == "2021_0"
