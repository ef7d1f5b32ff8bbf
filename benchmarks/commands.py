"""Each command as a user runs it, on generated houses: at R2R's size, and at ten times that."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

from typer import Option

from benchmarks.painting import saved, scenery
from benchmarks.rows import show
from benchmarks.servers import serving
from vlnse.demo.houses import write_world
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.members.snapshot import save_snapshot, snapshots_of
from vlnse.world.feature_identity import FeatureIdentity

UNSEEN_HOUSES = 78  # 2,340 episodes; R2R's val_unseen has 2,349
CANDIDATES = 4
PROGRAMS = ("vlnse", "vlnse-export", "vlnse-server", "vlnse-client")
# A child starts with its parent's peak memory on record, so a small process has to stand in between.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def main(
    scales: Annotated[
        list[int] | None, Option("--scale", help="Times R2R's size. By default 1 and 10.")
    ] = None,
    encoder: Annotated[str, Option(help="For `vlnse features`.")] = "microsoft/resnet-18",
) -> None:
    """Seconds and peak memory of every command, start-up included, with `tiny` members."""
    for program in PROGRAMS:
        timed(f"{program} --help", 1, program, "--help")
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, VLNSE_CACHE=scratch):
        world = write_world(Path(scratch) / "training")
        train = "vlnse", "train", "--data", world.data, "--features", world.features, "--arch", "prevalent"
        for scale in (1, 10):  # in iterations, of which `tiny` has 360
            out = Path(scratch) / f"run-{scale}"
            timed("train", scale, *train, "--preset", "tiny", "--iterations", 36 * scale, "--out", out)
        members = for_any_houses(out, Path(scratch) / "members")
        for scale in scales or [1, 10]:
            time_evaluation(Path(scratch) / f"houses-{scale}", members, scale)
            time_features(Path(scratch) / f"pictures-{scale}", encoder, scale)


def for_any_houses(run: Path, folder: Path) -> Path:
    """The last snapshots, without their record of the features: other worlds reuse the houses' names."""
    for path in snapshots_of(run)[-CANDIDATES:]:
        member = load_member(MemberEntry(path=str(path)))
        save_snapshot(
            folder / path.name, replace(member, features=FeatureIdentity(width=member.features.width))
        )
    return folder


def time_evaluation(folder: Path, members: Path, scale: int) -> None:
    world = write_world(folder, houses=1, unseen=UNSEEN_HOUSES * scale)
    data = "--data", world.data, "--split", "val_unseen"
    inputs, best, bundle = (*data, "--features", world.features), folder / "best.json", folder / "best.bundle"
    for label in ("data check, converting features", "data check again"):
        timed(label, scale, "vlnse", "data", "check", world.data, "--features", world.features)
    timed("search", scale, "vlnse", "search", members, *inputs, "--size", 2, "--min-size", 2, "--out", best)
    timed("export", scale, "vlnse-export", "--ensemble", best)
    timed(
        "eval --ensemble", scale, "vlnse", "eval", "--ensemble", best, *inputs, "--out", folder / "walks.json"
    )
    timed("eval --bundle", scale, "vlnse", "eval", "--bundle", bundle, *inputs)
    with serving(bundle) as server:
        timed("eval --server", scale, "vlnse", "eval", "--server", server.address, *inputs)
        timed("describe", scale, "vlnse-client", "describe", server.address)
    timed("score", scale, "vlnse", "score", folder / "walks.json", *data)
    timed("report", scale, "vlnse", "report", "--ensemble", best, *inputs, "--line-points", 1)


def time_features(folder: Path, encoder: str, scale: int) -> None:
    (scan := folder / "scan").mkdir(parents=True)
    photo = saved(scenery(2048, 1024), "JPEG")
    for number in range(3 * scale):
        (scan / f"viewpoint{number}.jpg").write_bytes(photo)
    timed(
        "features",
        scale,
        "vlnse",
        "features",
        folder,
        "--encoder",
        encoder,
        "--out",
        folder.with_suffix(".h5"),
    )


def timed(label: str, scale: int, program: str, *arguments: object) -> None:
    command = [sys.executable, "-S", "-c", _MEASURE, Path(sys.executable).with_name(program), *arguments]
    began = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    show(
        {
            "command": label,
            "scale": scale,
            "seconds": time.perf_counter() - began,
            "peak_mb": int(result.stdout) // 1024,
        }
    )
