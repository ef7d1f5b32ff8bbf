import json

import numpy as np
import pytest
import torch

from benchmarks.plain_training import gradient_gap
from tests.training.small_world import brief_trainer
from vlnse.base.errors import InputError
from vlnse.training.rollout import roll_out

NO_DROPOUT = ("model.dropout=0", "feature_dropout=0")


@pytest.mark.parametrize("arch", ["prevalent", "past-action"])
def test_gradients_equal_the_plain_iterations(world, arch):
    trainer = brief_trainer(world, *NO_DROPOUT, f"arch={arch}", "batch=6", "model.max_moves=4")
    plan = trainer.draw_batch(1)
    stopped = roll_out(trainer.learner.policy, plan, trainer.setup.features).stopped[plan.sampled]
    assert 0 < stopped.sum() < len(stopped)  # so the critic's last value matters too
    assert gradient_gap(trainer.learner, plan, trainer.setup.features) < 1e-4


def test_imitation_follows_the_annotated_path(world):
    trainer = brief_trainer(world, "a2c_weight=0")
    plan = trainer.draw_batch(1)
    rollout = roll_out(trainer.learner.policy, plan, trainer.setup.features)
    assert rollout.walks == [task.path for task in plan.tasks]
    assert rollout.stopped.all()


def test_a_pass_takes_each_episode_once(world):
    trainer = brief_trainer(world, "length_pool=5")
    stream = trainer.streams[0]
    taken = [
        task.episode.id for turn in range(len(stream.split.episodes) // 8) for task in stream.batch(turn, 8)
    ]
    assert sorted(taken) == sorted(episode.id for episode in stream.split.episodes)


def test_augmented_batches_alternate_and_lose_whole_channels(world):
    trainer = brief_trainer(world, "arch=envdrop", "augmented=val_unseen", "feature_dropout=0.5")
    policy, panoramas = trainer.learner.policy, []
    step = policy.step
    policy.step = lambda memory, state, seen: panoramas.append(seen.panorama[-1]) or step(memory, state, seen)
    for iteration, split in enumerate(trainer.setup.splits * 2, 1):
        plan = trainer.draw_batch(iteration)
        assert {task.graph.scan for task in plan.tasks} <= set(split.scans)
        panoramas.clear()
        roll_out(policy, type(plan)(**vars(plan) | {"tasks": plan.tasks[:1]}), trainer.setup.features)
        dropped = torch.cat(panoramas) == 0  # (steps * 36, D)
        assert dropped.any()
        assert (dropped == dropped[0]).all() == (split.name == "val_unseen")


def test_mixed_precision_keeps_float32_weights_and_a_similar_loss(world, device):
    losses = []
    for precision in ("fp32", "bf16"):
        trainer = brief_trainer(
            world, *NO_DROPOUT, "arch=past-action", "a2c_weight=0", f"precision={precision}", device=device
        )
        losses.append(trainer.learner.learn(trainer.draw_batch(1), trainer.setup.features, 1e-3)["imitation"])
        assert {weight.dtype for weight in trainer.learner.weights} == {torch.float32}
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.02)


def test_augmented_data_may_hold_only_token_ids(world, tmp_path):
    item = json.loads((world.data / "R2R_val_unseen.json").read_text())[0]
    del item["instructions"]

    def trainer_on(ids):
        (tmp_path / "aug.json").write_text(json.dumps([item | {"instr_id": "1_0", "instr_enc": ids}]))
        return brief_trainer(world, f"augmented={tmp_path / 'aug.json'}")

    assert trainer_on([2, 9, 8, 3, 0, 0]).draw_batch(2).tasks[0].tokens.tolist() == [2, 9, 8, 3]
    with pytest.raises(InputError, match="not from this model's vocabulary"):
        trainer_on([101, 3328, 102])


def test_correction_points_along_the_shortest_way(world):
    trainer = brief_trainer(world, *NO_DROPOUT, "imitation_weight=0", "a2c_weight=0", "correction_weight=1")
    plan = trainer.draw_batch(1)
    rollout, expected = roll_out(trainer.learner.policy, plan, trainer.setup.features), 0
    visits = [
        (row, here) for row, walk in enumerate(rollout.walks) for here in walk[: sum(rollout.episodes == row)]
    ]
    for (row, here), scores in zip(visits, rollout.scores, strict=True):
        graph, goal = plan.tasks[row].graph, plan.tasks[row].path[-1]
        options = [*graph.neighbours[here].viewpoints, None]
        expected -= scores.log_softmax(0)[options.index([*graph.shortest_path(here, goal), None][1])].item()
    found = trainer.learner.find_gradients(plan, trainer.setup.features)
    assert found == pytest.approx({"correction": expected / len(plan.tasks)})
