"""The HDF5 file that `vlnse features` writes, and the finished viewpoints that wait beside it.

An HDF5 file does not survive its writer being killed. So each viewpoint is first saved by itself, and
the file is put together, and replaced, in one go at the end.
"""

import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import atomic
from vlnse.pictures.spec import EncoderSpec, recorded_encoder
from vlnse.world.feature_files import read_header

_PICTURES = "pictures_sha256"  # a dataset's attribute


class Store:
    def __init__(self, out: Path, encoder: EncoderSpec) -> None:
        self._out, self._encoder = out, encoder
        self._parts = out.with_name(f"{out.name}.parts")
        self._recipe = encoder.model_dump_json(exclude={"source"})
        self._written: dict[str, str] = {}  # the checksums of the pictures that the file has, by key

    @contextmanager
    def held(self) -> Iterator[None]:
        self._parts.mkdir(exist_ok=True)
        with (self._parts / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is writing {self._out}. Wait for it to end.") from None
            try:
                self._written = self._read_checksums()
                yield
            finally:
                (self._parts / "lock").unlink()
                with suppress(OSError):  # it stays while it holds unfinished work
                    self._parts.rmdir()

    def has(self, key: str, checksum: str) -> bool:
        return self._written.get(key) == checksum or self._part(checksum).exists()

    def add(self, checksum: str, views: Floats) -> None:
        with atomic(self._part(checksum)) as draft:
            np.save(draft, views)

    def finish(self, checksums: Mapping[str, str]) -> int:
        """Write the file, keeping its viewpoints that are not among these. Returns how many it has."""
        fresh = {key: checksum for key, checksum in checksums.items() if self._written.get(key) != checksum}
        if fresh or self._recorded().source != self._encoder.source:
            with atomic(self._out) as draft, h5py.File(draft, "w") as file:
                file.attrs["name"] = self._encoder.name
                file.attrs["encoder"] = json.dumps(self._encoder.model_dump(mode="json"))
                if kept := self._written.keys() - fresh.keys():
                    with h5py.File(self._out, "r") as old:
                        for key in sorted(kept):
                            old.copy(key, file)
                for key, checksum in fresh.items():
                    file.create_dataset(key, data=np.load(self._part(checksum))).attrs[_PICTURES] = checksum
        for checksum in checksums.values():
            self._part(checksum).unlink(missing_ok=True)
        return len(self._written.keys() | checksums.keys())

    def _part(self, checksum: str) -> Path:
        return self._parts / f"{hashlib.sha256((self._recipe + checksum).encode()).hexdigest()[:32]}.npy"

    def _recorded(self) -> EncoderSpec:
        with suppress(InputError):
            if recorded := recorded_encoder(read_header(self._out).encoder, self._out):
                return recorded
        raise InputError(
            f"{self._out} is not a file that this `vlnse features` can add to, and would be lost. "
            "Choose another --out."
        )

    def _read_checksums(self) -> dict[str, str]:
        if not self._out.exists():
            return {}
        if not (recorded := self._recorded()).same_as(self._encoder):
            raise InputError(
                f"{self._out} holds features from another encoder or other weights ({recorded.source}), "
                "which must not be mixed with these. Choose another --out."
            )
        with h5py.File(self._out, "r") as file:
            return {key: dataset.attrs.get(_PICTURES, "") for key, dataset in file.items()}
