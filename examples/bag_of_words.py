"""A whole architecture of your own. docs/architectures.md explains each part.

    PYTHONPATH=examples VLNSE_ARCHITECTURES=bag_of_words:BagOfWords vlnse train --arch bag-of-words ...

Shapes: B episodes, L tokens, N packed rows, C candidates, D features, H hidden width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlnse.ensemble.spec import Ragged
from vlnse.models.policy import (
    ANGLE_WIDTH,
    Policy,
    PolicyConfig,
    Step,
    Tensors,
    bias_of,
    weighted_sum,
    with_angles,
)
from vlnse.world.observation import ObservationBatch, TextBatch


class BagOfWords(Policy):
    arch = "bag-of-words"
    Config = PolicyConfig

    def __init__(self, config: PolicyConfig):
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.view = nn.Linear(config.feature_width + ANGLE_WIDTH, config.hidden)
        self.mix = nn.Linear(2 * config.hidden, config.hidden)

    @property
    def ragged(self) -> dict[str, Ragged]:
        return dict.fromkeys(["words", "is_word"], Ragged(axis=1, length="tokens"))

    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        words = functional.embedding(text.slots, self.tokens(text.tokens))  # (N, H) to (B, L, H)
        return {"words": words, "is_word": text.mask.clone()}, {"state": words[:, 0].tanh()}

    def step(self, memory: Tensors, state: Tensors, seen: ObservationBatch[Tensor]) -> Step:
        word_scores = (memory["words"] * state["state"][:, None]).mean(2) + bias_of(memory["is_word"])
        heard = weighted_sum(word_scores, memory["words"])  # (B, H)
        following = self.mix(torch.cat([heard, state["state"]], 1)).tanh()
        rows = self.view(with_angles(seen.features, seen.angles))  # (N, H)
        views = functional.embedding(seen.slots, rows)  # (B, C + 1, H)
        scores = (views * following[:, None]).mean(2) + bias_of(seen.mask)
        return Step(scores, {"state": following}, word_scores, following)
