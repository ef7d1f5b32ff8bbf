"""From a folder of pictures to a file of view features."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.device_names import demands_gpu
from vlnse.base.errors import InputError, some_of
from vlnse.base.machine import usable_cores
from vlnse.base.terminal import note, progress
from vlnse.pictures.folders import Viewpoint, find_viewpoints, without_pictures
from vlnse.pictures.spec import EncoderSpec, Pixels, Preprocessing
from vlnse.pictures.store import Store, check_features_output
from vlnse.world.observation import VIEWS

_CPU_BATCH = 6  # views. Larger batches fall out of the cache; a GPU takes all 36
_MOST_CUTTERS = 8  # each holds a decoded panorama

# Gives a TorchEncoder's `encode` in int8, once it has checked that on some of the viewpoints.
InInt8: TypeAlias = Callable[[Any, Sequence[Viewpoint]], AbstractContextManager[Callable[[Pixels], Floats]]]


class Extracted(NamedTuple):
    encoder: EncoderSpec
    viewpoints: int  # in the file
    encoded: int  # by this run


def extract_features(
    images: Path,
    source: str,
    out: Path,
    data: Path | None = None,
    device: str = "auto",
    int8: InInt8 | None = None,
) -> Extracted:
    check_features_output(out)
    viewpoints = find_viewpoints(images, data)
    checksums = checksums_of(viewpoints)

    # Only now, so that a wrong folder or picture is refused at once.
    from vlnse.base.devices import choose_device
    from vlnse.pictures.torch_encoder import load_encoder

    if int8 and demands_gpu(device):
        raise InputError("An int8 encoder runs only on a CPU. For a GPU, use fp32.")
    chosen = choose_device("cpu" if int8 else device)
    encoder = load_encoder(source).to(chosen)
    size = _CPU_BATCH if chosen.type == "cpu" and not int8 else VIEWS
    store = Store(out, encoder.spec, "int8" if int8 else "fp32")
    with store.held(), ExitStack() as stack:
        waiting = [each for each in viewpoints if not store.has(each.key, checksums[each.key])]
        encode = stack.enter_context(int8(encoder, waiting)) if int8 and waiting else encoder.encode
        with progress("Encoding viewpoints", len(viewpoints), len(viewpoints) - len(waiting)) as advance:
            for viewpoint, views in encoded_views(waiting, encoder.spec.preprocessing, encode, size):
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


def encoded_views(
    viewpoints: Sequence[Viewpoint],
    preprocessing: Preprocessing,
    encode: Callable[[Pixels], Floats],
    batch: int = VIEWS,
) -> Iterator[tuple[Viewpoint, Floats]]:
    """Each with its (36, D) features."""
    for viewpoint, pixels in zip(viewpoints, _cut(viewpoints, preprocessing), strict=True):
        batches = np.split(pixels, range(batch, len(pixels), batch))
        yield viewpoint, np.concatenate(list(map(encode, batches)))[viewpoint.shown]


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
