"""The plain way to run VLN-BERT: everything padded, nothing cached, finished episodes kept in the batch.

It is the benchmarks' baseline and the tests' second opinion, and shares only weights with our models.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vlnse.base.arrays import Ints
from vlnse.world.observation import Observation


class PlainStep(NamedTuple):
    scores: Tensor  # (B, C + 1), -inf in the padding
    word_scores: Tensor  # (B, L - 1), without [CLS]
    history_word_scores: Tensor  # (B, steps before this one, L - 1)


class PlainEpisodes:
    """A batch of episodes under one PREVALENT or past-action policy."""

    def __init__(self, policy: Any, instructions: Sequence[Ints]):
        self.policy = policy
        ids = torch.zeros(len(instructions), policy.config.max_tokens, dtype=torch.long)
        real = torch.zeros_like(ids, dtype=torch.bool)
        for row, tokens in enumerate(instructions):
            ids[row, : len(tokens)], real[row, : len(tokens)] = torch.from_numpy(tokens), True
        ids, real = (each.to(policy.pooler.weight.device) for each in (ids, real))
        text = policy.text
        rows = text.norm(text.tokens(ids) + text.positions.weight[: ids.shape[1]] + text.types.weight[0])
        for layer in text.layers:
            rows = _feed_forward(layer.feed_forward, _attend(layer.attention, rows, rows, real)[0])
        self.words, self.is_word = rows[:, 1:], real[:, 1:]
        self.state = policy.pooler(rows[:, 0]).tanh()
        self.history = rows[:, :0]

    def step(self, observations: Sequence[Observation]) -> PlainStep:
        policy = self.policy
        pose, candidates, real = (each.to(self.state.device) for each in _pad(observations))
        posed = policy.pose_norm(policy.pose(torch.cat([self.state, pose], 1)).tanh())
        views = policy.view_norm(policy.view(candidates))
        rows = torch.cat([posed[:, None], views], 1)
        always = real.new_ones(len(rows), 1 + self.history.shape[1])
        visible = torch.cat([always[:, :1], real, always[:, 1:]], 1)
        for reader, layer in zip(policy.readers, policy.layers, strict=True):
            rows, word_scores = _attend(reader, rows, self.words, self.is_word)
            rows, scores = _attend(layer.attention, rows, torch.cat([rows, self.history], 1), visible)
            rows = _feed_forward(layer.feed_forward, rows)
        scores, word_scores = scores[:, 0, 1 : 1 + real.shape[1]], word_scores[:, 0]

        heard = (word_scores.softmax(1)[:, :, None] * self.words).sum(1)
        looked = (scores.softmax(1)[:, :, None] * views).sum(1)
        joined = torch.cat([policy.pooler(rows[:, 0]).tanh(), policy.match_norm(heard * looked)], 1)
        self.state = policy.next_state_norm(policy.next_state(joined))
        recalled = word_scores[:, None][:, :0]
        if policy.arch == "past-action":
            recalled = _attend(policy.readers[-1], self.history, self.words, self.is_word)[1]
            self.history = torch.cat([self.history, self.state[:, None]], 1)
        return PlainStep(scores, word_scores, recalled)


def _attend(block: Any, rows: Tensor, context: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The new rows, and the scores averaged over heads."""
    queries, keys, values = (
        linear(source).unflatten(2, (block.heads, -1)).transpose(1, 2)
        for linear, source in ((block.query, rows), (block.key, context), (block.value, context))
    )
    scores = queries @ keys.transpose(2, 3) / keys.shape[3] ** 0.5
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    mixed = (scores.softmax(3) @ values).transpose(1, 2).flatten(2)
    return block.norm(rows + block.output(mixed)), scores.mean(1)


def _feed_forward(block: Any, rows: Tensor) -> Tensor:
    result: Tensor = block.norm(rows + block.output(functional.gelu(block.expand(rows))))
    return result


def _pad(observations: Sequence[Observation]) -> tuple[Tensor, Tensor, Tensor]:
    def angle(heading: float, elevation: float) -> list[float]:
        return [np.sin(heading), np.cos(heading), np.sin(elevation), np.cos(elevation)] * 32

    most, width = max(len(seen.features) for seen in observations) + 1, observations[0].features.shape[1]
    candidates = np.zeros((len(observations), most, width + 128), np.float32)
    real = np.zeros((len(observations), most), bool)
    for row, seen in enumerate(observations):
        real[row, : len(seen.features) + 1] = True
        for column, view in enumerate(seen.features):
            candidates[row, column, :width] = view
            candidates[row, column, width:] = angle(seen.headings[column], seen.elevations[column])
    pose = np.array([angle(seen.heading, seen.elevation) for seen in observations], np.float32)
    return torch.from_numpy(pose), torch.from_numpy(candidates), torch.from_numpy(real)
