"""Reading, checking and atomically writing the files that users keep."""

import glob
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from vlnse.base.errors import InputError
from vlnse.base.locks import locked

T = TypeVar("T")

LFS_POINTER = b"version https://git-lfs"  # how such a file starts


class Record(BaseModel):
    """Base of our own formats and configs, where an unknown key is a typing mistake."""

    model_config = ConfigDict(extra="forbid", frozen=True)


def first_bytes(path: Path, count: int = 64) -> bytes:
    """Empty for a pipe, which can be read only once."""
    if path.is_fifo() or path.is_char_device():
        return b""
    with path.open("rb") as file:
        return file.read(count)


def refuse_placeholder(path: Path) -> None:
    """Name what a clone or a download often leaves in the place of a large file."""
    start = first_bytes(path)
    if start.startswith(LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its repository.")
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path} is a web page, not the file. Download it from the page's direct link.")


def read_text(path: Path) -> str:
    refuse_placeholder(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InputError(f"{path} is empty.") from None
        cause = ", and seems cut off" if ends_early(error) else ""
        raise InputError(f"{path} is not valid JSON{cause}: {error}.") from None


def ends_early(error: json.JSONDecodeError) -> bool:
    """Whether the text ran out, possibly within a string, a number or a word such as `false`."""
    rest = error.doc[error.pos :].strip()
    return error.msg.startswith("Unterminated string") or not any(mark in rest for mark in "]}")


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
    """Yield a path at which to build a file or folder. It becomes `target` only if the block succeeds.

    Whatever it replaces passes on its owner and permissions.
    """
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise InputError(
            f"{target} is a device or a pipe, which writing would replace. Name an ordinary file."
        )
    with _drafts(target) as folder:
        draft = folder / "new" / target.name
        draft.parent.mkdir(mode=0o700)  # as `target` may be private
        yield draft
        for path in [*draft.rglob("*"), draft]:
            _flush(path)
            if (replaced := target / path.relative_to(draft)).exists():
                _copy_access(replaced, path)
        if draft.is_dir() and target.is_dir():
            target.rename(folder / "old")  # a rename cannot replace a full folder
        draft.replace(target)
    _flush(target.parent)


@contextmanager
def _drafts(target: Path) -> Iterator[Path]:
    """A hidden folder beside `target`. Its name is fixed, so the next write clears what a killed one left."""
    folder = target.with_name(f".{target.name}.partial")

    def clear() -> None:
        if (folder / "old").exists() and not target.exists():  # stopped between the two renames
            (folder / "old").rename(target)
        for name in ("new", "old"):
            shutil.rmtree(folder / name, ignore_errors=True)

    with locked(folder, target, wait=True):
        clear()
        try:
            yield folder
        finally:
            clear()


def check_output(
    target: Path, kind: str, is_kind: Callable[[Path], object], inputs: Iterable[Path] = ()
) -> None:
    """The rule for every output: it replaces only an earlier one of its `kind`, such as "a bundle".

    Call this before the work, so that a place that cannot be written shows at once. `inputs` are those of
    the command's inputs that are of that same kind.
    """
    if any(path.resolve() == target.resolve() for path in inputs):
        raise InputError(f"{target} is also an input, and would be lost. Choose another --out.")
    if target.exists() and not _replaceable(target, is_kind):
        what = "is a folder" if target.is_dir() else "exists"
        raise InputError(
            f"{target} {what}, and is not {kind}, so it would be lost. Remove it, or choose another --out."
        )
    with _drafts(target):
        # Version 0.1 gave its drafts random names, and never cleared them.
        for draft in target.parent.glob(f".{glob.escape(target.name)}.????????.partial"):
            if all(path.name == target.name for path in draft.glob("*")):
                shutil.rmtree(draft, ignore_errors=True)


def _replaceable(target: Path, is_kind: Callable[[Path], object]) -> bool:
    if target.is_file() and not target.stat().st_size:
        return True
    with suppress(InputError, IsADirectoryError, NotADirectoryError):
        return bool((target.is_file() or target.is_dir()) and is_kind(target))
    return False


def holds_keys(*keys: str) -> Callable[[Path], bool]:
    """For `check_output`: whether a file is a JSON object with these keys, whatever its version."""

    def holds(path: Path) -> bool:
        value = read_json(path) if first_bytes(path).lstrip().startswith(b"{") else None
        return isinstance(value, dict) and value.keys() >= set(keys)

    return holds


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=indent, ensure_ascii=False) + "\n", encoding="utf-8")


def _copy_access(old: Path, new: Path) -> None:
    was, now = old.stat(), new.stat()
    if was.st_gid != now.st_gid or was.st_uid != now.st_uid:
        with suppress(OSError):  # only a member of a group can give a file to it, and only root to a user
            os.chown(new, -1, was.st_gid)
            os.chown(new, was.st_uid, -1)
    if was.st_mode != now.st_mode and old.is_dir() == new.is_dir():
        shutil.copystat(old, new)  # the mode, and any access control list
        os.utime(new, ns=(now.st_atime_ns, now.st_mtime_ns))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
