"""A site's graph, drawn over its map."""

from pathlib import Path

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import Affine2D

from vlnse.base.files import atomic
from vlnse.site.coverage import Coverage
from vlnse.site.floor import centres_of
from vlnse.site.mapping import DRAWN_BY, Site
from vlnse.site.waypoints import COVER

_CUT_OFF, _UNCOVERED = (244, 165, 165), (253, 224, 140)
_GRAPH, _NAMED = "#1f66b0", "#b3310e"
_INCHES_A_METRE, _MOST_INCHES = 0.4, 50


def draw_site(site: Site, covered: Coverage, path: Path) -> None:
    occupancy = site.floor.occupancy
    pixels = np.full((*occupancy.free.shape, 3), 205, np.uint8)
    pixels[occupancy.free], pixels[occupancy.occupied] = 255, 0
    pixels[covered.cut_off], pixels[covered.uncovered] = _CUT_OFF, _UNCOVERED

    floor = occupancy.to_map(centres_of(site.floor.parts > 0))
    low, high = floor.min(0) - 1.5, floor.max(0) + 1.5
    size = (high - low) * np.clip(_INCHES_A_METRE, 8 / max(high - low), _MOST_INCHES / max(high - low))
    figure = Figure(figsize=(max(size[0], 6) + 1, size[1] + 1.2), layout="constrained")
    axes = figure.add_subplot()
    x, y, yaw = occupancy.origin
    axes.imshow(
        pixels,
        origin="lower",
        interpolation="none",
        extent=(0, pixels.shape[1], 0, pixels.shape[0]),
        transform=Affine2D().scale(occupancy.resolution).rotate(yaw).translate(x, y) + axes.transData,
    )
    axes.set(
        xlim=(low[0], high[0]), ylim=(low[1], high[1]), xlabel="x (m)", ylabel="y (m)", facecolor="0.804"
    )
    positions = site.positions
    axes.add_collection(LineCollection([positions[list(edge)] for edge in site.edges], colors=_GRAPH, lw=0.8))
    colours = [_NAMED if each.name else _GRAPH for each in site.included]
    axes.scatter(positions[:, 0], positions[:, 1], s=18, c=colours, zorder=3)
    for each in site.included:
        axes.text(
            each.x + 0.12,
            each.y + 0.12,
            each.id if each.name in (None, each.id) else f"{each.name}\n{each.id}",
            color=_NAMED if each.name else "0.15",
            size=8 if each.name else 7,
            weight="bold" if each.name else "normal",
            parse_math=False,
            in_layout=False,
        )
    keys = {"cannot be reached": _CUT_OFF, f"more than {COVER:g} m from a waypoint": _UNCOVERED}
    patches = [Patch(color=f"#{bytes(colour).hex()}", label=label) for label, colour in keys.items()]
    figure.legend(handles=patches, loc="outside upper center", ncols=2, frameon=False)
    with atomic(path) as draft:
        figure.savefig(draft, dpi=100, metadata={"Software": DRAWN_BY})
