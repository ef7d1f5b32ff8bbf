"""What a data folder holds and lacks, found by reading its files as the other commands would."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from vlnse.base.errors import InputError
from vlnse.data.catalogue import FEATURES_PAGE, PublicFile
from vlnse.world.annotations import ALL_LANGUAGES
from vlnse.world.feature_files import read_header
from vlnse.world.features import open_features
from vlnse.world.layout import annotation_files
from vlnse.world.splits import Split, load_split

_ANNOTATION_PREFIXES = ("r2r_", "fgr2r_", "r4r_", "rxr_", "prevalent_")
_FEATURE_SUFFIXES = (".tsv", ".h5", ".hdf5")


class Finding(NamedTuple):
    # Only "broken" is a fault: a folder may well hold one's own building and none of the public files.
    status: Literal["ok", "missing", "changed", "skipped", "broken"]
    subject: str
    detail: str


def check_folder(data: Path, public: Sequence[PublicFile], features: Path | None = None) -> list[Finding]:
    if not data.is_dir():
        raise InputError(f"{data} is not a folder. `vlnse data fetch {data}` creates and fills it.")
    findings = list(_public_files(data, public))
    splits = []
    for name, file in annotation_files(data).items():
        finding, split = _annotations(data, name, file)
        findings.append(finding)
        splits += [split] if split else []
    if not splits:
        findings.append(Finding("broken", "splits", f"none is usable; run `vlnse data fetch {data}`"))
    return [*findings, *(_coverage(features, splits) if features else _feature_files(data))]


def _public_files(data: Path, public: Sequence[PublicFile]) -> Iterator[Finding]:
    nearby = {path.name: path for pattern in ("*/*/*", "*/*", "*") for path in data.glob(pattern)}
    for source, group in groupby(public, lambda file: file.source):
        files = list(group)
        missing = [file.target for file in files if not (data / file.target).is_file()]
        changed = [f.target for f in files if f.target not in missing and not f.matches(data / f.target)]
        lines = [
            f"{len(files) - len(missing)} of {len(files)} at {data / source.pattern}",
            f"from https://github.com/{source.repository}",
        ]
        if missing:
            lines.append(f"lacks {_some(missing)}; `vlnse data fetch {data}` downloads what is missing")
        if astray := [target for target in missing if Path(target).name in nearby]:
            lines.append(f"found {nearby[Path(astray[0]).name]}, which belongs at {data / astray[0]}")
        if changed:
            lines.append(f"not as published, so cut off or edited: {_some(changed)}")
        yield Finding(
            "changed" if changed else "missing" if missing else "ok", source.title, "\n".join(lines)
        )


def _annotations(data: Path, name: str, file: Path) -> tuple[Finding, Split | None]:
    try:
        split = load_split(data, name, ALL_LANGUAGES, fill_paths="aug" in name.lower())
    except InputError as error:
        expected = file.name.lower().startswith(_ANNOTATION_PREFIXES)
        return Finding("broken" if expected else "skipped", file.name, str(error)), None
    goals = "" if split.has_goals else "; no goals, so it cannot be scored"
    detail = f"episodes: {len(split.episodes):,}, buildings: {len(split.scans)}{goals}"
    return Finding("ok", f"--split {name}", detail), split


def _feature_files(data: Path) -> Iterator[Finding]:
    """Only each file's start is read: converting gigabytes is left until one is named."""
    files = [
        path for pattern in ("*", "*/*") for path in data.glob(pattern) if path.suffix in _FEATURE_SUFFIXES
    ]
    for file in sorted(files):
        try:
            yield Finding("ok", file.name, f"{read_header(file).width} wide; --features checks all of it")
        except InputError as error:
            yield Finding("skipped", file.name, str(error))
    if not files:
        yield Finding(
            "missing",
            "View features",
            "none here; they may lie anywhere, and --features checks them\n"
            f"ResNet-152-places365.tsv (VLN-BERT) and ResNet-152-imagenet.tsv (EnvDrop): see {FEATURES_PAGE}",
        )


def _coverage(path: Path, splits: Sequence[Split]) -> Iterator[Finding]:
    try:
        features = open_features(path)
    except InputError as error:
        yield Finding("broken", path.name, str(error))
        return
    gaps = []
    for split in splits:
        try:
            features.require(split)
        except InputError as error:
            gaps.append(Finding("missing", f"features of {split.name}", str(error)))
    covered = len(splits) - len(gaps)
    detail = f"{len(features):,} viewpoints, {features.width} wide; covers {covered} of {len(splits)} splits"
    yield Finding("ok" if covered else "broken", path.name, detail)
    yield from gaps


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
