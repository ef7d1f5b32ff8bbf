"""Four full-size members through gRPC, beside the plain baseline and any peers, in one run."""

import asyncio
import json
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import torch
import typer

import vlnse_client
from benchmarks import workload
from benchmarks.members import make_member
from benchmarks.plain import PlainEpisodes
from benchmarks.servers import RunningServer, serving
from vlnse.bundle.recording import Script
from vlnse.ensemble.remote import to_client
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.member import Member
from vlnse_export.bundling import export_members

Row = dict[str, Any]  # engine, batch, episodes_per_s, start_ms_p50, step_ms_p50
CLIENTS = 16
PASSES = 3  # over the episodes, with many clients, so that the fleet's ramps weigh little


def main(
    ensemble: Annotated[Path | None, typer.Option(help="By default, four seeded full-size members.")] = None,
    bundle: Annotated[Path | None, typer.Option(help="That ensemble's bundle, if already exported.")] = None,
    workload_file: Annotated[Path | None, typer.Option("--workload", help="See workload.from_file.")] = None,
    episodes: int = 48,
    seed: int = 0,
    peer: Annotated[
        list[str] | None, typer.Option(help="A command that prints rows like ours, as JSON.")
    ] = None,
    plain: bool = True,
) -> None:
    """Ours is timed before and after the others, and ratios use the mean: a machine's speed drifts."""
    if ensemble:
        members = load_members(read_ensemble_file(ensemble).members)
    else:
        sizes: Row = {"text_layers": 9, "step_layers": 4, "vocab_size": 30522}
        members = [make_member(hidden=768, width=2048, seed=number, **sizes) for number in range(4)]
    if workload_file:
        scripts = workload.from_file(workload_file, episodes, seed)
    else:
        scripts = workload.generated(episodes, members[0].features.width, seed)

    with tempfile.TemporaryDirectory() as scratch:
        if bundle is None:
            export_members(members, "sum", bundle := Path(scratch) / "bundle", {})
        began = time.perf_counter()
        with serving(bundle) as server:
            show({"ready_s": time.perf_counter() - began, "idle_mb": server.memory_mb()})
            ours = time_server(server, scripts)
            others = [[show(time_plain(members, scripts, batch)) for batch in (1, 8)]] if plain else []
            for command in peer or []:
                lines = subprocess.run(
                    shlex.split(command), stdout=subprocess.PIPE, text=True, check=True
                ).stdout
                others.append([show(json.loads(line)) for line in lines.splitlines() if line.startswith("{")])
            if others:
                ours += time_server(server, scripts)
            show({"peak_mb": server.memory_mb("VmHWM"), **asyncio.run(episode_memory(server, scripts))})

    rate = median(row["episodes_per_s"] for row in ours if row["batch"] == CLIENTS)
    step = median(row["step_ms_p50"] for row in ours if row["batch"] == 1)
    for rows in others:
        best, alone = max(row["episodes_per_s"] for row in rows), min(row["step_ms_p50"] for row in rows)
        show(
            {
                "against": rows[0]["engine"],
                "times_the_throughput": rate / best,
                "times_lower_latency": alone / step,
            }
        )


def show(row: Row) -> Row:
    print(
        json.dumps(
            {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
        ),
        flush=True,
    )
    return row


def timed_row(engine: str, batch: int, rate: float, starts: list[float], steps: list[float]) -> Row:
    return {
        "engine": engine,
        "batch": batch,
        "episodes_per_s": rate,
        "start_ms_p50": 1e3 * median(starts),
        "step_ms_p50": 1e3 * median(steps),
    }


def time_server(server: RunningServer, scripts: list[Script]) -> list[Row]:
    return [
        show(asyncio.run(time_clients(server.address, scripts, 1))),
        show(asyncio.run(time_clients(server.address, scripts * PASSES, CLIENTS))),
    ]


async def time_clients(address: str, scripts: Sequence[Script], clients: int) -> Row:
    waiting, starts, steps, batches = iter(scripts), [], [], []

    async def robot(client: vlnse_client.AsyncClient) -> None:
        for script in waiting:
            began = time.perf_counter()
            async with client.episode(script.instruction, truncate=True) as episode:
                starts.append(time.perf_counter() - began)
                for seen in script.observations:
                    began = time.perf_counter()
                    batches.append((await episode.step(to_client(seen, panorama=False))).batch_size)
                    steps.append(time.perf_counter() - began)

    async with vlnse_client.AsyncClient(address) as client:
        began = time.perf_counter()
        await asyncio.gather(*(robot(client) for _ in range(clients)))
        rate = len(scripts) / (time.perf_counter() - began)
    return timed_row("vlnse", clients, rate, starts, steps) | {
        "mean_step_batch": len(batches) / sum(1 / b for b in batches)
    }


async def episode_memory(server: RunningServer, scripts: Sequence[Script]) -> Row:
    """The first pass fills whatever the allocator had kept, so the second shows the real cost."""
    resident = []
    async with vlnse_client.AsyncClient(server.address) as client, AsyncExitStack() as held:
        for _ in range(2):
            for script in scripts:
                episode = await held.enter_async_context(client.episode(script.instruction, truncate=True))
                await episode.step(to_client(script.observations[0], panorama=False))
            resident.append(server.memory_mb())
    return {"mb_an_open_episode": (resident[1] - resident[0]) / len(scripts)}


@torch.inference_mode()
def time_plain(members: Sequence[Member], scripts: Sequence[Script], batch: int) -> Row:
    starts, steps = [], []
    for first in range(0, len(scripts), batch):
        group = scripts[first : first + batch]
        began = time.perf_counter()
        running = [
            PlainEpisodes(m.policy, [m.tokenizer.encode(s.instruction, m.spec.max_tokens).ids for s in group])
            for m in members
        ]
        starts.append(time.perf_counter() - began)
        for now in range(max(len(script.observations) for script in group)):
            seen = [script.observations[min(now, len(script.observations) - 1)] for script in group]
            began = time.perf_counter()
            for episodes in running:
                episodes.step(seen)
            steps.append(time.perf_counter() - began)
    return timed_row("plain", batch, len(scripts) / (sum(starts) + sum(steps)), starts, steps)


if __name__ == "__main__":
    typer.run(main)
