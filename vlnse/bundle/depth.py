"""A bundle's depth encoder and waypoint predictor, under ONNX Runtime. One serves all the members."""

from pathlib import Path

import numpy as np

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.machine import usable_cores
from vlnse.bundle.manifest import Manifest, check_unchanged
from vlnse.bundle.self_check import TOLERANCE
from vlnse.pictures.depth import DepthModel, sample_depths
from vlnse.runtimes.onnx_backend import open_session

GRAPH, SELF_CHECK = "depth/depth.onnx", "depth/ring.npz"
_HEAT_ALLOWANCE = 10  # times the tolerance, as the predictor magnifies the encoder's rounding


class OnnxDepth:
    """A DepthModel."""

    def __init__(self, bundle: Path, device: str) -> None:
        self._session = open_session(bundle / GRAPH, device, usable_cores())

    def sense(self, depths: Floats) -> tuple[Floats, Floats]:
        features, heat = self._session.run(None, {"depths": depths})
        return features, heat


def depth_error(model: DepthModel, features: Floats, heat: Floats) -> float:
    """On `sample_depths`, to compare with TOLERANCE."""
    found = model.sense(sample_depths())
    return float(np.max([np.abs(found[0] - features).max(), np.abs(found[1] - heat).max() / _HEAT_ALLOWANCE]))


def open_depth(bundle: Path, manifest: Manifest, device: str) -> OnnxDepth | None:
    """Call it after load_bundle, which checks the files."""
    if not manifest.spec.features.needs_depths:
        return None
    model = OnnxDepth(bundle, device)
    with np.load(bundle / SELF_CHECK) as recorded:
        error = depth_error(model, **recorded)
    check_unchanged(bundle, manifest)
    if not error <= TOLERANCE:
        raise InputError(
            f"{bundle}: the depth encoder and its waypoints miss those recorded at export by {error:.2g}. "
            "Try another --device, or export again."
        )
    return model
