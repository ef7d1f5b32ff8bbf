"""The optional parts of an observation that members read, and the outputs that they add to a decision.

A member declares both. All other code carries them by name, and knows nothing of what they mean.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveInt

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.ensemble import buckets
from vlnse.world.observation import Observation, PackedRows, Part, packing_of

MAX_ROWS = 1024  # in all of an observation's parts together
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]  # it also names tensors in a graph


class PartSpec(Record):
    """An array of float32 that every observation must carry."""

    shape: tuple[PositiveInt, ...]  # of the array, or of one row if it has rows
    max_rows: PositiveInt | None = None  # if it is a list of rows, each with an id. It may have none

    def __str__(self) -> str:
        if self.max_rows:
            return f"up to {self.max_rows} rows of shape {self.shape}, each with an id"
        return f"an array of shape {self.shape}"

    @property
    def nbytes(self) -> int:
        """At most."""
        return 4 * math.prod(self.shape) * (self.max_rows or 1)

    def missing(self, name: str) -> InputError:
        return InputError(f"A member reads the observation's part {name!r}, which is missing. Give {self}.")

    def check(self, name: str, shape: tuple[int, ...], ids: Sequence[str]) -> None:
        if shape[bool(self.max_rows) :] != self.shape or (self.max_rows and not shape):
            raise InputError(f"The part {name!r} has shape {shape}, and the members need {self}.")
        if not self.max_rows:
            if ids:
                raise InputError(
                    f"The part {name!r} is one array and not a list of rows, so it takes no ids."
                )
        elif shape[0] > self.max_rows:
            raise InputError(f"The part {name!r} has {shape[0]} rows, and the limit is {self.max_rows}.")
        elif len(ids) != shape[0]:
            raise InputError(
                f"The part {name!r} has {shape[0]} rows and {len(ids)} ids. Give each row an id."
            )
        elif len(set(ids)) < len(ids):
            [(repeated, _)] = Counter(ids).most_common(1)
            raise InputError(f"The id {repeated!r} is repeated in the part {name!r}. Ids must be unique.")


class OutputSpec(Record):
    """An array of float32 that every decision carries."""

    shape: tuple[PositiveInt, ...] = ()  # of the array, or of one row if it has rows
    rows_of: Name | None = None  # the part for each of whose rows it has one
    combine: Literal["mean", "sum"] = "mean"  # over the members that add it

    def __str__(self) -> str:
        rows = f" for each row of {self.rows_of!r}" if self.rows_of else ""
        return f"the {self.combine} of arrays of shape {self.shape}{rows}"

    def batch_shape(self, seen: Any) -> tuple[int, ...]:
        """In which a member's step must give it."""
        return (*(seen.parts[self.rows_of].mask.shape if self.rows_of else [len(seen.mask)]), *self.shape)

    def of_episode(self, values: Floats, seen: Observation) -> Floats:
        """From an episode's place in a batch, without the blank row and the padding."""
        return values[1 : 1 + len(seen.parts[self.rows_of].ids)] if self.rows_of else values

    def combined(self, members: Sequence[Floats], seen: Observation) -> Part:
        with np.errstate(invalid="ignore", over="ignore"):  # Outcome.finite reports these
            total = np.sum(members, 0) if self.combine == "sum" else np.mean(members, 0)
        return Part(np.asarray(total), seen.parts[self.rows_of].ids if self.rows_of else ())


def pack_parts(declared: Mapping[str, PartSpec], observations: Sequence[Observation]) -> dict[str, Any]:
    """(B, *shape) for an array, and PackedRows for a list of rows."""
    packed: dict[str, Any] = {}
    for name, spec in declared.items():
        if any(name not in seen.parts for seen in observations):
            raise spec.missing(name)
        parts = [seen.parts[name] for seen in observations]
        for part in parts:
            spec.check(name, part.values.shape, part.ids)
        if spec.max_rows:
            blank = np.zeros((1, *spec.shape), np.float32)
            rows = np.concatenate([own for part in parts for own in (blank, part.values)], dtype=np.float32)
            packed[name] = PackedRows(rows, *packing_of([1 + len(part.ids) for part in parts]))
        else:
            packed[name] = np.stack([part.values for part in parts], dtype=np.float32)
    return packed


def pad_parts(packed: Mapping[str, Any]) -> dict[str, Any]:
    """To one of a few shapes, for CUDA graphs."""

    def pad(part: Any) -> Any:
        if not isinstance(part, PackedRows):
            return buckets.padded(part, [buckets.episodes(len(part))])
        packing = buckets.pad_packing(part.packing, buckets.VIEWS, fills=True)
        return PackedRows(buckets.padded(part.rows, packing.cells.shape), *packing)

    return {name: pad(part) for name, part in packed.items()}
