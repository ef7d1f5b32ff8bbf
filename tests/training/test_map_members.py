"""DUET and HAMT, trained on the generated houses, through the commands that the others go through."""

import json
import re

import numpy as np
import pytest
import torch

import vlnse
from tests.commands import run, run_json
from tests.core.authors import write_ensemble
from tests.search.support import plain_evaluation, plain_search
from tests.servers import serving
from tests.training.small_world import brief_trainer
from vlnse.members.loading import load_members
from vlnse.members.snapshot import read_header
from vlnse.search.results import read_table
from vlnse.search.sources import find_contenders
from vlnse.search.strategy import Settings
from vlnse.training.rollout import roll_out


@pytest.fixture(scope="module")
def features(world):
    return vlnse.open_features(world.features)


@pytest.fixture(scope="module")
def duets(world, features, tmp_path_factory):
    run = tmp_path_factory.mktemp("duet") / "run"
    return vlnse.train(world.data, features, run, arch="duet", preset="tiny", val_split="val_unseen:a")


def test_duet_learns_the_houses(duets):
    assert max(read_header(path).history.metrics["sr"] for path in duets) >= 80


@pytest.mark.slow
def test_hamt_learns_the_houses(world, features, tmp_path):
    snapshots = vlnse.train(
        world.data, features, tmp_path, arch="hamt", preset="tiny", val_split="val_unseen:a"
    )
    assert max(read_header(path).history.metrics["sr"] for path in snapshots) >= 80


def test_a_search_of_trained_duets_equals_the_plain_search(duets, world, features, tmp_path):
    whole = vlnse.open_split(world.data, "val_unseen:b")
    split, members = whole.subset(whole.episodes[::3]), load_members(find_contenders(duets[:4]))
    vlnse.find_ensemble(duets[:4], split, features, tmp_path / "best.json", beam=2, size=3, rule="paper")
    table = {each.members: each.metrics for each in read_table(tmp_path / "best.search.json").ensembles}
    plain = {team: plain_evaluation([members[place] for place in team], split, features)[0] for team in table}
    assert plain_search(len(members), plain.__getitem__, Settings(beam=2, size=3))[0] == list(table)
    for team, metrics in plain.items():
        assert table[team] == pytest.approx(metrics, abs=1e-7)


def test_every_route_gives_the_same_valid_submission(duets, world, tmp_path):
    ensemble, split = (
        write_ensemble(tmp_path, *map(str, duets[:2])),
        ("--data", world.data, "--split", "val_unseen:b"),
    )
    run("vlnse-export", "--ensemble", ensemble)
    with serving(tmp_path / "best.bundle") as server:
        routes = {"ensemble": ensemble, "bundle": tmp_path / "best.bundle", "server": server.address}
        for name, source in routes.items():
            run(
                "vlnse",
                "eval",
                *split,
                "--features",
                world.features,
                f"--{name}",
                source,
                "--out",
                tmp_path / name,
            )
    assert len({(tmp_path / name).read_text() for name in routes}) == 1
    assert run_json("vlnse", "score", tmp_path / "server", *split)["leaderboard_faults"] == []
    walks = [
        [step[0] for step in each["trajectory"]] for each in json.loads((tmp_path / "server").read_text())
    ]
    assert any(len(set(walk)) < len(walk) for walk in walks)  # which only a far move or a way back can do


def test_duets_are_averaged_and_distilled(duets, world, features, tmp_path):
    ensemble, inputs = (
        write_ensemble(tmp_path, *map(str, duets[-2:])),
        ("--data", world.data, "--features", world.features),
    )
    run("vlnse", "average", "--ensemble", ensemble)
    run("vlnse", "distill", "--ensemble", ensemble, *inputs, "--iterations", 4, "--out", tmp_path / "student")
    split = vlnse.open_split(world.data, "val_unseen:b")
    for source in (
        write_ensemble(tmp_path, "best.average.safetensors"),
        tmp_path / "student" / "student.json",
    ):
        assert vlnse.evaluate(source, split, features).metrics()["sr"] >= 80


def test_duets_sampled_walks_end_on_the_goal_and_gradients_reach_earlier_steps(world):
    trainer = brief_trainer(world, "arch=duet", "batch=32")
    batch, policy, first_states = trainer.draw_batch(1), trainer.learner.policy, []
    step = policy.step
    policy.step = lambda *given: first_states.append(result := step(*given)) or result
    rollout = roll_out(policy, batch, trainer.setup.features)
    goals = [
        [space.seen.viewpoint == task.episode.path[-1] for space in own]
        for task, own in zip(batch.tasks, rollout.spaces, strict=True)
    ]
    sampled = [own for own, samples in zip(goals, batch.sampled, strict=True) if samples]
    assert any(own[-1] for own in sampled) and not any(any(own[:-1]) for own in sampled)
    assert all(rollout.walks[row] == batch.tasks[row].path for row in np.flatnonzero(~batch.sampled))
    [slope] = torch.autograd.grad(first_states[1].scores[:, 0].sum(), first_states[0].state["sums"])
    assert slope.abs().max() > 0


@pytest.mark.parametrize("arch", ["duet", "hamt"])
@pytest.mark.parametrize("preset", ["small", "paper"])
def test_the_other_presets_take_a_step(world, tmp_path, arch, preset):
    narrow = ("model.hidden=48", "model.feed_forward=16", "model.text_layers=1", "model.step_layers=2")
    settings = (
        f"arch={arch}",
        f"preset={preset}",
        *narrow,
        "augmented=val_seen",
        "environmental_dropout=true",
    )
    trainer = brief_trainer(world, *settings)
    before = {name: weight.clone() for name, weight in trainer.learner.policy.state_dict().items()}
    for iteration in (1, 2):
        trainer.learner.learn(trainer.draw_batch(iteration), trainer.setup.features, 1e-3)
    still = {
        name
        for name, weight in trainer.learner.policy.state_dict().items()
        if torch.equal(weight, before[name])
    }
    frozen = {
        name
        for name in before
        if re.match(r"history|text\.(?!types)", name) and (arch, preset) == ("hamt", "paper")
    }
    assert frozen <= still and not any(name.endswith("weight") for name in still - frozen)
    limits = trainer.learner.policy.config
    assert (limits.max_tokens, limits.max_moves) == {"duet": (200, 14), "hamt": (60, 15)}[arch]
