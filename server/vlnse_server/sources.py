"""Where a server's members come from. A reload asks the same source again."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from vlnse.base.machine import usable_cores
from vlnse.bundle.encoder import OnnxEncoder, bundled_encoder, open_encoder
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import read_manifest, verify_files
from vlnse.ensemble.engine import Ensemble
from vlnse_server.priority import PICTURE_NICENESS, START_NICENESS, nice_pool


class Contents(NamedTuple):
    id: str  # equal only if the scores would be
    nbytes: int  # of the weights


class Loaded(NamedTuple):
    contents: Contents
    precision: str
    ensemble: Ensemble
    encoder: OnnxEncoder | None


class Source(Protocol):
    def takes_pictures(self) -> bool: ...

    def contents(self) -> Contents:
        """What `load` would give now."""

    def verify(self) -> None: ...

    def load(self) -> Loaded: ...


@dataclass(frozen=True)
class BundleSource:
    path: Path
    device: str

    def takes_pictures(self) -> bool:
        return bundled_encoder(read_manifest(self.path)) is not None

    def contents(self) -> Contents:
        manifest = read_manifest(self.path)
        return Contents(manifest.id, manifest.nbytes)

    def verify(self) -> None:
        verify_files(self.path, read_manifest(self.path))

    def load(self) -> Loaded:
        with nice_pool(usable_cores(), "load-start", START_NICENESS) as pool:
            bundle = load_bundle(self.path.resolve(), self.device, pool)
        with nice_pool(1, "load-encoder", PICTURE_NICENESS) as pool:
            encoder = pool.submit(open_encoder, bundle.path, bundle.manifest, self.device).result()
        manifest = bundle.manifest
        return Loaded(Contents(manifest.id, manifest.nbytes), manifest.precision, bundle.ensemble, encoder)
