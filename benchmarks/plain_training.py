"""One training iteration the plain way: two rollouts in turn, with the losses summed step by step."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.plain import PlainEpisodes, PlainStep
from vlnse.training.config import TrainConfig
from vlnse.training.learner import Learner
from vlnse.training.rewards import rewards
from vlnse.training.rollout import RolloutBatch, sample
from vlnse.training.tasks import Task
from vlnse.world.features import ViewFeatures
from vlnse.world.simulator import Simulator


def plain_loss(
    config: TrainConfig, policy: Any, critic: Any, batch: RolloutBatch, features: ViewFeatures
) -> Tensor:
    """Without any dropout but the critic's."""
    return _rollout_loss(config, policy, critic, batch, features, False) + _rollout_loss(
        config, policy, critic, batch, features, True
    )


def _rollout_loss(
    config: TrainConfig, policy: Any, critic: Any, batch: RolloutBatch, features: ViewFeatures, sampled: bool
) -> Tensor:
    chosen = np.flatnonzero(batch.sampled == sampled).tolist()
    tasks, rows = [batch.tasks[row] for row in chosen], range(len(chosen))
    world = Simulator({task.graph.scan: task.graph for task in tasks}, features, [t.episode for t in tasks])
    episodes = PlainEpisodes(policy, [task.tokens for task in tasks])
    stopped, loss = [False] * len(tasks), torch.zeros(())
    taken: list[list[tuple[Tensor, int, Tensor]]] = [[] for _ in rows]  # log-probabilities, action, value
    for time in range(policy.config.max_moves):
        step = episodes.step(world.observe(rows))
        values = critic(episodes.state) if sampled else torch.zeros(len(tasks))
        drawn = sample(step.scores, batch.draws[chosen, time])
        for row, task in enumerate(tasks):
            if stopped[row]:
                continue
            walk = [pose.viewpoint for pose in world.walks[row]]
            options = [*task.graph.neighbours[walk[-1]].viewpoints, None]
            action = drawn[row] if sampled else options.index([*task.path, None][time + 1])
            taken[row].append((step.scores[row, : len(options)].log_softmax(0), action, values[row]))
            if task.guide:
                loss = loss + config.attention_weight * _attention_error(task, walk, step, row) / len(tasks)
            stopped[row] = options[action] is None
            if not stopped[row]:
                world.move(row, [task.graph.viewpoints[task.graph.neighbours[walk[-1]].viewpoints[action]]])
        if all(stopped):
            break

    if not sampled:
        surprise = sum(-log_probabilities[action] for own in taken for log_probabilities, action, _ in own)
        return loss + config.imitation_weight * surprise / len(tasks)
    with torch.no_grad():
        episodes.step(world.observe(rows))
        last_values = critic(episodes.state).tolist()
    for row, task in enumerate(tasks):
        walk = [pose.viewpoint for pose in world.walks[row]]
        earned = rewards(task.graph, task.path, task.course, walk, stopped[row], config.reward)
        future = 0.0 if stopped[row] else last_values[row]
        for reward, (log_probabilities, action, value) in reversed(
            list(zip(earned, taken[row], strict=True))
        ):
            future = reward + config.discount * future
            entropy = -(log_probabilities.exp() * log_probabilities).sum()
            term = -log_probabilities[action] * (future - value.detach()) + 0.5 * (future - value) ** 2
            loss = loss + config.a2c_weight * (term - config.entropy_weight * entropy) / sum(map(len, taken))
    return loss


def _attention_error(task: Task, walk: list[int], step: PlainStep, row: int) -> Tensor:
    assert task.guide is not None
    targets = torch.from_numpy(task.guide.targets(task.graph, task.path, walk))[:, 1:-1]
    scores = torch.cat([step.history_word_scores[row], step.word_scores[row, None]])[:, : targets.shape[1]]
    return ((scores.tanh() - targets) ** 2).mean()


def plain_gradients(learner: Learner, batch: RolloutBatch, features: ViewFeatures) -> None:
    learner.optimizer.zero_gradients()
    plain_loss(learner.config, learner.policy, learner.critic, batch, features).backward()


def gradient_gap(learner: Learner, batch: RolloutBatch, features: ViewFeatures) -> float:
    """The largest difference in any weight's gradient, relative to the largest gradient of all."""
    learner.critic.eval()
    learner.find_gradients(batch, features)
    ours = [gradient.clone() for gradient in learner.optimizer.gradients]
    plain_gradients(learner, batch, features)
    gap = max(
        (one - other).abs().max().item() for one, other in zip(ours, learner.optimizer.gradients, strict=True)
    )
    return gap / max(gradient.abs().max().item() for gradient in ours)
