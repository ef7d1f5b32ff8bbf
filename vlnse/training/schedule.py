"""The learning rate, and when periods end. Iterations count from 1."""

import math

from vlnse.training.config import TrainConfig


def period_length(config: TrainConfig) -> int:
    return math.ceil(config.iterations / config.periods)


def period_of(config: TrainConfig, iteration: int) -> int:
    return (iteration - 1) // period_length(config) + 1


def ends_period(config: TrainConfig, iteration: int) -> bool:
    return iteration % period_length(config) == 0 or iteration == config.iterations


def learning_rate(config: TrainConfig, iteration: int) -> float:
    length = period_length(config)
    in_period = (iteration - 1) % length
    if config.snapshots == "best":
        share = decayed(iteration, config.iterations, config.final_rate)
    else:
        share = (math.cos(math.pi * in_period / length) + 1) / 2
    age = in_period + 1 if config.snapshots == "restart" else iteration  # of the weights
    return config.learning_rate * share * warmed(age, config.warmup)


def decayed(iteration: int, iterations: int, final_rate: float) -> float:
    """The share of the rate that is left, on a straight line to `final_rate`."""
    return 1 - (1 - final_rate) * (iteration - 1) / iterations


def warmed(age: int, warmup: int) -> float:
    return min(1, age / max(1, warmup))
