"""Training a speaker by teacher forcing. The weights that validate best are kept."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from vlnse.base.errors import InputError, unknown_name
from vlnse.base.files import Record, parse
from vlnse.base.terminal import note, progress
from vlnse.speaker.bleu import bleu
from vlnse.speaker.model import MOST_WORDS, Paths, SpeakerConfig, SpeakerNetwork, look_along
from vlnse.speaker.speaker import SPEAKER, Speaker, load_speaker
from vlnse.training import run_folder, schedule
from vlnse.training.config import merged
from vlnse.training.deck import Deck
from vlnse.training.optimizer import Optimizer, OptimizerName, part_of
from vlnse.training.origins import vocabulary_named
from vlnse.training.pooled_gradients import pooled_gradients
from vlnse.training.rollout import dropped
from vlnse.training.run_folder import Progress, Validation
from vlnse.training.symmetry import draw_symmetry, mirrored_words
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import Graph
from vlnse.world.splits import Split, load_split
from vlnse.world.text import tokenizer_from_texts

_MOST_TOKENS = 80
_BATCH = 128  # paths at once, to validate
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
    length_pool: PositiveInt = 1
    optimizer: OptimizerName = "adamw"
    learning_rate: PositiveFloat = 1e-4
    warmup: NonNegativeInt = 0
    final_rate: float = Field(1.0, ge=0, le=1)
    weight_decay: NonNegativeFloat = 0.0
    gradient_norm: PositiveFloat = 40.0  # of the encoder, and of the decoder
    feature_dropout: float = Field(0.3, ge=0, lt=1)
    symmetry: bool = False
    validate_every: PositiveInt = 1000
    # BLEU leaps by ten points between validations when the likeliest words fall into a loop.
    best_by: Literal["bleu", "perplexity"] = "bleu"


class SpeakerRecord(run_folder.RunRecord):
    config: SpeakerTraining  # type: ignore[assignment]


PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "model": {"hidden": 192, "embedding": 128, "dropout": 0.2},
        "iterations": 3000,
        "length_pool": 16,
        "optimizer": "muon",
        "learning_rate": 4e-3,
        "warmup": 50,
        "final_rate": 0.05,
        "weight_decay": 0.1,
        "gradient_norm": 1.0,
        "feature_dropout": 0.1,
        "symmetry": True,
        "validate_every": 500,
        "best_by": "perplexity",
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
    hidden = [part for part in network.children() if part is not network.next_token]
    optimizer = Optimizer(config.optimizer, list(network.parameters()), hidden, config.weight_decay)
    deck = Deck(split.episodes, config.length_pool, [config.seed])
    contents = {"train_split": split.digest, "val_split": validation.digest, "features": features.digest}

    with run_folder.claim(run, SpeakerRecord(config=config, contents=contents, notes={"kind": "speaker"})):
        saved, tensors = run_folder.load_state(run)
        best, best_weights = saved.best, part_of(tensors, "best/")
        if saved.iteration:
            network.load_state_dict(part_of(tensors, "network/"))
            optimizer.restore(tensors)
            note(f"Resuming {run} after iteration {saved.iteration}.")
        with progress("Training the speaker", config.iterations, saved.iteration) as advance:
            for iteration in range(saved.iteration + 1, config.iterations + 1):
                batch = [split.episodes[place] for place in deck.batch(iteration - 1, config.batch)]
                _learn(speaker, optimizer, config, _with_graphs(split, batch), features, iteration)
                if iteration % config.validate_every == 0 or iteration == config.iterations:
                    metrics = {
                        "bleu": _bleu(speaker, validation, features),
                        "perplexity": _perplexity(speaker, validation, features),
                    }
                    note(
                        f"Iteration {iteration}, {validation.name}: "
                        f"BLEU {metrics['bleu']:.1f}, perplexity {metrics['perplexity']:.2f}"
                    )
                    if best is None or _merit(config, metrics) > _merit(config, best.metrics):
                        best = Validation(iteration=iteration, metrics=metrics)
                        best_weights = {name: each.clone() for name, each in network.state_dict().items()}
                    tensors = network.state_dict(prefix="network/") | optimizer.tensors()
                    if iteration < config.iterations:
                        tensors |= {f"best/{name}": each for name, each in best_weights.items()}
                    elif best_weights:  # else an earlier release found the best, and has written it
                        speaker.save(run / SPEAKER, best_weights)
                    run_folder.save_state(run, Progress(iteration=iteration, best=best), tensors)
                advance(1)
    return run / SPEAKER


def finished_speaker(path: Path, vocab: Path | None = None) -> Speaker:
    """As `load_speaker`, but never from a run that has not ended, where older releases left one."""
    run = path.parent if path.name == SPEAKER else path
    if (run / run_folder.RECORD).is_file():
        try:
            record = run_folder.read_record(run, SpeakerRecord)
        except InputError as error:
            raise InputError(f"{run} is not a run of `vlnse speaker`. {error}") from None
        done = run_folder.iterations_done(run)
        if not (run / SPEAKER).exists() or 0 < done < record.config.iterations:
            raise InputError(
                f"The speaker in {run} has had {done:,} of its {record.config.iterations:,} iterations of "
                "training. Let `vlnse speaker` finish; the same command resumes it."
            )
    return load_speaker(path, vocab)


def _with_graphs(split: Split, episodes: Iterable[Episode]) -> list[tuple[Graph, Episode]]:
    return [(split.graphs[each.scan], each) for each in episodes]


def _merit(config: SpeakerTraining, metrics: dict[str, float]) -> float:
    return metrics["bleu"] if config.best_by == "bleu" else -metrics["perplexity"]


def _surprise(speaker: Speaker, paths: Paths, episodes: Sequence[Episode]) -> Tensor:
    """The cross-entropy of each token of these episodes' instructions, in one row."""
    rows = [
        torch.from_numpy(speaker.tokenizer.encode(each.instruction, _MOST_TOKENS).ids) for each in episodes
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, True, _IGNORED).to(paths.mask.device)
    scores, _ = speaker.network(tokens[:, :-1].clamp(min=0), speaker.network.read(paths), paths.mask)
    targets = tokens[:, 1:].flatten()
    return functional.cross_entropy(scores.flatten(0, 1), targets, reduction="none")[targets != _IGNORED]


