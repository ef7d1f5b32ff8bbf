"""Training settings, and the presets that they start from."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from vlnse.base.errors import InputError, unknown_name
from vlnse.base.files import Record, parse, read_json, read_text
from vlnse.models.registry import architecture
from vlnse.training.optimizer import OptimizerName


class RunConfig(Record):
    """What every run has, whatever it trains. The defaults are those of the published VLN-BERT."""

    model: dict[str, Any] = {}  # fields of the model's own config
    vocab: str | None = None  # by default that of any `init`, or else the words of the training split
    min_word_count: PositiveInt = 5  # for a vocabulary made from the training split
    seed: NonNegativeInt = 0

    train_split: str = "train"
    val_split: str = "val_unseen"
    language: str | None = None

    iterations: PositiveInt = 300_000
    batch: PositiveInt = 8  # episodes over all processes; for a policy, in each of its two rollouts
    length_pool: PositiveInt = 1  # batches that are drawn together, and sorted by length among them
    optimizer: OptimizerName = "adamw"
    learning_rate: PositiveFloat = 1e-5
    warmup: NonNegativeInt = 0  # iterations
    final_rate: float = Field(1.0, ge=0, le=1)  # the share of the rate that a linear decay leaves at the end
    weight_decay: NonNegativeFloat = 0.01
    gradient_norm: PositiveFloat = 40.0
    feature_dropout: float = Field(0.4, ge=0, lt=1)
    symmetry: bool = False  # turn and mirror each episode's building at random

    periods: PositiveInt = 10
    # best: each period's best; cyclic: the end of each cosine cycle; restart: cycles from fresh weights
    snapshots: Literal["best", "cyclic", "restart"] = "best"
    validate_every: PositiveInt = 2000  # iterations; each period also ends with a validation
    save_every_seconds: PositiveFloat = 300.0  # the most work that a crash can cost


class TrainConfig(RunConfig):
    """A policy's run."""

    arch: str
    preset: str
    init: str | None = None  # a member, pretraining weights, or a BERT's name or folder
    augmented: str | None = None  # a split whose batches alternate with the real ones
    augmented_ratio: PositiveInt = 1  # its batches for each real one
    sub_instructions: str | None = None  # an FGR2R file, "clauses" or "none"
    frozen: str | None = None  # weights whose names begin with a match do not learn
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # auto is bf16 on a GPU that has it
    best_by: Literal["sr", "spl", "sr+spl"] = "sr"

    imitation_weight: NonNegativeFloat = 0.5
    a2c_weight: NonNegativeFloat = 1.0
    correction_weight: NonNegativeFloat = 0.0  # cross-entropy towards the goal, along sampled walks
    end_at_goal: bool = False  # a sampled walk ends with its step on the goal, whatever it chose there
    follow_detours: bool = False  # rewards and corrections lead along the path, not straight to its goal
    distillation_weight: NonNegativeFloat = 0.0  # towards an ensemble's scores; `vlnse distill` sets it
    attention_weight: NonNegativeFloat = 0.5  # for architectures that keep a history
    entropy_weight: NonNegativeFloat = 0.01
    discount: float = Field(0.9, ge=0, le=1)
    reward: Literal["plain", "ndtw-hops", "ndtw-metres"] = "ndtw-hops"
    max_objects: PositiveInt = 20  # on REVERIE, a viewpoint's first so many. Evaluation takes them all
    environmental_dropout: bool = False  # on augmented batches, drop the same channels all episode
    # A speaker that rewrites each augmented batch's instructions, seeing the channels that the policy will.
    speaker: str | None = None

    @model_validator(mode="after")
    def _learns(self) -> Self:
        if not (self.imitation_weight or self.samples):
            raise ValueError(
                "imitation_weight, a2c_weight and correction_weight are all 0, so nothing is learnt"
            )
        if self.speaker and not self.augmented:
            raise ValueError("a speaker needs augmented paths to describe. Give --augmented too")
        try:
            re.compile(self.frozen or "")
        except re.error as error:
            raise ValueError(f"frozen is not a regular expression: {error}") from None
        return self

    def freezes(self, weight: str) -> bool:
        return bool(self.frozen and re.match(self.frozen, weight))

    @property
    def samples(self) -> bool:
        return bool(self.a2c_weight or self.correction_weight or self.distillation_weight)


