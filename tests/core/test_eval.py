import json
from dataclasses import replace

import numpy as np
import pytest

from tests.commands import refusal, run, run_json
from tests.core.authors import write_ensemble, write_member
from tests.members import make_member
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.evaluation.local import evaluate
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.features import open_features, write_tsv
from vlnse.world.splits import load_split


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The ensemble file, the bundle and a server of the five architectures that can vote together."""
    folder = tmp_path_factory.mktemp("mixed")
    entries = [write_member(folder, arch)[1] for arch in ("prevalent", "oscar", "envdrop")]
    entries.append(write_member(folder, "hamt", seed=1)[1])
    entries.append(entries[0] | {"arch": "past-action", "max_tokens": 16})
    ensemble = write_ensemble(folder, *entries, features="furniture", vote="mean-probability")
    run("vlnse-export", "--ensemble", ensemble)
    with serving(folder / "best.bundle") as server:
        yield {"--ensemble": ensemble, "--bundle": folder / "best.bundle", "--server": server.address}


def eval_on(world, split="val_unseen:a"):
    return "eval", "--data", world.data, "--features", world.features, "--split", split


def test_every_route_walks_the_same_and_score_agrees(mixed, world, tmp_path):
    results = [
        run_json("vlnse", *eval_on(world), *route, "--no-revisit", "--out", tmp_path / route[0][2:])
        for route in mixed.items()
    ]
    assert results[0] == results[1] == results[2]
    assert len({(tmp_path / name).read_text() for name in ("ensemble", "bundle", "server")}) == 1
    assert 0 < results[0].pop("truncated") < results[0]["episodes"]
    assert results[0].pop("unfamiliar") == 0
    scored = run_json("vlnse", "score", tmp_path / "server", "--data", world.data, "--split", "val_unseen:a")
    assert results[0].items() <= scored.items()

    walks = [
        [step[0] for step in entry["trajectory"]] for entry in json.loads((tmp_path / "server").read_text())
    ]
    assert max(map(len, walks)) > 3
    assert all(len(set(walk)) == len(walk) for walk in walks)


def test_a_split_without_goals_gives_a_submission_and_no_metrics(mixed, world, tmp_path):
    items = json.loads((world.data / "R2R_val_unseen.json").read_text())[:4]
    (tmp_path / "R2R_test.json").write_text(json.dumps([item | {"path": item["path"][:1]} for item in items]))
    command = (*eval_on(world, "R2R_test.json"), "--bundle", mixed["--bundle"])
    assert run("vlnse", *command, cwd=tmp_path).stdout == ""
    assert len(json.loads((tmp_path / "submission_test.json").read_text())) == 12
    assert "submission_test.json exists" in refusal("vlnse", *command, cwd=tmp_path)


def test_mistakes_are_refused_before_the_run(mixed, world):
    server = ("--server", mixed["--server"])
    assert "'furniture' and 'imagenet'" in refusal(
        "vlnse", *eval_on(world), *server, "--features-name", "imagenet"
    )
    assert "exactly one of" in refusal("vlnse", *eval_on(world))
    assert "would be lost" in refusal("vlnse", *eval_on(world), *server, "--out", world.features)
    assert "no manifest.json" in refusal("vlnse", *eval_on(world), "--bundle", world.data)


def test_features_of_another_origin_are_refused(world, tmp_path):
    split, features = load_split(world.data, "val_unseen:a"), open_features(world.features)
    ensemble = torch_ensemble([replace(make_member(), features=features.identity)])

    def rewritten(name, change):
        rooms = [(scan, room) for scan in split.scans for room in split.graphs[scan].viewpoints]
        write_tsv(tmp_path / name, ((*room, change(features.panorama(*room))) for room in rooms))
        return open_features(tmp_path / name)

    assert (
        evaluate(ensemble, split, rewritten("subset.tsv", lambda views: views)).walks
        == evaluate(ensemble, split, features).walks
    )
    with pytest.raises(InputError, match="values differ at viewpoint"):
        evaluate(ensemble, split, rewritten("other.tsv", lambda views: np.roll(views, 1, axis=1)))


def test_no_walk_passes_the_move_limit(world):
    members = [make_member(seed=seed, max_moves=limit) for seed, limit in ((1, 2), (2, 3))]
    split, features = load_split(world.data, "val_unseen:a"), open_features(world.features)

    def never_stop(row, outcome):
        outcome.scores[-1] = -np.inf

    evaluation = evaluate(torch_ensemble(members), split, features, on_step=never_stop)
    assert set(map(len, evaluation.walks)) == {1 + 3}


def test_a_few_unreadable_instructions_are_counted_and_many_are_refused(mixed, world, tmp_path):
    items = json.loads((world.data / "R2R_val_unseen.json").read_text())[:7]

    def with_arabic(count):
        for item in items[:count]:
            item["instructions"][0] = "امش عبر القاعة"
        (tmp_path / "R2R_mine.json").write_text(json.dumps(items))
        return eval_on(world, tmp_path / "R2R_mine.json")

    routes = [(name, mixed[name]) for name in ("--bundle", "--server")]
    for route in routes:
        assert run_json("vlnse", *with_arabic(2), *route).items() >= {"unfamiliar": 2, "episodes": 21}.items()
    for route in routes:
        assert "They do not know 'امش'" in refusal("vlnse", *with_arabic(3), *route)
