"""What `vlnse site build` puts in a bundle: a site's graph and floor, what its survey saw, and two models."""

from collections.abc import Mapping, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlnse.base.files import Record, check_version, parse, read_json, write_json
from vlnse.bundle.manifest import Manifest, check_unchanged
from vlnse.bundle.text_encoder import TextEncoder
from vlnse.planning.planner import Planner
from vlnse.planning.routes import Building
from vlnse.understanding.interpreter import Interpreter
from vlnse.understanding.layout import FloorPlan, Layout
from vlnse.understanding.meanings import Lexicon, Meanings, name_vectors
from vlnse.understanding.places import Places, Thresholds
from vlnse.understanding.routes import members_support
from vlnse.understanding.sights import Sights
from vlnse.understanding.spelling import Speller
from vlnse_client.robot import Site

VERSION = 1
INDEX = "site/site.json"
_FLOOR, _LEXICON, _NAMES, _SIGHTS = (
    f"site/{name}" for name in ("floor.npz", "lexicon.npz", "names.npy", "sights.npz")
)
# The folders of the sentence model, and of the one that knows how things look.
WORDS, LOOKS = "words", "looks"


class Index(Record):
    version: int = VERSION
    scan: str
    positions: dict[str, tuple[float, float]]
    neighbours: dict[str, list[str]]
    names: dict[str, str]
    other_names: dict[str, list[str]]
    thresholds: Thresholds


class BundledSite(NamedTuple):
    checksum: str  # of its graph and names, as a robot works it out too
    interpreter: Interpreter
    models: list[TextEncoder]


def write_site(
    bundle: Path,
    layout: Layout,
    thresholds: Thresholds,
    words: TextEncoder,
    lexicon: Lexicon,
    sights: Sights | None,
) -> None:
    """All but the models' folders."""
    graph = {name: value for name, value in vars(layout.site).items() if name != "folder"}
    write_json(bundle / INDEX, Index(**graph, thresholds=thresholds).model_dump(), indent=None)
    np.save(bundle / _NAMES, name_vectors(words, list(layout.places)))
    for name, arrays in ((_FLOOR, layout.floor), (_LEXICON, lexicon), (_SIGHTS, sights)):
        if arrays:
            np.savez(bundle / name, **arrays._asdict())


def open_site(
    bundle: Path,
    manifest: Manifest,
    loaded: MutableMapping[str, Any],
    planning: tuple[Planner, Mapping[str, Building]] | None = None,
) -> BundledSite | None:
    """Call it once the files are verified. `loaded` has the models that other bundles hold, by their keys."""
    if INDEX not in manifest.files:
        return None
    check_version(value := read_json(bundle / INDEX), VERSION, bundle / INDEX)
    index = parse(Index, value, bundle / INDEX)
    site = Site(bundle, **index.model_dump(exclude={"version", "thresholds"}))
    layout = Layout(site, FloorPlan(**stored_arrays(bundle / _FLOOR)))

    def model(folder: str) -> TextEncoder:
        key = manifest.key_of(folder)
        found: TextEncoder = loaded.get(key) or TextEncoder(bundle / folder)
        loaded[key] = found
        return found

    words, names = model(WORDS), list(layout.places)
    meanings = Meanings(words, Lexicon(**stored_arrays(bundle / _LEXICON)), names, np.load(bundle / _NAMES))
    sights, looks = None, None
    if _SIGHTS in manifest.files:
        sights, looks = Sights(**stored_arrays(bundle / _SIGHTS)), model(LOOKS)
    support = partial(members_support, planning[0], planning[1][site.scan], layout) if planning else None
    places = Places(layout, Speller(names, words.is_word), meanings, sights, looks)
    check_unchanged(bundle, manifest)
    interpreter = Interpreter(places, index.thresholds, support)
    return BundledSite(site.checksum, interpreter, [words, *filter(None, [looks])])


def stored_arrays(path: Path) -> dict[str, Any]:
    with np.load(path) as stored:
        return {name: each if each.ndim else each.item() for name, each in stored.items()}
