"""Training a speaker by teacher forcing. The weights that validate best are kept."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.planning.speaker import MOST_TOKENS, Paths
from vlnse.speaker.bleu import bleu
from vlnse.speaker.model import MOST_WORDS, SpeakerConfig, SpeakerNetwork, look_along
from vlnse.speaker.speaker import SPEAKER, Speaker, load_speaker
from vlnse.training import run_folder
from vlnse.training.config import RunConfig, check_names, merged
from vlnse.training.deck import Deck
from vlnse.training.loop import Trainer, require_finite
from vlnse.training.optimizer import Optimizer, clip_gradients, part_of
from vlnse.training.origins import vocabulary_named
from vlnse.training.pooled_gradients import pooled_gradients
from vlnse.training.rollout import dropped
from vlnse.training.run_folder import RunRecord, Validation
from vlnse.training.symmetry import draw_symmetry, mirrored_words
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures
from vlnse.world.graph import Graph
from vlnse.world.splits import Split, load_split
from vlnse.world.text import tokenizer_from_texts

_BATCH = 128  # paths at once, to validate
_IGNORED = -100  # by cross_entropy


class SpeakerTraining(RunConfig):
    """The defaults are EnvDrop's, except that val_unseen stays unseen."""

    val_split: str = "val_seen"
    iterations: PositiveInt = 80_000
    batch: PositiveInt = 64
    learning_rate: PositiveFloat = 1e-4
    weight_decay: NonNegativeFloat = 0.0
    feature_dropout: float = Field(0.3, ge=0, lt=1)
    periods: int = Field(1, ge=1, le=1)  # a run gives one speaker
    snapshots: Literal["best"] = "best"
    validate_every: PositiveInt = 1000
    # BLEU leaps by ten points between validations when the likeliest words fall into a loop.
    best_by: Literal["bleu", "perplexity"] = "bleu"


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
    check_names(SpeakerTraining, chosen, preset, PRESETS)
    config = parse(SpeakerTraining, merged(PRESETS[preset], chosen), "Speaker settings")
    split, validation = (
        load_split(data, name, config.language) for name in (config.train_split, config.val_split)
    )
    for each in (split, validation):
        each.require_goals()
        features.require(each)
        if not all(episode.instruction for episode in each.episodes):
            raise InputError(f"{each.name} has token ids without text, and a speaker learns from text.")
    contents = {"train_split": split.digest, "val_split": validation.digest, "features": features.digest}
    record = RunRecord[SpeakerTraining](config=config, contents=contents, notes={"kind": "speaker"})
    SpeakerTrainer(config, split, validation, features, run, device).train(record)
    return run / SPEAKER


def finished_speaker(path: Path, vocab: Path | None = None) -> Speaker:
    """As `load_speaker`, but never from a run that has not ended, where 0.2.0 left its best so far."""
    run = path.parent if path.name == SPEAKER else path
    if (run / run_folder.RECORD).is_file():
        try:
            record = run_folder.read_record(run, RunRecord[SpeakerTraining])
        except InputError as error:
            raise InputError(f"{run} is not a run of `vlnse speaker`. {error}") from None
        done = run_folder.iterations_done(run)
        if not (run / SPEAKER).exists() or 0 < done < record.config.iterations:
            raise InputError(
                f"The speaker in {run} has had {done:,} of its {record.config.iterations:,} iterations of "
                "training. Let `vlnse speaker` finish; the same command resumes it."
            )
    return load_speaker(path, vocab)


