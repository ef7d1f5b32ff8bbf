"""The learning rate, and when periods end. Iterations count from 1."""

import math

from vlnse.training.config import RunConfig


def period_length(config: RunConfig) -> int:
    return math.ceil(config.iterations / config.periods)


def period_of(config: RunConfig, iteration: int) -> int:
    return (iteration - 1) // period_length(config) + 1


def ends_period(config: RunConfig, iteration: int) -> bool:
    return iteration % period_length(config) == 0 or iteration == config.iterations


def learning_rate(config: RunConfig, iteration: int) -> float:
    length = period_length(config)
    in_period = (iteration - 1) % length
    if config.snapshots == "best":
        share = 1 - (1 - config.final_rate) * (iteration - 1) / config.iterations
    else:
        share = (math.cos(math.pi * in_period / length) + 1) / 2
    age = in_period + 1 if config.snapshots == "restart" else iteration  # of the weights
    return config.learning_rate * share * min(1, age / max(1, config.warmup))
