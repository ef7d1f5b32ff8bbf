"""Runs a load test on one or more processes, and sums up what they saw."""

from __future__ import annotations

import asyncio
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, replace
from typing import Any, Callable

import numpy as np

from vlnse_client import AsyncClient
from vlnse_client.load.traffic import LoadSettings, Samples, Traffic
from vlnse_client.tuning import tune_for_messages

Report = dict[str, Any]

_all_ready: Callable[[], object] = object  # in a worker process, the wait at a barrier


def measure(settings: LoadSettings, processes: int = 1) -> Report:
    processes = min(processes, settings.concurrency or processes)
    if processes == 1:
        return _report(settings, [_drive(settings)])
    shares = [
        replace(
            settings,
            concurrency=settings.concurrency and len(range(index, settings.concurrency, processes)),
            rate=settings.rate and settings.rate / processes,
            seed=settings.seed * processes + index,
        )
        for index in range(processes)
    ]
    spawn = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
    with ProcessPoolExecutor(processes, spawn, _join, (spawn.Barrier(processes),)) as pool:
        return _report(settings, list(pool.map(_drive, shares)))


def sweep(
    settings: LoadSettings, processes: int, limit_ms: float, on_trial: Callable[[Report], None]
) -> Report:
    """Double the rate until a trial fails, then bisect to within 10%. The report is the best trial's."""
    rate, low, high = settings.rate or 1.0, 0.0, float("inf")
    trials: list[Report] = []
    while len(trials) < 16 and high > 1.1 * low and rate * settings.duration >= 1:
        trial = measure(replace(settings, rate=rate), processes)
        # Steps go first, so an overloaded server shows in the starts, or in refusals.
        worst = [trial[call]["p99"] for call in ("start_ms", "step_ms") if trial[call]]
        trial["within_limit"] = not trial["errors"] and all(each <= limit_ms for each in worst)
        on_trial(trial)
        trials.append(trial)
        low, high = (rate, high) if trial["within_limit"] else (low, rate)
        rate = min(2 * rate, (low + high) / 2)
    passed = [trial for trial in trials if trial["within_limit"] and trial["step_ms"]]
    best = max(passed, key=lambda trial: trial["rate"], default=None)
    return {
        **(best or trials[-1]),
        "limit_ms": limit_ms,
        "best_rate": best and best["rate"],
        "trials": trials,
    }


def _join(barrier: Any) -> None:
    global _all_ready
    _all_ready = barrier.wait
    tune_for_messages()


def _drive(settings: LoadSettings) -> Samples:
    async def drive() -> Samples:
        async with AsyncClient(settings.address, model=settings.model, timeout=settings.timeout) as client:
            return await Traffic(settings, client, await client.describe()).run()

    _all_ready()
    return asyncio.run(drive())


def _report(settings: LoadSettings, shares: list[Samples]) -> Report:
    counts: Counter[str] = sum((share.counts for share in shares), Counter())
    return {
        **asdict(settings),
        "processes": len(shares),
        "offered_per_s": counts["offered"] / settings.duration,
        "episodes_per_s": counts["episodes"] / settings.duration,
        "steps_per_s": counts["steps"] / settings.duration,
        "start_ms": _percentiles([each for share in shares for each in share.starts]),
        "step_ms": _percentiles([each for share in shares for each in share.steps]),
        "refusal_ms": _percentiles([each for share in shares for each in share.refusals]),
        "errors": dict(sum((share.errors for share in shares), Counter[str]())),
        "error_messages": {cause: text for share in shares for cause, text in share.messages.items()},
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    return {"count": len(seconds), **{f"p{p}": 1e3 * float(np.percentile(seconds, p)) for p in (50, 95, 99)}}
