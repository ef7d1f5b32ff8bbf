"""DUET (Chen et al. 2022), which ScaleVLN and SRDF share: one branch reads the map, and one the panorama."""

from typing import Any, TypeAlias

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from vlnse.ensemble.batches import GhostBatch, MapBatch
from vlnse.ensemble.spec import Ragged
from vlnse.models import checkpoint_keys as keys
from vlnse.models import panoramic
from vlnse.models.bert_policy import state_scores
from vlnse.models.blocks import Attention, Context, Grid, Layer, layer_norm
from vlnse.models.checkpoint_keys import BERT_ROOT
from vlnse.models.panoramic import Head, PanoramicConfig, PanoramicPolicy, Projection
from vlnse.models.policy import Step, Tensors, bias_of, weighted_sum
from vlnse.world.observation import Packing, TextBatch

Seen: TypeAlias = MapBatch[Tensor] | GhostBatch[Tensor]

# An annotated rollout, and a sampled one with an expert's labels.
_RECIPE = {"a2c_weight": 0.0, "correction_weight": 1.0, "end_at_goal": True, "best_by": "spl"}


class MapConfig(PanoramicConfig):
    max_tokens: int = Field(200, ge=3)
    max_moves: PositiveInt = 14
    distances: bool = True  # whether attention among the map's nodes falls off with their distance

    @property
    def move_cap(self) -> int:
        return self.step_rows - 2  # row 0 is for unvisited nodes, and a step follows the last move


class DuetConfig(MapConfig):
    gate: bool = True  # without it, the two branches count equally


def _sizes(shapes: keys.Shapes) -> dict[str, Any]:
    sizes = panoramic.panoramic_sizes(shapes, "panorama", "local.readers", "step_ids")
    return sizes | {"distances": shapes.has("distance"), "gate": shapes.has("gate.hidden")}


def _branch_names(ours: str, theirs: str, places: str) -> dict[str, str]:
    root = f"{BERT_ROOT}{theirs}_encoder."
    return {
        f"{ours}.places.linear.": f"{root}{places}_pos_embeddings.0.",
        f"{ours}.places.norm.": f"{root}{places}_pos_embeddings.1.",
        **keys.cross_layer_names(f"{ours}.", f"{root}encoder.x_layers.#."),
        **panoramic.head_names(f"{ours}.head", f"{theirs}_sap_head"),
    }


_PANORAMA = f"{BERT_ROOT}img_embeddings.pano_encoder."
KEYS = keys.CheckpointKeys(
    marker=r"\bglobal_encoder\.",
    names={
        **keys.text_names(BERT_ROOT, f"{BERT_ROOT}lang_encoder.layer.#."),
        **panoramic.view_row_names("loc"),
        "panorama.#.attention.": f"{_PANORAMA}layers.#.self_attn.",
        "panorama.#.attention.output.": f"{_PANORAMA}layers.#.self_attn.out_proj.",
        "panorama.#.attention.norm.": f"{_PANORAMA}layers.#.norm1.",
        "panorama.#.feed_forward.expand.": f"{_PANORAMA}layers.#.linear1.",
        "panorama.#.feed_forward.output.": f"{_PANORAMA}layers.#.linear2.",
        "panorama.#.feed_forward.norm.": f"{_PANORAMA}layers.#.norm2.",
        "panorama_norm.": f"{_PANORAMA}norm.",
        **_branch_names("map", "global", "gmap"),
        **_branch_names("local", "local", "vp"),
        "step_ids.": f"{BERT_ROOT}global_encoder.gmap_step_embeddings.",
        "distance.": f"{BERT_ROOT}global_encoder.sprel_linear.",
        **panoramic.head_names("gate", "sap_fuse_linear"),
    },
    sizes=_sizes,
    unused=rf"{keys.NEVER_RUN}|{panoramic.PRETRAINING_ONLY}|x_layers\.\d+\.lang_|sprel_linear\.bias",
    features={768: "vit-b16-imagenet", 512: "clip-b16", 1024: "clip-h14", 3200: "internvit-6b"},
    pretraining=panoramic.PRETRAINING,
    prepare=lambda weights: keys.unstacked(panoramic.as_fine_tuned(weights)),
)


class PanoramaLayer(Layer):
    """Not BERT's order: each half normalises its input."""

    def __init__(self, config: MapConfig):
        super().__init__(config)
        self.attention.norm.eps = self.feed_forward.norm.eps = 1e-5

    def transform(self, rows: Tensor, grid: Grid) -> Tensor:
        attention, feed = self.attention, self.feed_forward
        context = attention.context(normed := attention.norm(rows), grid)
        rows = rows + attention.mix(attention.scores(normed, grid, context), grid, context)
        result: Tensor = feed.dropout(
            feed.output(feed.dropout(functional.gelu(feed.expand(feed.norm(rows)))))
        )
        return rows + result


