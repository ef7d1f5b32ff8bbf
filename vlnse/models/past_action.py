"""Past-action-aware VLN-BERT (Qin et al. 2021): PREVALENT that also attends to all its earlier states."""

import torch
from torch import Tensor

from vlnse.ensemble.spec import Ragged
from vlnse.models.bert_policy import state_scores
from vlnse.models.blocks import Attention, Context, attention_bias
from vlnse.models.policy import Step, Tensors
from vlnse.models.prevalent import Prevalent
from vlnse.world.observation import ObservationBatch


class PastAction(Prevalent):
    """The history holds each layer's keys and values, newest first, so that padding stays at its end."""

    arch = "past-action"

    @property
    def ragged(self) -> dict[str, Ragged]:
        cached = [name for layer in range(len(self.layers)) for name in _names(layer)]
        return (
            super().ragged
            | {"is_past": Ragged(axis=1, length="steps")}
            | dict.fromkeys(cached, Ragged(axis=2, length="steps"))
        )

    def first_state(self, encoded: Tensor) -> tuple[Tensor, Tensors]:
        words, state = super().first_state(encoded)
        count, heads = encoded.shape[0], self.config.heads
        empty = (count, heads, 0, self.config.hidden // heads)
        state["is_past"] = encoded.new_zeros((count, 0), dtype=torch.bool)
        for layer in range(len(self.layers)):
            state |= {name: state["state"].new_zeros(empty) for name in _names(layer)}
        return words, state

    def history(self, state: Tensors) -> list[Context | None]:
        bias = attention_bias(state["is_past"])
        return [
            Context(state[keys], state[values], bias) for keys, values in map(_names, range(len(self.layers)))
        ]

    def step(self, memory: Tensors, state: Tensors, seen: ObservationBatch[Tensor]) -> Step:
        step = super().step(memory, state, seen)
        step.state["is_past"] = torch.cat([seen.mask[:, :1], state["is_past"]], 1)  # that column is all True
        for index, layer in enumerate(self.layers):
            assert isinstance(layer.attention, Attention)
            newest = layer.attention.keys_values(step.state["state"], None)
            for name, row in zip(_names(index), newest, strict=True):
                step.state[name] = torch.cat([row, state[name]], 2)
        return step

    def history_word_scores(self, memory: Tensors, state: Tensors) -> Tensor:
        """(B, L) for the newest history row. Only the attention loss needs these."""
        return state_scores(self.word_readers[-1].scores(state["state"], None, self.words(memory)[-1]))


def _names(layer: int) -> tuple[str, str]:
    return f"past_keys.{layer}", f"past_values.{layer}"
