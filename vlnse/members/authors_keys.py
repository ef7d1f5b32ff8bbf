"""The one table between our weights' names and those in the authors' checkpoints."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    marker: str  # a prefix of keys that only this architecture has
    names: dict[str, str]  # a prefix of ours to a prefix of theirs; # is a layer's number
    unused: str  # a pattern for their keys that never run
    features: str  # what their published models were trained on

    def theirs(self, key: str) -> str:
        """Their name for one of our weights; empty where they have none."""
        number = re.search(r"\.(\d+)\.", key)
        general = key.replace(number[0], ".#.", 1) if number else key
        prefix = max((prefix for prefix in self.names if general.startswith(prefix)), key=len, default=None)
        if prefix is None:
            return ""
        return (self.names[prefix] + general.removeprefix(prefix)).replace("#", number[1] if number else "")


def _attention(ours: str, products: str, output: str) -> dict[str, str]:
    return {ours: products, f"{ours}output.": f"{output}dense.", f"{ours}norm.": f"{output}LayerNorm."}


def _feed_forward(ours: str, expand: str, output: str) -> dict[str, str]:
    return {
        f"{ours}expand.": f"{expand}dense.",
        f"{ours}output.": f"{output}dense.",
        f"{ours}norm.": f"{output}LayerNorm.",
    }


def bert_names(root: str, layer: str) -> dict[str, str]:
    return {
        "text.tokens.": f"{root}embeddings.word_embeddings.",
        "text.positions.": f"{root}embeddings.position_embeddings.",
        "text.types.": f"{root}embeddings.token_type_embeddings.",
        "text.norm.": f"{root}embeddings.LayerNorm.",
        "pooler.": f"{root}pooler.dense.",
        **_attention("text.layers.#.attention.", f"{layer}attention.self.", f"{layer}attention.output."),
        **_feed_forward("text.layers.#.feed_forward.", f"{layer}intermediate.", f"{layer}output."),
    }


def _recurrence(root: str) -> dict[str, str]:
    return {
        "pose.": "vln_bert/action_state_project.0.",
        "pose_norm.": "vln_bert/action_LayerNorm.",
        "match_norm.": f"{root}vis_lang_LayerNorm.",
        "next_state.": f"{root}state_proj.",
        "next_state_norm.": f"{root}state_LayerNorm.",
    }


# Their keys are written "<part of the checkpoint>/<key in that part's state_dict>".
BERT_ROOT = "vln_bert/vln_bert."
_CROSS = f"{BERT_ROOT}addlayer.#."
_NEVER = r"^critic/|embeddings\.position_ids$"

LAYOUTS = {
    "prevalent": Layout(
        marker=f"{BERT_ROOT}addlayer.",
        names={
            **bert_names(BERT_ROOT, f"{BERT_ROOT}lalayer.#."),
            **_recurrence("vln_bert/"),
            **_attention("readers.#.", f"{_CROSS}visual_attention.att.", f"{_CROSS}visual_attention.output."),
            **_attention(
                "layers.#.attention.", f"{_CROSS}visn_self_att.self.", f"{_CROSS}visn_self_att.output."
            ),
            **_feed_forward("layers.#.feed_forward.", f"{_CROSS}visn_inter.", f"{_CROSS}visn_output."),
            "view.": f"{BERT_ROOT}vision_encoder.visn_fc.",
            "view_norm.": f"{BERT_ROOT}vision_encoder.visn_layer_norm.",
        },
        unused=rf"{_NEVER}|addlayer\.\d+\.lang_(self_att|inter|output)\.|/(img_projection|cand_LayerNorm)\.",
        features="places365",
    ),
    "oscar": Layout(
        marker=f"{BERT_ROOT}bert.encoder.",
        names={
            **bert_names(f"{BERT_ROOT}bert.", f"{BERT_ROOT}bert.encoder.layer.#."),
            **_recurrence(BERT_ROOT),
            "view.": "vln_bert/img_projection.",
            "view_norm.": "vln_bert/cand_LayerNorm.",
        },
        unused=_NEVER,
        features="places365",
    ),
    "envdrop": Layout(
        marker="decoder/candidate_att_layer.",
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
        unused=rf"{_NEVER}|(feat|candidate)_att_layer\.linear_out\.",
        features="imagenet",
    ),
}
LAYOUTS["past-action"] = LAYOUTS["prevalent"]  # it adds no weights, so only `arch` can tell them apart
