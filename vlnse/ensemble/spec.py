"""What the engine must know of an ensemble, whatever runs it. A bundle's manifest stores this."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import SerializerFunctionWrapHandler, field_validator, model_serializer

from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.ensemble.action_space import ActionSpace
from vlnse.ensemble.batches import KINDS, BatchKind
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.parts import MAX_ROWS, Name, OutputSpec, PartSpec
from vlnse.ensemble.vote import Vote
from vlnse.world.feature_identity import FeatureIdentity

# The instruction's tokens, the steps taken so far, or STOP and the nodes of the map.
Length = Literal["tokens", "steps", "nodes"]
Declared = TypeVar("Declared", PartSpec, OutputSpec)


class Ragged(Record):
    """An axis whose length differs among episodes. Batches pad its end with zeros."""

    axis: int  # counting the batch axis as 0
    length: Length


class MemberSpec(Record):
    name: str
    arch: str
    max_tokens: int
    max_moves: int
    needs_panorama: bool
    ragged: dict[str, Ragged]  # of memory and state tensors, by name; the others have one shape
    reads: str = "candidates"  # the kind of batch that its step is given
    closes_cut_text: bool = True  # whether an instruction that is cut keeps its closing mark
    move_cap: int | None = None  # the highest move limit that its weights allow
    parts: dict[Name, PartSpec] = {}
    outputs: dict[Name, OutputSpec] = {}

    def model_post_init(self, context: object) -> None:
        for name, output in self.outputs.items():
            if (part := output.rows_of) and not (part in self.parts and self.parts[part].max_rows):
                raise InputError(
                    f"The output {name!r} of {self.name} follows the rows of {part!r}, so that must be one "
                    "of the parts that it reads, and have max_rows."
                )

    @model_serializer(mode="wrap")
    def _stored(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Without empty declarations, so that a bundle that has none is one that 0.2.0 can serve."""
        return {key: value for key, value in dump(self).items() if value or key not in ("parts", "outputs")}

    @field_validator("reads")
    @classmethod
    def _is_known(cls, reads: str) -> str:
        if reads not in KINDS:
            raise ValueError(f"this vlnse has no kind of batch called {reads!r}, only {', '.join(KINDS)}")
        return reads

    @property
    def kind(self) -> BatchKind:
        return KINDS[self.reads]

    def pack(self, spaces: Sequence[ActionSpace]) -> Any:
        """The batch that its step reads."""
        return self.kind.batch(spaces, self.needs_panorama, self.parts)


class EnsembleSpec(Record):
    members: list[MemberSpec]
    vote: Vote
    features: FeatureIdentity
    calibration: Calibration | None = None

    def model_post_init(self, context: object) -> None:
        check_can_vote(self.members)

    @property
    def max_moves(self) -> int:
        return max(member.max_moves for member in self.members)

    @property
    def max_tokens(self) -> int:
        return min(member.max_tokens for member in self.members)

    @property
    def needs_panorama(self) -> bool:
        return any(member.needs_panorama for member in self.members)

    @property
    def needs_viewpoint(self) -> bool:
        return any(member.kind.needs_viewpoint for member in self.members)

    @property
    def keeps_map(self) -> bool:
        return self.members[0].kind.keeps_map

    @property
    def parts(self) -> dict[str, PartSpec]:
        return _joined("part", self.members, [member.parts for member in self.members])

    @property
    def outputs(self) -> dict[str, OutputSpec]:
        return _joined("output", self.members, [member.outputs for member in self.members])

    @property
    def part_bytes(self) -> int:
        """The most that the parts of one observation hold."""
        return sum(part.nbytes for part in self.parts.values())

    @property
    def move_cap(self) -> int | None:
        return min((member.move_cap for member in self.members if member.move_cap), default=None)


def check_can_vote(members: Sequence[MemberSpec]) -> None:
    by_options = {member.kind.first_space.chooses_among: member for member in members}
    if len(by_options) > 1:
        (first, one), (second, other), *_ = sorted(by_options.items())
        raise InputError(
            f"{one.name} ({one.arch}) and {other.name} ({other.arch}) cannot vote together. The first "
            f"chooses among {first}, and the second among {second}, so their scores are for different "
            "options. A DUET votes only with DUETs, and an ETPNav only with ETPNavs."
        )
    _joined("output", members, [member.outputs for member in members])
    parts = _joined("part", members, [member.parts for member in members])
    if (rows := sum(part.max_rows or 0 for part in parts.values())) > MAX_ROWS:
        raise InputError(f"The members' parts have up to {rows} rows in all, and the limit is {MAX_ROWS}.")


def _joined(
    what: str, members: Sequence[MemberSpec], declared: Sequence[Mapping[str, Declared]]
) -> dict[str, Declared]:
    """All that any member declares. A name must mean one thing."""
    first: dict[str, tuple[MemberSpec, Declared]] = {}
    for member, own in zip(members, declared, strict=True):
        for name, spec in own.items():
            other, theirs = first.setdefault(name, (member, spec))
            if spec != theirs:
                raise InputError(
                    f"{other.name} and {member.name} cannot vote together. The {what} {name!r} is {theirs} "
                    f"for the first, and {spec} for the second."
                )
    return {name: spec for name, (_, spec) in first.items()}
