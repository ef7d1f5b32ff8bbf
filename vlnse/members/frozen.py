"""The models that ETPNav's members share: two encoders from their own files, and a waypoint predictor."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from PIL import Image
from torch import Tensor, nn

from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.members.checkpoint_files import authors_weights, read_pickle
from vlnse.members.ensemble_file import FileEntry, check_unchanged
from vlnse.members.member import Member, fill, uninitialised
from vlnse.models.blocks import BertConfig
from vlnse.models.checkpoint_keys import HEAD_WIDTH, CheckpointKeys, Shapes, bert_layer_names, unstacked
from vlnse.models.depth import DepthEncoder, TorchDepth, WaypointPredictor
from vlnse.pictures.depth import SIDE
from vlnse.pictures.spec import EncoderSpec, Preprocessing
from vlnse.world.feature_identity import FeatureIdentity

if TYPE_CHECKING:
    from vlnse.pictures.torch_encoder import TorchEncoder

_CLIP, _DEPTH = "rgb_encoder.model.visual.", "depth_encoder.visual_encoder."
_COLOUR_SIDE = 224
_PREPROCESSING = Preprocessing(
    resize=_COLOUR_SIDE,
    resample=Image.Resampling.BICUBIC,
    crop=(_COLOUR_SIDE, _COLOUR_SIDE),
    scale=1 / 255,
    mean=(0.48145466, 0.4578275, 0.40821073),
    std=(0.26862954, 0.26130258, 0.27577711),
)
# Settings that change the walk, and that no weight shows. The published model has these.
_SETTINGS = {
    "IL.loc_noise": 0.5,
    "MODEL.merge_ghost": True,
    "MODEL.consume_ghost": True,
    "TASK_CONFIG.SIMULATOR.RGB_SENSOR.HFOV": 90,
    "TASK_CONFIG.SIMULATOR.DEPTH_SENSOR.HFOV": 90,
}
_BLOCK = f"{_CLIP}transformer.resblocks.#."
_CLIP_KEYS = CheckpointKeys(  # from transformers' names
    marker="",
    sizes=dict,  # type: ignore[arg-type]
    names={
        "vision_model.embeddings.class_embedding": f"{_CLIP}class_embedding",
        "vision_model.embeddings.patch_embedding.": f"{_CLIP}conv1.",
        "vision_model.embeddings.position_embedding.weight": f"{_CLIP}positional_embedding",
        "vision_model.pre_layrnorm.": f"{_CLIP}ln_pre.",
        "vision_model.post_layernorm.": f"{_CLIP}ln_post.",
        "visual_projection.weight": f"{_CLIP}proj",
        **{
            f"vision_model.encoder.layers.#.{ours}.": f"{_BLOCK}{theirs}."
            for ours, theirs in {
                **{f"self_attn.{name[0]}_proj": f"attn.{name}" for name in ("query", "key", "value")},
                "self_attn.out_proj": "attn.out_proj",
                "layer_norm1": "ln_1",
                "layer_norm2": "ln_2",
                "mlp.fc1": "mlp.c_fc",
                "mlp.fc2": "mlp.c_proj",
            }.items()
        },
    },
)
_PREDICTOR_KEYS = CheckpointKeys(
    marker=r"\bwaypoint_TRM\.",
    sizes=dict,  # type: ignore[arg-type]
    names={
        "views.": "predictor/visual_fc_depth.1.",
        **bert_layer_names("layers.#.", "predictor/waypoint_TRM.bert.encoder.layer.#."),
        "hidden.": "predictor/vis_classifier.0.",
        "output.": "predictor/vis_classifier.2.",
    },
)


class _Weights(dict[str, Tensor]):
    """Unlike a dict, it can be held weakly."""


_loaded = WeakValueDictionary[str, _Weights]()  # by checksum, so that members hold one copy between them


class Senses(NamedTuple):
    colour: "TorchEncoder"
    depth: TorchDepth


def frozen_encoders(
    weights: Mapping[str, Tensor], width: int
) -> tuple[Mapping[str, Tensor], FeatureIdentity]:
    """A copy to keep, and what it says of the features, which are `width` wide."""
    digest = hashlib.sha256()
    for key in sorted(weights):
        digest.update(key.encode())
        digest.update(weights[key].float().contiguous().numpy().data)
    spec = EncoderSpec(
        source="ETPNav's CLIP",
        weights_sha256=digest.hexdigest(),  # of the depth encoder too
        pooling="pooler",
        width=width,
        preprocessing=_PREPROCESSING,
    )
    if (kept := _loaded.get(spec.weights_sha256)) is None:
        kept = _loaded[spec.weights_sha256] = _Weights({key: each.clone() for key, each in weights.items()})
    return kept, FeatureIdentity(width=width, encoder=spec.model_dump(mode="json"), needs_depths=True)


def check_settings(saved: Any, path: Path) -> None:
    for name, usual in _SETTINGS.items():
        value = saved.get("config")
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value not in (None, usual):
            raise InputError(f"{path} was trained with {name} {value}. Only {usual} is supported.")


def load_senses(members: Sequence[Member], predictor: FileEntry | None) -> Senses | None:
    """None for members that need no depths. They must have been found to share their encoders."""
    first = members[0]
    if not first.features.needs_depths:
        if predictor:
            raise InputError(
                f'"waypoints" is for ETPNav, and {first.name} is a {first.policy.arch}. Remove it.'
            )
        return None
    if predictor is None:
        raise InputError(
            "ETPNav's members need their waypoint predictor. Name it in the ensemble file: "
            '{"members": [...], "waypoints": "check_cwp_bestdist_hfov90"}.'
        )
    check_unchanged(predictor)
    try:
        colour, encoder = _clip(first), _depth_encoder(first)
    except (KeyError, ValueError) as error:
        raise InputError(f"The encoders in {first.name} are not ETPNav's CLIP and ResNet: {error}.") from None
    return Senses(colour, TorchDepth(encoder, _predictor(Path(predictor.path), encoder)).eval())


class _Projected(nn.Module):
    """A TorchEncoder reads a model's pooled output. ETPNav reads its projection."""

    def __init__(self, clip: Any):
        super().__init__()
        self.clip = clip

    def forward(self, pixel_values: Tensor) -> Any:
        output = self.clip.vision_model(pixel_values=pixel_values)
        output.pooler_output = self.clip.visual_projection(output.pooler_output)
        return output


