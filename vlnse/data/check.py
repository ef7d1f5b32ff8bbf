"""What a data folder holds and lacks, found by reading its files as the other commands would."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from vlnse.base.errors import InputError, some_of
from vlnse.data.catalogue import FEATURES_PAGE, PublicFile
from vlnse.world.annotations import ALL_LANGUAGES
from vlnse.world.feature_files import read_header
from vlnse.world.features import open_features
from vlnse.world.graph import load_graph
from vlnse.world.layout import annotation_files, graphs_home
from vlnse.world.splits import Split, load_split

_ANNOTATION_PREFIXES = ("r2r_", "fgr2r_", "r4r_", "rxr_", "prevalent_", "reverie_")
_GRAPH = "_connectivity.json"
_FEATURE_SUFFIXES = (".tsv", ".h5", ".hdf5")


class Finding(NamedTuple):
    # Only "broken" is a fault: a folder may well hold one's own building and none of the public files.
    status: Literal["ok", "missing", "changed", "skipped", "warning", "broken"]
    subject: str
    detail: str


def check_folder(
    data: Path, public: Sequence[PublicFile], features: Path | None = None, objects: Path | None = None
) -> list[Finding]:
    if objects and not features:
        raise InputError("--objects is checked together with the views. Give --features too.")
    if not data.is_dir():
        raise InputError(f"{data} is not a folder. `vlnse data fetch {data}` creates and fills it.")
    nearby = {path.name: path for pattern in ("*/*/*", "*/*", "*") for path in data.glob(pattern)}
    published = {Path(file.target).name for file in public if file.target.endswith(_GRAPH)}
    home = graphs_home(data)
    own = sorted(file for file in home.glob(f"connectivity/[!.]*{_GRAPH}") if file.name not in published)
    # With only the user's own buildings, an R2R_train.json is the user's too.
    only_own = bool(own) and not published & nearby.keys()
    findings = list(_own_graphs(home, own) if own else ())
    findings += () if only_own else _public_files(data, public, nearby)
    splits = []
    for name, file in annotation_files(data).items():
        finding, split = _annotations(data, name, file)
        findings.append(finding)
        splits += [split] if split else []
    if not splits:
        remedy = "write or correct an R2R_<split>.json" if only_own else f"run `vlnse data fetch {data}`"
        findings.append(Finding("broken", "splits", f"none is usable; {remedy}"))
    return [
        *findings,
        *(_coverage(features, objects, splits) if features else _feature_files(data, only_own)),
    ]


def _own_graphs(data: Path, files: Sequence[Path]) -> Iterator[Finding]:
    whole = []
    for file in files:
        try:
            graph = load_graph(data, file.name.removesuffix(_GRAPH))
        except InputError as error:
            yield Finding("broken", file.name, str(error))
            continue
        if len(pieces := graph.pieces()) == 1:
            whole.append(graph.scan)
            continue
        lines = [f"the graph is in {len(pieces)} pieces, and no agent can walk from one to another:"]
        lines += [some_of(piece) for piece in pieces[:10]]
        yield Finding(
            "warning", file.name, "\n".join([*lines, 'join them in "unobstructed" where there is a way'])
        )
    if whole:
        yield Finding("ok", "Your own graphs", some_of(whole))


def _public_files(data: Path, public: Sequence[PublicFile], nearby: dict[str, Path]) -> Iterator[Finding]:
    for source, group in groupby(public, lambda file: file.source):
        files = list(group)
        home = graphs_home(data) if source.pattern.endswith(_GRAPH) else data
        missing = [file.target for file in files if not (home / file.target).is_file()]
        changed = [f.target for f in files if f.target not in missing and not f.matches(home / f.target)]
        lines = [
            f"{len(files) - len(missing)} of {len(files)} at {home / source.pattern}",
            f"from https://github.com/{source.repository}",
        ]
        if missing:
            lines.append(f"lacks {_some(missing)}; `vlnse data fetch {home}` downloads what is missing")
        if astray := [target for target in missing if Path(target).name in nearby]:
            lines.append(f"found {nearby[Path(astray[0]).name]}, which belongs at {home / astray[0]}")
        if changed:
            lines.append(f"not the same as the published file: {_some(changed)}")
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


def _feature_files(data: Path, only_own: bool) -> Iterator[Finding]:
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
        source = (
            "`vlnse features` computes them from panoramas"
            if only_own
            else "ResNet-152-places365.tsv (VLN-BERT) and ResNet-152-imagenet.tsv (EnvDrop): "
            f"see {FEATURES_PAGE}"
        )
        detail = f"none here; they may lie anywhere, and --features checks them\n{source}"
        yield Finding("missing", "View features", detail)


def _coverage(path: Path, objects: Path | None, splits: Sequence[Split]) -> Iterator[Finding]:
    try:
        features = open_features(path)
    except InputError as error:
        yield Finding("broken", path.name, str(error))
        return
    with_objects = features.with_object_file(objects)
    gaps = []
    for split in splits:
        try:
            (with_objects if split.seeks_objects else features).require(split)
        except InputError as error:
            gaps.append(Finding("missing", f"features of {split.name}", str(error)))
    covered = len(splits) - len(gaps)
    detail = f"{len(features):,} viewpoints, {features.width} wide; covers {covered} of {len(splits)} splits"
    yield Finding("ok" if covered else "broken", path.name, detail)
    yield from gaps


def _some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
