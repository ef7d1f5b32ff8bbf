"""One process's share of the load: synthetic episodes, and how long each call took."""

from __future__ import annotations

import asyncio
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from vlnse_client import AsyncClient, Candidate, Description, Observation, VlnseError
from vlnse_client.observation import VIEWS

PHRASES = (
    "walk past the sofa",
    "turn left at the stairs",
    "go through the door on your right",
    "cross the kitchen",
    "follow the hall to its end",
    "wait next to the table",
)


@dataclass(frozen=True)
class Plan:
    address: str
    concurrency: int | None = None  # robots that each start an episode when their last one ends
    rate: float | None = None  # or episodes a second, as Poisson arrivals
    duration: float = 10.0  # seconds, like the next two
    warmup: float = 1.0
    think: float = 0.0  # between a decision and the next observation
    steps: int = 7
    candidates: int = 4
    words: int = 26
    wait: bool = False
    timeout: float = 30.0
    seed: int = 0


@dataclass
class Samples:
    """Latencies, in seconds, are of calls that end after the warm-up. Counts stop at the end."""

    starts: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    refusals: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # offered, steps and episodes
    errors: Counter[str] = field(default_factory=Counter)  # by cause, over the whole run
    messages: dict[str, str] = field(default_factory=dict)  # one for each cause


class Traffic:
    def __init__(self, plan: Plan, client: AsyncClient, served: Description) -> None:
        self.plan, self.client = plan, client
        self.random = random.Random(plan.seed)
        self.samples = Samples()
        self.observations = [synthetic_observation(served, plan.candidates, seed) for seed in range(16)]
        self.opens = time.monotonic() + plan.warmup
        self.closes = self.opens + plan.duration

    async def run(self) -> Samples:
        if self.plan.rate is None:
            await asyncio.gather(*(self._robot() for _ in range(self.plan.concurrency or 0)))
            return self.samples
        running: set[asyncio.Task[bool]] = set()
        due = time.monotonic()
        while (due := due + self.random.expovariate(self.plan.rate)) < self.closes:
            await asyncio.sleep(due - time.monotonic())
            task = asyncio.create_task(self._episode(due))
            running.add(task)
            task.add_done_callback(running.discard)
        await asyncio.gather(*running)
        return self.samples

    async def _robot(self) -> None:
        while (now := time.monotonic()) < self.closes:
            if not await self._episode(now):
                await asyncio.sleep(0.1)  # a refused robot that retried at once would only measure refusals

    async def _episode(self, due: float) -> bool:
        """Latency runs from when a call was due, so a tester that falls behind cannot hide a delay."""
        plan, samples = self.plan, self.samples
        self._count("offered", due)
        try:
            async with self.client.episode(
                self._instruction(), truncate=True, wait=plan.wait, timeout=plan.timeout
            ) as episode:
                now = self._timed(samples.starts, due)
                for _ in range(plan.steps):
                    due = now + plan.think
                    if due >= self.closes:
                        return True
                    if plan.think:
                        await asyncio.sleep(plan.think)
                    await episode.step(self.random.choice(self.observations))
                    now = self._timed(samples.steps, due)
                    self._count("steps", now)
                self._count("episodes", now)
        except VlnseError as error:
            if error.cause == "server_full":
                self._timed(samples.refusals, due)
            samples.errors[error.cause] += 1
            samples.messages[error.cause] = str(error)
            return False
        return True

    def _timed(self, latencies: list[float], due: float) -> float:
        now = time.monotonic()
        if now >= self.opens:
            latencies.append(now - due)
        return now

    def _count(self, event: str, when: float) -> None:
        if self.opens <= when < self.closes:
            self.samples.counts[event] += 1

    def _instruction(self) -> str:
        phrases = self.random.choices(PHRASES, k=self.plan.words)
        return " ".join(", ".join(phrases).split()[: self.plan.words]).rstrip(",") + "."


def synthetic_observation(served: Description, candidates: int, seed: int) -> Observation:
    draw = np.random.default_rng(seed)
    views = draw.random((VIEWS, served.feature_width), np.float32)
    towards = [
        Candidate(f"c{index}", draw.uniform(-math.pi, math.pi), 0.0, views[index % VIEWS])
        for index in range(candidates)
    ]
    return Observation(draw.uniform(0, 2 * math.pi), 0.0, towards, views if served.needs_panorama else None)