def _clip(member: Member) -> "TorchEncoder":
    from transformers import CLIPVisionConfig, CLIPVisionModelWithProjection

    from vlnse.pictures.torch_encoder import TorchEncoder

    theirs = unstacked({key: each.float() for key, each in member.frozen.items() if key.startswith(_CLIP)})
    theirs[f"{_CLIP}proj"] = theirs[f"{_CLIP}proj"].T.contiguous()
    shapes, (hidden, _, patch, _) = Shapes(_CLIP_KEYS, theirs), theirs[f"{_CLIP}conv1.weight"].shape
    sizes: dict[str, Any] = {
        "hidden_size": hidden,
        "intermediate_size": shapes.of("vision_model.encoder.layers.0.mlp.fc1")[0],
        "projection_dim": member.features.width,
        "num_hidden_layers": shapes.count("vision_model.encoder.layers.#.mlp.fc1"),
        "num_attention_heads": max(1, hidden // HEAD_WIDTH),
    }
    with uninitialised():
        clip = CLIPVisionModelWithProjection(
            CLIPVisionConfig(**sizes, image_size=_COLOUR_SIDE, patch_size=patch)
        )
    _fill_from(clip, _CLIP_KEYS, theirs, member.name)
    spec = EncoderSpec.model_validate(member.features.encoder)
    return TorchEncoder(spec.source, _Projected(clip), spec.pooling, spec.preprocessing, spec.weights_sha256)


def _depth_encoder(member: Member) -> DepthEncoder:
    own = {key.removeprefix(_DEPTH): each.float() for key, each in member.frozen.items() if _DEPTH in key}
    blocks = [
        sum(bool(re.search(rf"layer{stage}\.\d+\.convs\.0\.", key)) for key in own) for stage in range(1, 5)
    ]
    with uninitialised():
        encoder = DepthEncoder(len(own["backbone.conv1.0.weight"]), blocks, len(own["compression.0.weight"]))
    return fill(encoder, own, f"The depth encoder of {member.name}")


def _predictor(path: Path, encoder: DepthEncoder) -> WaypointPredictor:
    theirs = {
        key: each.to(torch.float32, copy=True) for key, each in authors_weights(read_pickle(path)).items()
    }
    shapes = Shapes(_PREDICTOR_KEYS, theirs)
    try:
        (hidden, _), (feed_forward, _) = shapes.of("views"), shapes.of("layers.0.feed_forward.expand")
    except InputError as error:
        raise InputError(
            f"{path} is not a waypoint predictor such as check_cwp_bestdist_hfov90: {error}"
        ) from None
    if any("visual_fc_rgb" in key for key in theirs):
        raise InputError(f"{path} predicts waypoints from colour too. ETPNav's reads depth alone.")
    if "hfov63" in path.name:  # its weights have the same shapes
        raise InputError(f"{path} is for RxR-CE's narrower views. R2R-CE's is check_cwp_bestdist_hfov90.")
    sizes = {"hidden": hidden, "heads": max(1, hidden // HEAD_WIDTH), "feed_forward": feed_forward}
    width = encoder(torch.zeros(1, SIDE, SIDE)).numel()
    config = parse(BertConfig, sizes | {"feature_width": width, "vocab_size": 1}, path)
    with uninitialised():
        predictor = WaypointPredictor(config, shapes.count("layers.#.attention.query"))
    _fill_from(predictor, _PREDICTOR_KEYS, theirs, path)
    return predictor


def _fill_from(model: nn.Module, keys: CheckpointKeys, theirs: Mapping[str, Tensor], source: object) -> None:
    labels = {key: keys.theirs(key) for key in model.state_dict()}
    fill(model, {key: theirs[label] for key, label in labels.items() if label in theirs}, source, labels)
