"""How large a GPU's batches should be, measured on that GPU with the members that it will run."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from vlnse.bundle.scripts import random_walk
from vlnse.ensemble import buckets
from vlnse.ensemble.engine import Ensemble, EpisodeState
from vlnse.ensemble.instruction import Instruction
from vlnse.world.observation import Observation

MOST_EPISODES = 512  # in a batch. By then the host's work for each episode is all that counts
_WORTHWHILE = 1.1  # times the rate, that a batch of twice the size must reach
_USUAL_TOKENS, _LONG_TOKENS, _CANDIDATES = 32, 2 * buckets.TOKENS, 5
# Of a batch's KV cache: in the buffers of steps and starts, which may have grown, and in the activations.
_COPIES = 8
_SHARE = 0.5  # of the GPU's free memory, for those


class BatchSizes(NamedTuple):
    steps: int
    tokens: int  # of the instructions that start together


def measure_batches(
    ensemble: Ensemble,
    least: BatchSizes,
    free_bytes: float | None,
    clock: Callable[[], float] = time.perf_counter,
) -> BatchSizes:
    """Each size doubles for as long as that pays, and fits. With `free_bytes` unknown, neither grows."""
    usual = _instruction(ensemble, _USUAL_TOKENS)
    [longest] = ensemble.start([_instruction(ensemble, ensemble.spec.max_tokens)])
    most = min(MOST_EPISODES, _SHARE * (free_bytes or 0) / (_COPIES * ensemble.footprint(longest).memory))
    state, seen = _walk(ensemble, usual)[-1 if ensemble.spec.max_moves < 4 else 3]

    def largest(size: int, work: Callable[[int], object]) -> int:
        def rate(count: int) -> float:
            work(count)  # which may record a CUDA graph
            times = [clock()]
            for _ in range(3):
                work(count)
                times.append(clock())
            return count / min(after - before for before, after in pairwise(times))

        reached = rate(size) if 2 * size <= most else 0
        while 2 * size <= most and (larger := rate(2 * size)) >= _WORTHWHILE * reached:
            size, reached = 2 * size, larger
        return size

    steps = largest(least.steps, lambda count: ensemble.step([state] * count, [seen] * count))
    fewest = buckets.episodes(least.tokens // _USUAL_TOKENS)
    starts = largest(fewest, lambda count: ensemble.start([usual] * count))
    return BatchSizes(steps, least.tokens if starts == fewest else starts * _USUAL_TOKENS)


def warm_up(ensemble: Ensemble, sizes: BatchSizes) -> None:
    """Runs each common shape of batch, so that no robot waits while its CUDA graph is recorded."""
    short, medium, long = (
        _instruction(ensemble, each) for each in (_USUAL_TOKENS // 2, buckets.TOKENS, _LONG_TOKENS)
    )
    for count in sorted({*map(buckets.episodes, range(1, 1 + sizes.tokens // short.length))}, reverse=True):
        # Padded text has room for half of its batch's slots, or for all of them.
        for first, others in ((short, short), (medium, medium), (long, short), (long, long)):
            if count * others.length <= 2 * sizes.tokens:
                ensemble.start([first, *[others] * (count - 1)])
    for instruction in (long, short):
        by_map = {
            buckets.bucket(s.space.after(seen).nodes, buckets.STEPS): (s, seen)
            for s, seen in _walk(ensemble, instruction)
        }
        for count in sorted({*map(buckets.episodes, range(1, 1 + sizes.steps))}, reverse=True):
            for state, seen in reversed(by_map.values()):  # the largest first, so that buffers grow once
                ensemble.step([state] * count, [seen] * count)


def _instruction(ensemble: Ensemble, tokens: int) -> Instruction:
    return ensemble.tokenize(". " * max(1, tokens - 2), truncate=True)


def _walk(ensemble: Ensemble, instruction: Instruction) -> list[tuple[EpisodeState, Observation]]:
    """Each step of an episode of the usual kind, with the state before it."""
    spec, [state], steps = ensemble.spec, ensemble.start([instruction]), []
    counts = [_CANDIDATES] * min(spec.max_moves, buckets.STEPS - 2)
    for seen in random_walk(
        np.random.default_rng(0), spec.features.width, counts, spec.needs_panorama, spec.parts
    ):
        steps.append((state, seen))
        state = ensemble.step([state], [seen])[0].state
    return steps
