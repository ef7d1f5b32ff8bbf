"""The picture encoder that made the members' features, as one more verified graph."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError
from vlnse.base.terminal import note
from vlnse.bundle.encoder import GRAPH, INT8_PROBE, SELF_CHECK, OnnxEncoder, cosines
from vlnse.bundle.self_check import TOLERANCE
from vlnse.pictures.folders import Viewpoint
from vlnse.pictures.spec import Pixels, recorded_encoder, sample_views
from vlnse.pictures.torch_encoder import TorchEncoder, load_encoder
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_export.int8 import save_overflow_probe
from vlnse_export.int8_encoder import encoder_to_int8
from vlnse_export.made_up_views import made_up_views
from vlnse_export.tracing import trace

LEAST_COSINE = 0.995  # of an int8 encoder
_VIEWPOINTS, _VIEWS = 5, 24  # on which that is measured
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
    pixels = _prepared(encoder, sample_views(4))
    expected = encoder.encode(pixels)
    with _exporting(encoder, bundle, "Leave it out with --no-encoder."):
        axes = {"pixels": {0: "views"}, "features": {0: "views"}}
        trace(encoder, {"pixels": torch.from_numpy(pixels[:2])}, ["features"], axes, bundle / GRAPH)
        exported = OnnxEncoder(bundle, encoder.spec, "cpu")
        error = max(exported.error(pixels[rows], expected[rows]) for rows in (slice(1), slice(1, None)))
    if error > TOLERANCE:
        raise InputError(
            f"The exported picture encoder differs from torch by {error:.2g}, and {TOLERANCE:g} is the "
            "most allowed. No bundle was written."
        )
    np.savez(bundle / SELF_CHECK, pixels=pixels[:1], features=expected[:1])
    return error


def export_int8_encoder(encoder: TorchEncoder, bundle: Path, photos: Sequence[Viewpoint] = ()) -> float:
    """Returns the mean cosine of its features to torch's: on some of `photos`, or else on made-up views.

    Only made-up views shape it, so every export of one encoder gives the same features.
    """
    usual, unseen = (_prepared(encoder, made_up_views(*each)) for each in ((6, 0), (9, 1)))
    with _exporting(encoder, bundle, "Use fp32."):
        axes: dict[str, dict[int, str]] = {"pixels": {}, "features": {}}
        example = {"pixels": torch.from_numpy(usual[:1])}
        trace(encoder, example, ["features"], axes, bundle / GRAPH, partial(encoder_to_int8, usual))
        save_overflow_probe(bundle / INT8_PROBE)
        exported = OnnxEncoder(bundle, encoder.spec, "cpu")
    np.savez(bundle / SELF_CHECK, pixels=unseen[2:3], features=encoder.encode(unseen[2:3]))
    if photos:
        own = [list(each.views()) for each in photos[:: math.ceil(len(photos) / _VIEWPOINTS)]]
        views = [view for each in own for view in each]
        unseen = _prepared(encoder, views[:: math.ceil(len(views) / _VIEWS)])
    return float(cosines(exported.encode(unseen), encoder.encode(unseen)).mean())


@contextmanager
def in_int8(encoder: TorchEncoder, photos: Sequence[Viewpoint]) -> Iterator[Callable[[Pixels], Floats]]:
    """For `vlnse features`: what an int8 bundle would compute."""
    with tempfile.TemporaryDirectory() as name:
        if not (cosine := export_int8_encoder(encoder, Path(name), photos)) >= LEAST_COSINE:
            raise InputError(f"{too_rough(encoder, cosine)} Use fp32.")
        note(f"In int8, the features of some of these pictures have a cosine of {cosine:.4f} to fp32's.")
        yield OnnxEncoder(Path(name), encoder.spec, "cpu").encode


def too_rough(encoder: TorchEncoder, cosine: float) -> str:
    return f"In int8, {encoder.spec.name} has a cosine of {cosine:.4f} to fp32, and needs {LEAST_COSINE}."


def _prepared(encoder: TorchEncoder, views: Sequence[Image.Image]) -> Pixels:
    return np.stack([encoder.spec.preprocessing.prepare(view) for view in views])


@contextmanager
def _exporting(encoder: TorchEncoder, bundle: Path, remedy: str) -> Iterator[None]:
    shutil.rmtree(folder := (bundle / GRAPH).parent, ignore_errors=True)
    folder.mkdir()
    try:
        yield
    except OSError:
        raise
    except Exception as failure:  # it may be any model, with operators that ONNX or its runtime lacks
        reason = str(failure).partition("\n")[0]
        raise InputError(f"{encoder.spec.source} cannot be exported to ONNX ({reason}). {remedy}") from None
