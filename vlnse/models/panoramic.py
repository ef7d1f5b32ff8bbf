"""What DUET and HAMT (Chen et al. 2021, 2022) share: a row for every view, and heads that score rows."""

import re
from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn

from vlnse.base.errors import InputError
from vlnse.models.bert_policy import BertPolicy
from vlnse.models.blocks import BertConfig, TextEncoder, layer_norm
from vlnse.models.checkpoint_keys import BERT_ROOT, Shapes, text_sizes
from vlnse.models.policy import Tensors
from vlnse.world.observation import TextBatch

# In the tiny and small presets.
FEW_LAYERS = {"panorama_layers": 1, "step_layers": 1}
# With a row for every view, an iteration costs several of VLN-BERT's.
SMALL = {"model": FEW_LAYERS, "iterations": 1600, "validate_every": 200}
# Pre-training's heads for its other tasks, and the picture encoder that HAMT may train with them.
PRETRAINING_ONLY = r"\b(mlm_head|(image|obj)_classifier|itm_head|regress_action|sprel_head|vision_backbone)\."
PRETRAINING = rf"^/bert\.|{PRETRAINING_ONLY}"


class PanoramicConfig(BertConfig):
    text_layers: PositiveInt = 9
    panorama_layers: PositiveInt = 2
    step_layers: PositiveInt = 4
    step_rows: PositiveInt = 100  # in the table that embeds a step's number


class PanoramicPolicy(BertPolicy):
    closes_cut_text = False
    needs_panorama = True
    view_kind_count = 3

    def __init__(self, config: PanoramicConfig, angle_width: int):
        super().__init__(config)
        self.text = TextEncoder(config, config.text_layers)
        self.views = ViewEmbedding(config, angle_width)
        self.view_kinds, self.view_norm = (
            nn.Embedding(self.view_kind_count, config.hidden),
            layer_norm(config),
        )
        self.dropout = nn.Dropout(config.dropout)

    def words_of(self, text: TextBatch[Tensor]) -> Tensors:
        return {"words": self.text(text), "is_word": text.mask.clone()}

    def view_rows(self, embedded: Tensor, kinds: Tensor) -> Tensor:
        """(N, H), from the rows' features and angles as `views` embeds them."""
        summed = embedded + self.view_kinds(kinds) + self.text.types.weight[1]
        rows: Tensor = self.dropout(self.view_norm(summed))
        return rows


class Projection(nn.Module):
    def __init__(self, config: BertConfig, inputs: int):
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs, config.hidden), layer_norm(config)

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = self.norm(self.linear(rows))
        return result


class ViewEmbedding(nn.Module):
    def __init__(self, config: BertConfig, angle_width: int = 4):
        super().__init__()
        self.features, self.angles = Projection(config, config.feature_width), Projection(config, angle_width)

    def forward(self, features: Tensor, angles: Tensor) -> Tensor:
        result: Tensor = self.features(features) + self.angles(angles)
        return result


class Head(nn.Module):
    def __init__(self, config: BertConfig, inputs: int, dropout: float = 0.0):
        super().__init__()
        self.hidden, self.norm = nn.Linear(inputs, config.hidden), layer_norm(config)
        self.dropout, self.output = nn.Dropout(dropout), nn.Linear(config.hidden, 1)

    def forward(self, rows: Tensor) -> Tensor:
        """(N, inputs) to (N, 1)."""
        result: Tensor = self.output(self.dropout(self.norm(self.hidden(rows).relu())))
        return result


def view_names(ours: str, features: str, angles: str) -> dict[str, str]:
    return {
        f"{ours}{part}.{layer}.": f"{theirs}_{name}."
        for part, theirs in (("features", features), ("angles", angles))
        for layer, name in (("linear", "linear"), ("norm", "layer_norm"))
    }


def view_row_names(angles: str) -> dict[str, str]:
    root = f"{BERT_ROOT}img_embeddings."
    return view_names("views.", f"{root}img", root + angles) | {
        "view_kinds.": f"{root}nav_type_embedding.",
        "view_norm.": f"{root}layer_norm.",
    }


def head_names(ours: str, theirs: str, output: int = 3) -> dict[str, str]:
    places = {"hidden": 0, "norm": 2, "output": output}
    return {f"{ours}.{layer}.": f"{BERT_ROOT}{theirs}.net.{place}." for layer, place in places.items()}


def panoramic_sizes(shapes: Shapes, panorama: str, readers: str, steps: str) -> dict[str, Any]:
    return text_sizes(shapes) | {
        "feature_width": shapes.of("views.features.linear")[1],
        "panorama_layers": shapes.count(f"{panorama}.#.attention.query"),
        "step_layers": shapes.count(f"{readers}.#.query"),
        "step_rows": shapes.of(steps)[0],
    }


def as_fine_tuned(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A pre-training file is a bare state dict, with "bert." before all but its heads."""
    if any(re.search(r"\b(ref_object|obj_embeddings)\.", key) for key in weights):
        raise InputError(
            "it is a HAMT for REVERIE, which also reads objects and picks one. Of the models for REVERIE, "
            "only DUET's and ScaleVLN's can be run."
        )
    return {re.sub(r"^/(vln_bert\.|bert\.)?", BERT_ROOT, key): weight for key, weight in weights.items()}
