"""The interface through which training, search and export use every architecture."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from vlnse.base.files import Record
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.batches import KINDS, BatchKind
from vlnse.ensemble.parts import OutputSpec, PartSpec
from vlnse.ensemble.spec import Ragged
from vlnse.models.checkpoint_keys import CheckpointKeys
from vlnse.world.observation import Packing, TextBatch, arrays_of, with_arrays
from vlnse.world.text import TextKind

Tensors: TypeAlias = dict[str, Tensor]  # each has the batch as its first axis

ANGLE_REPEATS = 32
ANGLE_WIDTH = 4 * ANGLE_REPEATS


class PolicyConfig(Record):
    feature_width: PositiveInt
    vocab_size: PositiveInt
    hidden: PositiveInt  # also the width of what the critic reads
    max_tokens: int = Field(80, ge=3)
    max_moves: PositiveInt = 15

    @property
    def move_cap(self) -> int | None:
        """The highest move limit that the weights allow."""
        return None

    @model_validator(mode="after")
    def _within_cap(self) -> Self:
        if self.move_cap and self.max_moves > self.move_cap:
            raise ValueError(
                f"max_moves is {self.max_moves}, and the model's table of steps allows {self.move_cap}"
            )
        return self


class Step(NamedTuple):
    scores: Tensor  # (B, options + 1), the options and then STOP; -inf in the padding
    state: Tensors
    word_scores: Tensor  # (B, L), before softmax; -inf on tokens that are not attended to
    critic_input: Tensor  # (B, H)
    outputs: Tensors = {}  # those of `adds_outputs`: (B, *shape), or (B, 1 + most rows, *shape)


class Policy(nn.Module, ABC):
    """An episode's result must not depend on its batch, and both methods must be traceable."""

    arch: ClassVar[str]
    Config: ClassVar[type[PolicyConfig]]
    text_kind: ClassVar[TextKind] = "word-pieces"
    closes_cut_text: ClassVar[bool] = True  # whether an instruction that is cut keeps its closing mark
    reads: ClassVar[str] = "candidates"  # which kind of batch `step` is given
    needs_panorama: ClassVar[bool] = False
    # By name. Set them in `__init__` where they depend on the config. `step` finds the parts in `seen.parts`.
    reads_parts: Mapping[str, PartSpec] = {}
    adds_outputs: Mapping[str, OutputSpec] = {}
    object_width: int | None = None  # of each object's features, if it reads those of vlnse.world.objects
    checkpoint: ClassVar[CheckpointKeys | None] = None  # if its authors' own files are to load
    # Both methods run under vmap and never read a tensor's values, so a GPU can stack and record them.
    stackable: ClassVar[bool] = False
    is_stacked = False  # True of the copy that runs so
    # By preset, where this architecture departs from the preset's training settings. Sizes go under "model".
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}

    def __init__(self, config: PolicyConfig):
        super().__init__()
        self.config = config

    @property
    @abstractmethod
    def ragged(self) -> dict[str, Ragged]:
        """The memory and state tensors whose length differs among episodes."""

    @abstractmethod
    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        """Once an episode: its memory, which never changes, and its first state."""

    def project(self, memory: Tensors, packing: Packing[Tensor]) -> Tensors:
        """Add to the memory what is large but quick to derive from it, so that search need not store that."""
        return memory

    @abstractmethod
    def step(self, memory: Tensors, state: Tensors, seen: Any) -> Step:
        """`memory` has been through `project`. `seen` is the kind of batch that `reads` names."""

    def initialise(self) -> None:
        """Draw the weights to train from, where torch's defaults will not do."""

    def clipped_together(self) -> list[list[nn.Parameter]]:
        """Training limits the norm of each of these parts' gradients."""
        return [list(self.parameters())]

    @classmethod
    def batch_kind(cls) -> BatchKind:
        return KINDS[cls.reads]

    def pack_batch(self, spaces: Sequence[ActionSpace]) -> Any:
        """What `step` is given, as numpy arrays."""
        return self.batch_kind().batch(spaces, self.needs_panorama, self.reads_parts)

    def start(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        memory, state = self.encode(text)
        return self.project(memory, text.packing), state


def as_tensors(batch: Any, device: torch.device | str = "cpu") -> Any:
    """A numpy batch or Packing, as a policy takes it."""
    arrays = arrays_of(batch).items()
    return with_arrays(batch, {name: torch.from_numpy(np.asarray(each)).to(device) for name, each in arrays})


def with_angles(values: Tensor, angles: Tensor) -> Tensor:
    """(N, D) and (N, 4) to (N, D + 128)."""
    return torch.cat([values, angles.repeat(1, ANGLE_REPEATS)], 1)


def bias_of(mask: Tensor) -> Tensor:
    """What to add to scores so that a softmax ignores the padding."""
    return torch.where(mask, 0.0, -torch.inf)


def weighted_sum(scores: Tensor, rows: Tensor) -> Tensor:
    """(B, W) before softmax and (B, W, H) to (B, H)."""
    return (scores.softmax(-1).unsqueeze(1) @ rows).squeeze(1)
