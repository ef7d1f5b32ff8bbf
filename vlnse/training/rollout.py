"""Walk a batch of tasks under a policy, keeping what the losses need.

An iteration's two rollouts share one batch, which reads each weight half as often. S counts the
steps that were taken, over all episodes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlnse.base.arrays import Bools, Doubles, Ints
from vlnse.base.errors import InputError
from vlnse.ensemble.action_space import ActionSpace
from vlnse.models.past_action import PastAction
from vlnse.models.policy import Policy, Step, Tensors, as_tensors, bias_of
from vlnse.training.symmetry import AS_IT_IS
from vlnse.training.tasks import Task
from vlnse.world.features import ViewFeatures
from vlnse.world.objects import MAX_OBJECTS, OBJECT_SCORES, OBJECTS
from vlnse.world.observation import Observation, Part, pack_text
from vlnse.world.simulator import Simulator


@dataclass(frozen=True)
class RolloutBatch:
    """One iteration's episodes."""

    tasks: Sequence[Task]
    sampled: Bools  # (B,): samples its actions; the others follow the annotated path
    draws: (
        Doubles  # (B, most steps), uniform. Drawn beforehand, so that the actions do not depend on batching
    )
    feature_dropout: float
    channels: Tensor | None  # (B, D), for environmental dropout: what multiplies all of an episode's views
    end_at_goal: bool  # a sampled episode ends with its step on the goal
    max_objects: int = MAX_OBJECTS  # that it is shown at a viewpoint


class Rollout(NamedTuple):
    walks: list[list[int]]  # by episode: the start, and the viewpoint at which each move ended
    spaces: list[list[ActionSpace]]  # by episode: at each step
    stopped: Bools  # (B,): whether its last step chose STOP
    # Steps are in order of episode, then time.
    episodes: Ints  # (S,)
    actions: Ints  # (S,)
    scores: Tensor  # (S, most options + 1)
    critic_inputs: Tensor  # (S, H)
    word_scores: Tensor  # (S, L)
    history_word_scores: Tensor | None  # (S, L), of the history row that each step produced
    last_critic_inputs: dict[int, Tensor]  # (H,) one step later, for sampled episodes that ran out of moves
    object_scores: Tensor | None  # (S, most objects), with -inf in the padding


def most_steps(policy: Policy) -> int:
    return int(policy.batch_kind().first_space.most_steps(policy.config.max_moves))


