"""The sound blocks of one file, which may be damaged anywhere."""

import errno
import os
import re
import time
import zlib
from pathlib import Path
from typing import NamedTuple

from vlnse.base.errors import InputError
from vlnse.base.files import check_version
from vlnse.recordings.format import BLOCK, ENTRY, FIRST_LINE, MAGIC, SUFFIX, VERSION, Kind

PAGE = 4096  # bytes that a failing disk loses together
WRITE_SECONDS = 0.2  # for a running server to go on with a block that it is in the middle of
_VERSION = re.compile(re.escape(MAGIC) + rb"(\d{1,9})\n")
# Blocks have no marker. But the first entry of each has a Kind, and eight bytes later the top byte of a Unix
# time, which is one of these two until 2242. That leaves few places at which to try a checksum.
_TIME_AFTER_KIND = re.compile(rb"[\x40\x41](?<=[\0-\3].{8})", re.DOTALL)
_TIME_END = BLOCK.size + 21  # from a block's start to the end of that time


class Entry(NamedTuple):
    stream: int
    place: int
    kind: int
    time: float
    path: Path
    offset: int  # of its content
    nbytes: int


def sound_entries(path: Path) -> tuple[list[Entry], str | None]:
    """Also a sentence on what is wrong with the file, if anything is."""
    data, entries = _contents(path), list[Entry]()
    if line := _VERSION.match(data):
        try:
            check_version({"version": int(line[1])}, VERSION, path)
        except InputError as error:  # one changed digit looks the same, so it must not cost the other files
            return [], f"{error} If no later vlnse wrote it, mend the number in its first line."

    at, holes = len(FIRST_LINE) if data.startswith(FIRST_LINE) else 0, list[range]()
    while at < len(data):
        if not (at and (block := _block(data, at, path))):
            start, block = _next_block(data, at, path)
            holes.append(range(at, start))
        entries += block
        at = block[-1].offset + block[-1].nbytes if block else len(data)

    is_cut = not entries or entries[-1].offset + entries[-1].nbytes < len(data)
    if is_cut and _is_growing(path, len(data)):
        del holes[-1:]
    elif not entries:
        return [], f"{path} is not a recording, or nothing of it is left." if data else f"{path} is empty."
    if not holes:
        return entries, None
    return entries, (
        f"{path} is damaged or cut off. Of its {len(data):,} bytes, {sum(map(len, holes)):,} cannot be used, "
        f"the first at byte {holes[0].start:,}."
    )


def _contents(path: Path) -> bytes:
    """With zeros for the pages that the disk cannot read."""
    with path.open("rb", buffering=0) as file:
        if path.suffix != SUFFIX and file.read(len(MAGIC)) != MAGIC:  # it may be of any size
            raise InputError(f"{path} is not a recording. Give the folder of `vlnse-server --record`.")

        def read(start: int, nbytes: int) -> bytes:
            try:
                return os.pread(file.fileno(), nbytes, start)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
            if nbytes <= PAGE:
                return bytes(nbytes)
            return b"".join(read(at, min(PAGE, nbytes - at)) for at in range(0, nbytes, PAGE))

        return read(0, os.fstat(file.fileno()).st_size)


def _block(data: bytes, start: int, path: Path) -> list[Entry]:
    """The entries of the block that starts there, or none unless it is sound."""
    if (first := start + BLOCK.size) > len(data):
        return []
    length, checksum = BLOCK.unpack_from(data, start)
    at, end, entries = first, first + length, []
    while at + ENTRY.size <= end <= len(data):
        stream, place, kind, seconds, nbytes = ENTRY.unpack_from(data, at)
        if kind > Kind.ENDING or not seconds:
            return []
        entries.append(Entry(stream, place, kind, seconds, path, at + ENTRY.size, nbytes))
        at += ENTRY.size + nbytes
    return entries if at == end and zlib.crc32(memoryview(data)[first:end]) == checksum else []


def _next_block(data: bytes, after: int, path: Path) -> tuple[int, list[Entry]]:
    """The start and entries of the next sound block. A damaged block's length cannot lead there."""
    for found in _TIME_AFTER_KIND.finditer(data, after + _TIME_END - 1):
        if block := _block(data, start := found.end() - _TIME_END, path):
            return start, block
    return len(data), []


def _is_growing(path: Path, size: int) -> bool:
    if abs(time.time() - path.stat().st_mtime) < 60:  # so that a folder of old damage takes no waiting
        time.sleep(WRITE_SECONDS)
    return path.stat().st_size > size
