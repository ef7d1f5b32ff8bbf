"""What the Recurrent VLN-BERT architectures (Hong et al. 2021) share: all but the layers of a step."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlnse.models.bert_policy import BertPolicy
from vlnse.models.blocks import BertConfig, Context, Grid, TextEncoder, layer_norm
from vlnse.models.checkpoint_keys import NEVER_RUN, CheckpointKeys, Shapes, text_sizes
from vlnse.models.policy import ANGLE_WIDTH, Step, Tensors, weighted_sum, with_angles
from vlnse.world.observation import ObservationBatch, Packing, TextBatch


def recurrent_keys(marker: str, root: str, names: dict[str, str], unused: str = NEVER_RUN) -> CheckpointKeys:
    """`root` is where they keep the layers that make the next state."""

    def sizes(shapes: Shapes) -> dict[str, Any]:
        steps = {"step_layers": shapes.count("readers.#.query")} if shapes.has("readers.0.query") else {}
        return text_sizes(shapes) | steps | {"feature_width": shapes.of("view")[1] - angle_width(shapes)}

    def angle_width(shapes: Shapes) -> int:
        return shapes.of("pose")[1] - shapes.of("pose")[0]

    recurrence = {
        "pose.": "vln_bert/action_state_project.0.",
        "pose_norm.": "vln_bert/action_LayerNorm.",
        "match_norm.": f"{root}vis_lang_LayerNorm.",
        "next_state.": f"{root}state_proj.",
        "next_state_norm.": f"{root}state_LayerNorm.",
    }
    return CheckpointKeys(
        marker=marker,
        names=names | recurrence,
        sizes=sizes,
        unused=unused,
        features={2048: "places365"},
        angle_width=angle_width,
    )


class RecurrentBert(BertPolicy):
    stackable = True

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

    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        words, state = self.first_state(self.text(text))
        # [CLS] becomes the state. It keeps its place, masked, so that word scores line up with tokens.
        is_word = text.mask & (torch.arange(text.mask.shape[1], device=text.mask.device) > 0)
        return {"words": words, "is_word": is_word}, state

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
