"""All that training, search, export and serving need to know of one kind of batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vlnse.base.arrays import Ints
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.parts import PartSpec, pack_parts


@dataclass(frozen=True, kw_only=True)
class BatchKind:
    """A batch is a NamedTuple of arrays and Packings.

    Its `mask`, (B, options + 1), is False in the padding of the scores. Its `parts` is empty by default.
    """

    # From the episodes' action spaces, and whether the member reads panoramas.
    pack: Callable[[Sequence[Any], bool], Any]
    # For feature dropout: each field that holds view features, and the episode of each of its vectors.
    view_owners: Callable[[Any], dict[str, Ints]]
    # To one of a few shapes, for CUDA graphs. Without it, members run one by one even on a GPU.
    pad: Callable[[Any], Any] | None = None
    # Export lets every axis of integers vary, and the first axis of floats. In these floats, all vary.
    grids: tuple[str, ...] = ()
    first_space: ActionSpace  # before the first step. Members vote together only if they have like options
    needs_viewpoint: bool = False
    keeps_map: bool = False  # every place then needs a position
    # For a search's memory budget: a step's activations, as a multiple of those with the candidates alone,
    step_cost: int = 1
    nodes_per_step: int = 0  # and about how many places each step adds to a map

    def batch(self, spaces: Sequence[ActionSpace], panoramas: bool, parts: Mapping[str, PartSpec]) -> Any:
        if not parts:
            return self.pack(spaces, panoramas)
        packed = pack_parts(parts, [space.seen for space in spaces])  # which checks them, so it goes first
        return self.pack(spaces, panoramas)._replace(parts=packed)
