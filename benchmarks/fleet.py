"""How the server bears overload, a long run with abandoned streams, and reloads.

python -m benchmarks fleet overload BUNDLE    # a full-size one, so that 10x its capacity can be offered
python -m benchmarks fleet soak BUNDLE
python -m benchmarks fleet reload BUNDLE OTHER_BUNDLE
"""

import asyncio
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.servers import load, serving, wait_until
from vlnse.base.terminal import new_app, print_json
from vlnse_client import AsyncClient, Client
from vlnse_client.load.traffic import synthetic_walk

INSTRUCTION = "walk past the sofa and turn left at the stairs " * 3


def overload(bundle: Path, seconds: float = 30, memory_mb: int = 3500) -> dict[str, Any]:
    """Capacity is what 16 clients achieve. Full load is Poisson arrivals at that rate."""
    with serving(bundle, "--memory-mb", memory_mb) as server:
        saturated = load(server.address, "--concurrency", 16, "--duration", seconds / 2, "--warmup", 5)
        capacity = saturated["steps_per_s"] / saturated["steps"]
        runs = {"saturated": saturated}
        for name, factor in (("full_load", 1), ("tenfold", 10)):
            runs[name] = load(
                server.address, "--rate", factor * capacity, "--duration", seconds, "--warmup", 3
            )
        peak = server.memory_mb("VmHWM")
    shown = ("offered_per_s", "episodes_per_s", "start_ms", "step_ms", "refusal_ms", "errors")
    return {
        **{name: {key: report[key] for key in shown} for name, report in runs.items()},
        "step_p99_ratio": runs["tenfold"]["step_ms"]["p99"] / runs["full_load"]["step_ms"]["p99"],
        "peak_mb": peak,
        "limit_mb": memory_mb,
    }


def soak(bundle: Path, steps: int = 100_000) -> dict[str, Any]:
    """Half the episodes are abandoned: in mid-step, or by closing the connection under them."""
    rounds, robots, moves = 10, 32, 5

    async def robot(client: AsyncClient, index: int, seen: Any) -> None:
        episode = await client.episode(INSTRUCTION)
        for _ in range(moves):
            await episode.step(seen)
        if index % 4 == 0:
            cut_short = asyncio.ensure_future(episode.step(seen))
            await asyncio.sleep(0.001)
            cut_short.cancel()
        if index % 4 == 1:
            left_open.append(episode)
        else:
            await episode.close()

    async def run(address: str) -> list[float]:
        memory = []
        for _ in range(rounds):
            for _ in range(-(-steps // (rounds * robots * moves))):
                async with AsyncClient(address) as client:
                    seen = synthetic_walk(await client.describe(), candidates=4)[0]
                    await asyncio.gather(*(robot(client, index, seen) for index in range(robots)))
                left_open.clear()
            memory.append(server.memory_mb())
        return memory

    left_open: list[object] = []
    with serving(bundle) as server:
        memory = asyncio.run(run(server.address))
        wait_until(lambda: server.metrics()["vlnse_open_episodes"] == 0)
        metrics = server.metrics()
    return {
        "steps": metrics["vlnse_step_seconds_count"],
        "memory_mb": memory,
        "growth_mb": memory[-1] - memory[1],  # the first rounds fill the allocator's pools
        "open_episodes": metrics["vlnse_open_episodes"],
        "episode_memory_bytes": metrics["vlnse_episode_memory_bytes"],
    }


def reload(bundle: Path, other: Path, times: int = 3) -> dict[str, Any]:
    """Switch between two bundles while one robot steps."""
    with tempfile.TemporaryDirectory() as folder:
        link = Path(folder) / "live"
        link.symlink_to(bundle.resolve())
        began = time.monotonic()
        with serving(link) as server, Client(server.address) as client:
            ready_seconds, start_peak = time.monotonic() - began, server.memory_mb("VmHWM")
            memory, latencies = [server.memory_mb()], []
            for count in range(1, times + 1):
                seen = synthetic_walk(client.describe(), candidates=4)[0]
                with client.episode(INSTRUCTION) as episode:
                    link.unlink()
                    link.symlink_to((other if count % 2 else bundle).resolve())
                    server.process.send_signal(signal.SIGHUP)
                    while len(server.events("reload")) < count:
                        latencies.append(episode.step(seen).total_seconds)
                        time.sleep(0.1)
                wait_until(lambda: server.metrics()["vlnse_loaded_bundles"] == 1)
                memory.append(server.memory_mb())
            return {
                "results": [event["result"] for event in server.events("reload")],
                "ready_seconds": ready_seconds,
                "start_peak_mb": start_peak,
                "memory_mb": memory,
                "peak_mb": server.memory_mb("VmHWM"),
                "step_ms_during_reload": {"p50": 1e3 * np.median(latencies), "max": 1e3 * max(latencies)},
            }


app = new_app(__doc__)
app.callback(result_callback=print_json)(lambda: None)
for measurement in (overload, soak, reload):
    app.command()(measurement)
