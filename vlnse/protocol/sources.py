"""Where the members come from. A server's reload asks the same source again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

import numpy as np

from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.base.precisions import Precision
from vlnse.bundle.depth import open_depth
from vlnse.bundle.encoder import bundled_encoder, open_encoder
from vlnse.bundle.loading import load_bundle
from vlnse.bundle.manifest import NO_MEMBERS, Manifest, read_manifest, verify_files
from vlnse.bundle.planning import open_buildings, open_planner
from vlnse.bundle.site import LOOKS, WORDS, BundledSite, open_site
from vlnse.ensemble.engine import Ensemble
from vlnse.pictures.depth import DepthModel
from vlnse.pictures.spec import PictureEncoder
from vlnse.planning.planner import Planner
from vlnse.planning.routes import Building
from vlnse.protocol.refusals import Refused
from vlnse.runtimes.ort import CPU

Encoders = WeakValueDictionary[
    str, Any
]  # of pictures and of text, that are loaded. By the keys of Contents.encoders


class Contents(NamedTuple):
    id: str  # equal only if the scores would be
    nbytes: int  # of the weights
    encoders: Mapping[str, int] = {}  # their parts of `nbytes`, by keys that are equal only if they are


class NoMembers(Refused, InputError):
    """A server refuses the call with it, and a command prints it."""

    def __init__(self) -> None:
        super().__init__("bundle_mismatch", NO_MEMBERS)


class Loaded:
    """Whatever can be served. This by itself is a site that has no members."""

    precision: Precision = "fp32"
    encoder: PictureEncoder | None = None
    depth: DepthModel | None = None

    def __init__(self, contents: Contents) -> None:
        self.id, self.contents = contents.id, contents
        self.site: BundledSite | None = None

    @property
    def provider(self) -> str:
        return CPU

    @property
    def with_members(self) -> "LoadedEnsemble":
        if not isinstance(self, LoadedEnsemble):
            raise NoMembers
        return self


class LoadedEnsemble(Loaded):
    def __init__(
        self,
        contents: Contents,
        precision: Precision,
        ensemble: Ensemble,
        encoder: PictureEncoder | None,
        false_arrivals: Sequence[float] = (),
    ):
        """`false_arrivals` are percentages, as in the calibration's Quality."""
        super().__init__(contents)
        self.false_arrivals = false_arrivals
        self.planner, self.buildings = Planner(ensemble), dict[str, Building]()
        self.precision, self.ensemble, self.encoder, self.spec = precision, ensemble, encoder, ensemble.spec
        self.needs_panorama, self.needs_viewpoint = self.spec.needs_panorama, self.spec.needs_viewpoint
        self.parts, self.needs_depths = self.spec.parts, self.spec.features.needs_depths
        features = self.spec.features
        sizes = np.geomspace(1e-6, 1e6, 200, dtype=np.float32)
        sound = max((size for size in sizes if not features.scale_fault(size.reshape(1, 1))), default=0.0)
        self.sound_sum_of_squares = float(features.width * sound**2)  # of one view
        if features.encoder:  # its source may be a folder on the trainer's machine, which is private
            features = features.model_copy(update={"encoder": features.encoder | {"source": None}})
        self.features_identity = features.model_dump_json()

    @property
    def provider(self) -> str:
        return self.ensemble.provider


class Source(Protocol):
    @property
    def device(self) -> str: ...

    def contents(self) -> Contents:
        """What `load` would give now."""

    def verify(self) -> None: ...

    def load(self) -> Loaded: ...


@dataclass(frozen=True)
class BundleSource:
    path: Path
    device: str
    encoders: Encoders = field(default_factory=Encoders)  # sources that share these load each encoder once

    def contents(self) -> Contents:
        return _contents_of(read_manifest(self.path))

    def verify(self) -> None:
        verify_files(self.path, read_manifest(self.path))

    def load(self) -> Loaded:
        path = self.path.resolve()
        if (manifest := read_manifest(path)).ensemble is None:
            verify_files(path, manifest)
            alone = Loaded(_contents_of(manifest))
            alone.site = open_site(path, manifest, self.encoders)
            return alone
        bundle = load_bundle(path, self.device)
        manifest, key = bundle.manifest, _picture_encoder_key(bundle.manifest)
        if encoder := self.encoders.get(key) or open_encoder(path, manifest, self.device):
            self.encoders[key] = encoder
        false_arrivals = parse(list[float], manifest.provenance.get("false_arrivals", []), path)
        loaded = LoadedEnsemble(
            _contents_of(manifest), manifest.precision, bundle.ensemble, encoder, false_arrivals
        )
        loaded.depth = open_depth(path, manifest, self.device)
        loaded.planner, loaded.buildings = open_planner(bundle), open_buildings(bundle)
        loaded.site = open_site(path, manifest, self.encoders, (loaded.planner, loaded.buildings))
        return loaded


def _picture_encoder_key(manifest: Manifest) -> str:
    spec = bundled_encoder(manifest)
    return manifest.key_of("encoder", spec and spec.model_dump(mode="json", exclude={"source"}))


def _contents_of(manifest: Manifest) -> Contents:
    keys = {"encoder": _picture_encoder_key(manifest)} | {
        each: manifest.key_of(each) for each in (WORDS, LOOKS)
    }
    sizes = {
        key: sum(each.bytes for each in manifest.files_in(folder).values()) for folder, key in keys.items()
    }
    return Contents(manifest.id, manifest.nbytes, {key: size for key, size in sizes.items() if size})
