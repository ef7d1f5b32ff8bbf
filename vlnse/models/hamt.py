"""HAMT (Chen et al. 2021): the words and the views attend to each other, and to a row for each past move."""

from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from vlnse.ensemble.batches import HistoryBatch
from vlnse.ensemble.spec import Ragged
from vlnse.models import checkpoint_keys as keys
from vlnse.models import panoramic
from vlnse.models.bert_policy import state_scores
from vlnse.models.blocks import Attention, Grid, Layer, layer_norm, pack
from vlnse.models.checkpoint_keys import BERT_ROOT
from vlnse.models.panoramic import Head, PanoramicConfig, PanoramicPolicy, ViewEmbedding
from vlnse.models.policy import Step, Tensors, bias_of
from vlnse.world.observation import VIEWS, Packing, TextBatch
from vlnse.world.text import XLM_ROBERTA_TOKENS

_RECIPE = {"reward": "ndtw-metres", "best_by": "sr+spl"}
_RXR = {"no_lang_ca": True, "max_tokens": 250, "max_moves": 20}  # the one recipe with XLM-RoBERTa's tokens


class HamtConfig(PanoramicConfig):
    max_tokens: int = Field(60, ge=3)
    no_lang_ca: bool = False  # the authors' flag: the words never attend to the views

    @property
    def move_cap(self) -> int:
        return self.step_rows


def _sizes(shapes: keys.Shapes) -> dict[str, Any]:
    sizes = panoramic.panoramic_sizes(shapes, "history.layers", "readers", "history.moves")
    return sizes | _RXR if sizes["vocab_size"] == XLM_ROBERTA_TOKENS else sizes


_HISTORY, _CROSS = f"{BERT_ROOT}hist_embeddings.", f"{BERT_ROOT}encoder.x_layers.#."
_KEYS = keys.CheckpointKeys(
    marker=r"\bhist_embeddings\.",
    names={
        **keys.text_names(BERT_ROOT, f"{BERT_ROOT}encoder.layer.#."),
        **panoramic.view_row_names("ang"),
        "history.first": f"{_HISTORY}cls_token",
        "history.kind.": f"{_HISTORY}type_embedding.",
        "history.moves.": f"{_HISTORY}position_embeddings.",
        "history.norm.": f"{_HISTORY}layer_norm.",
        **panoramic.view_names("history.move.", f"{_HISTORY}img", f"{_HISTORY}ang"),
        **panoramic.view_names("history.views.", f"{_HISTORY}pano_img", f"{_HISTORY}pano_ang"),
        **keys.bert_layer_names("history.layers.#.", f"{_HISTORY}pano_encoder.layer.#."),
        **keys.cross_layer_names("", _CROSS),
        **keys.layer_names(
            "word_layers.#.", *(f"{_CROSS}lang_{part}." for part in ("self_att", "inter", "output"))
        ),
        **panoramic.head_names("head", "next_action", output=4),
    },
    sizes=_sizes,
    unused=f"{keys.NEVER_RUN}|{panoramic.PRETRAINING_ONLY}",
    features={512: "clip-b32"},
    features_by_folder={
        "vitbase-finetune": "vit-b16-imagenet",
        "vitbase-6tasks-pretrain": "vit-b16-imagenet",
        "vitbase-finetune-e2e": "vit-b16-e2e",
        "vitbase-6tasks-pretrain-e2e": "vit-b16-e2e",
    },
    pretraining=panoramic.PRETRAINING,
    prepare=panoramic.as_fine_tuned,
)


class History(nn.Module):
    def __init__(self, config: HamtConfig):
        super().__init__()
        self.config = config
        self.first = nn.Parameter(torch.zeros(1, 1, config.hidden))
        self.kind, self.moves = nn.Embedding(1, config.hidden), nn.Embedding(config.step_rows, config.hidden)
        self.move, self.views = ViewEmbedding(config), ViewEmbedding(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.panorama_layers))
        self.norm, self.dropout = layer_norm(config), nn.Dropout(config.dropout)

    def forward(self, seen: HistoryBatch[Tensor]) -> Tensor:
        """(1 + P, H): the row that every history begins with, then one for each episode's last move."""
        views = self.dropout(self.views(seen.last_views, seen.last_angles))
        grid = Grid.of(seen.last, self.config.heads)
        for layer in self.layers:
            views, _ = layer(views, grid)
        numbers = seen.move_numbers.clamp(max=self.config.step_rows - 1)  # a robot may go on past its limit
        moves = self.move(seen.faced, seen.turns) + self.moves(numbers)
        moves = moves + views.reshape(-1, VIEWS, self.config.hidden).mean(1)
        rows: Tensor = self.dropout(self.norm(torch.cat([self.first[0], moves]) + self.kind.weight))
        return rows