class Branch(nn.Module):
    def __init__(self, config: MapConfig, place_width: int):
        super().__init__()
        self.places, self.head = Projection(config, place_width), Head(config, config.hidden)
        self.readers = nn.ModuleList(Attention(config) for _ in range(config.step_layers))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.step_layers))

    def forward(
        self, rows: Tensor, grid: Grid, words: list[Context], asked: tuple[Tensor, Grid] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The last layer's rows, or only those `asked` for; and STOP's scores for the words."""
        for reader, layer, context in zip(self.readers, self.layers, words, strict=True):
            assert isinstance(layer, Layer)
            rows, word_scores = reader(rows, grid, context)
            if asked and layer is self.layers[-1]:
                rows = layer.for_some(rows, grid, functional.embedding(asked[0], rows), asked[1])
            else:
                rows, _ = layer(rows, grid)
        return rows, state_scores(word_scores)


class MapPolicy(PanoramicPolicy):
    """Its state is zeros for STOP, and then each node's sum of the panorama rows that have shown it."""

    stackable = True
    config: MapConfig

    def __init__(self, config: MapConfig, angle_width: int, local: bool):
        super().__init__(config, angle_width)
        self.panorama = nn.ModuleList(PanoramaLayer(config) for _ in range(config.panorama_layers))
        self.panorama_norm = layer_norm(config)
        self.map = Branch(config, place_width=7)
        if local:  # a run's saved optimiser knows the weights by their order
            self.local = Branch(config, place_width=14)
        self.step_ids = nn.Embedding(config.step_rows, config.hidden)
        self.distance = nn.Linear(1, 1, bias=False) if config.distances else None  # a bias would cancel

    @property
    def word_readers(self) -> list[Attention]:
        return [*self.map.readers]

    @property
    def ragged(self) -> dict[str, Ragged]:
        return super().ragged | {"sums": Ragged(axis=1, length="nodes")}

    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        memory = self.words_of(text)
        return memory, {"sums": torch.zeros_like(memory["words"][:, :1], dtype=torch.float32)}

    def project(self, memory: Tensors, packing: Packing[Tensor]) -> Tensors:
        return {name: tensor for name, tensor in super().project(memory, packing).items() if name != "words"}

    def panorama_rows(self, embedded: Tensor, seen: Seen) -> Tensor:
        rows, grid = self.view_rows(embedded, seen.kinds), Grid.of(seen.views, self.config.heads)
        for layer in self.panorama:
            assert isinstance(layer, PanoramaLayer)
            rows = layer.transform(rows, grid)
        result: Tensor = self.panorama_norm(rows)
        return result

    def additions(self, views: Tensor, seen: Seen) -> Tensor:
        """The rows that `seen.added` picks from."""
        means = weighted_sum(bias_of(seen.views.mask), functional.embedding(seen.views.slots, views))
        return torch.cat([torch.zeros_like(views[:1]), means, views])

    def carried(self, state: Tensors, seen: Seen) -> Tensor:
        """Each node's sum before this step."""
        episode = torch.div(seen.nodes.cells, seen.nodes.slots.shape[1], rounding_mode="floor")
        return functional.embedding(
            episode * state["sums"].shape[1] + seen.carried, state["sums"].flatten(0, 1)
        )

    def map_rows(self, sums: Tensor, seen: Seen) -> tuple[Tensor, Grid]:
        """What the global branch reads."""
        step_ids = seen.step_ids.clamp(max=self.config.step_rows - 1)  # a robot may go on past its limit
        nodes = sums * seen.shares + self.step_ids(step_ids) + self.map.places(seen.places)
        grid = Grid.of(seen.nodes, self.config.heads)
        if self.distance is not None:
            grid = grid._replace(bias=grid.bias + seen.distances.unsqueeze(1) * self.distance.weight)
        return nodes, grid


class Duet(MapPolicy):
    arch = "duet"
    Config = DuetConfig
    reads = "map"
    checkpoint = KEYS
    presets = {
        "paper": {**_RECIPE, "imitation_weight": 0.2, "iterations": 200_000, "validate_every": 1000},
        "small": {**_RECIPE, **panoramic.SMALL},
        "tiny": {**_RECIPE, "batch": 16, "model": {**panoramic.FEW_LAYERS, "feed_forward": 64}},
    }
    config: DuetConfig

    def __init__(self, config: DuetConfig):
        super().__init__(config, angle_width=7, local=True)
        self.gate = Head(config, 2 * config.hidden) if config.gate else None

    @property
    def word_readers(self) -> list[Attention]:
        return [*self.map.readers, *self.local.readers]

    def step(self, memory: Tensors, state: Tensors, seen: MapBatch[Tensor]) -> Step:
        heads, words, layers = self.config.heads, self.words(memory), self.config.step_layers
        views = self.panorama_rows(self.embed(seen), seen)
        sums = self.carried(state, seen) + functional.embedding(seen.added, self.additions(views, seen))
        nodes, word_scores = self.map(*self.map_rows(sums, seen), words[:layers])

        near = functional.embedding(seen.local_rows, torch.cat([torch.zeros_like(views[:1]), views]))
        asked = seen.asked_rows, Grid.of(seen.asked, heads)
        near, _ = self.local(
            near + self.local.places(seen.local_places), Grid.of(seen.local, heads), words[layers:], asked
        )

        stops = [
            functional.embedding(seen.nodes.slots[:, 0], nodes),
            functional.embedding(seen.asked.slots[:, 0], near),
        ]
        gate = 0.5 if self.gate is None else self.gate(torch.cat(stops, 1)).sigmoid()
        on_map = functional.embedding(seen.option_rows, self.map.head(nodes))
        nearby = (
            seen.fusion * functional.embedding(seen.asked.slots, self.local.head(near)).transpose(1, 2)
        ).sum(2)
        scores = gate * on_map[:, :, 0] + (1 - gate) * nearby + bias_of(seen.mask)
        state = {"sums": functional.embedding(seen.nodes.slots, sums)}
        return Step(scores, state, word_scores, stops[0] * stops[1], self.outputs_of(near, seen))

    def embed(self, seen: MapBatch[Tensor]) -> Tensor:
        """Each row of the panorama, from its features and angles."""
        # The three ones stand where an object has its box's size.
        angles = torch.cat([seen.angles, torch.ones_like(seen.angles[:, :3])], 1)
        rows: Tensor = self.views(seen.features, angles)
        return rows

    def outputs_of(self, asked: Tensor, seen: MapBatch[Tensor]) -> Tensors:
        """From the local branch's rows."""
        return {}
