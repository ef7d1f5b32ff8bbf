"""How the time of `vlnse site map` grows with the map's area."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.building import DEPTH, WIDTH, Building
from benchmarks.rows import show
from vlnse.site.mapping import map_site


def main(radius: float = 0.25) -> None:
    """Four simulated buildings side by side, and then forty: the graph alone, and the whole command."""
    with tempfile.TemporaryDirectory() as name:
        for across, down in ((2, 2), (5, 8)):
            folder = Path(name) / f"{across}x{down}"
            map_file = Building().write_map(folder.with_suffix(".yaml"), across, down)
            began = time.perf_counter()
            site = map_site(map_file, folder / "library", radius)[0]
            between = time.perf_counter()
            command = ["site", "map", map_file, "--out", folder / "command", "--robot-radius", radius]
            subprocess.run(
                [sys.executable, "-m", "vlnse", *map(str, command)], check=True, capture_output=True
            )
            show(
                {"square_metres": across * down * WIDTH * DEPTH, "waypoints": len(site.waypoints)}
                | {"graph_seconds": between - began, "command_seconds": time.perf_counter() - between}
            )
