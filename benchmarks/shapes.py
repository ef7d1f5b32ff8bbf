"""Full-size members behind the server, varying one thing at a time from one PREVALENT and a usual episode."""

import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Annotated

import numpy as np
from typer import Option

from benchmarks.members import make_full_size
from benchmarks.rows import Row, show
from benchmarks.servers import RunningServer, load, serving
from vlnse.base.precisions import Precision
from vlnse.bundle.manifest import SELF_CHECK, member_folder, read_manifest, write_manifest
from vlnse.bundle.self_check import Played, load_self_check, save_self_check
from vlnse_client import Client
from vlnse_client.load.traffic import synthetic_walk
from vlnse_export.bundling import Options, export_members

BUSY = 16  # clients


def main(
    precision: Precision = "fp32",
    seconds: Annotated[float, Option(help="Of load, for each row.")] = 5,
    archs: Annotated[list[str] | None, Option("--arch", help="By default, all four.")] = None,
) -> None:
    """Every architecture, 1 to 8 members, 1 to 256 clients, 7 to 160 tokens and 1 to 13 candidates."""
    with tempfile.TemporaryDirectory() as scratch:
        for arch in archs or ["prevalent", "past-action", "oscar", "envdrop"]:
            member, began = make_full_size(arch, max_tokens=160), time.perf_counter()
            export_members([member], "sum", bundle := Path(scratch) / arch, {}, Options(precision, 0))
            show({"arch": arch, "export_s": time.perf_counter() - began})
            for count in (1, 2, 3, 4, 8) if arch == "prevalent" else (1,):
                repeated, began = repeat_member(bundle, count), time.perf_counter()
                with serving(repeated) as server:
                    usual = {"arch": arch, "members": count}
                    show(usual | {"ready_s": time.perf_counter() - began} | time_shape(server, seconds))
                    if (arch, count) == ("prevalent", 1):
                        vary_requests(server, seconds, usual)


def vary_requests(server: RunningServer, seconds: float, usual: Row) -> None:
    for change in ({"words": 5}, {"words": 158}, {"candidates": 1}, {"candidates": 13}):
        show(usual | change | time_shape(server, seconds, **change))
    for clients in (4, 64, 256):
        show(usual | {"clients": clients} | time_busy(server, clients, seconds * (1 + clients / 100)))
    with Client(server.address) as client, client.episode("go on " * 13) as episode:
        seen = synthetic_walk(client.describe(), 4)[0]
        steps = [episode.step(seen).total_seconds for _ in range(100)]
    show(usual | {"client": "Client", "step_ms": 1e3 * median(steps)})  # `load` uses AsyncClient


def time_shape(server: RunningServer, seconds: float, words: int = 26, candidates: int = 4) -> Row:
    shape = "--words", words, "--candidates", candidates
    alone = load(server.address, "--concurrency", 1, "--duration", seconds / 3, "--warmup", 0.3, *shape)
    return {"start_ms": alone["start_ms"]["p50"], "step_ms": alone["step_ms"]["p50"]} | time_busy(
        server, BUSY, seconds, *shape
    )


def time_busy(server: RunningServer, clients: int, seconds: float, *flags: object) -> Row:
    timing = "--duration", seconds, "--warmup", seconds / 3, "--timeout", 120
    report = load(server.address, "--concurrency", clients, "--wait", *timing, *flags)
    return {
        "steps_per_s": report["steps_per_s"],
        "busy_step_p99_ms": report["step_ms"]["p99"],
        "errors": report["errors"],
        "peak_mb": server.memory_mb("VmHWM"),
    }


def repeat_member(bundle: Path, count: int) -> Path:
    """Each copy is loaded by itself, so it costs what another member would, without another export."""
    manifest, out = read_manifest(bundle), bundle.with_name(f"{bundle.name}-{count}")
    for index in range(count):
        shutil.copytree(member_folder(bundle, 0), member_folder(out, index), copy_function=os.link)
    script, scores = load_self_check(bundle / SELF_CHECK)
    save_self_check(
        out / SELF_CHECK,
        script,
        [Played(np.repeat(each.scores, count, 0), each.states * count) for each in scores],
    )
    spec = manifest.spec.model_copy(update={"members": manifest.spec.members * count})
    write_manifest(out, spec, manifest.provenance, manifest.precision)
    return out
