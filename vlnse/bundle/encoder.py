"""A bundle's picture encoder, under ONNX Runtime. One serves all the members."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.machine import usable_cores
from vlnse.bundle.manifest import Manifest, check_unchanged
from vlnse.bundle.self_check import TOLERANCE, worst_errors
from vlnse.ensemble.buckets import padded
from vlnse.pictures.spec import EncoderSpec, Pixels, recorded_encoder
from vlnse.runtimes.onnx_backend import OVERFLOW_PROBE, open_session
from vlnse.runtimes.ort import CUDA

GRAPH, SELF_CHECK = "encoder/encoder.onnx", "encoder/view.npz"
INT8_PROBE = f"encoder/{OVERFLOW_PROBE}"  # only an int8 encoder has one
_INT8_COSINE = 0.98  # of its self-check. Rounding stays well above this, and any fault falls far below
GPU_BATCH = 4  # views. ONNX Runtime plans its cuDNN convolutions anew whenever a batch's size changes


class OnnxEncoder:
    def __init__(self, bundle: Path, spec: EncoderSpec, device: str) -> None:
        self.spec, self.is_int8 = spec, (bundle / INT8_PROBE).exists()
        self._session = open_session(
            bundle / GRAPH, *(("cpu", 1) if self.is_int8 else (device, usable_cores()))
        )
        self.fixed_batch = GPU_BATCH if self._session.get_providers()[0] == CUDA else None

    def encode(self, pixels: Pixels) -> Floats:
        """(N, height, width, 3) to (N, D)."""
        if self.is_int8:  # a view on each core is quicker than all cores on each view
            with ThreadPoolExecutor(usable_cores()) as pool:
                return np.concatenate(list(pool.map(self._run, pixels[:, None])))
        size = self.fixed_batch or len(pixels)
        batches = (padded(pixels[first : first + size], [size]) for first in range(0, len(pixels), size))
        return np.concatenate(list(map(self._run, batches)))[: len(pixels)]

    def error(self, pixels: Pixels, expected: Floats) -> float:
        """To compare with TOLERANCE."""
        return float(worst_errors([self.encode(pixels)], [expected]).max())

    def _run(self, pixels: Pixels) -> Floats:
        features: Floats = self._session.run(None, {"pixels": pixels})[0]
        return features


def cosines(ones: Floats, others: Floats) -> Floats:
    """(N,) between two sets of features, (N, D)."""
    lengths = np.linalg.norm(ones, axis=1) * np.linalg.norm(others, axis=1)
    return np.asarray((ones * others).sum(1) / np.maximum(lengths, 1e-30))


def bundled_encoder(manifest: Manifest) -> EncoderSpec | None:
    stored = manifest.spec.features.encoder if GRAPH in manifest.files else None
    return recorded_encoder(stored, f"Bundle {manifest.id}")


def open_encoder(bundle: Path, manifest: Manifest, device: str) -> OnnxEncoder | None:
    """Call it after load_bundle, which checks the files. Evaluation has no use for it."""
    if (spec := bundled_encoder(manifest)) is None:
        return None
    encoder = OnnxEncoder(bundle, spec, device)
    with np.load(bundle / SELF_CHECK) as recorded:
        pixels, expected = recorded["pixels"], recorded["features"]
    if encoder.is_int8:
        error, tolerance = 1 - float(cosines(encoder.encode(pixels), expected).min()), 1 - _INT8_COSINE
    else:
        error, tolerance = encoder.error(pixels, expected), TOLERANCE
    check_unchanged(bundle, manifest)
    if not error <= tolerance:
        raise InputError(
            f"{bundle}: the picture encoder misses the features recorded at export by {error:.2g}. "
            "Try another --device, or export again."
        )
    return encoder
