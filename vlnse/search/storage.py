"""The files of a search in progress."""

from collections.abc import Mapping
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


class RecordFile:
    """Records of one size. The file only grows, so what an interrupted search added does no harm."""

    def __init__(self, path: Path, dtype: np.dtype):
        self.path, self.dtype = path, dtype
        with path.open("ab") as file:
            self._count = file.tell() // dtype.itemsize
            file.truncate(self._count * dtype.itemsize)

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
