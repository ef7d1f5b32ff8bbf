"""What the engine must know of an ensemble, whatever runs it. A bundle's manifest stores this."""

from collections.abc import Sequence
from typing import Literal

from vlnse.base.errors import InputError
from vlnse.base.files import Record
from vlnse.ensemble.confidence import Calibration
from vlnse.ensemble.vote import Vote
from vlnse.world.feature_identity import FeatureIdentity

# The instruction's tokens, the steps taken so far, or STOP and the nodes of the map.
Length = Literal["tokens", "steps", "nodes"]
# What a member's step is given: an ObservationBatch, a HistoryBatch or a MapBatch.
Reads = Literal["candidates", "history", "map"]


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
    reads: Reads = "candidates"
    closes_cut_text: bool = True  # whether an instruction that is cut keeps its closing mark
    move_cap: int | None = None  # the highest move limit that its weights allow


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
        return any(member.reads != "candidates" for member in self.members)

    @property
    def keeps_map(self) -> bool:
        return self.members[0].reads == "map"

    @property
    def move_cap(self) -> int | None:
        return min((member.move_cap for member in self.members if member.move_cap), default=None)


def check_can_vote(members: Sequence[MemberSpec]) -> None:
    by_kind = {member.reads == "map": f"{member.name} ({member.arch})" for member in members}
    if len(by_kind) > 1:
        raise InputError(
            f"{by_kind[True]} and {by_kind[False]} cannot vote together. The first chooses among all the "
            "unvisited places on its map, and the second among the places next to it, so their scores "
            "are for different options. A DUET votes only with DUETs."
        )
