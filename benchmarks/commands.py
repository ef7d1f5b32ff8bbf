"""Each command as a user runs it, on generated houses: at R2R's size, and at ten times that."""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any
from unittest.mock import patch

from typer import Option

import vlnse
from benchmarks import workload
from benchmarks.painting import write_panoramas
from benchmarks.rows import show
from benchmarks.servers import serving
from vlnse.bundle.manifest import read_manifest
from vlnse.demo.houses import World, write_world
from vlnse.evaluation.remote import to_client
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.members.snapshot import save_snapshot, snapshots_of
from vlnse.world.feature_identity import FeatureIdentity
from vlnse_client import Client

UNSEEN_HOUSES = 78  # 2,340 episodes; R2R's val_unseen has 2,349
CANDIDATES = 4
ARCHS = ("prevalent", "hamt", "duet", "duet-reverie")
PROGRAMS = ("vlnse", "vlnse-export", "vlnse-server", "vlnse-client")
# A child starts with its parent's peak memory on record, so a small process has to stand in between.
_MEASURE = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)
# Briefly trained members may give `vlnse calibrate` nothing to learn. It says so only after all its work.
_NOTHING_TO_CALIBRATE = re.compile("no better than chance|nothing tells failure from success")


def main(
    scales: Annotated[
        list[int] | None, Option("--scale", help="Times R2R's size. By default 1 and 10.")
    ] = None,
    archs: Annotated[list[str] | None, Option("--arch", help="By default all of ARCHS.")] = None,
    encoder: Annotated[str, Option(help="For `vlnse features`.")] = "microsoft/resnet-18",
    iterations: Annotated[int, Option(help="Of training.")] = 120,
) -> None:
    """Seconds and peak memory of every command, start-up included, with `tiny` members."""
    for program in PROGRAMS:
        timed(f"{program} --help", 1, program, "--help")
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, VLNSE_CACHE=scratch):
        world = write_world(Path(scratch) / "training")
        train = "vlnse", "train", "--data", world.data, "--features", world.features, "--preset", "tiny"
        members = {}
        for arch in archs or ARCHS:
            out = Path(scratch) / arch
            timed(
                f"{arch}: train",
                1,
                *train,
                *objects_for(arch, world),
                "--arch",
                arch,
                "--iterations",
                iterations,
                "--out",
                out,
            )
            members[arch] = for_any_houses(out, out.with_suffix(".members"))
        for scale in scales or [1, 10]:
            world = write_world(Path(scratch) / f"houses-{scale}", houses=1, unseen=UNSEEN_HOUSES * scale)
            for label in ("data check, converting features", "data check again"):
                timed(label, scale, "vlnse", "data", "check", world.data, "--features", world.features)
            for arch, folder in members.items():
                time_evaluation(arch, world, folder, scale)
            time_features(Path(scratch) / f"pictures-{scale}", encoder, scale)


def objects_for(arch: str, world: World) -> list[object]:
    return ["--objects", world.objects] if arch == "duet-reverie" else []


def for_any_houses(run: Path, folder: Path) -> Path:
    """The last snapshots, without their record of the features: other worlds reuse the houses' names."""
    for path in snapshots_of(run)[-CANDIDATES:]:
        member = load_member(MemberEntry(path=str(path)))
        objects = member.features.objects and FeatureIdentity(width=member.features.objects.width)
        features = FeatureIdentity(width=member.features.width, objects=objects)
        save_snapshot(folder / path.name, replace(member, features=features))
    return folder


def time_evaluation(arch: str, world: World, members: Path, scale: int) -> None:
    def time_it(label: str, *command: Any) -> None:
        timed(f"{arch}: {label}", scale, *command)

    split, best = ("--data", world.data, "--split", "val_unseen"), world.data.parent / f"{arch}.json"
    inputs = *split, "--features", world.features, *objects_for(arch, world)
    bundle, walks = best.with_suffix(".bundle"), f"{best}.walks"
    time_it("search", "vlnse", "search", members, *inputs, "--size", 2, "--min-size", 2, "--out", best)
    time_it("calibrate", "vlnse", "calibrate", "--ensemble", best, *inputs)
    time_it("export", "vlnse-export", "--ensemble", best)
    time_it("eval --ensemble", "vlnse", "eval", "--ensemble", best, *inputs, "--out", walks)
    if arch != "duet-reverie":
        time_it("eval --plan", "vlnse", "eval", "--bundle", bundle, *inputs, "--plan")
    time_it("eval --bundle", "vlnse", "eval", "--bundle", bundle, *inputs)
    with serving(bundle) as server:
        time_it("eval --server", "vlnse", "eval", "--server", server.address, *inputs)
        time_it("describe", "vlnse-client", "describe", server.address)
        with Client(server.address) as client, vlnse.load(bundle) as local:
            steps = {"Client": step_ms(client, bundle), "vlnse.load": step_ms(local, bundle)}
    show({"command": f"{arch}: episode.step", "scale": scale, "step_ms_p50": steps})
    time_it("score", "vlnse", "score", walks, *split)
    time_it("report", "vlnse", "report", "--ensemble", best, *inputs, "--line-points", 1)


def step_ms(navigator: Any, bundle: Path) -> float:
    """The median, for one episode at a time."""
    seconds, served = [], navigator.describe()
    for script in workload.generated(30, read_manifest(bundle).spec, 0):
        with navigator.episode(script.instruction, allow_unfamiliar=True, truncate=True) as episode:
            for seen in [to_client(each, served) for each in script.observations]:
                began = time.perf_counter()
                episode.step(seen)
                seconds.append(time.perf_counter() - began)
    return 1e3 * median(seconds)


def time_features(folder: Path, encoder: str, scale: int) -> None:
    write_panoramas(folder, 3 * scale)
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
    refusal = _NOTHING_TO_CALIBRATE.search(result.stderr)
    if result.returncode and not refusal:
        raise RuntimeError(result.stderr)
    show(
        {
            "command": label,
            "scale": scale,
            "seconds": time.perf_counter() - began,
            "peak_mb": int(result.stdout) // 1024,
        }
        | ({"refused": refusal[0]} if refusal else {})
    )
