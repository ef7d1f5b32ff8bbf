"""The probability that an episode will end in success, from the signs that its steps have shown so far."""

from typing import Any

import numpy as np
from pydantic import Field, FiniteFloat

from vlnse.base.arrays import Doubles, Floats
from vlnse.base.files import Record
from vlnse.ensemble.action_space import ActionSpace, best_option
from vlnse.ensemble.vote import softmax

# What a step shows. They need no ids of places, so a robot's steps show the same as a simulator's.
SIGNS = (
    "the vote's log-probability for its choice",
    "the members' mean probability for that choice",
    "the share of members whose choice it is",
    "the entropy of the vote",
    "the probability of STOP",
    "whether the choice turns back the way the agent came",
    "how far through the instruction the members' attention is",
    "the logarithm of the number of choices",
    "the members' mean score for the best move",
    "their mean score for STOP",
    "how sharply the choice turns, in radians",
)
INPUTS = 4 * len(SIGNS) + 3
_BEHIND = np.radians(150)


class Calibration(Record):
    """Two logistic regressions on `summary`. Each has its constant last."""

    walking: list[FiniteFloat] = Field(min_length=INPUTS + 1, max_length=INPUTS + 1)
    stopping: list[FiniteFloat] = Field(min_length=INPUTS + 1, max_length=INPUTS + 1)

    def confidence(self, inputs: Doubles, stops: Any) -> Any:
        """Of (..., INPUTS), and whether the vote's best option there is STOP."""
        weights = np.where(np.asarray(stops)[..., None], self.stopping, self.walking)
        return logistic((inputs * weights[..., :-1]).sum(-1) + weights[..., -1])


def cut_short(confidence: float | None) -> float | None:
    """Of a walk that is ended while its vote is to go on. `confidence` counted on the moves still to come."""
    return None if confidence is None else 0.0


def logistic(values: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(values / 2)  # which cannot overflow


def signs_of(space: ActionSpace, chances: Floats, member_scores: Floats, attention: Floats) -> list[float]:
    """From the vote's probabilities (O + 1,), the members' scores (M, O + 1), and the words' weights."""
    choice, logs = int(best_option(chances)), np.log(np.maximum(chances, 1e-9))
    turn, scores = 0.0, member_scores.mean(0)
    if choice < len(space.options) and space.steps > 1:
        first, seen = space.path_to(choice)[0], space.seen
        turn = np.arccos(np.cos(seen.headings[seen.ids.index(first)])) if first in seen.ids else np.pi
    return [
        float(logs[choice]),
        float(softmax(member_scores)[:, choice].mean()),
        float((best_option(member_scores) == choice).mean()),
        float(-chances @ logs),
        float(chances[-1]),
        float(turn > _BEHIND),
        float(attention @ np.linspace(0, 1, len(attention))),
        float(np.log(len(scores))),
        float(scores[: max(1, len(scores) - 1)].max()),
        float(scores[-1]),
        float(turn),
    ]


def summary(signs: Doubles, words: int) -> Doubles:
    """(steps, SIGNS) to (INPUTS,): this step's signs, and the earlier steps' last, mean and sum."""
    earlier, steps = signs[:-1] if len(signs) > 1 else 0 * signs, np.log(len(signs))
    total = earlier.sum(0)
    lengths = [steps, np.log(words), (steps - np.log(words) + 1.5) ** 2]  # about 4.5 words go to a step
    return np.concatenate(
        [signs[-1], earlier[-1], earlier.mean(0), np.sign(total) * np.log1p(abs(total)), lengths]
    )
