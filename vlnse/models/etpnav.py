"""ETPNav's planner (An et al. 2023): DUET's global branch, on a map of predicted waypoints."""

import re
from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt
from torch import Tensor
from torch.nn import functional

from vlnse.base.errors import InputError
from vlnse.ensemble.batches import GhostBatch
from vlnse.ensemble.parts import PartSpec
from vlnse.models import checkpoint_keys as keys
from vlnse.models import duet, panoramic
from vlnse.models.checkpoint_keys import BERT_ROOT
from vlnse.models.duet import MapConfig, MapPolicy
from vlnse.models.panoramic import Projection
from vlnse.models.policy import Step, Tensors, bias_of
from vlnse.world.observation import RING, RING_FEATURES
from vlnse.world.text import XLM_ROBERTA_TOKENS

FROZEN = r"^/net\.((?:rgb_encoder\.model\.visual|depth_encoder\.visual_encoder)\..*)"  # its two encoders


class EtpnavConfig(MapConfig):
    max_tokens: int = Field(80, ge=3)
    depth_width: PositiveInt = 128


def _prepare(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if not any(re.match(FROZEN, key) for key in weights):
        raise InputError(
            "it lacks the two encoders, as a pre-training file does. Give a fine-tuned ckpt.*.pth."
        )
    planner = {key.replace("/net.", "/", 1): each for key, each in weights.items() if "/net.vln_bert." in key}
    return duet.KEYS.prepare(planner)


def _sizes(shapes: keys.Shapes) -> dict[str, Any]:
    sizes = panoramic.panoramic_sizes(shapes, "panorama", "map.readers", "step_ids")
    if sizes["vocab_size"] == XLM_ROBERTA_TOKENS:
        raise InputError(
            "its text model is XLM-RoBERTa, as for RxR-CE and in ETP-R1. Only R2R-CE's is supported."
        )
    return sizes | {"distances": shapes.has("distance"), "depth_width": shapes.of("depths.linear")[1]}


class Etpnav(MapPolicy):
    arch = "etpnav"
    Config = EtpnavConfig
    reads = "ghosts"
    closes_cut_text = True
    needs_panorama = False
    view_kind_count = 2
    checkpoint = replace(
        duet.KEYS,
        marker=r"img_embeddings\.dep_linear\.",
        names={
            **duet.KEYS.names,
            **panoramic.head_names("map.head", "global_sap_head", output=4),
            "depths.linear.": f"{BERT_ROOT}img_embeddings.dep_linear.",
            "depths.norm.": f"{BERT_ROOT}img_embeddings.dep_layer_norm.",
        },
        sizes=_sizes,
        features={},
        pretraining=None,
        prepare=_prepare,
        frozen=FROZEN,
    )
    config: EtpnavConfig

    def __init__(self, config: EtpnavConfig):
        super().__init__(config, angle_width=4, local=False)
        self.depths = Projection(config, config.depth_width)
        self.reads_parts = {RING_FEATURES: PartSpec(shape=(RING, config.feature_width + config.depth_width))}

    def step(self, memory: Tensors, state: Tensors, seen: GhostBatch[Tensor]) -> Step:
        ring, width = seen.parts[RING_FEATURES].flatten(0, 1), self.config.feature_width
        looks = self.views.features(ring[:, :width]) + self.depths(ring[:, width:])
        views = self.panorama_rows(
            functional.embedding(seen.sources, looks) + self.views.angles(seen.angles), seen
        )
        added = functional.embedding(seen.added, self.additions(views, seen))  # (K, R, H)
        sums = self.carried(state, seen) + added.sum(1)
        nodes, word_scores = self.map(*self.map_rows(sums, seen), self.words(memory))
        scores = functional.embedding(seen.option_rows, self.map.head(nodes))[:, :, 0] + bias_of(seen.mask)
        state = {"sums": functional.embedding(seen.nodes.slots, sums)}
        return Step(scores, state, word_scores, functional.embedding(seen.nodes.slots[:, 0], nodes))
