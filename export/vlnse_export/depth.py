"""ETPNav's depth encoder and waypoint predictor, as one more verified graph.

It is fp32 in every bundle: it is a small part of a step, and its rounding would move waypoints.
"""

from pathlib import Path

import numpy as np
import torch

from vlnse.base.errors import InputError
from vlnse.bundle.depth import GRAPH, SELF_CHECK, OnnxDepth, depth_error
from vlnse.bundle.self_check import TOLERANCE
from vlnse.models.depth import TorchDepth
from vlnse.pictures.depth import sample_depths
from vlnse_export.tracing import trace


def export_depth(model: TorchDepth, bundle: Path) -> float:
    """Returns its largest difference from torch."""
    (bundle / GRAPH).parent.mkdir()
    example, axes = {"depths": torch.from_numpy(sample_depths(1))}, dict[str, dict[int, str]](depths={})
    trace(model, example, ["features", "heat"], axes, bundle / GRAPH)
    features, heat = model.sense(sample_depths())
    if not (error := depth_error(OnnxDepth(bundle, "cpu"), features, heat)) <= TOLERANCE:
        raise InputError(
            f"The exported depth encoder differs from torch by {error:.2g}. No bundle was written."
        )
    np.savez(bundle / SELF_CHECK, features=features, heat=heat)
    return error
