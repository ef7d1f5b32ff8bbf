"""Where the members come from. A server's reload asks the same source again."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from vlnse.base.precisions import Precision
from vlnse.bundle.encoder import OnnxEncoder, open_encoder
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import read_manifest, verify_files
from vlnse.ensemble.engine import Ensemble


class Contents(NamedTuple):
    id: str  # equal only if the scores would be
    nbytes: int  # of the weights


class LoadedEnsemble:
    def __init__(
        self, contents: Contents, precision: Precision, ensemble: Ensemble, encoder: OnnxEncoder | None
    ):
        self.id, self.weight_bytes = contents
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

    def contents(self) -> Contents:
        manifest = read_manifest(self.path)
        return Contents(manifest.id, manifest.nbytes)

    def verify(self) -> None:
        verify_files(self.path, read_manifest(self.path))

    def load(self) -> LoadedEnsemble:
        bundle = load_bundle(self.path.resolve(), self.device)
        manifest, encoder = bundle.manifest, open_encoder(bundle.path, bundle.manifest, self.device)
        return LoadedEnsemble(
            Contents(manifest.id, manifest.nbytes), manifest.precision, bundle.ensemble, encoder
        )
