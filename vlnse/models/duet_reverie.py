"""DUET for REVERIE (Chen et al. 2022): objects join the panorama's rows, and each gets a score."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from vlnse.base.errors import InputError
from vlnse.ensemble.batches import MapBatch
from vlnse.ensemble.parts import OutputSpec, PartSpec
from vlnse.models import duet, panoramic
from vlnse.models.checkpoint_keys import BERT_ROOT, Shapes
from vlnse.models.duet import Duet, DuetConfig
from vlnse.models.panoramic import Head, Projection
from vlnse.models.policy import Tensors
from vlnse.world.objects import GEOMETRY, MAX_OBJECTS, OBJECT_SCORES, OBJECTS

_SOON_WIDTH = 2048  # of its detector's features
_SCALEVLN_WIDTHS, _SCALEVLN_TOKENS = (1024, 768), 100


class ReverieConfig(DuetConfig):
    object_width: PositiveInt | None = None  # None if it is the views', whose layer the objects then share


def _sizes(shapes: Shapes) -> dict[str, Any]:
    sizes = duet.KEYS.sizes(shapes)
    if not shapes.has("objects.linear"):
        return sizes
    if (width := shapes.of("objects.linear")[1]) == _SOON_WIDTH:
        raise InputError(f"its objects are {width} wide, as in a model for SOON. That task is not supported.")
    is_scalevln = (sizes["feature_width"], width) == _SCALEVLN_WIDTHS
    return sizes | {"object_width": width} | ({"max_tokens": _SCALEVLN_TOKENS} if is_scalevln else {})


class ReverieDuet(Duet):
    arch = "duet-reverie"
    Config = ReverieConfig
    reads = "map with objects"
    adds_outputs = {OBJECT_SCORES: OutputSpec(rows_of=OBJECTS, combine="sum")}
    checkpoint = replace(
        duet.KEYS,
        marker=r"\bog_head\.",
        sizes=_sizes,
        names={
            **duet.KEYS.names,
            "objects.linear.": f"{BERT_ROOT}img_embeddings.obj_linear.",
            "objects.norm.": f"{BERT_ROOT}img_embeddings.obj_layer_norm.",
            **panoramic.head_names("object_head", "og_head"),
        },
    )

    def __init__(self, config: ReverieConfig):
        super().__init__(config)
        self.object_width = config.object_width or config.feature_width
        self.reads_parts = {OBJECTS: PartSpec(shape=(self.object_width + GEOMETRY,), max_rows=MAX_OBJECTS)}
        self.objects = Projection(config, config.object_width) if config.object_width else None
        self.object_head = Head(config, config.hidden)

    def embed(self, seen: MapBatch[Tensor]) -> Tensor:
        objects = seen.parts[OBJECTS].rows[:, : self.object_width]
        if self.objects is None:
            features = self.views.features(torch.cat([seen.features, objects]))
        else:
            features = torch.cat([self.views.features(seen.features), self.objects(objects)])
        places: Tensor = self.views.angles(torch.cat([seen.angles, seen.objects["boxes"]], 1))
        return functional.embedding(seen.objects["sources"], features) + places

    def outputs_of(self, asked: Tensor, seen: MapBatch[Tensor]) -> Tensors:
        scores = self.object_head(functional.embedding(seen.objects["asked"], asked))
        return {OBJECT_SCORES: functional.embedding(seen.parts[OBJECTS].slots, scores)[:, :, 0]}
