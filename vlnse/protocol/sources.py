"""Where the members come from. A server's reload asks the same source again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from vlnse.base.files import key_of, parse
from vlnse.base.precisions import Precision
from vlnse.bundle.encoder import OnnxEncoder, bundled_encoder, open_encoder
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import Manifest, read_manifest, verify_files
from vlnse.bundle.planning import open_buildings, open_planner
from vlnse.ensemble.engine import Ensemble
from vlnse.planning.planner import Planner
from vlnse.planning.routes import Building

Encoders = WeakValueDictionary[str | None, OnnxEncoder]  # those that are loaded, by Contents.encoder


class Contents(NamedTuple):
    id: str  # equal only if the scores would be
    nbytes: int  # of the weights
    encoder: str | None = None  # equal only if the picture encoders are
    encoder_bytes: int = 0  # its part of `nbytes`


class LoadedEnsemble:
    def __init__(
        self,
        contents: Contents,
        precision: Precision,
        ensemble: Ensemble,
        encoder: OnnxEncoder | None,
        false_arrivals: Sequence[float] = (),
    ):
        """`false_arrivals` are percentages, as in the calibration's Quality."""
        self.false_arrivals = false_arrivals
        self.planner, self.buildings = Planner(ensemble), dict[str, Building]()
        self.id, self.contents = contents.id, contents
        self.precision, self.ensemble, self.encoder, self.spec = precision, ensemble, encoder, ensemble.spec
        self.needs_panorama, self.needs_viewpoint = self.spec.needs_panorama, self.spec.needs_viewpoint
        self.parts = self.spec.parts
        features = self.spec.features
        sizes = np.geomspace(1e-6, 1e6, 200, dtype=np.float32)
        sound = max((size for size in sizes if not features.scale_fault(size.reshape(1, 1))), default=0.0)
        self.sound_sum_of_squares = float(features.width * sound**2)  # of one view
        if features.encoder:  # its source may be a folder on the trainer's machine, which is private
            features = features.model_copy(update={"encoder": features.encoder | {"source": None}})
        self.features_identity = features.model_dump_json()


class Source(Protocol):
    @property
    def device(self) -> str: ...

    def contents(self) -> Contents:
        """What `load` would give now."""

    def verify(self) -> None: ...

    def load(self) -> LoadedEnsemble: ...


@dataclass(frozen=True)
class BundleSource:
    path: Path
    device: str
    encoders: Encoders = field(default_factory=Encoders)  # sources that share these load each encoder once

    def contents(self) -> Contents:
        return _contents_of(read_manifest(self.path))

    def verify(self) -> None:
        verify_files(self.path, read_manifest(self.path))

    def load(self) -> LoadedEnsemble:
        bundle = load_bundle(self.path.resolve(), self.device)
        manifest, contents = bundle.manifest, _contents_of(bundle.manifest)
        if encoder := self.encoders.get(contents.encoder) or open_encoder(bundle.path, manifest, self.device):
            self.encoders[contents.encoder] = encoder
        false_arrivals = parse(list[float], manifest.provenance.get("false_arrivals", []), bundle.path)
        loaded = LoadedEnsemble(contents, manifest.precision, bundle.ensemble, encoder, false_arrivals)
        loaded.planner, loaded.buildings = open_planner(bundle), open_buildings(bundle)
        return loaded


def _contents_of(manifest: Manifest) -> Contents:
    if (spec := bundled_encoder(manifest)) is None:
        return Contents(manifest.id, manifest.nbytes)
    files = {name: each for name, each in manifest.files.items() if name.startswith("encoder/")}
    weights = {name: each.sha256 for name, each in files.items() if not name.endswith(".npz")}
    key = key_of(weights, spec.model_dump(mode="json", exclude={"source"}))
    return Contents(manifest.id, manifest.nbytes, key, sum(each.bytes for each in files.values()))
