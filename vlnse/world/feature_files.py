"""The formats in which view features are published: TSV and HDF5. Both are read a viewpoint at a time."""

import base64
import binascii
import codecs
import json
import zipfile
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, first_bytes, parse, refuse_placeholder
from vlnse.world.observation import VIEWS

LOGITS = 1000  # HAMT's and DUET's files keep ImageNet's class scores after each view's features
VIT_WIDTH = 768
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b")
_OTHER_SIGNATURES = {b"\x93NUMPY": "a NumPy file", b"\x80": "a pickle or an old PyTorch file"}
_LONGEST_LINE = 64 << 20  # bytes; over 300,000 features a view
_SCATTERED = 12  # doublings; normally distributed values span 5, and 40 if float16 is read as float32
_COLUMNS = ("scanId", "viewpointId", "image_w", "image_h", "vfov", "features")
_NEEDED = ("scanId", "viewpointId", "features")


class Row(NamedTuple):
    key: str  # <scan>_<viewpoint>
    views: Floats  # (36, D)
    done: float  # the share of the file that has been read


class Header(NamedTuple):
    width: int
    name: str | None = None
    encoder: dict[str, Any] | None = None


def read_header(path: Path) -> Header:
    with closing(read_rows(path)) as rows:
        if (first := next(rows, None)) is None:
            raise InputError(f"{path} holds no view features. Download or compute it again.")
    return parse(Header, (first.views.shape[1], *read_origin(path)), path)


def read_origin(path: Path) -> tuple[Any, dict[str, Any] | None]:
    """The name and the encoder that an HDF5 file states."""
    if not _is_hdf5(path):
        return None, None
    with open_hdf5(path) as file:
        name, encoder = file.attrs.get("name"), file.attrs.get("encoder")
    try:
        encoder = None if encoder is None else json.loads(encoder)
    except (TypeError, ValueError):
        encoder = None  # another program's attribute of that name
    return name, encoder if isinstance(encoder, dict) else None


def read_rows(path: Path) -> Generator[Row, None, None]:
    return _hdf5_rows(path) if _is_hdf5(path) else _tsv_rows(path)


def write_tsv(path: Path, panoramas: Iterable[tuple[str, str, Floats]]) -> None:
    """Write (scan, viewpoint, (36, D) features) as the published files have them."""
    with atomic(path) as draft, draft.open("wb") as file:
        for scan, viewpoint, views in panoramas:
            encoded = base64.b64encode(np.asarray(views, "<f4").tobytes())
            file.write(f"{scan}\t{viewpoint}\t640\t480\t60\t".encode() + encoded + b"\n")


def _is_hdf5(path: Path) -> bool:
    if kind := _other_container(path):
        raise InputError(
            f"{path} is {kind}, and only TSV and HDF5 are read. Save each viewpoint's ({VIEWS}, width) array "
            "in an HDF5 file, as a dataset named <scan>_<viewpoint>."
        )
    refuse_placeholder(path)
    start = first_bytes(path)
    if start.startswith(_ARCHIVE_SIGNATURES):
        raise InputError(f"{path} is an archive. Unpack it, and give the TSV or HDF5 file inside.")
    return start.startswith(HDF5_SIGNATURE)


def _other_container(path: Path) -> str | None:
    if (path / "data.mdb").is_file() or (path.is_file() and path.suffix in (".mdb", ".lmdb")):
        return "an LMDB database"
    if path.is_dir():
        return "a folder"
    start = first_bytes(path)
    if start.startswith(b"PK"):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if any(name.endswith("data.pkl") for name in archive.namelist()):
                return "a PyTorch file"
            if any(name.endswith(".npy") for name in archive.namelist()):
                return "a NumPy file"
    return next((kind for mark, kind in _OTHER_SIGNATURES.items() if start.startswith(mark)), None)


