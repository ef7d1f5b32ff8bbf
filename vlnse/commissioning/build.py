"""From a site's folder to its bundle. Each slow part is kept in build/ until its inputs change."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlnse import __version__
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import atomic, check_version, key_of, parse, read_json, write_json
from vlnse.base.locks import LOCK, locked
from vlnse.base.terminal import note
from vlnse.bundle.manifest import MANIFEST, Manifest, check_bundle_output, read_manifest, write_manifest
from vlnse.bundle.planning import write_planning
from vlnse.bundle.site import LOOKS, WORDS, stored_arrays, write_site
from vlnse.bundle.text_encoder import TextEncoder
from vlnse.commissioning.members import ITERATIONS, train_members, with_borrowed_views
from vlnse.commissioning.photos import Photos
from vlnse.pictures.extraction import extract_features
from vlnse.planning.survey import read_buildings
from vlnse.site.floor_file import read_floor
from vlnse.site.graph_files import only_scan
from vlnse.site.routes import TooFewRoutes
from vlnse.site.yaml_files import read_yaml
from vlnse.understanding.layout import Layout
from vlnse.understanding.meanings import LISTS, Lexicon, listed
from vlnse.understanding.places import Thresholds, landmarks_of
from vlnse.understanding.sights import Sights, fuse
from vlnse.world.graph import load_graph
from vlnse.world.layout import places_file
from vlnse_client import UsageError
from vlnse_client.robot import Site

VERSION = 1  # of build/, and of thresholds.yaml
_LEDGER = "made.json"
_SURVEYED = 0.75  # the share of waypoints that must have photos before members are trained


@dataclass(frozen=True)
class Options:
    """Those that are None stay as they were in the last build, or else take `DEFAULTS`."""

    words: str | None = None
    sights: str | None = None
    encoder: str | None = None
    iterations: int | None = None  # 0 for no members
    retrain: bool = False
    device: str = "auto"


DEFAULTS: dict[str, str | int] = {
    "words": "sentence-transformers/all-mpnet-base-v2",
    "sights": "google/siglip-base-patch16-224",
    "encoder": "facebook/dinov2-small",
    "iterations": ITERATIONS,
}


class Built(NamedTuple):
    bundle: Path
    manifest: Manifest
    names: int
    photographed: int  # waypoints


def bundle_of(site: Path) -> Path:
    return site / "best.bundle"


def thresholds_file(site: Path) -> Path:
    return site / "thresholds.yaml"


def build_site(site: Path, options: Options | None = None) -> Built:
    if not only_scan(site):
        raise InputError(f"{site} has no graph in connectivity/. Make one with `vlnse site map`.")
    check_bundle_output(bundle_of(site))
    thresholds = _read_thresholds(site)
    with locked(site / "build", site):
        return _Build(site, options or Options()).run(thresholds)


class _Build:
    def __init__(self, site: Path, options: Options) -> None:
        self.site, self.work, self.options = site, site / "build", options
        self.made: dict[str, str] = {}  # the key of each part's inputs, and the settings
        if (ledger := self.work / _LEDGER).exists():
            self.made = parse(dict[str, str], read_json(ledger), ledger)
        elif any(each.name != LOCK for each in self.work.iterdir()):
            raise InputError(
                f"{self.work} holds files that `vlnse site build` did not write. Move them away."
            )
        self._note_made()
        self.settings = {
            name: _setting(getattr(options, name), self.made.get(f"--{name}"), name) for name in DEFAULTS
        }
        self.layout = current_layout(site)
        self.photos = Photos(site, self.layout.site.scan)
        if not (self.layout.places or self.photos.checksums):
            raise InputError(f"{site} has neither names nor photos. Name some places in {places_file(site)}.")

    def run(self, thresholds: Thresholds) -> Built:
        words = TextEncoder(self._text_model(WORDS, self.settings["words"]))
        lexicon = self._part(
            "lexicon.npz",
            [self.made[WORDS], *map(listed, LISTS)],
            lambda draft: np.savez(draft, **Lexicon.of(words)._asdict()),
        )
        sights, members, parts = None, None, [WORDS]
        if self.photos.checksums:
            sights, parts = self._sights(), [WORDS, LOOKS]
            members = self._members(sights)
        with atomic(bundle_of(self.site)) as draft:
            for name in parts:
                shutil.copytree(self.work / name, draft / name, copy_function=_link)
            write_site(draft, self.layout, thresholds, words, Lexicon(**stored_arrays(lexicon)), sights)
            spec, provenance = None, {}
            if members:
                trained, scan = read_manifest(members), self.layout.site.scan
                spec, provenance = trained.spec, trained.provenance
                ignore = shutil.ignore_patterns(MANIFEST)
                shutil.copytree(members, draft, ignore=ignore, copy_function=_link, dirs_exist_ok=True)
                building = read_buildings(spec, {scan: load_graph(self.site, scan)}, self._views())[scan]
                write_planning(draft, [building], None)
            built = {"created": datetime.now(UTC).isoformat(timespec="seconds"), "vlnse": __version__}
            models = {name: Path(self.settings[name]).name for name in ("words", "sights")[: len(parts)]}
            manifest = write_manifest(draft, spec, provenance | {"site": {**built, **models}})
        self._note_made(**{f"--{name}": value for name, value in self.settings.items()})
        return Built(bundle_of(self.site), manifest, len(self.layout.places), len(self.photos.checksums))

    def _text_model(self, name: str, source: str) -> Path:
        def export(draft: Path) -> None:
            note(f"Preparing {source}. It is downloaded once.")
            from vlnse_export.text_encoder import export_looks, export_words  # torch is slow to import

            (export_words if name == WORDS else export_looks)(source, draft)

        return self._part(name, [source], export)

    def _sights(self) -> Sights:
        source = self.settings["sights"]
        model = self._text_model(LOOKS, source)

        def describe_things(draft: Path) -> None:
            np.save(draft, TextEncoder(model)([f"the {each}" for each in listed("things")]))

        things = np.load(self._part("things.npy", [source, listed("things")], describe_things))
        return fuse(self.layout, self.photos.seen(source, self.work / "seen", self.options.device), things)

    def _members(self, sights: Sights) -> Path | None:
        """They outlast a change of names or waypoints, so that such a change takes seconds."""
        layout, out, iterations = self.layout, self.work / "members.bundle", int(self.settings["iterations"])
        if lacking := [id for id in layout.ids if f"{layout.site.scan}_{id}" not in self.photos.checksums]:
            note(f"There are no photos of {some_of(lacking)}. Survey again to add them.")
        if not iterations or len(lacking) > (1 - _SURVEYED) * len(layout.ids):
            return None
        key = key_of(self.settings["encoder"], iterations, self.photos.checksums)
        if self.made.get(out.name) == key and out.exists() and not self.options.retrain:
            if self.made["members' graph"] != layout.site.checksum:
                note("The members know other names or waypoints. For mode steps, build with --retrain.")
            return out
        if self.made.get("views.hdf5") != self.settings["encoder"]:
            (self.work / "views.hdf5").unlink(missing_ok=True)
            self._note_made(**{"views.hdf5": self.settings["encoder"]})
        extract_features(
            self.photos.folder,
            self.settings["encoder"],
            self.work / "views.hdf5",
            self.site,
            self.options.device,
        )
        run = self.work / f"training-{key_of(key, layout.site.checksum)[:8]}"
        for stale in set(self.work.glob("training-*")) - {run}:
            shutil.rmtree(stale)
        landmarks = landmarks_of(layout, sights, np.load(self.work / "things.npy"))
        try:
            train_members(self.site, self._views(), landmarks, run, out, iterations, self.options.device)
        except TooFewRoutes:
            note("The site is too small to train members on, so it gets none.")
            return None
        self._note_made(**{out.name: key, "members' graph": layout.site.checksum})
        return out

    def _views(self) -> Path:
        return with_borrowed_views(self.work / "views.hdf5", self.layout, self.work / "borrowed.hdf5")

    def _part(self, name: str, inputs: list[object], make: Callable[[Path], None]) -> Path:
        path, key = self.work / name, key_of(VERSION, *inputs)
        if self.made.get(name) != key or not path.exists():
            self._note_made(**{name: ""})  # until it is, so that a stop in between leaves nothing mislabelled
            with atomic(path) as draft:
                make(draft)
            self._note_made(**{name: key})
        return path

    def _note_made(self, **keys: str) -> None:
        self.made |= keys
        write_json(self.work / _LEDGER, self.made)


def _setting(given: str | int | None, earlier: str | None, name: str) -> str:
    if isinstance(given, str) and (folder := Path(given).expanduser()).is_dir():
        return str(folder.resolve())
    return str(given) if given is not None else earlier or str(DEFAULTS[name])


def current_layout(site: Path) -> Layout:
    if not (floor := read_floor(site)).is_current:
        if not floor.map_file.is_file():
            raise InputError(
                f"{places_file(site)} has changed, and the map is no longer at {floor.map_file}. Run "
                "`vlnse site map` with it first."
            )
        from vlnse.site.drawing import map_and_draw  # matplotlib is slow to import

        note(f"{places_file(site)} has changed, so the graph is made again from {floor.map_file.name}.")
        map_and_draw(floor.map_file, site)
        floor = read_floor(site)
    try:
        return Layout(Site.load(site), floor.plan)
    except UsageError as error:
        raise InputError(str(error)) from None


def _read_thresholds(site: Path) -> Thresholds:
    content = (read_yaml(path) if (path := thresholds_file(site)).exists() else None) or {}
    if isinstance(content, dict):
        check_version({"version": parse(int, content.pop("version", VERSION), path)}, VERSION, path)
    return parse(Thresholds, content, path)


def write_thresholds(site: Path, thresholds: Thresholds) -> None:
    lines = [f"{name}: {value}" for name, value in ({"version": VERSION} | thresholds.model_dump()).items()]
    with atomic(thresholds_file(site)) as draft:
        about = (
            "# The least chance at which the robot sets out unasked. Run `vlnse site build` after a change."
        )
        draft.write_text("\n".join([about, *lines, ""]))


def _link(source: str, target: str) -> None:
    """The models are large, and are only ever replaced whole."""
    try:
        Path(target).hardlink_to(source)
    except OSError:  # some file systems have no links
        shutil.copyfile(source, target)
