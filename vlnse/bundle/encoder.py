"""A bundle's picture encoder, under ONNX Runtime. One serves all the members."""

from pathlib import Path

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.machine import usable_cores
from vlnse.bundle.manifest import Manifest, check_unchanged
from vlnse.bundle.self_check import TOLERANCE, worst_errors
from vlnse.ensemble.buckets import padded
from vlnse.pictures.spec import EncoderSpec, Pixels, recorded_encoder
from vlnse.runtimes.onnx_backend import open_session
from vlnse.runtimes.ort import CUDA

GRAPH, SELF_CHECK = "encoder/encoder.onnx", "encoder/view.npz"
GPU_BATCH = 4  # views. ONNX Runtime plans its cuDNN convolutions anew whenever a batch's size changes


class OnnxEncoder:
    def __init__(self, bundle: Path, spec: EncoderSpec, device: str) -> None:
        self.spec = spec
        self._session = open_session(bundle / GRAPH, device, usable_cores())
        self.fixed_batch = GPU_BATCH if self._session.get_providers()[0] == CUDA else None

    def encode(self, pixels: Pixels) -> Floats:
        """(N, height, width, 3) to (N, D)."""
        size = self.fixed_batch or len(pixels)
        batches = (padded(pixels[first : first + size], [size]) for first in range(0, len(pixels), size))
        features = [self._session.run(None, {"pixels": batch})[0] for batch in batches]
        return np.concatenate(features)[: len(pixels)]

    def error(self, pixels: Pixels, expected: Floats) -> float:
        """To compare with TOLERANCE."""
        return float(worst_errors([self.encode(pixels)], [expected]).max())


def bundled_encoder(manifest: Manifest) -> EncoderSpec | None:
    stored = manifest.spec.features.encoder if GRAPH in manifest.files else None
    return recorded_encoder(stored, f"Bundle {manifest.id}")


def open_encoder(bundle: Path, manifest: Manifest, device: str) -> OnnxEncoder | None:
    """Call it after load_bundle, which checks the files. Evaluation has no use for it."""
    if (spec := bundled_encoder(manifest)) is None:
        return None
    encoder = OnnxEncoder(bundle, spec, device)
    with np.load(bundle / SELF_CHECK) as recorded:
        error = encoder.error(recorded["pixels"], recorded["features"])
    check_unchanged(bundle, manifest)
    if error > TOLERANCE:
        raise InputError(
            f"{bundle}: the picture encoder misses the features recorded at export by {error:.2g}. "
            "Try another --device, or export again."
        )
    return encoder
