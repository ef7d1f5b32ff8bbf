"""A site's graph, drawn over its map."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.image import NonUniformImage
from matplotlib.patches import Patch

from vlnse.base.errors import some_of
from vlnse.base.files import atomic
from vlnse.base.terminal import note
from vlnse.site.coverage import Coverage, coverage
from vlnse.site.graph_files import Waypoint
from vlnse.site.mapping import DRAWN_BY, Site, drawing_file, map_site
from vlnse.site.waypoints import COVER

_CUT_OFF, _UNCOVERED, _KEPT_OUT = (244, 165, 165), (253, 224, 140), (200, 180, 230)
_GRAPH, _NAMED = "#1f66b0", "#b3310e"
_INCHES_A_METRE, _MOST_INCHES = 0.4, 50
_MARGIN, _NEARBY = 1.5, 15.0  # metres: around what is drawn, and within which other areas are drawn too


def map_and_draw(
    map_file: Path,
    folder: Path,
    radius: float | None = None,
    keepout: Path | None = None,
    start: tuple[float, float] | None = None,
) -> tuple[Site, Path, list[Waypoint], Coverage]:
    """As `map_site`, and with what the graph covers."""
    site, graph, earlier = map_site(map_file, folder, radius, keepout, start)
    draw_site(site, covered := coverage(site), drawing_file(folder))
    return site, graph, earlier, covered


def draw_site(site: Site, covered: Coverage, path: Path) -> None:
    areas, floor = site.areas, site.floor
    low, high = _corners(site)
    window = np.s_[low[1] : high[1], low[0] : high[0]]
    shown, numbers = areas.occupancy.cropped(window), areas.numbers[window]
    pixels = np.full((*numbers.shape, 3), 205, np.uint8)
    pixels[shown.free], pixels[shown.occupied], pixels[shown.kept_out] = 255, 0, _KEPT_OUT
    pixels[~np.isin(numbers, [0, floor.area, *areas.outdoors], kind="sort")] = _CUT_OFF
    rows, columns = np.nonzero(covered.uncovered_cells)
    pixels[rows + floor.window[0].start - low[1], columns + floor.window[1].start - low[0]] = _UNCOVERED

    (left, bottom), (right, top) = corners = areas.occupancy.to_map(np.array([low, high]))
    metres = corners[1] - corners[0]
    size = metres * np.clip(_INCHES_A_METRE, 8 / max(metres), _MOST_INCHES / max(metres))
    figure = Figure(figsize=(max(size[0], 7) + 1, size[1] + 1.2), layout="constrained")
    axes = figure.add_subplot(xlabel="x (m)", ylabel="y (m)")
    picture = NonUniformImage(axes, extent=(left, right, bottom, top))  # imshow would resample in floats
    x, y = (np.arange(cells) + 0.5 for cells in numbers.shape[::-1])
    picture.set_data(left + x * floor.resolution, bottom + y * floor.resolution, pixels)
    axes.add_image(picture)
    axes.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    positions = site.positions
    axes.add_collection(LineCollection([positions[list(edge)] for edge in site.edges], colors=_GRAPH, lw=0.8))
    colours = [_NAMED if each.names else _GRAPH for each in site.included]
    axes.scatter(positions[:, 0], positions[:, 1], s=18, c=colours, zorder=3)
    labels = [list(dict.fromkeys([*each.names, each.id])) for each in site.included]
    families, lacking = _fonts_for(letter for lines in labels for line in lines for letter in line)
    if left_out := {name for each in site.included for name in each.names if lacking & set(name)}:
        note(f"No installed font has the letters of {some_of(left_out)}, so the drawing has only their dots.")
    for each, lines in zip(site.included, labels, strict=True):
        axes.text(
            each.x + 0.12,
            each.y + 0.12,
            "\n".join(line for line in lines if not lacking & set(line)),
            color=_NAMED if each.names else "0.15",
            family=families,
            size=8 if each.names else 7,
            weight="bold" if each.names and len(families) == 1 else "normal",
            parse_math=False,
            in_layout=False,
        )
    keys = {"cannot be reached": _CUT_OFF, f"more than {COVER:g} m from a waypoint": _UNCOVERED}
    keys |= {"keepout": _KEPT_OUT} if shown.kept_out.any() else {}
    patches = [Patch(color=f"#{bytes(colour).hex()}", label=label) for label, colour in keys.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=len(keys), frameon=False)
    with atomic(path) as draft:
        figure.savefig(draft, dpi=100, metadata={"Software": DRAWN_BY})


def _corners(site: Site) -> tuple[list[int], list[int]]:
    """The lowest and the highest (column, row) of the whole map to draw."""
    areas, resolution = site.areas, site.floor.resolution
    boxes = {
        number: np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
        for number, (rows, columns) in areas.windows.items()
        if number == site.floor.area or number not in areas.outdoors
    }
    reach = boxes[site.floor.area] + np.array([[-1], [1]]) * _NEARBY / resolution
    near = np.concatenate([box.clip(*reach) for box in boxes.values() if np.ptp(box.clip(*reach), 0).all()])
    margin = math.ceil(_MARGIN / resolution)
    corners = np.array([near.min(0) - margin, near.max(0) + margin]).clip(0, areas.numbers.shape[::-1])
    low, high = corners.astype(int).tolist()
    return low, high


def _fonts_for(letters: Iterable[str]) -> tuple[list[str], set[str]]:
    """The installed font families that draw these letters, and the letters that none has."""
    families, lacking = [], set(letters)
    fonts = (each for each in font_manager.fontManager.ttflist if not each.name.startswith("Last Resort"))
    plain = (each for each in fonts if (each.style, each.weight) == ("normal", 400))
    for font in sorted(plain, key=lambda each: (each.name != "DejaVu Sans", each.name)):
        if lacking and (has := lacking & set(map(chr, FT2Font(font.fname).get_charmap()))):
            families.append(font.name)
            lacking -= has
    return families or ["DejaVu Sans"], lacking
