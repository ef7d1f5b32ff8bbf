"""The files of a search in progress."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from vlnse.base.arrays import Ints
from vlnse.base.files import atomic


def save_arrays(path: Path, groups: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    flat = {
        f"{group}/{name}": np.ascontiguousarray(array)
        for group, arrays in groups.items()
        for name, array in arrays.items()
    }
    with atomic(path) as draft:
        draft.write_bytes(save(flat))  # through Python, so that a full disk is an OSError


def load_arrays(path: Path) -> dict[str, dict[str, np.ndarray]]:
    groups: dict[str, dict[str, np.ndarray]] = {}
    for label, array in load_file(path).items():
        group, name = label.split("/", 1)
        groups.setdefault(group, {})[name] = array
    return groups


def seal(files: Iterable[Path], seal_file: Path) -> None:
    """Note the files' present lengths and checksums. They are beside `seal_file`."""
    with atomic(seal_file) as draft:
        sizes = {path: path.stat().st_size for path in files if path != seal_file}
        draft.write_text(
            json.dumps({path.name: [size, _checksum(path, size)] for path, size in sizes.items()})
        )


def sealed_files(seal_file: Path) -> set[Path]:
    """Those of a seal, cut back to what they then held; or none, if any has changed. Work is then redone."""
    try:
        noted = {seal_file.with_name(name): own for name, own in json.loads(seal_file.read_bytes()).items()}
        if any(_checksum(path, size) != checksum for path, (size, checksum) in noted.items()):
            return set()
    except (FileNotFoundError, ValueError):
        return set()
    for path, (size, _) in noted.items():
        os.truncate(path, size)
    return set(noted)


def _checksum(path: Path, size: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(min(2**20, size - file.tell())):
            checksum = zlib.crc32(block, checksum)
    return checksum


class RecordFile:
    """Records of one size. The file only grows."""

    def __init__(self, path: Path, dtype: np.dtype):
        self.path, self.dtype = path, dtype
        with path.open("ab") as file:
            self._count = file.tell() // dtype.itemsize

    def append(self, records: np.ndarray) -> Ints:
        """Gives their numbers, in the shape of `records`."""
        with self.path.open("ab") as file:
            file.write(records.reshape(-1).view(np.uint8).data)
        self._count += records.size
        return np.arange(self._count - records.size, self._count).reshape(records.shape)

    def take(self, numbers: Ints) -> np.ndarray:
        # The map lasts only for this call, so the file never counts against the memory budget.
        rows = np.memmap(self.path, np.uint8, "r", shape=(self._count, self.dtype.itemsize))
        return np.asarray(rows).take(numbers, axis=0).view(self.dtype)[..., 0]
