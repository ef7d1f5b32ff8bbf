"""A runtime is a backend, which computes, and stores, which keep episodes' tensors between steps."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.base.errors import InputError
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.spec import Length, MemberSpec
from vlnse.world.observation import TextBatch, pack_text

Named: TypeAlias = dict[str, Any]  # a batch's tensors: numpy arrays, or a backend's own on its device
Lengths: TypeAlias = Mapping[Length, Sequence[int]]  # of each episode's ragged axes
Ticket: TypeAlias = Any  # what a store gives for one episode's tensors. Only that store can read it


class Backend(ABC):
    """Runs K members of one shape, usually one, on padded batches. Several threads may call it at once."""

    spec: MemberSpec
    provider: str  # what really runs the arithmetic
    listed: Collection[str] = ()  # the memory that `step` takes unpadded, as a list of the episodes' arrays

    @abstractmethod
    def start(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        """Memory and first state."""

    @abstractmethod
    def step(self, memory: Named, state: Named, seen: Any) -> tuple[Floats, Floats, Named, Named]:
        """Scores (K, B, options + 1), word scores (K, B, at least L), the next state, and the outputs.

        Those are numpy arrays, each (K, B, ...).
        """

    def to_host(self, tensors: Named) -> list[Named]:
        """Each member's, as numpy arrays."""
        return [tensors]

    def from_host(self, members: Sequence[Named]) -> Named:
        return members[0]


class Store(ABC):
    @abstractmethod
    def keep(self, batch: Named, lengths: Lengths) -> Sequence[Ticket]:
        """Each episode's tensors stay, unchanged, for as long as its ticket exists."""

    @abstractmethod
    def gather(self, tickets: Sequence[Ticket]) -> Named:
        """A batch, with zeros at the end of ragged axes."""

    def nbytes(self, ticket: Ticket) -> int:
        """The memory that a ticket's tensors take up, wherever they are."""
        return int(ticket.nbytes)


class Handle(NamedTuple):
    """One episode at one step. A step makes a new handle, so it can be retried, undone or branched."""

    memory: Ticket
    state: Ticket
    tokens: int


class Stepped(NamedTuple):
    handles: list[Handle]
    scores: Floats  # (K, B, options + 1), with -inf in the padding
    word_scores: Floats  # (K, B, L), before softmax, hugely negative where a token is not attended to
    outputs: Named  # (K, B, ...) each


class Runtime(NamedTuple):
    backend: Backend
    memories: Store
    states: Store

    def start(self, instructions: Sequence[Ints]) -> list[Handle]:
        memory, state = self.backend.start(pack_text(instructions))
        tokens = [len(each) for each in instructions]
        lengths: Lengths = {"tokens": tokens, "steps": [0] * len(tokens), "nodes": [1] * len(tokens)}
        return list(
            map(Handle, self.memories.keep(memory, lengths), self.states.keep(state, lengths), tokens)
        )

    def step(self, handles: Sequence[Handle], spaces: Sequence[ActionSpace], seen: Any) -> Stepped:
        """`seen` is `spaces`, packed for this backend."""
        memories, states, tokens = zip(*handles, strict=True)
        scores, word_scores, state, outputs = self.backend.step(
            self.memories.gather(memories), self.states.gather(states), seen
        )
        for name, output in self.backend.spec.outputs.items():
            if name not in outputs or outputs[name].shape[1:] != output.batch_shape(seen):
                given = f"has shape {outputs[name].shape[1:]}" if name in outputs else "is missing"
                raise InputError(
                    f"The output {name!r} of {self.backend.spec.name}'s step {given}. As it is declared, it "
                    f"must have shape {output.batch_shape(seen)} in this batch."
                )
        following = list(map(Handle, memories, self.states.keep(state, _lengths(tokens, spaces)), tokens))
        return Stepped(following, np.where(seen.mask, scores, np.float32(-np.inf)), word_scores, outputs)

    def read_state(self, handle: Handle) -> list[Named]:
        """Each member's, as a batch of one."""
        return self.backend.to_host(self.states.gather([handle.state]))

    def with_state(self, handle: Handle, space: ActionSpace, members: Sequence[Named]) -> Handle:
        [state] = self.states.keep(self.backend.from_host(members), _lengths([handle.tokens], [space]))
        return handle._replace(state=state)


def _lengths(tokens: Sequence[int], spaces: Sequence[ActionSpace]) -> Lengths:
    return {
        "tokens": tokens,
        "steps": [each.steps for each in spaces],
        "nodes": [each.nodes for each in spaces],
    }
