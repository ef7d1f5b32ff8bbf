"""What the Recurrent VLN-BERT architectures (Hong et al. 2021) share: all but the layers of a step."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlnse.ensemble.spec import Ragged
from vlnse.models.blocks import Attention, BertConfig, Context, Grid, TextEncoder, attention_bias, layer_norm
from vlnse.models.policy import ANGLE_WIDTH, Policy, Step, Tensors, weighted_sum, with_angles
from vlnse.world.observation import ObservationBatch, Packing, TextBatch


class RecurrentBert(Policy):
    stackable = True
    config: BertConfig

    def __init__(self, config: BertConfig, text_layers: int, view_dropout: float):
        super().__init__(config)
        hidden = config.hidden
        self.text = TextEncoder(config, text_layers)
        self.pooler = nn.Linear(hidden, hidden)
        self.pose, self.pose_norm = nn.Linear(hidden + ANGLE_WIDTH, hidden), layer_norm(config)
        self.view, self.view_norm = nn.Linear(config.feature_width + ANGLE_WIDTH, hidden), layer_norm(config)
        self.view_dropout = nn.Dropout(view_dropout)
        self.match_norm = layer_norm(config)
        self.next_state, self.next_state_norm = nn.Linear(2 * hidden, hidden), layer_norm(config)

    @property
    @abstractmethod
    def word_readers(self) -> list[Attention]:
        """The attentions that look at the words, one for each layer of a step."""

    @abstractmethod
    def first_state(self, encoded: Tensor) -> tuple[Tensor, Tensors]:
        """From the encoder's output (B, L, H): the words to remember, and the state."""

    @abstractmethod
    def attend(
        self, rows: Tensor, grid: Grid, words: list[Context], state: Tensors
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the layers on [state rows, view rows].

        Gives the state rows (B, H), their scores for the views (B, C + 1) and for the words (B, L).
        """

    @property
    def ragged(self) -> dict[str, Ragged]:
        cached = [f"{kind}.{layer}" for layer in range(len(self.word_readers)) for kind in ("keys", "values")]
        return dict.fromkeys(["words", "is_word"], Ragged(axis=1, length="tokens")) | dict.fromkeys(
            cached, Ragged(axis=2, length="tokens")
        )

    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        words, state = self.first_state(self.text(text))
        # [CLS] becomes the state. It keeps its place, masked, so that word scores line up with tokens.
        is_word = text.mask & (torch.arange(text.mask.shape[1], device=text.mask.device) > 0)
        return {"words": words, "is_word": is_word}, state

    def project(self, memory: Tensors, packing: Packing[Tensor]) -> Tensors:
        rows = functional.embedding(packing.cells, memory["words"].reshape(-1, self.config.hidden))
        grid = Grid.of(packing, self.config.heads)
        memory = dict(memory)
        for layer, reader in enumerate(self.word_readers):
            memory[f"keys.{layer}"], memory[f"values.{layer}"] = reader.keys_values(rows, grid)
        return memory

    def step(self, memory: Tensors, state: Tensors, seen: ObservationBatch[Tensor]) -> Step:
        posed = self.pose_norm(self.pose(with_angles(state["state"], seen.pose)).tanh())
        views = self.view_dropout(self.view_norm(self.view(with_angles(seen.features, seen.angles))))
        grid = Grid.of(_with_state_rows(seen.packing), self.config.heads)
        row, scores, word_scores = self.attend(torch.cat([posed, views]), grid, self.words(memory), state)

        heard = weighted_sum(word_scores, memory["words"])
        looked = weighted_sum(scores, functional.embedding(seen.slots, views))
        joined = torch.cat([self.pooler(row).tanh(), self.match_norm(heard * looked)], 1)
        following = self.next_state_norm(self.next_state(joined))
        return Step(scores, {"state": following}, word_scores, following)

    def words(self, memory: Tensors) -> list[Context]:
        bias = attention_bias(memory["is_word"])
        layers = range(len(self.word_readers))
        return [Context(memory[f"keys.{layer}"], memory[f"values.{layer}"], bias) for layer in layers]

    def initialise(self) -> None:
        """BERT's initialisation, scaled for narrower models so that their signals are as strong."""
        spread = 0.02 * (768 / self.config.hidden) ** 0.5
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=spread)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)


def state_scores(scores: Tensor) -> Tensor:
    """(B, heads, rows, W) to the state row's (B, W), averaged over heads."""
    return scores[:, :, 0].mean(1)


def _with_state_rows(views: Packing[Tensor]) -> Packing[Tensor]:
    """Put B state rows before the packed views, and in the first column of their grid."""
    count, width = views.slots.shape
    episode = torch.arange(count, device=views.slots.device)
    return Packing(
        torch.cat([episode.unsqueeze(1), views.slots + count], 1),
        torch.cat([views.mask[:, :1], views.mask], 1),  # the first view is never padding
        torch.cat(
            [episode * (width + 1), views.cells + torch.div(views.cells, width, rounding_mode="floor") + 1]
        ),
    )
