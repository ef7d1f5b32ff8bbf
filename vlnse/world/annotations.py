"""Turns the entries of every known annotation format into episodes."""

import ast
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from sys import intern
from typing import Annotated, Any, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.world.episodes import Episode
from vlnse.world.json_stream import json_entries
from vlnse.world.layout import REVERIE

ALL_LANGUAGES = "all"
NEEDS_HABITAT = (
    "ETPNav moves through free space, so walking, searching and training it take a simulator such as "
    "Habitat, which vlnse lacks. Serve it, and evaluate it with examples/habitat_loop.py. As its members, "
    "take a run's last few checkpoints, or their `vlnse average`."
)

# Benchmarks whose files resemble R2R's but whose rules differ, by the fields that only they have.
_SOON = "SOON episodes, where an agent must point at an object in the panorama"
_CVDN = "CVDN dialogues, where an agent is scored on its progress towards a room"
_HABITAT = "Habitat episodes (such as VLN-CE's), which move through free space and not on a graph"
_OTHER_BENCHMARKS = {
    "bboxes": _SOON,
    **dict.fromkeys(["dialog_history", "planner_path", "start_pano"], _CVDN),
    **dict.fromkeys(["episodes", "scene_id"], _HABITAT),
}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value  # pandas writes 12.0


Id = Annotated[str, BeforeValidator(_whole)]


class _Entry(BaseModel):
    """The fields that we use of all the formats. Others are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    scan: str
    path: Annotated[list[str], Field(min_length=1)]
    heading: FiniteFloat
    path_id: Id | None = None
    instr_id: Id | None = None
    instruction_id: Id | None = None  # RxR
    language: str | None = None  # RxR
    midstop: str | None = None  # R2R-Back
    target: Id | None = Field(None, alias="objId")  # REVERIE
    # REVERIE's augmented data lists them.
    goals: tuple[str, ...] = Field((), validation_alias=AliasChoices("end_vps", "pos_vps"))
    instructions: list[str] | None = Field(None, validation_alias=AliasChoices("instructions", "instruction"))
    instr_encodings: tuple[list[NonNegativeInt], ...] = ()  # for each instruction
    instr_enc: list[NonNegativeInt] | None = Field(  # for the only one
        None, validation_alias=AliasChoices("instr_enc", "instr_encoding")
    )
    new_instructions: tuple[tuple[tuple[str, ...], ...], ...] = ()  # FGR2R
    chunk_view: tuple[tuple[tuple[int, int], ...], ...] = ()  # FGR2R

    @field_validator("heading")
    @classmethod
    def _in_radians(cls, heading: float) -> float:
        if abs(heading) > 4 * math.pi:
            raise ValueError(f"{heading} is probably in degrees. Give it in radians.")
        return heading

    @field_validator("instructions", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("new_instructions", mode="before")
    @classmethod
    def _from_literal(cls, value: Any) -> Any:
        try:
            return ast.literal_eval(value) if isinstance(value, str) else value
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise ValueError("must hold a Python list of each instruction's lists of words") from None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.path_id is None and self.instr_id is None and self.instruction_id is None:
            raise ValueError("needs a path_id or an instr_id")
        if self.instructions is None and not self.instr_encodings and self.instr_enc is None:
            raise ValueError("needs `instructions` or `instruction`")
        if self.midstop is not None and self.midstop not in self.path:
            raise ValueError(f"its midstop, {self.midstop}, is not on its path")
        return self


def read_episodes(path: Path, language: str | None = None) -> Iterator[Episode]:
    """Stream a file's episodes. `language` is a tag such as "en" or "en-IN"; untagged entries always pass."""
    wanted = (language or ALL_LANGUAGES).lower().replace("_", "-")
    tags: set[str] = set()
    kept = 0
    token_pool: dict[int, int] = {}
    for number, value in enumerate(json_entries(path), 1):
        seeks_object = _is_reverie(value, path)
        entry = _validate(_with_reverie_ids(value) if seeks_object else value, path, number)
        if entry.language:
            tags.add(entry.language)
            if wanted != ALL_LANGUAGES and not f"{entry.language.lower()}-".startswith(f"{wanted}-"):
                continue
        kept += 1
        yield from _episodes(entry, seeks_object, token_pool)

    choices = f"Choose with --language: {', '.join(sorted(tags))}, or {ALL_LANGUAGES}."
    if tags and not kept:
        raise InputError(f"{path} has no instructions in {language!r}. {choices}")
    # A member reads one language, and would quietly fail on the others.
    if language is None and len({tag.lower().partition("-")[0] for tag in tags}) > 1:
        raise InputError(f"{path} mixes languages. {choices}")


