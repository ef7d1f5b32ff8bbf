"""One view through a picture encoder: transformers, and ours in fp32 and int8, in turns within one run."""

import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
import typer

from vlnse.base.machine import reuse_freed_memory
from vlnse.base.terminal import print_json
from vlnse.bundle.encoder import OnnxEncoder, cosines
from vlnse.pictures.folders import find_viewpoints
from vlnse.pictures.torch_encoder import load_encoder
from vlnse_export.encoder import export_encoder, export_int8_encoder
from vlnse_export.made_up_views import made_up_views

VIEWS = 12


def main(
    encoder: str = "facebook/dinov2-small",
    photos: Annotated[
        Path | None, typer.Option(help="As for `vlnse features`. By default, made-up views.")
    ] = None,
    rounds: int = 3,
) -> None:
    """Milliseconds for each view. transformers gets the quicker of two batch sizes."""
    reuse_freed_memory()
    model, viewpoints = load_encoder(encoder), find_viewpoints(photos, None) if photos else []
    views = [next(each.views()) for each in viewpoints[:VIEWS]] or made_up_views(VIEWS, seed=2)
    pixels = np.stack([model.spec.preprocessing.prepare(each) for each in views])
    with tempfile.TemporaryDirectory() as plain, tempfile.TemporaryDirectory() as rounded:
        export_encoder(model, Path(plain))
        export_int8_encoder(model, Path(rounded))
        fp32, int8 = (OnnxEncoder(Path(each), model.spec, "cpu").encode for each in (plain, rounded))
    ways = {"transformers_by_4": (model.encode, 4), "transformers_by_12": (model.encode, 12)}
    ways |= {"fp32": (fp32, 4), "int8": (int8, 4)}  # the server's batches
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, (encode, size) in ways.items():
            began = time.perf_counter()
            for first in range(0, len(pixels), size):
                encode(pixels[first : first + size])
            times[name].append(1000 * (time.perf_counter() - began) / len(pixels))
    view_ms, likeness = (
        {name: median(own) for name, own in times.items()},
        cosines(int8(pixels), model.encode(pixels)),
    )
    speedup = min(view_ms["transformers_by_4"], view_ms["transformers_by_12"]) / view_ms["int8"]
    print_json(
        {
            "view_ms": view_ms,
            "speedup": speedup,
            "cosine": float(likeness.mean()),
            "least": float(likeness.min()),
        }
    )
