"""What a member's linear layers are given on made-up episodes, and how much its scores depend on it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from vlnse.base.arrays import Floats
from vlnse.bundle.scripts import random_walk
from vlnse.members.member import Member
from vlnse.models.policy import Tensors, as_tensors
from vlnse.world.observation import pack_text

_INSTRUCTIONS = (
    "Leave the bedroom and turn right. Go down the hall, and wait in the second doorway on your left.",
    "With the windows behind you, walk around the dining table towards the white couch. Stop on the rug.",
    "Go up two flights of steps, then take a sharp left into the bathroom and stand in front of the sink",
    "Head straight until you reach a piano. Veer right, pass between the chairs and wait by the pool.",
    "Exit the office.",
)
# BERT's largest values stand on [CLS], [SEP] and punctuation, and the first state is read from [CLS].
# Short texts give those rows a larger share.
_PHRASES = (
    "Wait here.", "turn around", "Downstairs!", "second door, right", "Into the closet.", "forward",
    "Find the oven", "Stay on the landing.", "mirror", "Go back out", "left, then right.", "Cross the lobby",
)  # fmt: skip
_CANDIDATES = (3, 5, 2)  # at each step


class Samples(NamedTuple):
    weight: Floats  # (outputs, inputs)
    rows: Floats  # (N, inputs)
    slopes: Floats  # (N, inputs): on average, their squares are those of a score's gradient


LayerInputs: TypeAlias = dict[bytes, Samples]  # of one graph, by `key_of`
_Given: TypeAlias = dict[nn.Linear, list[Tensor]]


def key_of(weight: Floats) -> bytes:
    """A layer is known by its weights, since exporters do not keep every name."""
    return hashlib.sha256(np.ascontiguousarray(weight).data).digest()


@torch.enable_grad()
def sample_inputs(member: Member) -> list[LayerInputs]:
    """At the start, and in steps. OSCAR's layers run in both, on quite different rows."""
    policy, random = member.policy.eval(), np.random.default_rng(2)

    def start(texts: Sequence[str]) -> tuple[Tensors, Tensors]:
        tokens = [member.tokenizer.encode(text, policy.config.max_tokens).ids for text in texts]
        return policy.start(as_tensors(pack_text(tokens)))

    walks = [
        random_walk(random, policy.config.feature_width, _CANDIDATES, True, policy.reads_parts)
        for _ in _INSTRUCTIONS
    ]
    spaces, scores = [policy.batch_kind().first_space] * len(walks), list[Tensor]()
    with _watching(policy) as at_start:
        start(_PHRASES)
        memory, state = start(_INSTRUCTIONS)
    with _watching(policy) as in_steps:
        for seen in zip(*walks, strict=True):
            spaces = [space.after(own) for space, own in zip(spaces, seen, strict=True)]
            batch = as_tensors(policy.pack_batch(spaces))
            step = policy.step(memory, state, batch)
            state, scores = step.state, [*scores, step.scores[batch.mask]]
            for name, output in policy.adds_outputs.items():  # int8 must spare what they depend on too
                if name in step.outputs:
                    rows = batch.parts[output.rows_of].mask if output.rows_of else slice(None)
                    scores.append(step.outputs[name][rows].flatten())

    # With random signs, one backward pass stands for all the scores.
    joined = torch.cat(scores)
    signs = torch.from_numpy(random.choice(np.array([-1, 1], np.float32), len(joined))) / len(joined) ** 0.5
    if inputs := [each for given in (at_start, in_steps) for own in given.values() for each in own]:
        joined.backward(signs, inputs=inputs)
    return [_samples(at_start), _samples(in_steps)]


@contextmanager
def _watching(model: nn.Module) -> Iterator[_Given]:
    given: _Given = {}

    def note(layer: nn.Linear, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        own = tuple(each.clone().requires_grad_() for each in arguments)  # for this layer's gradient alone
        given.setdefault(layer, []).extend(own)
        return own

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield given


def _samples(given: _Given) -> LayerInputs:
    def joined(parts: list[Tensor]) -> Floats:
        return torch.cat([each.detach().reshape(-1, each.shape[-1]) for each in parts]).numpy()

    found = (
        Samples(
            layer.weight.detach().numpy(),
            joined(rows),
            joined([torch.zeros_like(each) if each.grad is None else each.grad for each in rows]),
        )
        for layer, rows in given.items()
        if rows
    )
    return {key_of(each.weight): each for each in found}