# An architecture takes those sizes that its config has, and adds its own `presets` to these.
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "small": {
        "model": {
            "hidden": 128,
            "heads": 4,
            "feed_forward": 128,
            "text_layers": 2,
            "step_layers": 2,
            "dropout": 0.0,
            "attention_dropout": 0.0,
        },
        "val_split": "val_unseen:a",  # which leaves half b for `vlnse search --holdout`
        "iterations": 2880,
        "periods": 8,
        "batch": 32,
        "length_pool": 16,
        "optimizer": "muon",
        "learning_rate": 2e-3,
        "warmup": 40,
        "weight_decay": 0.1,
        "gradient_norm": 5.0,
        "imitation_weight": 1.0,
        "correction_weight": 0.5,
        "follow_detours": True,
        "feature_dropout": 0.2,
        "symmetry": True,
        "validate_every": 180,
    },
    "quick": {  # else as small
        "model": {"text_layers": 1, "step_layers": 1},
        "iterations": 1200,
        "periods": 10,
        "optimizer": "adamw",
        "learning_rate": 1e-3,
        "final_rate": 0.1,
        "symmetry": False,  # too short a run to learn its buildings by heart
        "validate_every": 60,
    },
    "tiny": {
        "model": {
            "hidden": 64,
            "heads": 2,
            "feed_forward": 128,
            "text_layers": 1,
            "step_layers": 2,
            "dropout": 0.0,
            "attention_dropout": 0.0,
            "max_moves": 8,
        },
        "min_word_count": 1,
        "iterations": 360,
        "batch": 32,
        "length_pool": 16,
        "learning_rate": 2e-3,
        "warmup": 30,
        "final_rate": 0.2,
        "gradient_norm": 1.0,
        "imitation_weight": 1.0,
        "a2c_weight": 0.2,
        "feature_dropout": 0.0,
        "periods": 6,
        "validate_every": 60,
    },
}


def resolve_config(chosen: Mapping[str, Any]) -> TrainConfig:
    """A preset under the user's settings. `model` keeps only the user's: see `preset_sizes`."""
    for needed in ("arch", "preset"):
        if not isinstance(chosen.get(needed), str):
            raise InputError(f"Give --{needed}, or set {needed} in the config file.")
    check_names(TrainConfig, chosen, chosen["preset"], PRESETS)
    settings = _preset(chosen["arch"], chosen["preset"])
    return parse(TrainConfig, {**settings, "model": {}, **chosen}, "Training settings")


def check_names(
    kind: type[RunConfig], chosen: Mapping[str, Any], preset: str, presets: Mapping[str, Any]
) -> None:
    if typos := chosen.keys() - kind.model_fields.keys():
        raise unknown_name("setting", min(typos), kind.model_fields)
    if preset not in presets:
        raise unknown_name("preset", preset, presets)


def preset_sizes(config: TrainConfig) -> dict[str, Any]:
    """The preset's model settings, which give way to those of `init`, and those to the user's."""
    sizes, known = _preset(config.arch, config.preset).get("model", {}), architecture(config.arch).Config
    return {name: size for name, size in sizes.items() if name in known.model_fields}


def is_presets_frozen(config: TrainConfig) -> bool:
    return bool(config.frozen and config.frozen == _preset(config.arch, config.preset).get("frozen"))


def _preset(arch: str, name: str) -> dict[str, Any]:
    base = _preset(arch, "small") if name == "quick" else {}
    return merged(base, PRESETS[name], architecture(arch).presets.get(name, {}))


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, also within tables."""
    result: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
            result[key] = merged(result[key], value) if both_tables else value
    return result


def chosen_settings(file: Path | None, assignments: Sequence[str] | None, **flags: Any) -> dict[str, Any]:
    """What the user asked for: a flag wins over `--set`, and that over `--config`."""
    return merged(
        read_config_file(file) if file else {},
        read_assignments(assignments or []),
        {name: value for name, value in flags.items() if value is not None},
    )


def read_config_file(path: Path) -> dict[str, Any]:
    """TOML, or JSON by its suffix. A run's own run.json serves too."""
    if path.suffix.lower() == ".json":
        settings = parse(dict[str, Any], read_json(path), path)
        return parse(dict[str, Any], settings.get("config", settings), path)
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. A config file is TOML, or JSON if named .json."
        ) from None


def read_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """From flags such as `batch=16` and `model.hidden=256`. Validation gives the values their types."""
    layers = []
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as batch=16, not {json.dumps(assignment)}.")
        value: Any = None if text == "null" else text
        for key in reversed(name.replace("-", "_").split(".")):
            value = {key: value}
        layers.append(value)
    return merged(*layers)
