"""One instruction, and the path that it describes."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Episode:
    id: str  # the leaderboard's instr_id
    path_id: str  # shared by the instructions that describe one path
    scan: str
    path: tuple[str, ...]  # viewpoints from start to goal; only the start in a test split
    heading: float  # at the start, in the map's frame
    instruction: str  # empty where the file holds only token ids
    # FGR2R: each sub-instruction's lemmatised words, and its first and last place on the path, from 1.
    sub_instructions: tuple[tuple[str, ...], ...] | None = None
    chunk_views: tuple[tuple[int, int], ...] | None = None
    # With [CLS] and [SEP], without padding. Kept only where there is no text, which suits any vocabulary.
    token_ids: tuple[int, ...] | None = None
    midstop: str | None = None  # R2R-Back: where the agent must stop once, before it returns to the start
    # REVERIE: the id of the object to name, and the viewpoints that see it. A test split has neither.
    seeks_object: bool = False
    target: str | None = None
    goals: tuple[str, ...] = ()
