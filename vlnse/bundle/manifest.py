"""What a bundle holds, and the checksums that show it whole."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from vlnse.base.errors import InputError
from vlnse.base.files import (
    Record,
    check_output,
    check_version,
    holds_keys,
    key_of,
    parse,
    read_json,
    sha256,
    write_json,
)
from vlnse.base.machine import usable_cores
from vlnse.base.precisions import Precision
from vlnse.ensemble.spec import EnsembleSpec

VERSION = 3
# Of a bundle with members, and no parts, outputs or int8 encoder, which 0.2.0 can serve too.
PLAIN_VERSION = 2
MANIFEST, SELF_CHECK, TOKENIZER = "manifest.json", "episode.npz", "tokenizer.json"
DAMAGED = "The bundle is damaged: copy or export it again."
NO_MEMBERS = (
    "The bundle has a site's names, but no members to navigate step by step. Survey the site, and run "
    "`vlnse site build` again."
)


class StoredFile(Record):
    bytes: int
    sha256: str


class Manifest(Record):
    version: int = VERSION
    id: str  # a checksum of all that decides the scores, so equal exports have equal ids
    precision: Precision = "fp32"
    ensemble: EnsembleSpec | None  # a site with no photos has none
    files: dict[str, StoredFile]
    provenance: dict[str, JsonValue]

    @property
    def nbytes(self) -> int:
        return sum(file.bytes for file in self.files.values())

    @property
    def spec(self) -> EnsembleSpec:
        if self.ensemble is None:
            raise InputError(NO_MEMBERS)
        return self.ensemble

    def files_in(self, folder: str) -> dict[str, StoredFile]:
        return {name: each for name, each in self.files.items() if name.startswith(f"{folder}/")}

    def key_of(self, folder: str, *settings: Any) -> str:
        """Equal for two bundles only if that folder holds the same model. Its self-check may differ."""
        files = self.files_in(folder).items()
        return key_of(
            {name: each.sha256 for name, each in files if not name.endswith((".npz", ".npy"))}, *settings
        )


def member_folder(bundle: Path, index: int) -> Path:
    return bundle / f"member-{index}"


def write_manifest(
    bundle: Path, spec: EnsembleSpec | None, provenance: dict[str, JsonValue], precision: Precision = "fp32"
) -> Manifest:
    names = sorted(path.relative_to(bundle).as_posix() for path in bundle.rglob("*") if path.is_file())
    is_plain = spec and not (spec.parts or spec.outputs or "encoder_cosine" in provenance)
    draft = Manifest(
        version=PLAIN_VERSION if is_plain else VERSION,
        id="",
        precision=precision,
        ensemble=spec,
        files=_measure(bundle, names),
        provenance=provenance,
    )
    manifest = draft.model_copy(update={"id": _id_of(draft.model_dump(mode="json"))})
    write_json(bundle / MANIFEST, manifest.model_dump(mode="json"))
    return manifest


def read_manifest(bundle: Path) -> Manifest:
    path = bundle / MANIFEST
    if not path.is_file():
        raise InputError(f"{bundle} is not a bundle: it has no {MANIFEST}. `vlnse-export` makes one.")
    value = read_json(path)
    check_version(value, VERSION, path)
    manifest = parse(Manifest, value, path)
    if _id_of(value) != manifest.id:
        raise InputError(f"{path} does not match its own checksum. {DAMAGED}")
    return manifest


def verify_files(bundle: Path, manifest: Manifest) -> None:
    for name in manifest.files:
        if not (bundle / name).is_file():
            raise InputError(f"{bundle / name} is missing. {DAMAGED}")
    for name, found in _measure(bundle, list(manifest.files)).items():
        if found != manifest.files[name]:
            raise InputError(f"{bundle / name} does not match its checksum. {DAMAGED}")


def check_unchanged(bundle: Path, manifest: Manifest) -> None:
    if read_manifest(bundle).id != manifest.id:
        raise InputError(f"{bundle} was replaced while it was loading. Load it again.")


def check_bundle_output(out: Path) -> None:
    """`out` is replaced whole, so a file that the user has added to a bundle protects it too."""
    foreign = {path.relative_to(out).as_posix() for path in out.rglob("*") if not path.is_dir()}
    if MANIFEST in foreign and holds_keys("id", "files")(out / MANIFEST):
        foreign -= {MANIFEST, *read_json(out / MANIFEST)["files"]}
    kind = f"only a bundle (it holds {min(foreign)})" if foreign else "a bundle"
    check_output(out, kind, lambda path: path.is_dir() and not foreign)


def _measure(bundle: Path, names: list[str]) -> dict[str, StoredFile]:
    def measure(name: str) -> StoredFile:
        return StoredFile(bytes=(bundle / name).stat().st_size, sha256=sha256(bundle / name))

    with ThreadPoolExecutor(usable_cores()) as pool:
        return dict(zip(names, pool.map(measure, names), strict=True))


def _id_of(stored: dict[str, Any]) -> str:
    # Of the JSON as stored, so that fields which later releases add do not change old ids.
    content = {key: value for key, value in stored.items() if key not in ("id", "provenance")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
