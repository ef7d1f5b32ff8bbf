"""What a step costs outside the model. A GPU can serve no more steps than one core can prepare."""

import time
from typing import Any

import numpy as np

from benchmarks.members import make_member
from vlnse.base.machine import reuse_freed_memory
from vlnse.base.terminal import print_json
from vlnse.bundle.scripts import random_walk
from vlnse.runtimes.choice import torch_ensemble

WIDTHS = {"prevalent": 2048, "hamt": 768, "duet": 768}  # of their published features
STEPS, CANDIDATES = 7, 4


def microseconds(arch: str, batch: int, rounds: int) -> float:
    ensemble, random = torch_ensemble([make_member(arch, width=WIDTHS[arch])]), np.random.default_rng(0)
    walks = [random_walk(random, WIDTHS[arch], [CANDIDATES] * STEPS, True) for _ in range(batch)]
    firsts = ensemble.start([ensemble.tokenize("go on . " * 10, True)] * batch)
    backend: Any = ensemble.runtimes[0].backend
    answers: list[Any] = []

    def walk() -> float:
        states, began = firsts, time.process_time()
        for seen in zip(*walks, strict=True):
            outcomes = ensemble.step(states, seen)
            for outcome in outcomes:
                outcome.decide(STEPS)
            states = [each.state for each in outcomes]
        return time.process_time() - began

    def remember(*given: Any) -> Any:
        answers.append(compute(*given))
        return answers[-1]

    # The model runs once. After that, its answers are only handed back.
    compute, backend.step = backend.step, remember
    walk()
    stored = iter(answers * rounds)
    backend.step = lambda *_: next(stored)
    return 1e6 * min(walk() for _ in range(rounds)) / (batch * STEPS)


def main(batch: int = 128, rounds: int = 5) -> None:
    """Microseconds for one episode's step with one member: its map, packing, state, vote and decision."""
    reuse_freed_memory()
    print_json({arch: round(microseconds(arch, batch, rounds), 1) for arch in WIDTHS})
