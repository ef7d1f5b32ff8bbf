"""Where each stream's messages lie. They are read only when needed, as recordings may not fit in memory."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import NamedTuple

from vlnse.base.errors import InputError
from vlnse.recordings.blocks import Entry, sound_entries
from vlnse.recordings.format import SUFFIX


class Index(NamedTuple):
    streams: list[list[Entry]]  # each from its beginning, up to the first entry that is missing
    headless: int  # streams without a beginning, as a full folder's oldest are
    damage: list[str]  # a sentence on each fault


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


def index_streams(files: Sequence[Path]) -> Index:
    found, damage = defaultdict[int, dict[int, Entry]](dict), []
    for path in files:
        try:
            entries, fault = sound_entries(path)
        except FileNotFoundError:
            continue  # a running server has just dropped it
        damage += [fault] if fault else []
        for entry in entries:
            found[entry.stream][entry.place] = entry
    # A file or whole blocks may be missing without a mark on what is left.
    if gaps := sum(len(own) <= max(own) - min(own) for own in found.values()):
        damage.append(f"Episodes that end early, as a part of their recording is missing: {gaps:,}.")
    streams = [[own[place] for place in takewhile(own.__contains__, count())] for own in found.values()]
    return Index([each for each in streams if each], streams.count([]), damage)


def read_entries(entries: Sequence[Entry]) -> Iterator[tuple[Entry, bytes]]:
    for path, own in groupby(entries, lambda each: each.path):
        with path.open("rb", buffering=0) as file:
            for entry in own:
                yield entry, os.pread(file.fileno(), entry.nbytes, entry.offset)
