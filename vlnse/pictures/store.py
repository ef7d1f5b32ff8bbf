"""The HDF5 file that `vlnse features` writes, and the finished viewpoints that wait beside it.

An HDF5 file does not survive its writer being killed. So each viewpoint is first saved by itself, and
the file is put together, and replaced, in one go at the end.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output
from vlnse.base.locks import locked
from vlnse.pictures.spec import EncoderSpec, recorded_encoder
from vlnse.world.feature_files import read_origin
from vlnse.world.observation import VIEWS

_PICTURES, _PRECISION = "pictures_sha256", "precision"  # a dataset's attributes. Without the second, fp32


def check_features_output(out: Path) -> None:
    check_output(out, "a file that `vlnse features` wrote", _recorded)


def _recorded(out: Path) -> EncoderSpec | None:
    return recorded_encoder(read_origin(out)[1], out) if out.exists() and out.stat().st_size else None


class Store:
    def __init__(self, out: Path, encoder: EncoderSpec, precision: str = "fp32") -> None:
        self._out, self._encoder, self._precision = out, encoder, precision
        self._parts = out.with_name(f"{out.name}.parts")
        self._recipe = encoder.model_dump_json(exclude={"source"}) + precision.removeprefix("fp32")
        self._written: dict[str, str] = {}  # the checksums of the pictures that the file has, by key

    @contextmanager
    def held(self) -> Iterator[None]:
        with locked(self._parts, self._out):
            self._written = self._read_checksums()
            yield

    def has(self, key: str, checksum: str) -> bool:
        return self._written.get(key) == checksum or self._load(checksum) is not None

    def add(self, checksum: str, views: Floats) -> None:
        values = views.astype("<f4").tobytes()
        self._part(checksum).write_bytes(hashlib.sha256(values).digest() + values)

    def _load(self, checksum: str) -> Floats | None:
        """None for a part that is absent, unfinished or damaged."""
        with suppress(FileNotFoundError):
            content = self._part(checksum).read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return np.frombuffer(content[32:], "<f4").reshape(VIEWS, -1)
        return None

    def finish(self, checksums: Mapping[str, str]) -> int:
        """Write the file, keeping its viewpoints that are not among these. Returns how many it has."""
        fresh = {key: checksum for key, checksum in checksums.items() if self._written.get(key) != checksum}
        if fresh or _recorded(self._out) != self._encoder:
            with atomic(self._out) as draft, _Disk(draft, "w+") as disk, h5py.File(disk, "w") as file:
                file.attrs["name"] = self._encoder.name
                file.attrs["encoder"] = json.dumps(self._encoder.model_dump(mode="json"))
                if kept := self._written.keys() - fresh.keys():
                    with h5py.File(self._out, "r") as old:
                        for key in sorted(kept):
                            old.copy(key, file)
                            disk.check()
                for key, checksum in fresh.items():
                    if (views := self._load(checksum)) is None:
                        raise InputError(f"{self._part(checksum)} has changed. Run the same command again.")
                    dataset = file.create_dataset(key, data=views, chunks=views.shape, fletcher32=True)
                    dataset.attrs[_PICTURES], dataset.attrs[_PRECISION] = checksum, self._precision
                    disk.check()
        for checksum in checksums.values():
            self._part(checksum).unlink(missing_ok=True)
        return len(self._written.keys() | checksums.keys())

    def _part(self, checksum: str) -> Path:
        return self._parts / f"{hashlib.sha256((self._recipe + checksum).encode()).hexdigest()[:32]}.f32"

    def _read_checksums(self) -> dict[str, str]:
        if (recorded := _recorded(self._out)) is None:
            return {}
        if not recorded.same_as(self._encoder):
            raise InputError(
                f"{self._out} holds features from another encoder or other weights ({recorded.source}), "
                "which must not be mixed with these. Choose another --out."
            )
        with h5py.File(self._out, "r") as file:
            return {key: _checked(dataset, self._precision) for key, dataset in file.items()}


def _checked(dataset: h5py.Dataset, precision: str) -> str:
    """The checksum of its pictures. Empty if it is damaged or of another precision, to be encoded again."""
    if dataset.attrs.get(_PRECISION, "fp32") != precision:
        return ""
    try:
        dataset[...]
    except OSError:
        return ""
    return str(dataset.attrs.get(_PICTURES, ""))


class _Disk(io.FileIO):
    """HDF5 crashes the process when a write fails. This hides a failure from it, and raises it later."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return memoryview(content).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = error
            return size or 0

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def __exit__(self, *error: Any) -> None:
        self.close()
        self.check()
