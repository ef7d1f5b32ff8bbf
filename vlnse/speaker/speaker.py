"""A trained speaker, and its files: ours, and the checkpoints of EnvDrop's authors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from vlnse.base.arrays import Floats, Ints
from vlnse.base.errors import InputError
from vlnse.base.files import Record, parse, refuse_placeholder
from vlnse.members.checkpoint_files import authors_weights, read_pickle
from vlnse.members.member import fill
from vlnse.members.snapshot import is_safetensors, read_tensor_header, write_tensor_file
from vlnse.members.vocabulary import load_tokenizer
from vlnse.models.checkpoint_keys import CheckpointKeys, Shapes
from vlnse.models.policy import ANGLE_WIDTH
from vlnse.planning.speaker import Paths, RouteSpeaker
from vlnse.speaker.model import SpeakerConfig, SpeakerNetwork, look_along, on_device
from vlnse.world.episodes import Episode
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import Graph
from vlnse.world.text import Tokenizer

VERSION = 1
SPEAKER = "speaker.safetensors"  # in the folder of its run


def _sizes(shapes: Shapes) -> dict[str, int]:
    (vocab_size, embedding), (view_width, hidden) = shapes.of("tokens"), shapes.of("looking.query")
    return {
        "vocab_size": vocab_size,
        "embedding": embedding,
        "hidden": hidden,
        "feature_width": view_width - ANGLE_WIDTH,
    }


KEYS = CheckpointKeys(
    marker="encoder/post_lstm.",
    names={
        "moves.": "encoder/lstm.",
        "looking.query.": "encoder/attention_layer.linear_in.",
        "looking.output.": "encoder/attention_layer.linear_out.",
        "path.": "encoder/post_lstm.",
        "tokens.": "decoder/embedding.",
        "writer.": "decoder/lstm.",
        "recalling.query.": "decoder/attention_layer.linear_in.",
        "recalling.output.": "decoder/attention_layer.linear_out.",
        "next_token.": "decoder/projection.",
    },
    sizes=_sizes,
    features={2048: "imagenet"},
)


class SpeakerHeader(Record):
    version: int = VERSION
    kind: Literal["speaker"] = "speaker"
    config: SpeakerConfig
    tokenizer: str
    features: FeatureIdentity


@dataclass(frozen=True)
class Speaker:
    network: SpeakerNetwork
    tokenizer: Tokenizer
    features: FeatureIdentity

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def describe(
        self,
        paths: Sequence[tuple[Graph, Episode]],
        features: ViewFeatures,
        channels: Tensor | None = None,
        temperature: float = 0.0,
    ) -> list[str]:
        """An instruction for each path. `channels`, (B, D), multiplies all that it sees of that path."""
        seen = look_along(paths, features, self.device)
        if channels is not None:
            kept = channels.to(seen.taken.device)[:, None]
            seen = seen._replace(taken=seen.taken * kept, panoramas=seen.panoramas * kept[:, None])
        first, last = self.tokenizer.encode("", 2).ids.tolist()
        written = self.network.eval().write(seen, first, last, self.tokenizer.unknown, temperature)
        return list(map(self.tokenizer.spell, written))

    def for_planning(self) -> RouteSpeaker:
        @torch.no_grad()
        def run(tokens: Ints, paths: Paths[np.ndarray]) -> Floats:
            inputs = torch.from_numpy(tokens).to(self.device), on_device(paths, self.device)
            return self.network.log_probabilities(*inputs).cpu().numpy()

        self.network.eval()
        return RouteSpeaker(self.tokenizer, run)

    def save(self, path: Path, weights: dict[str, Tensor]) -> None:
        header = SpeakerHeader(
            config=self.network.config, tokenizer=self.tokenizer.definition, features=self.features
        )
        write_tensor_file(path, header, weights)


def speaker_file(path: Path) -> Path:
    return path / SPEAKER if path.is_dir() else path


def load_speaker(path: Path, vocab: Path | None = None) -> Speaker:
    """From a speaker's run or file, or from the authors' checkpoint and the vocabulary that it lacks."""
    refuse_placeholder(path := speaker_file(path))
    if is_safetensors(path):
        header = read_tensor_header(path, SpeakerHeader, VERSION)
        network = fill(SpeakerNetwork(header.config), load_file(path), path)
        return Speaker(network, Tokenizer(header.tokenizer), header.features)

    theirs = authors_weights(read_pickle(path))
    if not any(key.startswith(KEYS.marker) for key in theirs):
        raise InputError(f"{path} is not a speaker. `vlnse speaker` trains one.")
    if vocab is None:
        raise InputError(f"{path} does not carry its vocabulary. Give EnvDrop's train_vocab.txt with it.")
    network = SpeakerNetwork(config := parse(SpeakerConfig, KEYS.sizes(Shapes(KEYS, theirs)), path))
    labels, tokenizer = (
        {key: KEYS.theirs(key) for key in network.state_dict()},
        load_tokenizer("words", vocab),
    )
    if tokenizer.size != config.vocab_size:
        raise InputError(
            f"{path} was trained with {config.vocab_size} tokens, and {vocab} gives {tokenizer.size}."
        )
    ours = {
        key: theirs[label].to(torch.float32, copy=True) for key, label in labels.items() if label in theirs
    }
    identity = FeatureIdentity(width=config.feature_width, name=KEYS.features.get(config.feature_width))
    return Speaker(fill(network, ours, path, labels), tokenizer, identity)
