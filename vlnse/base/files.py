"""Reading, checking and atomically writing the files that users keep."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from vlnse.base.errors import InputError

T = TypeVar("T")


class Record(BaseModel):
    """Base of our own formats and configs, where an unknown key is a typing mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON, or is cut off: {error}.") from None


def parse(kind: type[T], value: Any, source: object) -> T:
    """Validate `value` as `kind`. The error names `source` and the first fields at fault."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()[:3]
        ]
        raise InputError(f"{source}: {'; '.join(faults)}") from None


def check_version(value: Any, newest: int, source: object) -> None:
    """Refuse a record from a later release, before its unknown fields are blamed."""
    version = value.get("version") if isinstance(value, dict) else None
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format version {version}, and this vlnse reads up to {newest}. Upgrade vlnse."
        )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def key_of(*content: Any) -> str:
    """A short checksum of values that JSON can hold."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder. It becomes `target` only if the block succeeds."""
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(
            f"{target} is a device or a pipe, which writing would replace. Name an ordinary file."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", suffix=".partial", dir=target.parent) as name:
        draft = Path(name) / target.name
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _flush(path)
        if draft.is_dir() and target.is_dir():
            # A rename cannot replace a full folder. The old one waits outside the temporary
            # folder, so that an interruption between the two renames leaves it whole.
            old = target.rename(Path(name).with_suffix(".old"))
            draft.rename(target)
            shutil.rmtree(old)
        else:
            draft.replace(target)
    _flush(target.parent)


def check_writable(target: Path, keep: Iterable[Path | None] = ()) -> None:
    """Find out before long work that its result could not be saved, or would replace one of its inputs."""
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file to write.")
    if any(path and path.resolve() == target.resolve() for path in keep):
        raise InputError(f"{target} is also an input, and would be lost. Name another file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=target.parent).close()


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