def roll_out(policy: Policy, batch: RolloutBatch, features: ViewFeatures) -> Rollout:
    tasks, device = batch.tasks, next(policy.parameters()).device
    if policy.reads_parts and not policy.object_width and any(task.symmetry != AS_IT_IS for task in tasks):
        raise InputError(
            f"{policy.arch} reads the parts {', '.join(policy.reads_parts)}, which vlnse cannot turn or "
            "mirror with their building. Train it with --set symmetry=false."
        )
    world = Simulator({task.graph.scan: task.graph for task in tasks}, features, [t.episode for t in tasks])

    def look(live: Ints) -> tuple[list[ActionSpace], Any]:
        rows = live.tolist()
        now = [
            (spaces[row] or [first])[-1].after(
                tasks[row].symmetry.applied_to(_first_objects(seen, batch.max_objects))
            )
            for row, seen in zip(rows, world.observe(rows), strict=True)
        ]
        packed = policy.pack_batch(now)
        channels = None if batch.channels is None else batch.channels[live].to(device)
        owners = policy.batch_kind().view_owners(packed)
        seen = _drop_features(as_tensors(packed, device), owners, batch.feature_dropout, channels)
        if policy.object_width:
            objects = seen.parts[OBJECTS]
            seen.parts[OBJECTS] = objects._replace(rows=dropped(objects.rows, batch.feature_dropout))
        return now, seen

    first = policy.batch_kind().first_space
    spaces: list[list[ActionSpace]] = [[] for _ in tasks]
    walks, ahead = [[task.path[0]] for task in tasks], [iter(task.episode.path[1:]) for task in tasks]
    memory, state = policy.start(as_tensors(pack_text([task.tokens for task in tasks]), device))
    live, stopped = np.arange(len(tasks)), np.zeros(len(tasks), bool)
    taken: list[tuple[Ints, Ints, Step]] = []
    recalled, object_scores = [], []
    for time in range(most_steps(policy)):
        now, seen = look(live)
        step = policy.step(memory, state, seen)
        if isinstance(policy, PastAction) and any(task.guide for task in tasks):
            recalled.append(policy.history_word_scores(memory, step.state))
        if policy.object_width:
            object_scores.append((step.outputs[OBJECT_SCORES] + bias_of(seen.parts[OBJECTS].mask))[:, 1:])
        actions, going = sample(step.scores, batch.draws[live, time]), []
        for place, (row, space) in enumerate(zip(live.tolist(), now, strict=True)):
            spaces[row].append(space)
            options = space.options
            if not batch.sampled[row]:  # a path's return to a visited place is no option on a map
                actions[place] = next(
                    (options.index(each) for each in ahead[row] if each in options), len(options)
                )
            if actions[place] == len(options):
                stopped[row] = True
                continue
            if not (batch.end_at_goal and batch.sampled[row] and _has_arrived(tasks[row], walks[row])):
                going.append(place)
            world.move(row, space.path_to(actions[place]))
            walks[row].append(world.walks[row][-1].viewpoint)
        taken.append((live, actions, step))
        state = step.state
        if len(going) < len(live):
            live = live[going]
            if not len(live):
                break
            memory, state = _keep(memory, going), _keep(state, going)

    last = {}
    if len(live):
        with torch.no_grad():
            last = dict(
                zip(live.tolist(), policy.step(memory, state, look(live)[1]).critic_input, strict=True)
            )

    rows, chosen, steps = zip(*taken, strict=True)
    episodes = np.concatenate(rows)
    order = np.argsort(episodes, kind="stable")
    index = torch.from_numpy(order).to(device)

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts)).index_select(0, index).float()

    def widened(parts: Sequence[Tensor]) -> Tensor:
        widest = max(each.shape[1] for each in parts)
        return joined([functional.pad(each, (0, widest - each.shape[1]), value=-np.inf) for each in parts])

    return Rollout(
        walks=walks,
        spaces=spaces,
        stopped=stopped,
        episodes=episodes[order],
        actions=np.concatenate(chosen)[order],
        scores=widened([step.scores for step in steps]),
        critic_inputs=joined([step.critic_input for step in steps]),
        word_scores=joined([step.word_scores for step in steps]),
        history_word_scores=joined(recalled) if recalled else None,
        last_critic_inputs=last,
        object_scores=widened(object_scores) if object_scores else None,
    )


def sample(scores: Tensor, draws: Doubles) -> Ints:
    """One action for each row of (B, options + 1) scores, by inverting its cumulative distribution."""
    cumulative = scores.detach().double().softmax(1).cumsum(1).cpu().numpy()
    actions: Ints = (cumulative < draws[:, None] * cumulative[:, -1:]).sum(1)
    return actions


def _first_objects(seen: Observation, count: int) -> Observation:
    if (objects := seen.parts.get(OBJECTS)) is None or len(objects.ids) <= count:
        return seen
    return replace(seen, parts={**seen.parts, OBJECTS: Part(objects.values[:count], objects.ids[:count])})


def _has_arrived(task: Task, walk: list[int]) -> bool:
    return walk[-1] == task.path[-1] and not task.course.aims(walk)[-1].remaining


def _keep(tensors: Tensors, places: list[int]) -> Tensors:
    index = torch.tensor(places)
    return {name: tensor.index_select(0, index.to(tensor.device)) for name, tensor in tensors.items()}


def _drop_features(seen: Any, owners: dict[str, Ints], rate: float, channels: Tensor | None) -> Any:
    """Angles are never dropped. `channels` is (B, D), or None to drop each value by itself."""
    if channels is None:
        return seen._replace(**{name: dropped(getattr(seen, name), rate) for name in owners})
    return seen._replace(**{name: getattr(seen, name) * channels[rows] for name, rows in owners.items()})


def dropped(values: Tensor, rate: float) -> Tensor:
    """Dropout, in a third of the time that torch's takes on a CPU."""
    return torch.rand_like(values).ge_(rate).mul_(values).mul_(1 / (1 - rate)) if rate else values
