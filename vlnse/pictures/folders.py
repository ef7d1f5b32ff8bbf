"""Finding each viewpoint's pictures in a folder: a panorama, a ring of photos, or Matterport's skybox."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from vlnse.base.arrays import Doubles, Ints
from vlnse.base.errors import InputError, some_of
from vlnse.base.files import parse, read_json, refuse_placeholder
from vlnse.base.terminal import note
from vlnse.pictures.decoding import Picture, read_panorama, read_picture, read_view
from vlnse.pictures.headings import heading_file, photos_of_views, read_heading
from vlnse.pictures.projection import WHOLE, Box, cut_panorama, cut_skybox
from vlnse.world.graph import graph_file
from vlnse.world.observation import VIEWS

# Those after the first three are found only to be refused by name.
_SUFFIXES = {".jpg", ".jpeg", ".png", ".avif", ".bmp", ".gif", ".heic", ".tif", ".tiff", ".webp"}
_SKYBOX = re.compile(r"(.+)_skybox(.*)")
# What cameras and stitching programs add to a panorama's name.
_PANORAMA = re.compile(r"[-_. ](equirect(angular)?|equi|pano(rama)?|360)$", re.IGNORECASE)
_FACES = [f"{number}_sami" for number in range(6)]
_STRIP = "_small"  # the six side by side, as the simulator's downsizing script leaves them


@dataclass(frozen=True)
class Viewpoint:
    key: str  # <scan>_<viewpoint>
    files: list[Path]
    rotation: Doubles | None = None  # (3, 3), a skybox's pose; None for other pictures
    heading: float = 0.0  # of a panorama's centre column
    ring: Ints | None = None  # (36,), the file that stands for each view

    def checksum(self) -> str:
        """Of all that decides its views. It refuses pictures whose headers are wrong."""
        digest = hashlib.sha256(b"" if self.rotation is None else self.rotation.tobytes())
        if self.heading or self.ring is not None:
            digest.update(repr((self.heading, self.shown.tolist())).encode())
        for picture in self._read():
            digest.update(picture.data)
            if any(picture.tilt):
                digest.update(b"levelled")
        return digest.hexdigest()

    @property
    def shown(self) -> Ints:
        """(36,): each view's place among `views()`."""
        return np.arange(VIEWS) if self.ring is None else self.ring

    def views(self, window: Box = WHOLE) -> Iterator[Image.Image]:
        """A ring's photos stay as they are, like those that a forward camera sends to the server."""
        if self.ring is not None:
            return (picture.decode() for picture in self._read())
        pictures = self._read()
        images = [picture.decode() for picture in pictures]
        if self.rotation is None:
            return cut_panorama(images[0], self.heading, window=window, tilt=pictures[0].tilt)
        if len(images) == 1:
            size = images[0].height
            images = [images[0].crop((face * size, 0, (face + 1) * size, size)) for face in range(6)]
        return cut_skybox(images, self.rotation, window)

    def _read(self) -> list[Picture]:
        for file in self.files:
            refuse_placeholder(file)
        read = (
            read_view if self.ring is not None else read_panorama if self.rotation is None else read_picture
        )
        pictures = [read(file.read_bytes(), str(file)) for file in self.files]
        size = max(pictures[0].height, 2)
        for picture in pictures if self.rotation is not None else []:
            if (picture.width, picture.height) != (6 // len(pictures) * size, size):
                raise InputError(
                    f"{picture.name} has {picture.width} x {picture.height} pixels. A skybox needs six "
                    "square faces of one size."
                )
        return pictures


def find_viewpoints(images: Path, data: Path | None) -> list[Viewpoint]:
    """`data` holds connectivity/, which names the viewpoints and says which way each skybox faces."""
    if not images.is_dir():
        raise InputError(f"{images} is not a folder. Give the one that holds <scan>/<viewpoint>.jpg.")
    found = [viewpoint for scan in sorted(images.glob("[!.]*/")) for viewpoint in _in_scan(scan, data)]
    if not found:
        raise InputError(
            f"{images} has no pictures at <scan>/<viewpoint>.jpg or .png, and no skyboxes at "
            "<scan>/matterport_skybox_images/. Put each building's pictures in a folder named after it. "
            "A ring is a folder <scan>/<viewpoint>/ of photos, each with its heading in a .json beside it."
        )
    by_key: dict[str, Viewpoint] = {}
    for viewpoint in found:
        if (first := by_key.setdefault(viewpoint.key, viewpoint)) is not viewpoint:
            raise InputError(f"{first.files[0]} and {viewpoint.files[0]} both show {first.key}. Keep one.")
    return found


def _in_scan(scan: Path, data: Path | None) -> Iterator[Viewpoint]:
    skyboxes: dict[str, dict[str, Path]] = defaultdict(dict)
    taken = []  # panoramas, and the folders of rings
    for file in sorted([*scan.glob("[!.]*"), *scan.glob("matterport_skybox_images/[!.]*")]):
        if file.is_dir():  # Matterport's scans have other folders of pictures, with no headings
            taken += [file] * any(heading_file(photo).exists() for photo in _photos_in(file))
        elif file.suffix.lower() not in _SUFFIXES:
            continue
        elif match := _SKYBOX.fullmatch(file.stem):
            skyboxes[match[1]][match[2]] = file
        else:
            taken.append(file)
    # Panoramas with no headings face +y. But where others have one, it has more likely been lost.
    turned = any(path.is_file() and heading_file(path).exists() for path in taken)
    if not turned and any(path.is_file() for path in taken):
        note(
            f"No .json file in {scan} says which way a panorama faces, so each is taken to face +y. "
            "If a survey took them, they do not: copy its .json files too."
        )
    if data is None and not skyboxes:
        if marked := [file for file in taken if _PANORAMA.search(file.stem)]:
            note(f"Taking {marked[0]} as viewpoint {marked[0].stem}. --data takes the graph's names instead.")
        yield from (_viewpoint(f"{scan.name}_{_stem(path)}", path, turned) for path in taken)
    if not skyboxes and (data is None or not taken):
        return
    if data is None:
        raise InputError(
            f"{scan} holds skyboxes, and only their poses say which way they face. Give --data, the "
            f"folder with connectivity/{scan.name}_connectivity.json."
        )
    if not (graph := graph_file(data, scan.name)).is_file():
        raise InputError(f"{scan} names a building that has no graph: {graph} is missing. Check --data.")
    poses = {node.image_id: node.pose for node in _read_nodes(graph)}
    for path, name in zip(taken, _viewpoint_names(taken, poses.keys(), graph), strict=True):
        yield _viewpoint(f"{scan.name}_{name}", path, turned)
    for name, parts in skyboxes.items():
        if name not in poses:
            continue  # the simulator has no such viewpoint either
        missing = [face for face in _FACES if face not in parts]
        if missing and _STRIP not in parts:
            raise InputError(f"{scan} lacks the face {name}_skybox{missing[0]}.jpg. Download it again.")
        files = [parts[_STRIP]] if missing else [parts[face] for face in _FACES]
        yield Viewpoint(f"{scan.name}_{name}", files, np.reshape(poses[name], (4, 4))[:3, :3])


def _viewpoint(key: str, path: Path, turned: bool) -> Viewpoint:
    if not path.is_dir():
        return Viewpoint(key, [path], heading=read_heading(path) if turned else 0.0)
    photos = _photos_in(path)
    used, ring = np.unique(photos_of_views(list(map(read_heading, photos)), path), return_inverse=True)
    return Viewpoint(key, [photos[number] for number in used], ring=ring)


def _photos_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("[!.]*") if file.suffix.lower() in _SUFFIXES)


