"""Recurrent VLN-BERT as initialised from PREVALENT: a text encoder, and cross-attention layers for steps."""

from pydantic import PositiveInt
from torch import Tensor, nn

from vlnse.models.bert_policy import state_scores
from vlnse.models.blocks import Attention, BertConfig, Context, Grid, Layer
from vlnse.models.checkpoint_keys import BERT_ROOT, NEVER_RUN, cross_layer_names, text_names
from vlnse.models.policy import Tensors
from vlnse.models.recurrent_bert import RecurrentBert, recurrent_keys


class PrevalentConfig(BertConfig):
    text_layers: PositiveInt = 9
    step_layers: PositiveInt = 4


class Prevalent(RecurrentBert):
    arch = "prevalent"
    Config = PrevalentConfig
    checkpoint = recurrent_keys(
        marker=r"/vln_bert\.addlayer\.",
        root="vln_bert/",
        names={
            **text_names(BERT_ROOT, f"{BERT_ROOT}lalayer.#."),
            **cross_layer_names("", f"{BERT_ROOT}addlayer.#."),
            "view.": f"{BERT_ROOT}vision_encoder.visn_fc.",
            "view_norm.": f"{BERT_ROOT}vision_encoder.visn_layer_norm.",
        },
        unused=rf"{NEVER_RUN}|addlayer\.\d+\.lang_(self_att|inter|output)\.|/(img_projection|cand_LayerNorm)\.",
    )

    def __init__(self, config: PrevalentConfig):
        super().__init__(config, config.text_layers, view_dropout=config.dropout)
        self.readers = nn.ModuleList(Attention(config) for _ in range(config.step_layers))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.step_layers))

    @property
    def word_readers(self) -> list[Attention]:
        return list(self.readers)  # type: ignore[arg-type]

    def first_state(self, encoded: Tensor) -> tuple[Tensor, Tensors]:
        return encoded, {"state": self.pooler(encoded[:, 0]).tanh()}

    def attend(
        self, rows: Tensor, grid: Grid, words: list[Context], state: Tensors
    ) -> tuple[Tensor, Tensor, Tensor]:
        for reader, layer, context, past in zip(
            self.readers, self.layers, words, self.history(state), strict=True
        ):
            rows, word_scores = reader(rows, grid, context)
            rows, scores = layer(rows, grid, past, first_only=layer is self.layers[-1])
        return rows, state_scores(scores)[:, 1 : grid.slots.shape[2]], state_scores(word_scores)

    def history(self, state: Tensors) -> list[Context | None]:
        """For each layer, what its self-attention sees beside the step's own rows."""
        return [None] * len(self.layers)