def _learn(
    speaker: Speaker,
    optimizer: Optimizer,
    config: SpeakerTraining,
    batch: Sequence[tuple[Graph, Episode]],
    features: ViewFeatures,
    iteration: int,
) -> None:
    """Its randomness comes from its number, so a resumed run is the same run."""
    network, random = speaker.network.train(), np.random.default_rng([config.seed, iteration])
    torch.manual_seed(int(random.integers(2**31)))
    paths = look_along(batch, features, speaker.device)
    episodes = [episode for _, episode in batch]
    for row, episode in enumerate(episodes):
        # Its angles are all from its own heading, so turning the building would change nothing.
        if config.symmetry and draw_symmetry(episode.instruction, random).mirrored:
            episodes[row] = mirrored_words(episode)
            paths.turns[row, :, 0] *= -1
            paths.angles[row, :, :, 0] *= -1
    rate = config.feature_dropout
    paths = paths._replace(taken=dropped(paths.taken, rate), panoramas=dropped(paths.panoramas, rate))

    optimizer.zero_gradients()
    with pooled_gradients(network):
        (loss := _surprise(speaker, paths, episodes).mean()).backward()
    if not loss.isfinite():
        raise InputError(
            f"The loss is not finite at iteration {iteration}. Lower learning_rate, and start anew."
        )
    encoder = torch.nn.ModuleList([network.moves, network.looking, network.path])
    decoder = torch.nn.ModuleList([network.tokens, network.writer, network.recalling, network.next_token])
    for part in (encoder, decoder):
        torch.nn.utils.clip_grad_norm_(part.parameters(), config.gradient_norm)
    share = schedule.decayed(iteration, config.iterations, config.final_rate)
    optimizer.step(config.learning_rate * share * schedule.warmed(iteration, config.warmup))


@torch.no_grad()
def _perplexity(speaker: Speaker, split: Split, features: ViewFeatures) -> float:
    speaker.network.eval()
    episodes, parts = sorted(split.episodes, key=lambda each: len(each.instruction)), []
    for first in range(0, len(episodes), _BATCH):
        batch = episodes[first : first + _BATCH]
        parts.append(
            _surprise(speaker, look_along(_with_graphs(split, batch), features, speaker.device), batch)
        )
    return torch.cat(parts).mean().exp().item()


def _bleu(speaker: Speaker, split: Split, features: ViewFeatures) -> float:
    def tokens(text: str) -> list[int]:
        ids: list[int] = speaker.tokenizer.encode(text, MOST_WORDS + 2).ids[1:-1].tolist()
        return ids

    by_path: dict[tuple[str, str], list[Episode]] = defaultdict(list)
    for episode in split.episodes:
        by_path[episode.scan, episode.path_id].append(episode)
    paths = _with_graphs(split, (own[0] for own in by_path.values()))
    batches = (paths[first : first + _BATCH] for first in range(0, len(paths), _BATCH))
    written = [tokens(text) for batch in batches for text in speaker.describe(batch, features)]
    return bleu(written, [[tokens(each.instruction) for each in own] for own in by_path.values()])
