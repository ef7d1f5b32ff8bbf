"""What the engine must know of an ensemble, whatever runs it. A bundle's manifest stores this."""

from typing import Literal

from vlnse.base.files import Record
from vlnse.world.feature_identity import FeatureIdentity

Vote = Literal["sum", "mean-probability"]


class Ragged(Record):
    """An axis whose length differs among episodes. Batches pad its end with zeros."""

    axis: int  # counting the batch axis as 0
    length: Literal["tokens", "steps"]  # the instruction's tokens, or the steps taken so far


class MemberSpec(Record):
    name: str
    arch: str
    max_tokens: int
    max_moves: int
    needs_panorama: bool
    ragged: dict[str, Ragged]  # of memory and state tensors, by name; the others have one shape


class EnsembleSpec(Record):
    members: list[MemberSpec]
    vote: Vote
    features: FeatureIdentity

    @property
    def max_moves(self) -> int:
        return max(member.max_moves for member in self.members)

    @property
    def max_tokens(self) -> int:
        return min(member.max_tokens for member in self.members)

    @property
    def needs_panorama(self) -> bool:
        return any(member.needs_panorama for member in self.members)
