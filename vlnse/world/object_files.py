"""The files in which objects' features are published: DUET's HDF5, and ScaleVLN's LMDB folder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from vlnse.base.arrays import Doubles, Floats
from vlnse.base.errors import InputError, first_line
from vlnse.base.files import first_bytes, refuse_placeholder, sha256
from vlnse.world.feature_files import HDF5_SIGNATURE, open_hdf5


class StoredObjects(NamedTuple):
    """The K objects of one viewpoint."""

    ids: list[str]
    features: Floats  # (K, any width)
    directions: Doubles  # (K, 2): heading in the map's frame, and elevation
    sizes: Doubles  # (K, 2): width and height, in pixels


class ObjectFile(ABC):
    path: Path
    keys: set[str]  # "<scan>_<viewpoint>"

    @cached_property
    def digest(self) -> str:
        return sha256(self.path)

    def read(self, key: str) -> StoredObjects | None:
        """None where the viewpoint has no objects."""
        if key not in self.keys:
            return None
        try:
            return _objects_of(*self._record(key))
        except (OSError, AttributeError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path} does not hold objects at {key}: {first_line(error)} --objects takes DUET's "
                "HDF5 file of objects or ScaleVLN's LMDB folder, and --features takes the views."
            ) from None

    @abstractmethod
    def _record(self, key: str) -> tuple[Any, Mapping[str, Any]]:
        """The features, and the other fields."""


def open_object_file(path: Path) -> ObjectFile:
    if (path / "data.mdb").is_file() or path.suffix in (".mdb", ".lmdb"):
        return _Lmdb(path / "data.mdb" if path.is_dir() else path)
    if path.is_file():
        refuse_placeholder(path)
        if first_bytes(path).startswith(HDF5_SIGNATURE):
            return _Hdf5(path)
    fault = "is neither an HDF5 file nor an LMDB folder" if path.exists() else "does not exist"
    raise InputError(f"--objects {path} {fault}. Give DUET's obj.*.hdf5, or ScaleVLN's folder with data.mdb.")


class _Hdf5(ObjectFile):
    def __init__(self, path: Path):
        self.path, self._file = path, open_hdf5(path)
        self.keys = set(self._file)

    def _record(self, key: str) -> tuple[Any, Mapping[str, Any]]:
        dataset = self._file[key]
        return dataset[...] if dataset.size else (), dataset.attrs


class _Lmdb(ObjectFile):
    _open = WeakValueDictionary[Path, Any]()  # LMDB lets a process open a database only once

    def __init__(self, path: Path):
        import lmdb

        self.path = path
        try:
            if (store := self._open.get(path.resolve())) is None:
                store = lmdb.open(str(path), subdir=False, readonly=True, lock=False)
                self._open[path.resolve()] = store
            # The file is mapped, so reading past its end would kill the process.
            if path.stat().st_size < (store.info()["last_pgno"] + 1) * store.stat()["psize"]:
                raise InputError(f"{path} is cut off. Download or copy it again.")
            with store.begin() as reading:
                self.keys = {key.decode(errors="replace") for key in reading.cursor().iternext(values=False)}
        except lmdb.Error as error:
            raise InputError(f"{path} is not an LMDB database, or is damaged: {first_line(error)}") from None
        self._store = store

    def _record(self, key: str) -> tuple[Any, Mapping[str, Any]]:
        import msgpack

        with self._store.begin() as reading:
            record = msgpack.unpackb(reading.get(key.encode()), object_hook=_decoded)
        if "fts" not in record:
            raise ValueError("it has no fts")
        return record["fts"], record


def _decoded(stored: dict[Any, Any]) -> Any:
    """An array or a number as msgpack-numpy writes it. That library is not used, as it unpickles."""
    fields = {_text(name): value for name, value in stored.items()}
    if "nd" not in fields:
        return fields
    if fields.get("kind") or np.dtype(kind := _text(fields.get("type"))).hasobject:
        raise ValueError("it has a pickled array, which is never loaded. Save it as numbers or text")
    values = np.frombuffer(fields.get("data", b""), kind)
    return values.reshape(fields.get("shape", ())) if fields["nd"] else values[0]


def _objects_of(features: Any, fields: Mapping[str, Any]) -> StoredObjects | None:
    if not (features := np.asarray(features)).size:
        return None
    if features.ndim != 2 or features.dtype.kind not in "fiu":
        raise ValueError(
            f"its features have shape {features.shape}, and need a row of numbers for each object"
        )

    def field(*names: str) -> Any:
        if (name := next((each for each in names if each in fields), None)) is None:
            raise ValueError(f"it has no {' or '.join(names)}")
        if len(values := np.atleast_1d(fields[name])) != len(features):
            raise ValueError(f"it has {len(features)} rows of features and {len(values)} {name}")
        return values

    ids = list(map(_text, field("obj_ids").tolist()))
    directions = field("directions", "centers").astype(float).reshape(len(ids), 2)
    sizes = field("sizes", "bboxes").astype(float)[:, -2:].reshape(len(ids), 2)  # a box is x, y and these
    with np.errstate(over="ignore"):  # gives infinity, which is refused
        return StoredObjects(ids, features.astype(np.float32), directions, sizes)


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
