"""One process's share of the load: synthetic episodes, and how long each call took."""

from __future__ import annotations

import asyncio
import json
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from vlnse_client import AsyncClient, Candidate, Description, Observation, VlnseError
from vlnse_client.observation import OBJECTS, VIEWS, Object, Part

PHRASES = (
    "walk past the sofa",
    "turn left at the stairs",
    "go through the door on your right",
    "cross the kitchen",
    "follow the hall to its end",
    "wait next to the table",
)
RING = 16  # places that a synthetic walk goes round
SMALL_MAGNITUDE = 0.01  # of features, where the bundle records no scale: small values are never refused


@dataclass(frozen=True)
class LoadSettings:
    address: str
    model: str | None = None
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
    def __init__(self, settings: LoadSettings, client: AsyncClient, described: Description) -> None:
        self.settings, self.client = settings, client
        self.random = random.Random(settings.seed)
        self.samples = Samples()
        self.observations = synthetic_walk(described, settings.candidates)
        self.opens = time.monotonic() + settings.warmup
        self.closes = self.opens + settings.duration

    async def run(self) -> Samples:
        if self.settings.rate is None:
            await asyncio.gather(*(self._robot() for _ in range(self.settings.concurrency or 0)))
            return self.samples
        running: set[asyncio.Task[bool]] = set()
        due = time.monotonic()
        while (due := due + self.random.expovariate(self.settings.rate)) < self.closes:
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
        settings, samples = self.settings, self.samples
        self._count("offered", due)
        try:
            async with self.client.episode(
                self._instruction(),
                truncate=True,
                allow_unfamiliar=True,
                wait=settings.wait,
                timeout=settings.timeout,
            ) as episode:
                now = self._timed(samples.starts, due)
                for step in range(settings.steps):
                    due = now + settings.think
                    if due >= self.closes:
                        return True
                    if settings.think:
                        await asyncio.sleep(settings.think)
                    await episode.step(self.observations[step % len(self.observations)])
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
        phrases = self.random.choices(PHRASES, k=self.settings.words)
        return " ".join(", ".join(phrases).split()[: self.settings.words]).rstrip(",") + "."


def synthetic_walk(described: Description, candidates: int) -> list[Observation]:
    """Observations for any bundle, to be sent in order, round and round.

    Their places form a ring. From each, one candidate leads on, one back, and the rest to dead ends.
    """
    scale = json.loads(described.features_identity).get("scale")
    magnitude = scale["typical"] if scale else SMALL_MAGNITUDE
    count = max(3, min(RING, described.limits.max_map_nodes // max(candidates, 1) or RING))
    draw, turns = np.random.default_rng(0), np.linspace(0, math.tau, count, endpoint=False)
    ring = [
        (f"p{index}", count / 3 * np.array([math.sin(turn), math.cos(turn), 0]))
        for index, turn in enumerate(turns)
    ]
    parts = {}
    for name, spec in described.parts.items():
        ids = [str(row) for row in range(min(candidates, spec.max_rows or 0))]
        parts[name] = Part(draw.random((len(ids), *spec.shape) if spec.max_rows else spec.shape), ids)
    objects = None
    if described.object_width:
        features = draw.random((len(parts.pop(OBJECTS).ids), described.object_width)) * SMALL_MAGNITUDE
        objects = [Object(str(number), number % 6, 0.0, 80, 60, own) for number, own in enumerate(features)]
    walk = []
    for index, (name, here) in enumerate(ring):
        ends = [(f"{name}-{end}", here + draw.uniform(-2, 2, 3) * (1, 1, 0)) for end in range(candidates - 2)]
        # Uniform values up to the square root of 3 have a root mean square of 1.
        views = draw.random((VIEWS, described.feature_width), np.float32) * np.float32(
            magnitude * math.sqrt(3)
        )
        heading, towards = draw.uniform(0, math.tau), []
        for view, (other, there) in enumerate(
            [ring[(index + 1) % count], ring[index - 1], *ends][:candidates]
        ):
            turn = math.remainder(math.atan2(*(there - here)[:2]) - heading, math.tau)
            position = there.tolist() if described.keeps_map else None
            towards.append(Candidate(other, turn, 0.0, views[view % VIEWS], position=position))
        walk.append(
            Observation(
                heading,
                0.0,
                towards,
                views if described.needs_panorama else None,
                viewpoint=name if described.needs_viewpoint else None,
                position=here.tolist() if described.keeps_map else None,
                parts=parts or None,
                objects=objects,
                attempted="" if described.needs_depths else None,
            )
        )
    return walk
