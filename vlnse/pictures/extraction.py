"""From a folder of pictures to a file of view features."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from vlnse.base.errors import InputError, some_of
from vlnse.base.machine import usable_cores
from vlnse.base.terminal import note, progress
from vlnse.pictures.folders import Viewpoint, find_viewpoints, without_pictures
from vlnse.pictures.spec import EncoderSpec, Pixels, Preprocessing
from vlnse.pictures.store import Store, check_features_output
from vlnse.world.observation import VIEWS

_CPU_BATCH = 6  # views. Larger batches fall out of the cache; a GPU takes all 36
_MOST_CUTTERS = 8  # each holds a decoded panorama


class Extracted(NamedTuple):
    encoder: EncoderSpec
    viewpoints: int  # in the file
    encoded: int  # by this run


def extract_features(
    images: Path, source: str, out: Path, data: Path | None = None, device: str = "auto"
) -> Extracted:
    check_features_output(out)
    viewpoints = find_viewpoints(images, data)
    checksums = checksums_of(viewpoints)

    # Only now, so that a wrong folder or picture is refused at once.
    from vlnse.base.devices import choose_device
    from vlnse.pictures.torch_encoder import load_encoder

    chosen = choose_device(device)
    encoder = load_encoder(source).to(chosen)
    size = _CPU_BATCH if chosen.type == "cpu" else VIEWS
    store = Store(out, encoder.spec)
    with store.held():
        waiting = [each for each in viewpoints if not store.has(each.key, checksums[each.key])]
        with progress("Encoding viewpoints", len(viewpoints), len(viewpoints) - len(waiting)) as advance:
            for viewpoint, pixels in zip(waiting, _cut(waiting, encoder.spec.preprocessing), strict=True):
                batches = np.split(pixels, range(size, len(pixels), size))
                views = np.concatenate(list(map(encoder.encode, batches)))[viewpoint.shown]
                if not np.isfinite(views).all():
                    raise InputError(f"{source} gives NaN or infinity for {viewpoint.key}. Choose another.")
                store.add(checksums[viewpoint.key], views)
                advance(1)
        held = store.finish(checksums)
        if data:
            _name_the_missing({each.files[0].relative_to(images).parts[0] for each in viewpoints}, data, out)
    return Extracted(encoder.spec, held, len(waiting))


def _name_the_missing(scans: set[str], data: Path, out: Path) -> None:
    with h5py.File(out, "r") as file:
        lacking = without_pictures(sorted(scans), data, set(file))
    for scan, ids in lacking.items():
        note(
            f"{scan} has no photos of {some_of(ids, 50)}. Training needs them: add them, and run this again."
        )


def checksums_of(viewpoints: Sequence[Viewpoint]) -> dict[str, str]:
    """By their keys. Bad pictures are named together, and before hours of work."""
    checksums, faults = {}, []
    with progress("Checking pictures", len(viewpoints), shown=len(viewpoints) > 100) as advance:
        for viewpoint in viewpoints:
            try:
                checksums[viewpoint.key] = viewpoint.checksum()
            except InputError as error:
                faults.append(str(error))
            advance(1)
    if faults:
        more = [f"{len(faults) - 10} more viewpoints have such faults."] if len(faults) > 10 else []
        raise InputError("\n".join(faults[:10] + more))
    return checksums


def _cut(viewpoints: Sequence[Viewpoint], preprocessing: Preprocessing) -> Iterator[Pixels]:
    """Each one's (views, height, width, 3) pixels. Threads keep a few ahead of the encoder."""

    def cut(viewpoint: Viewpoint) -> Pixels:
        return np.stack([preprocessing.prepare(view) for view in viewpoint.views(preprocessing.window)])

    cutters = min(usable_cores(), _MOST_CUTTERS)
    ahead: deque[Future[Pixels]] = deque()
    with ThreadPoolExecutor(cutters) as pool:
        for viewpoint in viewpoints:
            ahead.append(pool.submit(cut, viewpoint))
            if len(ahead) > cutters:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
