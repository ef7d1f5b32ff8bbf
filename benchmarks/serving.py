"""Four full-size members through gRPC, beside the plain baseline and any peers, in one run."""

import asyncio
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

import torch
from typer import Option

import vlnse_client
from benchmarks import workload
from benchmarks.limits import gmac_an_episode, limits, measure_machine
from benchmarks.load_curve import draw_curves, measure_curve
from benchmarks.members import make_full_size
from benchmarks.plain import PlainEpisodes
from benchmarks.rows import Row, show, time_peer
from benchmarks.servers import RunningServer, serving
from vlnse.base.files import parse, write_json
from vlnse.base.precisions import Precision
from vlnse.bundle.manifest import read_manifest
from vlnse.bundle.self_check import Script
from vlnse.evaluation.remote import to_client
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import ensemble_spec, load_members
from vlnse.members.member import Member
from vlnse.members.snapshot import SUFFIX, save_snapshot
from vlnse.world.features import open_features
from vlnse_export.bundling import Options, export_members

CLIENTS = {"cpu": 32, "cuda": 128}
PASSES = {
    "cpu": 3,
    "cuda": 100,
}  # over the episodes, with many clients, so that the fleet's ramps weigh little
FORMS = {"cpu": ["fp32", "int8"], "cuda": ["torch-fp32", "torch-fp16", "fp32", "fp16"]}


def main(
    ensemble: Annotated[Path | None, Option(help="By default, four seeded full-size members.")] = None,
    arch: Annotated[str, Option(help="Of those seeded members.")] = "prevalent",
    device: Literal["cpu", "cuda"] = "cpu",
    forms: Annotated[
        list[str] | None,
        Option("--form", help="A bundle's precision, or torch-fp32 or torch-fp16. Repeatable."),
    ] = None,
    keep: Annotated[Path | None, Option(help="Keep the bundles here, and use those that are there.")] = None,
    workload_file: Annotated[Path | None, Option("--workload", help="See workload.from_file.")] = None,
    routes: Annotated[
        tuple[Path, Path, Path] | None, Option(help="ROUTES DATA FEATURES: see workload.along_routes.")
    ] = None,
    episodes: int = 48,
    passes: Annotated[int | None, Option(help="Over the episodes, with many clients.")] = None,
    clients: Annotated[int | None, Option(help="Those many: 32 on a CPU, and 128 on a GPU.")] = None,
    seed: int = 0,
    peer: Annotated[list[str] | None, Option(help="A command that prints rows like ours, as JSON.")] = None,
    plain: bool = True,
    plot: Annotated[Path | None, Option(help="Also measure latency against load, and draw it here.")] = None,
    load_seconds: Annotated[float, Option(help="For each point of that plot.")] = 20,
) -> None:
    """Four full-size members. Ours is timed before and after the others, since a machine's speed drifts."""
    if ensemble:
        members = load_members(read_ensemble_file(ensemble).members)
    else:
        members = [make_full_size(arch, seed=number, vocab_size=30522) for number in range(4)]
    if workload_file:
        scripts = workload.from_file(workload_file, episodes, seed)
    else:
        scripts = workload.generated(episodes, ensemble_spec(members, "sum"), seed)
    if routes:
        features = open_features(routes[2], width=members[0].features.width)
        scripts = workload.along_routes(scripts, *routes[:2], features)
    passes, clients = passes or PASSES[device], clients or CLIENTS[device]

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = keep or Path(scratch)
        servers = {
            form: stack.enter_context(serve(members, form, device, folder)) for form in forms or FORMS[device]
        }
        machines = [measure_machine()]
        ours = {form: time_server(form, server, scripts, passes, clients) for form, server in servers.items()}
        machines.append(measure_machine())
        others = [list(map(show, time_peer(command, device))) for command in peer or []]
        if plain and {member.policy.arch for member in members} <= {"prevalent", "past-action"}:
            others.append([show(time_plain(members, scripts, batch, device)) for batch in (1, 8)])
        if others:
            machines.append(measure_machine())
            for form, server in servers.items():
                ours[form] += time_server(form, server, scripts, passes, clients)
            machines.append(measure_machine())

        gmac, curves = gmac_an_episode(members, scripts), {}
        for form, server in servers.items():
            rate = median(row["episodes_per_s"] for row in ours[form] if row["batch"] > 1)
            step = median(row["step_ms_p50"] for row in ours[form] if row["batch"] == 1)
            show({"form": form, "episodes_per_s": rate, "step_ms_p50": step})
            for rows in others:
                best, alone = (
                    max(row["episodes_per_s"] for row in rows),
                    min(row["step_ms_p50"] for row in rows),
                )
                ratios = {"times_the_throughput": rate / best, "times_lower_latency": alone / step}
                show({"form": form, "against": rows[0]["engine"], **ratios})
            if device == "cpu" and (folder / form).is_dir():
                limit = limits(machines, gmac, folder / form)
                shares = {
                    "share_of_rate": rate / limit["episodes_per_s"],
                    "share_of_step": limit["step_ms"] / step,
                }
                show({"form": form, "against": "the machine", **limit, **shares})
            if plot:
                curves[form] = [
                    show({"form": form} | row) for row in measure_curve(server.address, rate, load_seconds)
                ]
            show(
                {
                    "form": form,
                    "peak_mb": server.memory_mb("VmHWM"),
                    **asyncio.run(episode_memory(server, scripts)),
                }
            )
    if plot:
        draw_curves(curves, plot)


