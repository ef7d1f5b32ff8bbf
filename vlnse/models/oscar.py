"""Recurrent VLN-BERT as initialised from OSCAR: one stack both reads the text and takes the steps."""

from pydantic import Field, PositiveInt
from torch import Tensor

from vlnse.models.bert_policy import state_scores
from vlnse.models.blocks import Attention, BertConfig, Context, Grid
from vlnse.models.checkpoint_keys import BERT_ROOT, text_names
from vlnse.models.policy import Tensors
from vlnse.models.recurrent_bert import RecurrentBert, recurrent_keys


class OscarConfig(BertConfig):
    text_layers: PositiveInt = 12
    dropout: float = Field(0.3, ge=0, lt=1)


class Oscar(RecurrentBert):
    arch = "oscar"
    Config = OscarConfig
    checkpoint = recurrent_keys(
        marker=r"/vln_bert\.bert\.encoder\.",
        root=BERT_ROOT,
        names={
            **text_names(f"{BERT_ROOT}bert.", f"{BERT_ROOT}bert.encoder.layer.#."),
            "view.": "vln_bert/img_projection.",
            "view_norm.": "vln_bert/cand_LayerNorm.",
        },
    )
    presets = {name: {"model": {"text_layers": 2}} for name in ("quick", "tiny")}

    def __init__(self, config: OscarConfig):
        super().__init__(config, config.text_layers, view_dropout=0.0)

    @property
    def word_readers(self) -> list[Attention]:
        return [layer.attention for layer in self.text.layers]  # type: ignore[misc]

    def first_state(self, encoded: Tensor) -> tuple[Tensor, Tensors]:
        encoded = self.text.dropout(encoded)
        return encoded, {"state": encoded[:, 0]}

    def attend(
        self, rows: Tensor, grid: Grid, words: list[Context], state: Tensors
    ) -> tuple[Tensor, Tensor, Tensor]:
        for layer, context in zip(self.text.layers, words, strict=True):
            rows, scores = layer(rows, grid, context, first_only=layer is self.text.layers[-1])
        scores, own = state_scores(scores), grid.slots.shape[2]
        return rows, scores[:, 1:own], scores[:, own:]
