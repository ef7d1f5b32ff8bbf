"""Walk a batch of tasks under a policy, keeping what the losses need.

An iteration's two rollouts share one batch, which reads each weight half as often. S counts the
steps that were taken, over all episodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.models.past_action import PastAction
from vlnse.models.policy import Policy, Step, Tensors, as_tensors
from vlnse.training.tasks import Task
from vlnse.world.features import ViewFeatures
from vlnse.world.observation import ObservationBatch, pack_observations, pack_text
from vlnse.world.simulator import Simulator


@dataclass(frozen=True)
class RolloutBatch:
    """One iteration's episodes."""

    tasks: Sequence[Task]
    sampled: Bools  # (B,): samples its actions; the others follow the annotated path
    draws: Doubles  # (B, moves), uniform. Drawn beforehand, so that the actions do not depend on batching
    feature_dropout: float
    same_channels: bool  # environmental dropout: an episode loses the same channels in all its views


class Rollout(NamedTuple):
    walks: list[list[int]]  # viewpoints, by episode
    stopped: Bools  # (B,); the others ran out of moves
    # Steps are in order of episode, then time.
    episodes: Ints  # (S,)
    actions: Ints  # (S,)
    scores: Tensor  # (S, widest C + 1)
    critic_inputs: Tensor  # (S, H)
    word_scores: Tensor  # (S, L)
    history_word_scores: Tensor | None  # (S, L), of the history row that each step produced
    last_critic_inputs: dict[int, Tensor]  # (H,) one step later, for sampled episodes that did not stop


def roll_out(policy: Policy, batch: RolloutBatch, features: ViewFeatures) -> Rollout:
    tasks, device = batch.tasks, next(policy.parameters()).device
    world = Simulator({task.graph.scan: task.graph for task in tasks}, features, [t.episode for t in tasks])
    kept_channels = None
    if batch.same_channels:
        kept_channels = functional.dropout(
            torch.ones(len(tasks), features.width, device=device), batch.feature_dropout
        )

    def look(live: Ints) -> ObservationBatch[Tensor]:
        seen = as_tensors(pack_observations(world.observe(live.tolist()), policy.needs_panorama), device)
        return _drop_features(
            seen, batch.feature_dropout, None if kept_channels is None else kept_channels[live]
        )

    memory, state = policy.start(as_tensors(pack_text([task.tokens for task in tasks]), device))
    live, stopped = np.arange(len(tasks)), np.zeros(len(tasks), bool)
    taken: list[tuple[Ints, Ints, Step]] = []
    recalled = []
    for time in range(policy.config.max_moves):
        step = policy.step(memory, state, look(live))
        if isinstance(policy, PastAction) and any(task.guide for task in tasks):
            recalled.append(policy.history_word_scores(memory, step.state))
        actions = sample(step.scores, batch.draws[live, time])
        for place, row in enumerate(live.tolist()):
            options = tasks[row].graph.neighbours[world.walks[row][-1].viewpoint].viewpoints.tolist()
            if not batch.sampled[row]:
                path = tasks[row].path
                actions[place] = options.index(path[time + 1]) if time + 1 < len(path) else len(options)
            if actions[place] < len(options):
                world.move(row, actions[place])
            else:
                stopped[row] = True
        taken.append((live, actions, step))
        state, going = step.state, np.flatnonzero(~stopped[live])
        if len(going) < len(live):
            live = live[going]
            if not len(live):
                break
            memory, state = _keep(memory, going), _keep(state, going)

    last = {}
    if len(live):
        with torch.no_grad():
            last = dict(zip(live.tolist(), policy.step(memory, state, look(live)).critic_input, strict=True))

    rows, chosen, steps = zip(*taken, strict=True)
    episodes = np.concatenate(rows)
    order = np.argsort(episodes, kind="stable")
    index = torch.from_numpy(order).to(device)
    widest = max(step.scores.shape[1] for step in steps)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)).index_select(0, index).float()

    return Rollout(
        walks=[[pose.viewpoint for pose in walk] for walk in world.walks],
        stopped=stopped,
        episodes=episodes[order],
        actions=np.concatenate(chosen)[order],
        scores=joined(
            [functional.pad(s.scores, (0, widest - s.scores.shape[1]), value=-np.inf) for s in steps]
        ),
        critic_inputs=joined([step.critic_input for step in steps]),
        word_scores=joined([step.word_scores for step in steps]),
        history_word_scores=joined(recalled) if recalled else None,
        last_critic_inputs=last,
    )


def sample(scores: Tensor, draws: Doubles) -> Ints:
    """One action for each row of (B, C + 1) scores, by inverting its cumulative distribution."""
    cumulative = scores.detach().double().softmax(1).cumsum(1).cpu().numpy()
    actions: Ints = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(1)
    return actions


def _keep(tensors: Tensors, places: Ints) -> Tensors:
    index = torch.from_numpy(places)
    return {name: tensor.index_select(0, index.to(tensor.device)) for name, tensor in tensors.items()}


def _drop_features(
    seen: ObservationBatch[Tensor], rate: float, channels: Tensor | None
) -> ObservationBatch[Tensor]:
    """Angles are never dropped. `channels` is (B, D), or None to drop each value by itself."""
    if channels is None:
        return seen._replace(
            features=functional.dropout(seen.features, rate), panorama=functional.dropout(seen.panorama, rate)
        )
    owners = seen.cells // seen.slots.shape[1]
    return seen._replace(
        features=seen.features * channels[owners], panorama=seen.panorama * channels[:, None]
    )
