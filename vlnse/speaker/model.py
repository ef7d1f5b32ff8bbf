"""The speaker's network (Tan et al. 2019). T counts a path's viewpoints."""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from vlnse.base.files import Record
from vlnse.models.policy import ANGLE_REPEATS, ANGLE_WIDTH, bias_of
from vlnse.planning.speaker import Paths, pack_paths
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import Graph
from vlnse.world.simulator import follow, observe, start_pose

MOST_WORDS = 120


class SpeakerConfig(Record):
    feature_width: PositiveInt
    vocab_size: PositiveInt
    hidden: int = Field(512, gt=0, multiple_of=2)
    embedding: PositiveInt = 256
    dropout: float = Field(0.6, ge=0, lt=1)


def look_along(
    paths: Sequence[tuple[Graph, Episode]], features: ViewFeatures, device: torch.device
) -> Paths[Tensor]:
    routes = []
    for graph, episode in paths:
        start = start_pose(graph, episode)
        routes.append(
            [observe(graph, features, pose) for pose in [start, *follow(graph, start, episode.path[1:])]]
        )
    return on_device(pack_paths(routes), device)


def on_device(paths: Paths[np.ndarray], device: torch.device) -> Paths[Tensor]:
    return Paths(*(torch.from_numpy(each).to(device) for each in paths))


class Pooling(nn.Module):
    def __init__(self, hidden: int, width: int):
        super().__init__()
        self.query, self.output = (
            nn.Linear(hidden, width, bias=False),
            nn.Linear(width + hidden, hidden, bias=False),
        )

    def forward(self, queries: Tensor, rows: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        """(..., Q, H) attend to (..., W, width)."""
        pooled = (self.query(queries) @ rows.transpose(-1, -2) + bias).softmax(-1) @ rows
        result: Tensor = self.output(torch.cat([pooled, queries], -1)).tanh()
        return result


class SpeakerNetwork(nn.Module):
    """It equals the authors' at a batch of 1. Their LSTMs also run over a batch's padding."""

    def __init__(self, config: SpeakerConfig):
        super().__init__()
        self.config, hidden, view_width = config, config.hidden, config.feature_width + ANGLE_WIDTH
        self.moves = nn.LSTM(view_width, hidden // 2, batch_first=True, bidirectional=True)
        self.looking = Pooling(hidden, view_width)
        self.path = nn.LSTM(hidden, hidden // 2, batch_first=True, bidirectional=True)
        self.tokens = nn.Embedding(config.vocab_size, config.embedding)
        self.writer = nn.LSTM(config.embedding, hidden, batch_first=True)
        self.recalling = Pooling(hidden, hidden)
        self.next_token = nn.Linear(hidden, config.vocab_size)
        self.dropout = nn.Dropout(config.dropout)

    def read(self, paths: Paths[Tensor]) -> Tensor:
        """(B, T, H)"""

        def along(lstm: nn.LSTM, rows: Tensor) -> Tensor:
            packed = pack_padded_sequence(
                rows, paths.mask.sum(1).cpu(), batch_first=True, enforce_sorted=False
            )
            result: Tensor = self.dropout(pad_packed_sequence(lstm(packed)[0], batch_first=True)[0])
            return result

        moves = along(self.moves, torch.cat([paths.taken, paths.turns.tile(ANGLE_REPEATS)], -1))
        views = torch.cat([paths.panoramas, paths.angles.tile(ANGLE_REPEATS)], -1)
        return along(self.path, self.dropout(self.looking(moves.unsqueeze(2), views).squeeze(2)))

    def forward(
        self, tokens: Tensor, context: Tensor, mask: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Scores (B, L, vocabulary) for the token after each of `tokens`, and the LSTM's state."""
        rows, following = self.writer(self.dropout(self.tokens(tokens)), state)
        rows = self.recalling(self.dropout(rows), context, bias_of(mask).unsqueeze(1))
        return self.next_token(self.dropout(rows)), following

    def log_probabilities(self, tokens: Tensor, paths: Paths[Tensor]) -> Tensor:
        """(B, L - 1), of all but the first of one instruction's (L,) tokens, were it about each path."""
        rows, _ = self.writer(self.tokens(tokens[None, :-1]))  # the same for every path
        context = self.read(paths)
        rows = self.recalling(
            rows.expand(context.shape[0], -1, -1), context, bias_of(paths.mask).unsqueeze(1)
        )
        targets = tokens[None, 1:, None].expand(context.shape[0], -1, -1)
        chosen: Tensor = self.next_token(rows).log_softmax(-1).gather(2, targets).squeeze(2)
        return chosen

    @torch.no_grad()
    def write(
        self, paths: Paths[Tensor], first: int, last: int, unknown: int, temperature: float
    ) -> list[list[int]]:
        """Without the opening and closing marks, and never `unknown`. A temperature of 0 is greedy."""
        context, mask, state = self.read(paths), paths.mask, None
        written = torch.full((len(context), MOST_WORDS + 1), last, device=context.device)
        live = torch.arange(len(context), device=context.device)
        tokens = torch.full_like(live, first)
        for place in range(MOST_WORDS):
            scores, state = self(tokens[:, None], context, mask, state)
            scores = scores[:, 0]
            scores[:, unknown] = -torch.inf
            written[live, place] = tokens = (
                _sampled(scores / temperature) if temperature else scores.argmax(1)
            )
            if not (going := tokens != last).all():
                live, tokens, context, mask = live[going], tokens[going], context[going], mask[going]
                state = state[0][:, going], state[1][:, going]
            if not len(live):
                break
        return [row[: row.index(last)] for row in written.tolist()]


def _sampled(scores: Tensor) -> Tensor:
    """One draw for each row. torch's multinomial makes one for each word of the vocabulary."""
    cumulative = scores.softmax(1).cumsum(1)
    total = cumulative[:, -1:]
    return (cumulative < (1 - torch.rand_like(total)) * total).sum(1)
