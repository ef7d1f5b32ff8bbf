"""The losses of one iteration, each computed once over all its steps."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from vlnse.base.arrays import Bools, Floats, Ints
from vlnse.ensemble.action_space import ActionSpace
from vlnse.training.config import TrainConfig
from vlnse.training.rewards import discounted_returns, rewards
from vlnse.training.rollout import Rollout, RolloutBatch
from vlnse.training.teacher import Taught
from vlnse.world.graph import Graph
from vlnse.world.objects import OBJECTS


def make_critic(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(hidden, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, 1), nn.Flatten(0))


def losses(
    config: TrainConfig, critic: nn.Module, batch: RolloutBatch, rollout: Rollout, taught: Taught | None
) -> dict[str, Tensor]:
    """The weighted terms, by name. Their sum is what is minimised."""
    sampled = batch.sampled[rollout.episodes]
    episodes = max(batch.sampled.sum(), (~batch.sampled).sum())  # episodes in one rollout
    terms = {}
    if config.imitation_weight:
        total = _cross_entropy(rollout.scores, ~sampled, rollout.actions[~sampled])
        terms["imitation"] = config.imitation_weight * total / episodes
    if config.correction_weight:
        total = _cross_entropy(rollout.scores, sampled, _expert(batch, rollout))
        terms["correction"] = config.correction_weight * total / episodes
    if taught is not None:
        total = _divergence(rollout.scores, sampled, taught.moves[sampled])
        if rollout.object_scores is not None:
            asked = sampled & taught.objects.any(1) & (_targets(batch, rollout) >= 0)
            total = total + _divergence(rollout.object_scores, asked, taught.objects[asked])
        terms["distillation"] = config.distillation_weight * total / episodes
    if rollout.object_scores is not None and (config.imitation_weight or config.correction_weight):
        terms["objects"] = _naming(config, batch, rollout, sampled) / episodes
    if config.a2c_weight:
        terms["a2c"] = config.a2c_weight * _a2c(config, critic, batch, rollout, sampled)
    if config.attention_weight and rollout.history_word_scores is not None:
        terms["attention"] = config.attention_weight * _attention(batch, rollout) / episodes
    return terms


def _rows(values: Tensor, chosen: Bools) -> Tensor:
    return values.index_select(0, torch.as_tensor(np.flatnonzero(chosen), device=values.device))


def _cross_entropy(scores: Tensor, chosen: Bools, actions: Ints) -> Tensor:
    targets = torch.as_tensor(actions, device=scores.device)
    return functional.cross_entropy(_rows(scores, chosen), targets, reduction="sum")


def _divergence(scores: Tensor, chosen: Bools, probabilities: Floats) -> Tensor:
    own = _rows(scores, chosen).log_softmax(1)
    return functional.kl_div(
        own.masked_fill(own.isneginf(), 0), own.new_tensor(probabilities), reduction="sum"
    )


def _visited(rollout: Rollout, row: int) -> list[int]:
    """Where each of an episode's steps was taken."""
    return rollout.walks[row] if rollout.stopped[row] else rollout.walks[row][:-1]


def towards_goal(graph: Graph, space: ActionSpace, goal: int) -> int:
    """An expert's choice: STOP on the goal, and elsewhere the option that makes the shortest way there."""
    here, options = graph.index[space.seen.viewpoint or ""], [graph.index[each] for each in space.options]
    if here == goal or not options:
        return len(options)
    return int((graph.distances[here, options] + graph.distances[goal, options]).argmin())


def _expert(batch: RolloutBatch, rollout: Rollout) -> Ints:
    """At each sampled step."""
    choices = []
    for row in np.flatnonzero(batch.sampled).tolist():
        task = batch.tasks[row]
        steps = zip(rollout.spaces[row], task.course.aims(rollout.walks[row]), strict=False)
        choices += [towards_goal(task.graph, space, aim.target) for space, aim in steps]
    return np.array(choices)


def _targets(batch: RolloutBatch, rollout: Rollout) -> Ints:
    """(S,): the target's place among a step's objects, or -1 unless it is there and the step is on a goal."""
    places = []
    for task, spaces in zip(batch.tasks, rollout.spaces, strict=True):
        target, goals = task.episode.target, task.episode.goals
        for space in spaces:
            ids = space.seen.parts[OBJECTS].ids
            places.append(ids.index(target) if target in ids and space.seen.viewpoint in goals else -1)
    return np.array(places)


def _naming(config: TrainConfig, batch: RolloutBatch, rollout: Rollout, sampled: Bools) -> Tensor:
    """The objects' cross-entropy counts as much as the moves' does in the same rollout."""
    assert rollout.object_scores is not None
    targets = _targets(batch, rollout)
    followed, drawn = (
        _cross_entropy(rollout.object_scores, chosen, targets[chosen])
        for chosen in ((targets >= 0) & ~sampled, (targets >= 0) & sampled)
    )
    return config.imitation_weight * followed + config.correction_weight * drawn


def _a2c(
    config: TrainConfig, critic: nn.Module, batch: RolloutBatch, rollout: Rollout, sampled: Bools
) -> Tensor:
    last_values = {}
    if unfinished := rollout.last_critic_inputs:
        with torch.no_grad():
            last_values = dict(
                zip(unfinished, critic(torch.stack([*unfinished.values()]).float()).tolist(), strict=True)
            )
    returns = []
    for row in np.flatnonzero(batch.sampled).tolist():
        task = batch.tasks[row]
        earned = rewards(
            task.graph, task.path, task.course, rollout.walks[row], rollout.stopped[row], config.reward
        )
        returns += discounted_returns(earned, config.discount, last_values.get(row, 0.0))

    scores = _rows(rollout.scores, sampled)
    error = scores.new_tensor(returns) - critic(_rows(rollout.critic_inputs, sampled))
    log_probabilities = scores.log_softmax(1)
    actions = torch.as_tensor(rollout.actions[sampled], device=scores.device)
    surprise = functional.nll_loss(log_probabilities, actions, reduction="none")
    entropy = -(log_probabilities.exp() * log_probabilities.masked_fill(scores.isneginf(), 0)).sum(1)
    loss: Tensor = (surprise * error.detach() + 0.5 * error**2 - config.entropy_weight * entropy).mean()
    return loss


def _attention(batch: RolloutBatch, rollout: Rollout) -> Tensor:
    """Summed over episodes and their steps t: the mean error of the state row and the t - 1 history rows."""
    assert rollout.history_word_scores is not None
    targets = np.full(rollout.word_scores.shape, np.nan, np.float32)  # NaN where nothing is asked
    now, later = np.zeros((2, len(targets)), np.float32)
    first = 0
    for row, task in enumerate(batch.tasks):
        visited = _visited(rollout, row)
        steps = slice(first, first := first + len(visited))
        if task.guide:
            targets[steps, : len(task.tokens)] = task.guide.targets(task.graph, task.path, visited)
            now[steps] = share = 1 / np.arange(1, len(visited) + 1)
            later[steps] = share.sum() - share.cumsum()  # a history row's error counts at every later step
    asked = ~np.isnan(targets)
    per_word = asked / np.maximum(1, asked.sum(1, keepdims=True))

    def weighted_error(scores: Tensor, weights: np.ndarray) -> Tensor:
        errors = (scores.tanh() - scores.new_tensor(np.nan_to_num(targets))) ** 2
        return (errors * scores.new_tensor(per_word * weights[:, None])).sum()

    return weighted_error(rollout.word_scores, now) + weighted_error(rollout.history_word_scores, later)
