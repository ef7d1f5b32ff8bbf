"""BERT's blocks over packed rows. Only the attention products see padding."""

from typing import NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from vlnse.models.policy import PolicyConfig, bias_of
from vlnse.world.observation import Packing, TextBatch
from vlnse.world.text import XLM_ROBERTA_TOKENS


class BertConfig(PolicyConfig):
    hidden: PositiveInt = 768
    heads: PositiveInt = 12
    feed_forward: PositiveInt = 3072
    positions: PositiveInt = 512
    dropout: float = Field(0.1, ge=0, lt=1)
    attention_dropout: float = Field(0.1, ge=0, lt=1)

    @property
    def block_eps(self) -> float:
        """Of the LayerNorms in BERT's own blocks. The authors take it from the tokenizer's model."""
        return 1e-5 if self.vocab_size == XLM_ROBERTA_TOKENS else 1e-12

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        if self.max_tokens > self.positions:
            raise ValueError(f"max_tokens ({self.max_tokens}) is more than the {self.positions} positions")
        return self


class Grid(NamedTuple):
    """A Packing for each head, so that one gather both pads rows and splits them into heads."""

    slots: Tensor  # (B, heads, W)
    cells: Tensor  # (N, heads)
    bias: Tensor  # (B, 1, 1, W)

    @classmethod
    def of(cls, packing: Packing[Tensor], heads: int) -> "Grid":
        head, width = torch.arange(heads, device=packing.slots.device), packing.slots.shape[1]
        column = packing.cells % width
        return cls(
            (packing.slots * heads).unsqueeze(1) + head.unsqueeze(1),
            ((packing.cells - column) * heads + column).unsqueeze(1) + head * width,
            attention_bias(packing.mask),
        )


class Context(NamedTuple):
    """What attention looks at."""

    keys: Tensor  # (B, heads, W, H / heads)
    values: Tensor
    bias: Tensor  # (B, 1, 1, W)

    def then(self, other: "Context") -> "Context":
        return Context(
            torch.cat([self.keys, other.keys], 2),
            torch.cat([self.values, other.values], 2),
            torch.cat([self.bias, other.bias], 3),
        )


def attention_bias(mask: Tensor) -> Tensor:
    return bias_of(mask)[:, None, None]


def pack(padded: Tensor, packing: Packing[Tensor]) -> Tensor:
    """(B, W, H) to (N, H)."""
    return functional.embedding(packing.cells, padded.flatten(0, 1))


def layer_norm(config: BertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden, eps=1e-12)


class Attention(nn.Module):
    """A grid of None means one row for each episode."""

    def __init__(self, config: BertConfig):
        super().__init__()
        self.heads, self.hidden, self.head_width = config.heads, config.hidden, config.hidden // config.heads
        self.query, self.key, self.value, self.output = (
            nn.Linear(self.hidden, self.hidden) for _ in range(4)
        )
        self.norm = nn.LayerNorm(config.hidden, config.block_eps)
        self.dropout, self.attention_dropout = (
            nn.Dropout(config.dropout),
            nn.Dropout(config.attention_dropout),
        )

    def keys_values(self, rows: Tensor, grid: Grid | None) -> tuple[Tensor, Tensor]:
        return self._spread(self.key(rows), grid), self._spread(self.value(rows), grid)

    def context(self, rows: Tensor, grid: Grid) -> Context:
        return Context(*self.keys_values(rows, grid), grid.bias)

    def scores(self, rows: Tensor, grid: Grid | None, context: Context) -> Tensor:
        """(B, heads, rows, keys), before softmax."""
        queries = self._spread(self.query(rows), grid)
        return queries @ context.keys.transpose(2, 3) * self.head_width**-0.5 + context.bias  # type: ignore[no-any-return]

    def forward(self, rows: Tensor, grid: Grid | None, context: Context) -> tuple[Tensor, Tensor]:
        """The new rows, and the scores."""
        scores = self.scores(rows, grid, context)
        return self.norm(rows + self.mix(scores, grid, context)), scores

    def mix(self, scores: Tensor, grid: Grid | None, context: Context) -> Tensor:
        """What attention adds to the rows."""
        mixed = self.attention_dropout(scores.softmax(-1)) @ context.values
        if grid is not None:
            mixed = functional.embedding(grid.cells, mixed.reshape(-1, self.head_width))
        result: Tensor = self.dropout(self.output(mixed.reshape(-1, self.hidden)))
        return result

    def _spread(self, rows: Tensor, grid: Grid | None) -> Tensor:
        if grid is None:
            return rows.reshape(-1, self.heads, 1, self.head_width)
        return functional.embedding(grid.slots, rows.reshape(-1, self.head_width))


class FeedForward(nn.Module):
    def __init__(self, config: BertConfig):
        super().__init__()
        self.expand = nn.Linear(config.hidden, config.feed_forward)
        self.output = nn.Linear(config.feed_forward, config.hidden)
        self.norm = nn.LayerNorm(config.hidden, config.block_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = self.norm(rows + self.dropout(self.output(functional.gelu(self.expand(rows)))))
        return result


class Layer(nn.Module):
    def __init__(self, config: BertConfig):
        super().__init__()
        self.attention = Attention(config)
        self.feed_forward = FeedForward(config)

    def forward(
        self, rows: Tensor, grid: Grid, extra: Context | None = None, first_only: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Rows attend to themselves, then to `extra`, in one softmax.

        With `first_only`, the first B rows are each episode's first, and only they get an output.
        """
        context = self.attention.context(rows, grid)
        if extra is not None:
            context = context.then(extra)
        if first_only:
            rows, scores = self.attention(rows[: grid.slots.shape[0]], None, context)
        else:
            rows, scores = self.attention(rows, grid, context)
        return self.feed_forward(rows), scores

    def for_some(self, rows: Tensor, grid: Grid, some: Tensor, their_grid: Grid | None) -> Tensor:
        """The outputs of `some` of the rows alone. They still attend to all."""
        result: Tensor = self.feed_forward(
            self.attention(some, their_grid, self.attention.context(rows, grid))[0]
        )
        return result


class TextEncoder(nn.Module):
    def __init__(self, config: BertConfig, layers: int):
        super().__init__()
        self.heads = config.heads
        self.tokens = nn.Embedding(config.vocab_size, config.hidden)
        self.positions = nn.Embedding(config.positions, config.hidden)
        self.types = nn.Embedding(2, config.hidden)
        self.norm = nn.LayerNorm(config.hidden, config.block_eps)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(Layer(config) for _ in range(layers))

    def forward(self, text: TextBatch[Tensor]) -> Tensor:
        """(B, L, H)"""
        position = text.cells % text.slots.shape[1]
        rows = self.dropout(
            self.norm(self.tokens(text.tokens) + self.positions(position) + self.types.weight[0])
        )
        grid = Grid.of(text.packing, self.heads)
        for layer in self.layers:
            rows, _ = layer(rows, grid)
        return functional.embedding(text.slots, rows)