def _is_reverie(value: Any, path: Path) -> bool:
    if not isinstance(value, dict):
        return False
    # Its test split has nothing of its own but an `id` in the place of a `path_id`.
    is_test = "id" in value and value.keys().isdisjoint(("path_id", "instr_id", "instruction_id"))
    return is_test or path.name.startswith(REVERIE) or not value.keys().isdisjoint(("objId", "pos_vps"))


def _with_reverie_ids(value: dict[str, Any]) -> dict[str, Any]:
    """An episode is <path_id>_<objId>_<n>, or <id>_<n> in the test split."""
    parts = str(value.get("instr_id", "")).split("_")
    implied = {"path_id": parts[0], "objId": parts[1]} if len(parts) == 3 else {"path_id": value.get("id")}
    return implied | {name: each for name, each in value.items() if each is not None}


def _validate(value: Any, path: Path, number: int) -> _Entry:
    if isinstance(value, dict):
        _refuse_other_kinds(value, path)
    try:
        return _Entry.model_validate(value)
    except ValidationError:
        if not isinstance(value, dict) or "trajectory" in value:
            raise InputError(
                f"{path} does not hold annotations: entry {number} is not an object with a scan, a path, "
                "a heading and instructions. Check --split."
            ) from None
        return parse(_Entry, value, f"{path}, entry {number}")  # too slow for every entry; words the error


def _refuse_other_kinds(value: dict[str, Any], path: Path) -> None:
    for field in _OTHER_BENCHMARKS.keys() & value.keys():
        # A converted file may keep a Habitat field beside its path.
        if "path" not in value or "scan" not in value:
            remedy = f" {NEEDS_HABITAT}" if _OTHER_BENCHMARKS[field] is _HABITAT else ""
            raise InputError(
                f"{path} holds {_OTHER_BENCHMARKS[field]}. They are not supported: vlnse reads R2R, R4R, "
                f"RxR, REVERIE and files in their layouts.{remedy}"
            )
    if "scan" not in value and value and all(isinstance(each, dict | list) for each in value.values()):
        raise InputError(
            f"{path} holds a JSON object, with keys such as {next(iter(value))!r}, where a list belongs. "
            "Annotations are a JSON list of entries, or one entry on each line."
        )


def _episodes(entry: _Entry, seeks_object: bool, token_pool: dict[int, int]) -> Iterator[Episode]:
    # A million augmented episodes repeat a few thousand names and token ids, so each is stored once.
    scan, path = intern(entry.scan), tuple(map(intern, entry.path))
    texts = entry.instructions or []
    encodings = entry.instr_encodings or (() if entry.instr_enc is None else (entry.instr_enc,))
    count = len(texts) or len(encodings)
    for number in range(count):
        text = unicodedata.normalize("NFC", texts[number]) if texts and texts[number].strip() else ""
        tokens = None
        if not text and number < len(encodings):
            ids = encodings[number]
            while ids and ids[-1] == 0:
                ids.pop()
            tokens = tuple(map(token_pool.setdefault, ids, ids)) or None
        words, views = None, None
        if number < min(len(entry.new_instructions), len(entry.chunk_view)):
            words, views = entry.new_instructions[number], entry.chunk_view[number]
        names = _ids(entry, number, count)
        episode = Episode(*names, scan, path, entry.heading, text, words, views, tokens, entry.midstop)
        yield (
            replace(episode, seeks_object=True, target=entry.target, goals=entry.goals)
            if seeks_object
            else episode
        )


def _ids(entry: _Entry, number: int, count: int) -> tuple[str, str]:
    """The ids of an entry's instruction and of its path."""
    if entry.instr_id is not None:
        path_id = entry.path_id or entry.instr_id.rpartition("_")[0] or entry.instr_id
        return entry.instr_id if count == 1 else f"{entry.instr_id}_{number}", path_id
    if entry.path_id is None:  # RxR's test splits
        return str(entry.instruction_id), str(entry.instruction_id)
    if entry.target is not None:
        return f"{entry.path_id}_{entry.target}_{number}", entry.path_id
    return f"{entry.path_id}_{entry.instruction_id or number}", entry.path_id
