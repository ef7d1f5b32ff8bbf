"""A fifth architecture, outside the package. docs/architectures.md points here as the example."""

import torch
from torch import nn
from torch.nn import functional

from vlnse.ensemble.spec import Ragged
from vlnse.models.policy import ANGLE_WIDTH, Policy, PolicyConfig, Step, bias_of, weighted_sum, with_angles


class BagOfWords(Policy):
    arch = "bag-of-words"
    Config = PolicyConfig

    def __init__(self, config):
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.view = nn.Linear(config.feature_width + ANGLE_WIDTH, config.hidden)
        self.mix = nn.Linear(2 * config.hidden, config.hidden)

    @property
    def ragged(self):
        return dict.fromkeys(["words", "is_word"], Ragged(axis=1, length="tokens"))

    def encode(self, text):
        words = functional.embedding(text.slots, self.tokens(text.tokens))
        return {"words": words, "is_word": text.mask.clone()}, {"state": words[:, 0].tanh()}

    def step(self, memory, state, seen):
        word_scores = (memory["words"] * state["state"][:, None]).mean(2) + bias_of(memory["is_word"])
        heard = weighted_sum(word_scores, memory["words"])
        following = self.mix(torch.cat([heard, state["state"]], 1)).tanh()
        views = functional.embedding(seen.slots, self.view(with_angles(seen.features, seen.angles)))
        scores = (views * following[:, None]).mean(2) + bias_of(seen.mask)
        return Step(scores, {"state": following}, word_scores, following)
