"""Where each stream's messages lie. They are read only when needed, as recordings may not fit in memory."""

import os
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from vlnse.base.errors import InputError
from vlnse.base.files import check_version
from vlnse.base.terminal import note
from vlnse.recordings.format import BLOCK, ENTRY, MAGIC, SUFFIX, VERSION


class Entry(NamedTuple):
    kind: int
    time: float
    path: Path
    offset: int
    nbytes: int


def find_files(paths: Sequence[Path]) -> list[Path]:
    """Each path is a file, or a folder that has them at any depth."""

    def fail(error: OSError) -> None:
        if isinstance(error, PermissionError) and Path(error.filename).name != "lost+found":
            raise InputError(f"{error.filename} cannot be read. Recordings are private to their owner.")

    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give the folder of `vlnse-server --record`.")
        inside = (Path(folder, name) for folder, _, names in os.walk(path, onerror=fail) for name in names)
        # Copying from a Mac leaves a hidden file of the same suffix beside each.
        found = [each for each in inside if each.suffix == SUFFIX and not each.name.startswith(".")]
        if not (found := [path] if path.is_file() else found):
            raise InputError(f"{path} holds no recordings (*{SUFFIX}). `vlnse-server --record` makes them.")
        files += found
    return sorted(files)


def index_streams(files: Sequence[Path]) -> list[list[Entry]]:
    """Each stream's entries up to the first that is missing: none, if its beginning has been dropped."""
    streams: dict[int, dict[int, Entry]] = defaultdict(dict)
    for path in files:
        try:
            for stream, place, entry in _entries(path):
                streams[stream][place] = entry
        except FileNotFoundError:
            continue  # a running server has just dropped it
    return [[own[place] for place in takewhile(own.__contains__, count())] for own in streams.values()]


def read_entries(entries: Sequence[Entry]) -> Iterator[tuple[Entry, bytes]]:
    for path, own in groupby(entries, lambda each: each.path):
        with path.open("rb", buffering=0) as file:
            for entry in own:
                yield entry, os.pread(file.fileno(), entry.nbytes, entry.offset)


def _entries(path: Path) -> Iterator[tuple[int, int, Entry]]:
    with path.open("rb") as file:
        size, line = os.fstat(file.fileno()).st_size, file.readline(64)
        if MAGIC.startswith(line.rstrip(b"0123456789")):
            return  # its server was killed before it had written a line
        if not (line.startswith(MAGIC) and (version := line.removeprefix(MAGIC).strip()).isdigit()):
            raise InputError(f"{path} is not a recording. Move it away, or give another path.")
        check_version({"version": int(version)}, VERSION, path)
        while (start := file.tell()) < size:
            length, checksum = BLOCK.unpack(file.read(BLOCK.size).ljust(BLOCK.size, b"\0"))
            if not 0 < length <= size - start - BLOCK.size:
                note(f"{path} is cut off at byte {start:,}. What comes before that is used.")
                return
            if zlib.crc32(block := file.read(length)) != checksum:
                note(f"{path} is damaged at byte {start:,}. The episodes that were open then end early.")
                continue
            at = 0
            while at + ENTRY.size <= length:
                stream, place, kind, time, nbytes = ENTRY.unpack_from(block, at)
                yield stream, place, Entry(kind, time, path, start + BLOCK.size + at + ENTRY.size, nbytes)
                at += ENTRY.size + nbytes
