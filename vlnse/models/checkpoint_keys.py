"""How an architecture's weights are named in its authors' checkpoints.

Their keys are written "<part of the checkpoint>/<key in that part's state_dict>".
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor

from vlnse.base.errors import InputError

HEAD_WIDTH = 64
BERT_ROOT = "vln_bert/vln_bert."
NEVER_RUN = r"^critic/|embeddings\.position_ids$"


@dataclass(frozen=True, kw_only=True)
class CheckpointKeys:
    marker: str  # a pattern for keys that only this architecture has
    names: dict[str, str]  # a prefix of ours to a prefix of theirs; # is a layer's number
    sizes: Callable[["Shapes"], dict[str, Any]]  # the fields of its config that the weights decide
    unused: str = NEVER_RUN  # a pattern for their keys that never run
    features: Mapping[int, str] = field(default_factory=dict)  # of their published models, by width
    # Where a width does not tell: by the name of the folder in which a model was published.
    features_by_folder: Mapping[str, str] = field(default_factory=dict)
    pretraining: str | None = None  # a pattern for keys that only a file from before fine-tuning has
    # Puts a file's weights in the form that `names` describes, or refuses them with an InputError.
    prepare: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict
    angle_width: Callable[["Shapes"], int] | None = None  # where their --angleFeatSize repeats the angles
    frozen: str | None = None  # matches the keys of encoders that members share. Its group is their name

    def theirs(self, key: str) -> str:
        """Their name for one of our weights; empty where they have none."""
        number = re.search(r"\.(\d+)\.", key)
        general = key.replace(number[0], ".#.", 1) if number else key
        prefix = max((prefix for prefix in self.names if general.startswith(prefix)), key=len, default=None)
        if prefix is None:
            return ""
        return (self.names[prefix] + general.removeprefix(prefix)).replace("#", number[1] if number else "")


@dataclass(frozen=True)
class Shapes:
    """Of a checkpoint's weights, asked for by our names."""

    keys: CheckpointKeys
    weights: Mapping[str, Tensor]

    def has(self, layer: str) -> bool:
        return self.keys.theirs(f"{layer}.weight") in self.weights

    def of(self, layer: str) -> Size:
        """(outputs, inputs)"""
        label = self.keys.theirs(f"{layer}.weight")
        if label not in self.weights or self.weights[label].ndim != 2:
            raise InputError(f"it lacks the matrix {label}.")
        return self.weights[label].shape

    def count(self, layer: str) -> int:
        """How many there are, with # for their number."""
        return max(
            (number + 1 for number in range(100) if self.has(layer.replace("#", str(number)))), default=1
        )


def unstacked(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """torch's attention stacks three matrices."""
    ready: dict[str, Tensor] = {}
    for key, weight in weights.items():
        if "in_proj_" in key and weight.ndim:
            parts = zip(("query.", "key.", "value."), weight.chunk(3), strict=False)
            ready |= {key.replace("in_proj_", name): part for name, part in parts}
        else:
            ready[key] = weight
    return ready


def attention_names(ours: str, products: str, output: str) -> dict[str, str]:
    return {ours: products, f"{ours}output.": f"{output}dense.", f"{ours}norm.": f"{output}LayerNorm."}


def layer_names(ours: str, attention: str, expand: str, output: str) -> dict[str, str]:
    return {
        **attention_names(f"{ours}attention.", f"{attention}self.", f"{attention}output."),
        f"{ours}feed_forward.expand.": f"{expand}dense.",
        f"{ours}feed_forward.output.": f"{output}dense.",
        f"{ours}feed_forward.norm.": f"{output}LayerNorm.",
    }


def bert_layer_names(ours: str, theirs: str) -> dict[str, str]:
    return layer_names(ours, f"{theirs}attention.", f"{theirs}intermediate.", f"{theirs}output.")


def cross_layer_names(ours: str, theirs: str) -> dict[str, str]:
    """LXMERT's layer is our `readers`, which attend to the words, and our `layers`."""
    reader = f"{theirs}visual_attention."
    return attention_names(f"{ours}readers.#.", f"{reader}att.", f"{reader}output.") | layer_names(
        f"{ours}layers.#.", f"{theirs}visn_self_att.", f"{theirs}visn_inter.", f"{theirs}visn_output."
    )


def text_names(root: str, layer: str) -> dict[str, str]:
    return {
        "text.tokens.": f"{root}embeddings.word_embeddings.",
        "text.positions.": f"{root}embeddings.position_embeddings.",
        "text.types.": f"{root}embeddings.token_type_embeddings.",
        "text.norm.": f"{root}embeddings.LayerNorm.",
        "pooler.": f"{root}pooler.dense.",
        **bert_layer_names("text.layers.#.", layer),
    }


def text_sizes(shapes: Shapes) -> dict[str, Any]:
    vocab_size, hidden = shapes.of("text.tokens")
    return {
        "vocab_size": vocab_size,
        "hidden": hidden,
        "heads": max(1, hidden // HEAD_WIDTH),
        "positions": shapes.of("text.positions")[0],
        "feed_forward": shapes.of("text.layers.0.feed_forward.expand")[0],
        "text_layers": shapes.count("text.layers.#.attention.query"),
    }