def _stem(path: Path) -> str:
    return path.name if path.is_dir() else path.stem


def _viewpoint_names(panoramas: list[Path], viewpoints: Collection[str], graph: Path) -> list[str]:
    """The viewpoint that each shows. A Mac stores "küche" in other code points than an editor types."""
    known = {unicodedata.normalize("NFC", viewpoint): viewpoint for viewpoint in viewpoints}
    names, strangers = [], []
    for file in panoramas:
        stem = unicodedata.normalize("NFC", _stem(file))
        if name := known.get(stem) or known.get(_PANORAMA.sub("", stem)):
            names.append(name)
        else:
            strangers.append(file.name)
    if strangers:
        raise InputError(
            f"{panoramas[0].parent}: no viewpoint of {graph} is named like {some_of(strangers)}. Name each "
            f"picture after its viewpoint ({some_of(viewpoints)}), or move it away."
        )
    return names


def without_pictures(scans: Iterable[str], data: Path, keys: Collection[str]) -> dict[str, list[str]]:
    """By building, the viewpoints of its graph that are not among `keys`."""
    graphs = {scan: graph_file(data, scan) for scan in scans}
    ids = {
        scan: [each.image_id for each in _read_nodes(graph) if each.included]
        for scan, graph in graphs.items()
    }
    lacking = {scan: [id for id in own if f"{scan}_{id}" not in keys] for scan, own in ids.items()}
    return {scan: own for scan, own in lacking.items() if own}


def _read_nodes(graph: Path) -> list["_Pose"]:
    return parse(list[_Pose], read_json(graph), graph)


class _Pose(BaseModel, coerce_numbers_to_str=True):
    image_id: str
    pose: Annotated[list[float], Field(min_length=16, max_length=16)]
    included: bool = True
