"""A run on disk: its record, its resumable state and its snapshots."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from pydantic import JsonValue
from safetensors.torch import load_file
from torch import Tensor

from vlnse.base.errors import InputError
from vlnse.base.files import Record, check_version, parse, read_json, write_json
from vlnse.base.locks import locked
from vlnse.members.snapshot import read_tensor_header, write_tensor_file
from vlnse.training.config import RunConfig

Config = TypeVar("Config", bound=RunConfig)

VERSION = 4  # 2 to 4 added settings, whose defaults are what the versions before them did
STATE_VERSION = 2  # 2 added the checksum
RECORD, STATE = "run.json", "state.safetensors"

# These may change between attempts at one run. Files are compared by content instead of by path.
_FREE = {"save_every_seconds", "train_split", "val_split", "augmented", "sub_instructions"}


class RunRecord(Record, Generic[Config]):
    version: int = VERSION
    config: Config  # resolved, so it repeats the run
    contents: dict[str, str]  # digests of the episodes, features and vocabulary
    notes: dict[str, JsonValue]

    def identity(self) -> dict[str, Any]:
        settings = self.config.model_dump(exclude=_FREE)
        # As text, since a speaker records its sizes as they were given, and `--set` gives text.
        model = {f"model.{name}": str(value) for name, value in settings.pop("model").items()}
        return settings | model | {f"the content of {name}": digest for name, digest in self.contents.items()}


class Validation(Record):
    iteration: int
    metrics: dict[str, float]


class Progress(Record):
    version: int = STATE_VERSION
    iteration: int = 0  # the last that is done
    best: Validation | None = None  # in the period under way; the state holds its weights
    checksum: str | None = None  # of all else in the state


def read_record(run: Path, kind: type[RunRecord[Config]]) -> RunRecord[Config]:
    value = read_json(run / RECORD)
    check_version(value, VERSION, run / RECORD)
    return parse(kind, value, run / RECORD)


@contextmanager
def claim(run: Path, record: RunRecord[Config]) -> Iterator[None]:
    """Hold a folder for this run alone: a new one, or one that the same settings and data began."""
    with locked(run):
        if not (run / RECORD).exists() and any(not path.name.startswith(".") for path in run.iterdir()):
            raise InputError(f"{run} is not empty, and is not a run. Choose another --out.")
        if (run / RECORD).exists():
            theirs, ours = read_record(run, type(record)).identity(), record.identity()
            if changed := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                name = changed[0]
                raise InputError(
                    f"{run} holds another run: {name} is {theirs.get(name)} there, and {ours.get(name)} "
                    "here. Choose another --out, or repeat that run's settings to resume it."
                )
            for draft in [*run.glob(".*.partial"), *run.glob("snapshots/.*.partial")]:  # a kill leaves these
                shutil.rmtree(draft)
        else:
            write_json(run / RECORD, record.model_dump(mode="json"))
        yield


def save_state(run: Path, progress: Progress, tensors: dict[str, Tensor]) -> None:
    write_tensor_file(
        run / STATE, progress.model_copy(update={"checksum": _checksum(progress, tensors)}), tensors
    )


def iterations_done(run: Path) -> int:
    """As of the last save."""
    return read_tensor_header(run / STATE, Progress, STATE_VERSION).iteration if (run / STATE).exists() else 0


def load_state(run: Path) -> tuple[Progress, dict[str, Tensor]]:
    if not (run / STATE).exists():
        return Progress(), {}
    progress = read_tensor_header(run / STATE, Progress, STATE_VERSION)
    tensors = {name: tensor.clone() for name, tensor in load_file(run / STATE).items()}
    if progress.checksum not in (None, _checksum(progress, tensors)):
        raise InputError(
            f"{run / STATE} does not match its checksum, so training cannot resume from it. Restore it from "
            "a copy, or train into another --out; --init can start from this run's last snapshot."
        )
    return progress, tensors


def _checksum(progress: Progress, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(progress.model_dump_json(include={"iteration", "best"}).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
