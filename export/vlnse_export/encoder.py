"""The picture encoder that made the members' features, as one more verified graph."""

from pathlib import Path

import numpy as np
import torch

from vlnse.base.errors import InputError
from vlnse.bundle.encoder import GRAPH, SELF_CHECK, OnnxEncoder
from vlnse.bundle.self_check import TOLERANCE
from vlnse.pictures.spec import recorded_encoder, sample_views
from vlnse.pictures.torch_encoder import TorchEncoder, load_encoder
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_export.tracing import trace

_REMEDY = "Say where it is now with --encoder, or leave it out with --no-encoder."


def find_encoder(features: FeatureIdentity, source: str | None) -> TorchEncoder:
    """`source` replaces the recorded name or folder, and must lead to the same encoder."""
    wanted = recorded_encoder(features.encoder, "The members' encoder")
    if wanted is None:
        raise InputError(
            "The members do not record a picture encoder, so nothing shows that --encoder gives the "
            "features that they were trained on. Omit it, or train on a file from `vlnse features`."
        )
    if wanted.width != features.width:
        raise InputError(
            f"The members read {features.width} of the encoder's {wanted.width} features. Export with "
            "--no-encoder, or train without --drop-logits."
        )
    try:
        encoder = load_encoder(source or wanted.source)
    except InputError as error:
        raise InputError(f"The members' features came from {wanted.source}. {_REMEDY} {error}") from None
    if not encoder.spec.same_as(wanted):
        part = "preprocessing" if encoder.spec.weights_sha256 == wanted.weights_sha256 else "weights"
        raise InputError(
            f"{encoder.spec.source} is not the encoder that made the members' features: it has other "
            f"{part}. That one was {wanted.source}. {_REMEDY}"
        )
    return encoder


def export_encoder(encoder: TorchEncoder, bundle: Path) -> float:
    """Returns its largest difference from torch."""
    pixels = np.stack([encoder.spec.preprocessing.prepare(view) for view in sample_views(4)])
    expected = encoder.encode(pixels)
    (bundle / GRAPH).parent.mkdir()
    try:
        axes = {"pixels": {0: "views"}, "features": {0: "views"}}
        trace(encoder, {"pixels": torch.from_numpy(pixels[:2])}, ["features"], axes, bundle / GRAPH)
        exported = OnnxEncoder(bundle, encoder.spec, "cpu")
        error = max(exported.error(pixels[rows], expected[rows]) for rows in (slice(1), slice(1, None)))
    except Exception as failure:  # it may be any model, with operators that ONNX or its runtime lacks
        reason = str(failure).partition("\n")[0]
        raise InputError(
            f"{encoder.spec.source} cannot be exported to ONNX ({reason}). Leave it out with --no-encoder."
        ) from None
    if error > TOLERANCE:
        raise InputError(
            f"The exported picture encoder differs from torch by {error:.2g}, and {TOLERANCE:g} is the "
            "most allowed. No bundle was written."
        )
    np.savez(bundle / SELF_CHECK, pixels=pixels[:1], features=expected[:1])
    return error
