"""Generated pictures, and a bundle that takes them, for benchmarks and tests."""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.members import make_member
from vlnse.ensemble.confidence import Calibration
from vlnse.pictures.spec import EncoderSpec
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_export.bundling import export_members


def scenery(width: int, height: int, seed: int = 0) -> Image.Image:
    """Colour at several scales, with grain. As a JPEG it is about as large as a photo."""
    random = np.random.default_rng(seed)
    total = random.normal(128, 3, (height, width, 1)).astype(np.float32)
    for cells, strength in ((6, 0.7), (40, 0.4), (300, 0.2)):
        grid = Image.fromarray(random.integers(256, size=(cells, 2 * cells, 3), dtype=np.uint8))
        layer = np.asarray(grid.resize((width, height), Image.Resampling.BILINEAR), np.float32)
        total = total + strength * (layer - 128)
    return Image.fromarray(total.clip(0, 255).astype(np.uint8))


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_panoramas(folder: Path, count: int) -> Path:
    """Of one building, as `vlnse features` reads them."""
    (scan := folder / "scan").mkdir(parents=True)
    photo = saved(scenery(2048, 1024), "JPEG")
    for number in range(count):
        (scan / f"viewpoint{number}.jpg").write_bytes(photo)
    return folder


def make_picture_bundle(
    bundle: Path,
    encoder: EncoderSpec,
    archs: Sequence[str] = ("prevalent", "prevalent"),
    calibration: Calibration | None = None,
    **sizes: Any,
) -> Path:
    """Seeded members that claim to have been trained on this encoder's features."""
    features = FeatureIdentity(width=encoder.width, encoder=encoder.model_dump(mode="json"))
    members = [
        replace(make_member(arch, width=encoder.width, seed=seed, **sizes), features=features)
        for seed, arch in enumerate(archs)
    ]
    export_members(members, "sum", bundle, {"weights": "seeded"}, calibration=calibration)
    return bundle