class Hamt(PanoramicPolicy):
    """Its state has a row for each step, newest first. The first step's is masked, as no move led to it.

    A move's row is made at the step after it, when it is known where the agent really went.
    """

    arch = "hamt"
    Config = HamtConfig
    reads = "history"
    stackable = True
    checkpoint = _KEYS
    presets = {
        "paper": {**_RECIPE, "imitation_weight": 0.2, "frozen": r"history\.|text\.(?!types)"},
        "small": {**_RECIPE, **panoramic.SMALL},
        "tiny": {
            **_RECIPE,
            "batch": 16,
            "iterations": 480,
            "model": {**panoramic.FEW_LAYERS, "feed_forward": 64},
        },
    }
    config: HamtConfig

    def __init__(self, config: HamtConfig):
        super().__init__(config, angle_width=4)
        self.history = History(config)
        self.readers = nn.ModuleList(Attention(config) for _ in range(config.step_layers))
        self.layers, self.word_layers = (
            nn.ModuleList(Layer(config) for _ in range(config.step_layers)) for _ in range(2)
        )
        self.head = Head(config, config.hidden, config.dropout)

    @property
    def word_readers(self) -> list[Attention]:
        """Only the first layer sees words that are the same at every step, unless they never attend."""
        return list(self.readers[: None if self.config.no_lang_ca else 1])  # type: ignore[arg-type]

    @property
    def ragged(self) -> dict[str, Ragged]:
        return super().ragged | dict.fromkeys(["past", "is_past"], Ragged(axis=1, length="steps"))

    def encode(self, text: TextBatch[Tensor]) -> tuple[Tensors, Tensors]:
        # The views use the token types too, so those may learn while the text encoder is frozen.
        own = (weight for weight in self.text.parameters() if weight is not self.text.types.weight)
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(each.requires_grad for each in own)):
            memory = self.words_of(text)
        return memory, {"past": memory["words"][:, :0].float(), "is_past": text.mask[:, :0]}

    def words_for(self, layer: int, rows: Tensor, grid: Grid) -> Tensor:
        result: Tensor = self.word_layers[layer - 1](rows, grid)[0] if layer else rows
        return result

    def step(self, memory: Tensors, state: Tensors, seen: HistoryBatch[Tensor]) -> Step:
        heads, attends = self.config.heads, not self.config.no_lang_ca
        remembered = self.history(seen)
        past = torch.cat([functional.embedding(seen.moved, remembered).unsqueeze(1), state["past"]], 1)
        is_past = torch.cat([(seen.moved > 0).unsqueeze(1), state["is_past"]], 1)

        # The first history row, the candidates and STOP come first: only they need the last layer's output.
        first, always = functional.embedding(0 * seen.moved, remembered).unsqueeze(1), seen.mask[:, :1]
        views = functional.embedding(
            seen.views.slots, self.view_rows(self.views(seen.features, seen.angles), seen.kinds)
        )
        real = torch.cat([always, seen.views.mask, is_past], 1)
        packing_of = _every_slot if self.is_stacked else _packing_of
        rows = pack(torch.cat([first, views, past], 1), packing := packing_of(real))
        if (
            not self.is_stacked
        ):  # attention gets no gaps, since an int8 graph needs all the padding at the end
            packing = packing_of(torch.arange(real.shape[1], device=real.device) < real.sum(1, keepdim=True))
        grid = Grid.of(packing, heads)
        asked = packing_of(torch.cat([always, seen.mask], 1))
        text = packing_of(memory["is_word"])
        words, word_grid, cached = pack(memory["words"], text), Grid.of(text, heads), self.words(memory)

        for index, (reader, layer, word_layer) in enumerate(
            zip(self.readers, self.layers, self.word_layers, strict=True)
        ):
            assert (
                isinstance(reader, Attention) and isinstance(layer, Layer) and isinstance(word_layer, Layer)
            )
            is_last = layer is self.layers[-1]
            heard = cached[index] if index < len(cached) else reader.context(words, word_grid)
            if attends:
                words, _ = reader(words, word_grid, reader.context(rows, grid))
                if is_last:
                    opening = functional.embedding(text.slots[:, 0], words)
                    words = word_layer.for_some(words, word_grid, opening, None)
                else:
                    words, _ = word_layer(words, word_grid)
            rows, word_scores = reader(rows, grid, heard)
            if is_last:
                some = pack(functional.embedding(packing.slots[:, : asked.slots.shape[1]], rows), asked)
                rows = layer.for_some(rows, grid, some, Grid.of(asked, heads))
            else:
                rows, _ = layer(rows, grid)

        if attends:
            episode = torch.div(asked.cells, asked.slots.shape[1], rounding_mode="floor")
            rows = rows * functional.embedding(episode, words)
        scores = functional.embedding(asked.slots[:, 1:], self.head(rows))[:, :, 0] + bias_of(seen.mask)
        critic_input = functional.embedding(asked.slots[:, 0], rows)
        return Step(scores, {"past": past, "is_past": is_past}, state_scores(word_scores), critic_input)


def _packing_of(mask: Tensor) -> Packing[Tensor]:
    """The first column must be all True. Padding then repeats a row of its own episode."""
    flat = mask.flatten()
    return Packing((flat.long().cumsum(0) - 1).reshape(mask.shape), mask, flat.nonzero()[:, 0])


def _every_slot(mask: Tensor) -> Packing[Tensor]:
    """Padding is computed too, so no shape depends on a value."""
    cells = torch.arange(mask.numel(), device=mask.device)
    return Packing(cells.reshape(mask.shape), mask, cells)