class SpeakerTrainer(Trainer[SpeakerTraining]):
    def __init__(
        self,
        config: SpeakerTraining,
        split: Split,
        validation: Split,
        features: ViewFeatures,
        run: Path,
        device: torch.device,
    ):
        super().__init__(config, run, Group())
        self.split, self.validation, self.features = split, validation, features
        texts = (episode.instruction for episode in split.episodes)
        tokenizer = (
            vocabulary_named("words", config.vocab)
            if config.vocab
            else tokenizer_from_texts("words", texts, config.min_word_count)
        )
        torch.manual_seed(config.seed)
        sizes = config.model | {"feature_width": features.width, "vocab_size": tokenizer.size}
        self.network = network = SpeakerNetwork(parse(SpeakerConfig, sizes, "Model settings")).to(device)
        self.speaker = Speaker(network, tokenizer, features.identity)
        hidden = [part for part in network.children() if part is not network.next_token]
        self.optimizer = Optimizer(config.optimizer, list(network.parameters()), hidden, config.weight_decay)
        self.deck = Deck(split.episodes, config.length_pool, [config.seed])

    def introduce(self) -> None:
        size = sum(weight.numel() for weight in self.network.parameters())
        self.say(f"speaker: {size:,} weights on {self.speaker.device}.")

    def learn(self, iteration: int, rate: float) -> dict[str, float]:
        config, network = self.config, self.network.train()
        random = np.random.default_rng([config.seed, iteration])
        torch.manual_seed(int(random.integers(2**31)))
        episodes = [self.split.episodes[place] for place in self.deck.batch(iteration - 1, config.batch)]
        paths = self._look_along(self.split, episodes)
        for row, episode in enumerate(episodes):
            # Its angles are all from its own heading, so turning the building would change nothing.
            if config.symmetry and draw_symmetry(episode.instruction, random).mirrored:
                episodes[row] = mirrored_words(episode)
                paths.turns[row, :, 0] *= -1
                paths.angles[row, :, :, 0] *= -1
        share = config.feature_dropout
        paths = paths._replace(taken=dropped(paths.taken, share), panoramas=dropped(paths.panoramas, share))

        self.optimizer.zero_gradients()
        with pooled_gradients(network):
            (loss := self._surprise(paths, episodes).mean()).backward()
        encoder = torch.nn.ModuleList([network.moves, network.looking, network.path])
        decoder = torch.nn.ModuleList([network.tokens, network.writer, network.recalling, network.next_token])
        norm = clip_gradients([encoder.parameters(), decoder.parameters()], config.gradient_norm)
        self.optimizer.step(rate)
        return {"cross_entropy": loss.item(), "gradient_norm": norm}

    def validate(self) -> dict[str, float]:
        score, perplexity = self._bleu(), self._perplexity()
        self.say(
            f"Iteration {self.done}, {self.validation.name}: BLEU {score:.1f}, perplexity {perplexity:.2f}"
        )
        # Diverged weights saturate the LSTMs, which keeps the loss itself finite.
        return require_finite({"bleu": score, "perplexity": perplexity}, self.done)

    def merit(self, metrics: dict[str, float]) -> tuple[float, ...]:
        return (metrics["bleu"] if self.config.best_by == "bleu" else -metrics["perplexity"],)

    def weights(self) -> dict[str, Tensor]:
        return self.network.state_dict()

    def write_best(self, best: Validation, weights: dict[str, Tensor]) -> None:
        self.speaker.save(self.run / SPEAKER, weights)

    def tensors(self) -> dict[str, Tensor]:
        return self.network.state_dict(prefix="network/") | self.optimizer.tensors()

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.network.load_state_dict(part_of(tensors, "network/"))
        self.optimizer.restore(tensors)
        if self.best and not self.best_weights:  # 0.2.0 kept them in the speaker's file, and not in the state
            self.best_weights = load_speaker(self.run).network.state_dict()

    def _look_along(self, split: Split, episodes: Iterable[Episode]) -> Paths[Tensor]:
        return look_along(_with_graphs(split, episodes), self.features, self.speaker.device)

    def _surprise(self, paths: Paths[Tensor], episodes: Sequence[Episode]) -> Tensor:
        """The cross-entropy of each token of these episodes' instructions, in one row."""
        encode = self.speaker.tokenizer.encode
        rows = [torch.from_numpy(encode(each.instruction, MOST_TOKENS).ids) for each in episodes]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, True, _IGNORED).to(paths.mask.device)
        scores, _ = self.network(tokens[:, :-1].clamp(min=0), self.network.read(paths), paths.mask)
        targets = tokens[:, 1:].flatten()
        return functional.cross_entropy(scores.flatten(0, 1), targets, reduction="none")[targets != _IGNORED]

    @torch.no_grad()
    def _perplexity(self) -> float:
        self.network.eval()
        episodes = sorted(self.validation.episodes, key=lambda each: len(each.instruction))
        batches = (episodes[first : first + _BATCH] for first in range(0, len(episodes), _BATCH))
        parts = [self._surprise(self._look_along(self.validation, batch), batch) for batch in batches]
        return torch.cat(parts).mean().exp().item()

    def _bleu(self) -> float:
        def tokens(text: str) -> list[int]:
            ids: list[int] = self.speaker.tokenizer.encode(text, MOST_WORDS + 2).ids[1:-1].tolist()
            return ids

        by_path: dict[tuple[str, str], list[Episode]] = defaultdict(list)
        for episode in self.validation.episodes:
            by_path[episode.scan, episode.path_id].append(episode)
        paths = _with_graphs(self.validation, (own[0] for own in by_path.values()))
        batches = (paths[first : first + _BATCH] for first in range(0, len(paths), _BATCH))
        written = [tokens(text) for batch in batches for text in self.speaker.describe(batch, self.features)]
        return bleu(written, [[tokens(each.instruction) for each in own] for own in by_path.values()])


def _with_graphs(split: Split, episodes: Iterable[Episode]) -> list[tuple[Graph, Episode]]:
    return [(split.graphs[each.scan], each) for each in episodes]