@contextmanager
def serve(members: Sequence[Member], form: str, device: str, folder: Path) -> Iterator[RunningServer]:
    """Agreement is not required, since seeded members' decisions are near ties. The scheme is the same."""
    precision: Precision = parse(Precision, form.removeprefix("torch-"), "--form")  # type: ignore[arg-type]
    source, flags = folder / form, ["--device", device]
    if form != precision:
        source, flags = folder / "members.json", [*flags, "--precision", precision, "--min-agreement", "0"]
        names = [f"{place}{SUFFIX}" for place in range(len(members))]
        for name, member in zip(names, members, strict=True):
            save_snapshot(folder / name, member)
        write_json(source, {"members": names})
    elif not source.exists():
        export_members(members, "sum", source, {}, Options(precision, min_agreement=0))
    if precision == "int8":
        provenance = read_manifest(source).provenance
        show(
            {"form": form}
            | {key: provenance.get(key) for key in ("largest_error", "agreement", "shares_in_fp32")}
        )
    began = time.perf_counter()
    with serving(source, *flags) as server:
        show({"form": form, "ready_s": time.perf_counter() - began, "idle_mb": server.memory_mb()})
        yield server


def timed_row(engine: str, batch: int, rate: float, starts: list[float], steps: list[float]) -> Row:
    return {
        "engine": engine,
        "batch": batch,
        "episodes_per_s": rate,
        "start_ms_p50": 1e3 * median(starts),
        "step_ms_p50": 1e3 * median(steps),
    }


def time_server(
    form: str, server: RunningServer, scripts: list[Script], passes: int, clients: int
) -> list[Row]:
    loads = [(scripts, 1), (scripts * passes, clients)]
    return [show({"form": form} | asyncio.run(time_clients(server.address, *load))) for load in loads]


async def time_clients(address: str, scripts: Sequence[Script], clients: int) -> Row:
    waiting, starts, steps, batches = iter(scripts), list[float](), list[float](), list[int]()

    async def robot(client: vlnse_client.AsyncClient) -> None:
        for script in waiting:
            began = time.perf_counter()
            async with client.episode(script.instruction, truncate=True) as episode:
                starts.append(time.perf_counter() - began)
                for seen in script.observations:
                    began = time.perf_counter()
                    batches.append((await episode.step(to_client(seen, served))).batch_size)
                    steps.append(time.perf_counter() - began)

    async with vlnse_client.AsyncClient(address) as client:
        served, began = await client.describe(), time.perf_counter()
        await asyncio.gather(*(robot(client) for _ in range(clients)))
        rate = len(scripts) / (time.perf_counter() - began)
    return timed_row("vlnse", clients, rate, starts, steps) | {
        "mean_step_batch": len(batches) / sum(1 / b for b in batches)
    }


async def episode_memory(server: RunningServer, scripts: Sequence[Script]) -> Row:
    """What the server charges after a first step. Its resident memory would hide that among freed memory."""
    async with vlnse_client.AsyncClient(server.address) as client, AsyncExitStack() as held:
        served = await client.describe()
        for script in scripts:
            episode = await held.enter_async_context(client.episode(script.instruction, truncate=True))
            await episode.step(to_client(script.observations[0], served))
        return {"mb_an_open_episode": server.metrics()["vlnse_episode_memory_bytes"] / 2**20 / len(scripts)}


@torch.inference_mode()
def time_plain(members: Sequence[Member], scripts: Sequence[Script], batch: int, device: str) -> Row:
    starts, steps = [], []
    policies = [
        (deepcopy(m.policy).to(device) if device != "cpu" else m.policy, m.tokenizer) for m in members
    ]
    for first in range(0, len(scripts), batch):
        group = scripts[first : first + batch]
        began = time.perf_counter()
        running = [
            PlainEpisodes(policy, [words.encode(s.instruction, policy.config.max_tokens).ids for s in group])
            for policy, words in policies
        ]
        starts.append(time.perf_counter() - began)
        for now in range(max(len(script.observations) for script in group)):
            seen = [script.observations[min(now, len(script.observations) - 1)] for script in group]
            began = time.perf_counter()
            for episodes in running:
                episodes.step(seen).scores.cpu()
            steps.append(time.perf_counter() - began)
    return timed_row("plain", batch, len(scripts) / (sum(starts) + sum(steps)), starts, steps)
