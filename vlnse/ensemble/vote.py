"""How members' scores become one decision."""

from typing import Literal

import numpy as np

from vlnse.base.arrays import Floats

Vote = Literal["sum", "mean-probability"]


def softmax(scores: Floats) -> Floats:
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    probabilities: Floats = weights / weights.sum(-1, keepdims=True)
    return probabilities


def vote(member_scores: Floats, rule: Vote) -> Floats:
    """(M, ..., C + 1) to (..., C + 1), whose argmax is the move. Padding must be -inf."""
    scores: Floats = member_scores.sum(0) if rule == "sum" else softmax(member_scores).mean(0)
    return scores


def probabilities(votes: Floats, members: int, rule: Vote) -> Floats:
    """From `vote`. A sum of M scores is M times as sure of itself as its members are, so take their mean."""
    return softmax(votes / np.float32(members)) if rule == "sum" else votes