def _tsv_rows(path: Path) -> Generator[Row, None, None]:
    size = path.stat().st_size
    columns = [_COLUMNS.index(name) for name in _NEEDED]
    checked = False
    with path.open("rb", buffering=1 << 20) as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            fields = [field.strip(b' "\r\n') for field in line.removeprefix(codecs.BOM_UTF8).split(b"\t")]
            if not any(fields):
                continue
            if header := _header_columns(fields):
                columns = header
                continue
            try:
                key, views = _decode(*(fields[column] for column in columns))
            except (ValueError, IndexError):
                if number > 1 and file.tell() == size and not line.endswith(b"\n"):
                    raise InputError(f"{path} is cut off in line {number}. Download it again.") from None
                state = "damaged" if line.endswith(b"\n") else "cut off"
                raise InputError(
                    f"{path}, line {number}: expected the tab-separated fields {', '.join(_COLUMNS)}, the "
                    f"last being base64 of {VIEWS} rows of float32. The line is {state}, or the file is "
                    "not view features in TSV or HDF5."
                ) from None
            if not checked and (views != 0).any():
                # Negative zeros, as `x * (x > 0)` leaves, would read as tiny values of another type.
                _check_float32(np.where(views == 0, 0, views), path)
                checked = True
            yield Row(key, views, file.tell() / size)


def _check_float32(views: Floats, path: Path) -> None:
    """A TSV does not say its number type, but the wrong one scatters values over many orders of magnitude."""
    if (scatter := _octaves(views)) < _SCATTERED:
        return
    for kind in ("<f2", "<f8"):
        values = views.ravel().view(kind)
        # float32 that was rounded to bfloat16 also reads as float16, but with a 0 in every second place.
        if np.isfinite(values).all() and values[::2].any() and _octaves(values) < scatter / 2:
            raise InputError(
                f"{path} seems to hold {values.dtype.name} values, {values.size // VIEWS} a view, and a TSV "
                "must hold float32. Write it again with `features.astype(numpy.float32)`, or as HDF5."
            )


def _octaves(values: Floats) -> float:
    """How many doublings lie between the small and the large values, without zeros and outliers."""
    ordinary = values[np.isfinite(values) & (values != 0)].astype(np.float64)
    return float(np.ptp(np.percentile(np.log2(np.abs(ordinary)), [5, 95]))) if ordinary.size else np.inf


def _header_columns(fields: list[bytes]) -> list[int] | None:
    """Where the scan, the viewpoint and the features are, if this line is a header."""
    names = [field[:20].lower().translate(None, b"_ ") for field in fields]
    needed = [name.lower().encode() for name in _NEEDED]
    return list(map(names.index, needed)) if set(needed) <= set(names) else None


def _decode(scan: bytes, viewpoint: bytes, encoded: bytes) -> tuple[str, Floats]:
    values = np.frombuffer(binascii.a2b_base64(encoded, strict_mode=True), "<f4")
    if not (scan and viewpoint and values.size):
        raise ValueError("an empty field")
    return f"{scan.decode()}_{viewpoint.decode()}", values.reshape(VIEWS, -1)


def open_hdf5(path: Path) -> Any:
    import h5py

    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise InputError(f"{path} is cut off or damaged: {error}. Download or copy it again.") from None


def _hdf5_rows(path: Path) -> Generator[Row, None, None]:
    with open_hdf5(path) as file:
        count = len(file)
        for number, key in enumerate(file, 1):
            try:
                dataset = file[key]
                shape = list(getattr(dataset, "shape", None) or [])
                if len(shape) != 2 or shape[0] != VIEWS or not shape[1] or dataset.dtype.kind not in "fiu":
                    raise InputError(
                        f"{path}: {key} is not a dataset of ({VIEWS}, width) numbers. The file needs one "
                        "for each <scan>_<viewpoint>, at its top level."
                    )
                with np.errstate(over="ignore"):  # gives infinity, which conversion refuses
                    views = dataset[...].astype("<f4", copy=False)
            except (OSError, KeyError) as error:
                raise InputError(f"{path} is damaged at {key}: {error}. Download or copy it again.") from None
            yield Row(key, views, number / count)
