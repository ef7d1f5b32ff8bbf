"""A planner's speaker, as one more verified graph."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vlnse.base.arrays import Ints
from vlnse.base.errors import InputError
from vlnse.bundle.planning import SPEAKER, SPEAKER_CHECK, SPEAKER_TOKENIZER, open_speaker
from vlnse.bundle.self_check import TOLERANCE, worst_errors
from vlnse.planning.speaker import Paths
from vlnse.speaker.model import SpeakerNetwork
from vlnse.speaker.speaker import Speaker
from vlnse.world.observation import VIEWS
from vlnse_export.tracing import trace


class _Scoring(nn.Module):
    def __init__(self, network: SpeakerNetwork):
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor, *paths: Tensor) -> Tensor:
        return self.network.log_probabilities(tokens, Paths(*paths))


def export_speaker(speaker: Speaker, bundle: Path) -> float:
    """Returns its largest difference from torch, on other shapes than it was traced with."""
    tokens, paths = _made_up(speaker, 5, [3, 2])
    inputs = {name: torch.from_numpy(each) for name, each in {"tokens": tokens, **paths._asdict()}.items()}
    axes = {name: {0: "routes", 1: "viewpoints"} for name in Paths._fields}
    axes |= {"tokens": {0: "tokens"}, "log_probabilities": {0: "routes", 1: "later_tokens"}}
    trace(_Scoring(speaker.network), inputs, ["log_probabilities"], axes, bundle / SPEAKER)
    (bundle / SPEAKER_TOKENIZER).write_text(speaker.tokenizer.definition, encoding="utf-8")

    exact, exported = speaker.for_planning(), open_speaker(bundle)
    cases = [_made_up(speaker, 9, [2, 1, 4]), _made_up(speaker, 2, [1]), _made_up(speaker, 40, [7, 9, 1, 9])]
    error = max(float(worst_errors([exported.run(*case)], [exact.run(*case)]).max()) for case in cases)
    if error > TOLERANCE:
        raise InputError(
            f"The exported speaker differs from torch by {error:.2g}, and {TOLERANCE:g} is the most allowed. "
            "No bundle was written."
        )
    tokens, paths = cases[0]
    np.savez(
        bundle / SPEAKER_CHECK, tokens=tokens, log_probabilities=exact.run(tokens, paths), **paths._asdict()
    )
    return error


def _made_up(speaker: Speaker, tokens: int, lengths: list[int]) -> tuple[Ints, Paths[np.ndarray]]:
    random, features = np.random.default_rng(tokens), speaker.features
    width, size = features.width, features.scale.typical if features.scale else 1.0
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    rows = [((width,), size), ((4,), 1.0), ((VIEWS, width), size), ((VIEWS, 4), 1.0)]
    taken, turns, panoramas, angles = (
        scale * random.random(mask.shape + row, np.float32) for row, scale in rows
    )
    return random.integers(speaker.tokenizer.size, size=tokens), Paths(taken, turns, panoramas, angles, mask)
