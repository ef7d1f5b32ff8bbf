"""One member, ready to run: it keeps each episode's memory and state behind a handle."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vlnse.base.arrays import Floats, Ints
from vlnse.ensemble.spec import MemberSpec
from vlnse.world.observation import ObservationBatch, TextBatch, pack_text

Named: TypeAlias = dict[str, Any]  # numpy arrays, or a runtime's own tensors where it has a device


@dataclass(frozen=True, slots=True)
class Handle:
    """One episode at one step. A step makes a new handle, so it can be retried, undone or branched."""

    memory: Named  # without the batch axis, and without padding
    state: Named
    tokens: int
    steps: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for part in (self.memory, self.state) for tensor in part.values())


class Stepped(NamedTuple):
    handles: list[Handle]
    scores: Floats  # (B, C + 1), arbitrary in the padding
    word_scores: Floats  # (B, L), before softmax, hugely negative where a token is not attended to


class Runtime(ABC):
    """Subclasses run padded batches. Both methods may be called from several threads at once."""

    spec: MemberSpec
    provider: str  # what really runs the arithmetic

    def start(self, instructions: Sequence[Ints]) -> list[Handle]:
        lengths = [(len(tokens), 0) for tokens in instructions]
        memory, state = (self.split(part, lengths) for part in self._encode(pack_text(instructions)))
        return [Handle(memory[row], state[row], *length) for row, length in enumerate(lengths)]

    def step(self, handles: Sequence[Handle], batch: ObservationBatch[np.ndarray]) -> Stepped:
        scores, word_scores, state = self._step(
            self.stack([handle.memory for handle in handles]),
            self.stack([handle.state for handle in handles]),
            batch,
        )
        lengths = [(handle.tokens, handle.steps + 1) for handle in handles]
        following = [
            Handle(handle.memory, own, *length)
            for handle, own, length in zip(handles, self.split(state, lengths), lengths, strict=True)
        ]
        return Stepped(following, scores, word_scores)

    def stack(self, episodes: Sequence[Named]) -> Named:
        """Join episodes' tensors into a batch, padding ragged axes with zeros."""
        if len(episodes) == 1:
            return {name: tensor[None] for name, tensor in episodes[0].items()}
        batch = {}
        for name, first in episodes[0].items():
            parts = [episode[name] for episode in episodes]
            ragged = self.spec.ragged.get(name)
            if ragged is None:
                batch[name] = self._stack(parts)
                continue
            axis, shape = ragged.axis - 1, list(first.shape)
            shape[axis] = max(part.shape[axis] for part in parts)
            batch[name] = padded = self._zeros((len(parts), *shape), first)
            before = (slice(None),) * axis
            for row, part in enumerate(parts):
                padded[(row, *before, slice(part.shape[axis]))] = part
        return batch

    def split(self, batch: Named, lengths: Sequence[tuple[int, int]]) -> list[Named]:
        """Undo `stack`, given (tokens, steps). It copies, so that no episode keeps a whole batch alive."""
        episodes: list[Named] = [{} for _ in lengths]
        for name, tensor in batch.items():
            ragged = self.spec.ragged.get(name)
            before = (slice(None),) * (ragged.axis - 1 if ragged else 0)
            for row, (tokens, steps) in enumerate(lengths):
                kept = ... if ragged is None else slice(tokens if ragged.length == "tokens" else steps)
                episodes[row][name] = self._copy(tensor[(row, *before, kept)])
        return episodes

    @abstractmethod
    def _encode(self, text: TextBatch[np.ndarray]) -> tuple[Named, Named]:
        """Memory and first state."""

    @abstractmethod
    def _step(
        self, memory: Named, state: Named, batch: ObservationBatch[np.ndarray]
    ) -> tuple[Floats, Floats, Named]:
        """Scores, word scores and next state."""

    def _zeros(self, shape: tuple[int, ...], like: Any) -> Any:
        return np.zeros(shape, like.dtype)

    def _stack(self, parts: list[Any]) -> Any:
        return np.array(parts)

    def _copy(self, tensor: Any) -> Any:
        return tensor.copy()
