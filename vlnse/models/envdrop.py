"""EnvDrop's follower (Tan et al. 2019): LSTMs with attention over the panorama and the words."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from vlnse.ensemble.spec import Ragged
from vlnse.models.checkpoint_keys import NEVER_RUN, CheckpointKeys, Shapes
from vlnse.models.policy import (
    ANGLE_REPEATS,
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

_RECIPE = {"reward": "plain", "environmental_dropout": True}


class EnvDropConfig(PolicyConfig):
    hidden: int = Field(512, gt=0, multiple_of=2)
    embedding: PositiveInt = 256
    pose_width: PositiveInt = 64
    # What the first state is made from: the maximum over the words, or the LSTM's final outputs.
    subout: Literal["max", "tanh"] = "max"
    dropout: float = Field(0.5, ge=0, lt=1)
    max_moves: PositiveInt = 35


def _sizes(shapes: Shapes) -> dict[str, int]:
    (vocab_size, embedding), (view_width, hidden) = shapes.of("tokens"), shapes.of("view_query")
    pose_width, angle_width = shapes.of("pose")
    return {
        "vocab_size": vocab_size,
        "embedding": embedding,
        "hidden": hidden,
        "pose_width": pose_width,
        "feature_width": view_width - angle_width,
    }


_KEYS = CheckpointKeys(
    marker=r"^decoder/candidate_att_layer\.",
    names={
        "tokens.": "encoder/embedding.",
        "reader.": "encoder/lstm.",
        "first_state.": "encoder/encoder2decoder.",
        "pose.": "decoder/embedding.0.",
        "view_query.": "decoder/feat_att_layer.linear_in.",
        "input_gates.weight": "decoder/lstm.weight_ih",
        "input_gates.bias": "decoder/lstm.bias_ih",
        "state_gates.weight": "decoder/lstm.weight_hh",
        "state_gates.bias": "decoder/lstm.bias_hh",
        "word_query.": "decoder/attention_layer.linear_in.",
        "next_state.": "decoder/attention_layer.linear_out.",
        "candidate_query.": "decoder/candidate_att_layer.linear_in.",
    },
    sizes=_sizes,
    unused=rf"{NEVER_RUN}|(feat|candidate)_att_layer\.linear_out\.",
    features={2048: "imagenet"},
    angle_width=lambda shapes: shapes.of("pose")[1],
)


class EnvDrop(Policy):
    arch = "envdrop"
    Config = EnvDropConfig
    text_kind = "words"
    needs_panorama = True
    checkpoint = _KEYS
    presets = {
        "paper": {
            **_RECIPE,
            "optimizer": "rmsprop",
            "learning_rate": 1e-4,
            "weight_decay": 0.0,
            "batch": 64,
            "iterations": 80_000,
            "imitation_weight": 0.2,
            "feature_dropout": 0.3,
        },
        "small": {**_RECIPE, "model": {"hidden": 256, "embedding": 128, "dropout": 0.3, "max_moves": 15}},
        "tiny": {
            **_RECIPE,
            "iterations": 180,
            "learning_rate": 1e-2,
            "model": {"embedding": 32, "pose_width": 16},
        },
    }
    config: EnvDropConfig

    def __init__(self, config: EnvDropConfig):
        super().__init__(config)
        hidden, view_width = config.hidden, config.feature_width + ANGLE_WIDTH
        self.tokens = nn.Embedding(config.vocab_size, config.embedding)
        self.reader = nn.LSTM(config.embedding, hidden // 2, batch_first=True, bidirectional=True)
        self.first_state = nn.Linear(hidden, hidden)
        self.pose = nn.Linear(ANGLE_WIDTH, config.pose_width)
        self.view_query = nn.Linear(hidden, view_width, bias=False)
        self.input_gates = nn.Linear(config.pose_width + view_width, 4 * hidden)
        self.state_gates = nn.Linear(hidden, 4 * hidden)
        self.word_query = nn.Linear(hidden, hidden, bias=False)
        self.next_state = nn.Linear(2 * hidden, hidden, bias=False)
        self.candidate_query = nn.Linear(hidden, view_width, bias=False)
        self.dropout = nn.Dropout(config.dropout)

    @property
    def ragged(self) -> dict[str, Ragged]:
        return dict.fromkeys(["words", "is_word"], Ragged(axis=1, length="tokens"))

    def clipped_together(self) -> list[list[nn.Parameter]]:
        encoder = [self.tokens, self.reader, self.first_state]
        decoder = [layer for layer in self.children() if layer not in encoder]
        return [list(nn.ModuleList(part).parameters()) for part in (encoder, decoder)]

    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        embedded = functional.embedding(text.slots, self.dropout(self.tokens(text.tokens)))
        packed = pack_padded_sequence(
            embedded, text.mask.sum(1).cpu(), batch_first=True, enforce_sorted=False
        )
        # Under any autocast cuDNN's LSTM takes fp16, whose gradients would need loss scaling.
        with torch.autocast(embedded.device.type, enabled=False):
            outputs, (final, cells) = self.reader(packed)
        words, _ = pad_packed_sequence(outputs, batch_first=True)
        if self.config.subout == "max":
            summary = (words + bias_of(text.mask).unsqueeze(2)).amax(1)
        else:
            summary = torch.cat([final[1], final[0]], 1)
        state = {"state": self.first_state(summary).tanh(), "cell": torch.cat([cells[1], cells[0]], 1)}
        return {"words": self.dropout(words), "is_word": text.mask.clone()}, state

    def step(self, memory: Tensors, state: Tensors, seen: ObservationBatch[Tensor]) -> Step:
        views = seen.panorama, seen.panorama_angles
        view_scores = self._match(self.view_query(self.dropout(state["state"])), *views)
        looked = with_angles(*(weighted_sum(view_scores, part) for part in views))
        pose = self.dropout(self.pose(seen.pose.repeat(1, ANGLE_REPEATS)).tanh())

        gates = self.input_gates(torch.cat([pose, looked], 1)) + self.state_gates(state["state"])
        admit, keep, proposal, emit = gates.split(self.config.hidden, 1)
        cell = keep.sigmoid() * state["cell"] + admit.sigmoid() * proposal.tanh()
        output = emit.sigmoid() * cell.tanh()

        dropped = self.dropout(output)
        word_scores = _dot(memory["words"], self.word_query(dropped)) + bias_of(memory["is_word"])
        following = self.next_state(
            torch.cat([weighted_sum(word_scores, memory["words"]), dropped], 1)
        ).tanh()

        candidates = (functional.embedding(seen.slots, part) for part in (seen.features, seen.angles))
        scores = self._match(self.candidate_query(self.dropout(following)), *candidates) + bias_of(seen.mask)
        return Step(scores, {"state": following, "cell": cell}, word_scores, output)

    def _match(self, query: Tensor, features: Tensor, angles: Tensor) -> Tensor:
        """The query's dot product with each [features, repeated angle] row, without building those rows."""
        for_features, for_angles = query.split([self.config.feature_width, ANGLE_WIDTH], 1)
        return _dot(features, for_features) + _dot(angles, for_angles.reshape(-1, ANGLE_REPEATS, 4).sum(1))


def _dot(rows: Tensor, query: Tensor) -> Tensor:
    """(B, W, H) and (B, H) to (B, W)."""
    return (query.unsqueeze(1) @ rows.transpose(1, 2)).squeeze(1)
