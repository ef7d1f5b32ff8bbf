"""Converts a feature file, once, into plain float32 that every process maps into memory."""

import errno
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.files import Record, atomic, key_of, parse, read_json, write_json
from vlnse.base.locks import locked
from vlnse.base.terminal import progress
from vlnse.world.feature_files import read_rows
from vlnse.world.feature_identity import FeatureScale, magnitudes
from vlnse.world.observation import VIEWS

_VERSION = 2
_PROBE_SIZE = 8
_QUIET_BYTES = 50 << 20  # a smaller file converts too soon for a progress bar to help
_CLOCK_TICK = 0.02  # seconds; file times advance in steps of up to half of this
_UNUSABLE = (OSError, ValueError, InputError)  # from an entry that is absent or damaged


class Index(Record):
    version: int = _VERSION
    keys: list[str]  # <scan>_<viewpoint> of each row
    digest: str
    probes: dict[str, list[float]]
    scale: FeatureScale | None  # None if every view is blank


def cache_folder() -> Path:
    if folder := os.environ.get("VLNSE_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vlnse"


def cached_features(source: Path, width: int) -> tuple[Index, Floats]:
    """The first `width` features of every view in `source`, as a read-only (viewpoints, 36, width) map."""
    home = cache_folder() / "features" / hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:24]
    stamp = _stamp(source)
    entry = home / f"{stamp}-{width}"
    with suppress(*_UNUSABLE):
        return _open(entry, width)
    try:
        with locked(home, source, wait=True):
            with suppress(*_UNUSABLE):
                return _open(entry, width)
            # What is left of an older file, or of a conversion that was killed or damaged, has no use.
            for old in home.iterdir():
                if old == entry or (old.is_dir() and not old.name.startswith(f"{stamp}-")):
                    shutil.rmtree(old, ignore_errors=True)
            with atomic(entry) as draft:
                _convert(source, width, draft)
                if _stamp(source) != stamp:
                    raise InputError(f"{source} changed while it was read. Try again once it is complete.")
            return _open(entry, width)
    except OSError as error:
        if error.errno not in (
            errno.ENOSPC,
            errno.EDQUOT,
            errno.EFBIG,
            errno.EROFS,
            errno.EACCES,
            errno.ENOTDIR,
        ):
            raise
        raise InputError(
            f"Cannot write the converted features to {cache_folder()}: {error.strerror}. "
            "Set VLNSE_CACHE to a writable folder with room for them."
        ) from None


def _stamp(source: Path) -> str:
    """Changes with every write to the file: unlike the modification time, no tool can set ctime back."""
    # A second write within the same tick of the clock would leave the same times, so let that tick pass.
    age = time.time() - source.stat().st_ctime
    time.sleep(min(max(_CLOCK_TICK - age, 0), _CLOCK_TICK))
    status = source.stat()
    return f"v{_VERSION}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _seal(entry: Path, index: Index) -> str:
    """Changes with the index, and with any write to the views, whose gigabytes take too long to read."""
    return key_of(index.model_dump(), _stamp(entry / "views.f32"))


def _open(entry: Path, width: int) -> tuple[Index, Floats]:
    index = parse(Index, read_json(entry / "index.json"), entry)
    if (entry / "seal").read_text() != _seal(entry, index):
        raise ValueError("changed since it was converted")
    views = np.memmap(entry / "views.f32", "<f4", "r", shape=(len(index.keys), VIEWS, width))
    return index, np.asarray(views)  # a plain array is several times quicker to index


def _convert(source: Path, width: int, folder: Path) -> None:
    folder.mkdir()
    digests: dict[str, bytes] = {}
    probed: dict[str, tuple[str, list[float]]] = {}  # by scan: its first key in sorted order, and the probe
    sizes: list[Floats] = []
    file_width = None
    with (folder / "views.f32").open("wb") as out, _progress(source) as show:
        for key, full, done in read_rows(source):
            file_width = file_width or full.shape[1]
            if full.shape[1] != file_width:
                raise InputError(
                    f"{source}: {key} has {full.shape[1]} features a view, and those before it {file_width}. "
                    "The file is cut off there, or mixes two kinds. Download or compute it again."
                )
            views = np.ascontiguousarray(full[:, :width])
            if not np.isfinite(views).all():
                raise InputError(f"{source}: the features of {key} hold NaN or infinity. Compute them again.")
            digest = hashlib.sha256(views.data).digest()
            if key not in digests:
                out.write(views.data)
                sizes.append(magnitudes(views))
            if digests.setdefault(key, digest) != digest:
                raise InputError(f"{source} has two different sets of features for {key}. Keep only one.")
            scan = key.rpartition("_")[0]
            if scan not in probed or key < probed[scan][0]:
                probed[scan] = key, probe_of(views)
            show(done)
    # Sorted, so that neither the format nor the order of the rows changes it.
    content = hashlib.sha256(b"".join(key.encode() + b"\0" + digests[key] for key in sorted(digests)))
    probes, scale = dict(sorted(probed.values())), _scale(np.array(sizes, np.float64), source)
    index = Index(keys=list(digests), digest=content.hexdigest(), probes=probes, scale=scale)
    write_json(folder / "index.json", index.model_dump(), indent=None)
    (folder / "seal").write_text(_seal(folder, index))


def _scale(sizes: Floats, source: Path) -> FeatureScale | None:
    """`sizes` holds the (viewpoints, 36) magnitudes of the views."""
    if not np.isfinite(sizes).all():
        raise InputError(f"{source} holds values above 1e18, which no encoder gives. Compute them again.")
    if not sizes.any():
        return None
    panoramas = magnitudes(sizes[sizes.any(axis=1)])
    typical, largest = (float(f"{size:.4g}") for size in (np.median(panoramas), sizes.max()))
    return FeatureScale(typical=typical, largest=largest)


def probe_of(views: Floats) -> list[float]:
    """Sums under fixed random signs, which keep the relative distance between two panoramas.

    Snapshots store these numbers, so the recipe must never change.
    """
    noise = hashlib.shake_128(b"vlnse probe").digest(_PROBE_SIZE * views.size // 8)
    signs = np.unpackbits(np.frombuffer(noise, np.uint8)).reshape(_PROBE_SIZE, -1) * 2.0 - 1.0
    return [float(f"{value:.6g}") for value in np.einsum("pn,n->p", signs, views.ravel().astype(np.float64))]


@contextmanager
def _progress(source: Path) -> Iterator[Callable[[float], None]]:
    size = source.stat().st_size
    megabytes, shown = size // 10**6, 0
    label = f"Converting {source.name}, once (MB)"
    with progress(label, megabytes) if size > _QUIET_BYTES else nullcontext(lambda _: None) as advance:

        def show(done: float) -> None:
            nonlocal shown
            advance(int(done * megabytes) - shown)
            shown = int(done * megabytes)

        yield show
