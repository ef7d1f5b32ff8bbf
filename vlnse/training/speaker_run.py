"""Training a speaker by teacher forcing. The weights with the best BLEU are kept."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch.nn import functional

from vlnse.base.errors import InputError, unknown_name
from vlnse.base.files import Record, parse
from vlnse.base.terminal import note, progress
from vlnse.speaker.bleu import bleu
from vlnse.speaker.model import MOST_WORDS, SpeakerConfig, SpeakerNetwork, look_along
from vlnse.speaker.speaker import SPEAKER, Speaker
from vlnse.training import run_folder
from vlnse.training.config import merged
from vlnse.training.learner import optimizer_tensors, part_of, restore_optimizer
from vlnse.training.origins import vocabulary_named
from vlnse.training.run_folder import Progress, Validation
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures
from vlnse.world.splits import Split, load_split
from vlnse.world.text import tokenizer_from_texts

_MOST_TOKENS = 80
_IGNORED = -100  # by cross_entropy


class SpeakerTraining(Record):
    """The defaults are EnvDrop's, except that val_unseen stays unseen."""

    model: dict[str, Any] = {}  # hidden, embedding and dropout
    train_split: str = "train"
    val_split: str = "val_seen"
    language: str | None = None
    vocab: str | None = None
    min_word_count: PositiveInt = 5
    seed: NonNegativeInt = 0
    iterations: PositiveInt = 80_000
    batch: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-4
    gradient_norm: PositiveFloat = 40.0  # of the encoder, and of the decoder
    feature_dropout: float = Field(0.3, ge=0, lt=1)
    validate_every: PositiveInt = 1000


class SpeakerRecord(run_folder.RunRecord):
    config: SpeakerTraining  # type: ignore[assignment]


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "model": {"hidden": 256, "embedding": 128, "dropout": 0.3},
        "iterations": 3000,
        "batch": 32,
        "learning_rate": 2e-3,
        "feature_dropout": 0.2,
        "validate_every": 250,
    },
    "tiny": {
        "model": {"hidden": 64, "embedding": 32, "dropout": 0.0},
        "min_word_count": 1,
        "iterations": 900,
        "batch": 16,
        "learning_rate": 3e-3,
        "feature_dropout": 0.0,
        "validate_every": 300,
    },
}


def train_speaker(
    preset: str,
    chosen: Mapping[str, Any],
    data: Path,
    features: ViewFeatures,
    run: Path,
    device: torch.device,
) -> Path:
    """Train, or resume, to the end. Returns the speaker's file."""
    if preset not in PRESETS:
        raise unknown_name("preset", preset, PRESETS)
    config = parse(SpeakerTraining, merged(PRESETS[preset], chosen), "Speaker settings")
    split, validation = (
        load_split(data, name, config.language) for name in (config.train_split, config.val_split)
    )
    for each in (split, validation):
        each.require_goals()
        features.require(each)
        if not all(episode.instruction for episode in each.episodes):
            raise InputError(f"{each.name} has token ids without text, and a speaker learns from text.")
    texts = (episode.instruction for episode in split.episodes)
    tokenizer = (
        vocabulary_named("words", config.vocab)
        if config.vocab
        else tokenizer_from_texts("words", texts, config.min_word_count)
    )
    torch.manual_seed(config.seed)
    sizes = config.model | {"feature_width": features.width, "vocab_size": tokenizer.size}
    network = SpeakerNetwork(parse(SpeakerConfig, sizes, "Model settings")).to(device)
    speaker = Speaker(network, tokenizer, features.identity)
    optimizer = torch.optim.Adam(network.parameters(), config.learning_rate)
    contents = {"train_split": split.digest, "val_split": validation.digest, "features": features.digest}

    with run_folder.claim(run, SpeakerRecord(config=config, contents=contents, notes={"kind": "speaker"})):
        saved, tensors = run_folder.load_state(run)
        best = saved.best
        if saved.iteration:
            network.load_state_dict(part_of(tensors, "network/"))
            restore_optimizer(optimizer, tensors)
            note(f"Resuming {run} after iteration {saved.iteration}.")
        with progress("Training the speaker", config.iterations, saved.iteration) as advance:
            for iteration in range(saved.iteration + 1, config.iterations + 1):
                _learn(speaker, optimizer, config, split, features, iteration)
                if iteration % config.validate_every == 0 or iteration == config.iterations:
                    score = _validate(speaker, validation, features)
                    note(f"Iteration {iteration}, {validation.name}: BLEU {score:.1f}")
                    if best is None or score > best.metrics["bleu"]:
                        best = Validation(iteration=iteration, metrics={"bleu": score})
                        speaker.save(run / SPEAKER)
                    tensors = network.state_dict(prefix="network/") | optimizer_tensors(optimizer)
                    run_folder.save_state(run, Progress(iteration=iteration, best=best), tensors)
                advance(1)
    return run / SPEAKER


def _learn(
    speaker: Speaker,
    optimizer: torch.optim.Optimizer,
    config: SpeakerTraining,
    split: Split,
    features: ViewFeatures,
    iteration: int,
) -> None:
    """Its randomness comes from its number, so a resumed run is the same run."""
    network, random = speaker.network.train(), np.random.default_rng([config.seed, iteration])
    torch.manual_seed(int(random.integers(2**31)))
    episodes = [split.episodes[place] for place in random.integers(len(split.episodes), size=config.batch)]
    paths = look_along(
        [(split.graphs[each.scan], each) for each in episodes], features, next(network.parameters()).device
    )
    dropped = {
        name: functional.dropout(getattr(paths, name), config.feature_dropout)
        for name in ("taken", "panoramas")
    }
    rows = [
        torch.from_numpy(speaker.tokenizer.encode(each.instruction, _MOST_TOKENS).ids) for each in episodes
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, _IGNORED).to(paths.mask.device)

    scores, _ = network(tokens[:, :-1].clamp(min=0), network.read(paths._replace(**dropped)), paths.mask)
    loss = functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())
    if not loss.isfinite():
        raise InputError(
            f"The loss is not finite at iteration {iteration}. Lower learning_rate, and start anew."
        )
    optimizer.zero_grad()
    loss.backward()
    encoder = torch.nn.ModuleList([network.moves, network.looking, network.path])
    decoder = torch.nn.ModuleList([network.tokens, network.writer, network.recalling, network.next_token])
    for part in (encoder, decoder):
        torch.nn.utils.clip_grad_norm_(part.parameters(), config.gradient_norm)
    optimizer.step()


def _validate(speaker: Speaker, split: Split, features: ViewFeatures) -> float:
    def tokens(text: str) -> list[int]:
        ids: list[int] = speaker.tokenizer.encode(text, MOST_WORDS + 2).ids[1:-1].tolist()
        return ids

    by_path: dict[tuple[str, str], list[Episode]] = defaultdict(list)
    for episode in split.episodes:
        by_path[episode.scan, episode.path_id].append(episode)
    paths = [(split.graphs[own[0].scan], own[0]) for own in by_path.values()]
    batches = (paths[first : first + 128] for first in range(0, len(paths), 128))
    written = [tokens(text) for batch in batches for text in speaker.describe(batch, features)]
    return bleu(written, [[tokens(each.instruction) for each in own] for own in by_path.values()])
