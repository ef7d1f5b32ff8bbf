"""The public files of a data folder: where each comes from, and its checksum."""

import hashlib
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vlnse.base.files import sha256

HOST = "https://raw.githubusercontent.com"
TERMS = (
    "The navigation graphs and annotations are derived from Matterport3D, and fall under the\n"
    "Matterport3D Terms of Use, which you must read and accept before you use them:\n"
    "  http://dovahkiin.stanford.edu/matterport/public/MP_TOS.pdf\n"
    "  https://niessner.github.io/Matterport/"
)
FEATURES_PAGE = "https://github.com/peteanderson80/Matterport3DSimulator"


class Source(NamedTuple):
    title: str
    pattern: str  # of its files in a data folder
    repository: str  # on GitHub
    commit: str
    location: str  # in the repository; {name} is the file's name


class PublicFile(NamedTuple):
    target: str  # relative to the data folder
    size: int | None  # bytes
    checksum: str  # "sha256:<hex>", or "git:<blob id>" where that was taken from the repository's tree
    source: Source

    def url(self, host: str = HOST) -> str:
        location = self.source.location.format(name=PurePosixPath(self.target).name)
        return f"{host.rstrip('/')}/{self.source.repository}/{self.source.commit}/{location}"

    def matches(self, path: Path) -> bool:
        kind, expected = self.checksum.split(":")
        if kind == "sha256":
            return sha256(path) == expected
        content = path.read_bytes()
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == expected


_SIMULATOR = ("peteanderson80/Matterport3DSimulator", "589d091b111333f9e9f9d6cfd021b2eb68435925")
_FGR2R = ("YicongHong/Fine-Grained-R2R", "305ed4cd219d79306bc38650899edc14cfdcfb69")
_ENVDROP = ("airsplay/R2R-EnvDrop", "6f938abcf2db999c0118c7e548d8357ab8f006db")
_SOURCES = (
    Source("Navigation graphs", "connectivity/*_connectivity.json", *_SIMULATOR, "connectivity/{name}"),
    # R2R's own repository only links to Dropbox, where no version can be pinned. FGR2R's keeps a copy.
    Source("R2R annotations", "R2R_*.json", *_FGR2R, "source/R2R-original/{name}"),
    Source("FGR2R sub-instructions", "FGR2R_*.json", *_FGR2R, "data/{name}"),
    Source("EnvDrop's vocabulary", "envdrop_train_vocab.txt", *_ENVDROP, "tasks/R2R/data/train_vocab.txt"),
)


def public_files() -> list[PublicFile]:
    rows = [line.split() for line in (files("vlnse.data") / "checksums.txt").read_text().splitlines()]
    return [
        PublicFile(target, None if size == "-" else int(size), checksum, source)
        for source in _SOURCES
        for target, size, checksum in rows
        if fnmatchcase(target, source.pattern)
    ]
