"""Everything that a run needs, loaded and checked before its first iteration."""

import hashlib
import math
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlnse.base.errors import InputError, some_of, unknown_name
from vlnse.base.files import parse
from vlnse.members.checkpoint import architecture_of
from vlnse.members.checkpoint_files import authors_weights, read_pickle
from vlnse.members.ensemble_file import is_ensemble_file, read_ensemble_file
from vlnse.members.member import History, union
from vlnse.members.snapshot import is_safetensors, read_header
from vlnse.models.duet import Duet
from vlnse.models.duet_reverie import ReverieDuet
from vlnse.models.etpnav import Etpnav
from vlnse.models.past_action import PastAction
from vlnse.models.policy import Policy
from vlnse.models.registry import architecture
from vlnse.training.config import TrainConfig, is_presets_frozen, preset_sizes
from vlnse.training.guidance import with_clauses
from vlnse.training.origins import Origin, part_name, read_origin, vocabulary_named
from vlnse.training.run_folder import RunRecord
from vlnse.training.site_words import with_new_rows, with_words
from vlnse.training.teacher import Teacher
from vlnse.world import feature_files
from vlnse.world.annotations import NEEDS_HABITAT
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.features import LOGITS, ViewFeatures, check_features, check_scale, open_features
from vlnse.world.routes import routes_of
from vlnse.world.splits import Split, load_split
from vlnse.world.text import Tokenizer, tokenizer_from_texts

_TOKEN_STEP = 80  # limits on tokens grow in steps of the published one


@dataclass(frozen=True)
class Setup:
    config: TrainConfig  # with every field of `model` filled in
    splits: list[Split]  # the real one, then any augmented one
    validation: Split
    features: ViewFeatures
    tokenizer: Tokenizer
    origin: Origin | None
    guidance: str | None  # where the attention loss's sub-instructions come from
    teacher: Teacher | None

    def fresh_policy(self, seed: int) -> tuple[Policy, list[str]]:
        """And what to say of its weights."""
        torch.manual_seed(seed)
        kind = architecture(self.config.arch)
        policy = kind(kind.Config(**self.config.model))
        policy.initialise()
        if not self.origin:
            return policy, ["Starting from random weights."]
        report = with_new_rows(self.origin, policy, self.tokenizer.size).load_into(policy)
        if self.origin.features and (reason := self.origin.features.conflict(self.features.identity)):
            report.append(f"--init was trained on other view features than --features: {reason}.")
        return policy, report

    def check_frozen(self, policy: Policy) -> None:
        """A preset freezes weights because it expects them to be pre-trained."""
        config, names = self.config, [name for name, _ in policy.named_parameters()]
        frozen = set(filter(config.freezes, names))
        if config.frozen and not frozen:
            parts = some_of({name.partition(".")[0] for name in names}, 30)
            raise InputError(f"frozen matches no weight, so all would learn. Their names begin with {parts}.")
        loaded = (
            with_new_rows(self.origin, policy, self.tokenizer.size).fitting(policy) if self.origin else {}
        )
        if is_presets_frozen(config) and (random := frozen - loaded.keys()):
            raise InputError(
                f"The preset {config.preset} freezes {len(random)} tensors that no --init supplies, so "
                f"they would stay random: {some_of(set(map(part_name, random)))}. Give --init a pre-trained "
                f"{config.arch} model of these sizes and features, or let all learn with --set frozen=null."
            )

    def history(self) -> History:
        """Members that training starts or learns from bring their buildings, or our ignorance of them."""
        before = [source.history for source in (self.origin, self.teacher) if source]
        trained = [scan for split in self.splits for scan in split.scans]
        selected = self.validation.scans if self.config.snapshots == "best" else []
        return History(
            trained_on=union([trained, *(history.trained_on for history in before)]),
            selected_on=union([selected, *(history.selected_on for history in before)]),
            val_split=self.validation.name,
            notes=self._notes() | {"config": self.config.model_dump(mode="json")} | self._routes(before),
        )

    def _routes(self, before: list[History]) -> dict[str, Any]:
        """For each building that has a split to itself, all the routes there that have been used."""
        used = [*self.splits, *[self.validation] * (self.config.snapshots == "best")]
        routes = {}
        for scan in {split.scans[0] for split in used if len(split.scans) == 1}:
            parts = [history.routes_in(scan) for history in before]
            if None not in parts:
                own = routes_of(e for split in used for e in split.episodes if e.scan == scan)
                routes[scan] = sorted(own.union(*filter(None, parts)))
        return {"routes": dict(sorted(routes.items()))} if routes else {}

    def record(self) -> RunRecord[TrainConfig]:
        contents = dict(
            zip(["train_split", "augmented"], (split.digest for split in self.splits), strict=False)
        )
        contents["val_split"], contents["features"] = self.validation.digest, self.features.digest
        contents["vocab"] = hashlib.sha256(self.tokenizer.definition.encode()).hexdigest()
        if self.teacher:
            contents["the ensemble"] = self.teacher.digest
        return RunRecord[TrainConfig](config=self.config, contents=contents, notes=self._notes())

    def _notes(self) -> dict[str, Any]:
        return {"sub_instructions": self.guidance} if self.guidance else {}


def set_up(
    config: TrainConfig,
    data: Path,
    views: Path | ViewFeatures,
    teacher: Teacher | None = None,
    *,
    features_name: str | None = None,
    drop_logits: bool = False,
    objects: Path | None = None,
) -> Setup:
    """`features_name` and `drop_logits` say how to open `views`, if that is a file."""
    has_objects = bool(objects or (isinstance(views, ViewFeatures) and views.objects))
    if has_objects and config.arch == Duet.arch:
        config = config.model_copy(update={"arch": ReverieDuet.arch})
    open_split = partial(load_split, data, language=config.language, objects=has_objects)
    if bool(config.distillation_weight) != bool(teacher):
        raise InputError("distillation_weight must be above 0 for `vlnse distill`, and 0 for `vlnse train`.")
    kind = architecture(config.arch)
    if issubclass(kind, Etpnav):
        raise InputError(NEEDS_HABITAT)
    if typos := config.model.keys() - kind.Config.model_fields.keys():
        raise unknown_name(f"{config.arch} model setting", min(typos), kind.Config.model_fields)
    real, guidance = open_split(config.train_split), None
    if issubclass(kind, PastAction) and config.attention_weight:
        real, guidance = _with_sub_instructions(real, config.sub_instructions, data)
    splits = [real]
    if config.augmented:
        splits.append(open_split(config.augmented, fill_paths=True))
    validation = open_split(config.val_split)
    for split in (*splits, validation):
        split.require_winnable()
    _check_objects(kind, has_objects, splits)
    origin = read_origin(config.init, config.vocab, teacher) if config.init else None
    if isinstance(views, ViewFeatures):
        features = views.at_width(_width_to_keep(views.width, origin, config) or views.width)
    else:
        width = _width_to_keep(feature_files.read_header(views).width, origin, config)
        features = open_features(views, name=features_name, width=width, drop_logits=drop_logits)
    features = features.with_object_file(objects)
    for split in (*splits, validation):
        features.require(split)
    if teacher:
        check_features(teacher.spec.features, features, real)

    if origin:
        if origin.text_kind != kind.text_kind:
            raise InputError(
                f"--init {config.init} reads {origin.text_kind}, and {config.arch} reads {kind.text_kind}."
            )
        tokenizer = origin.tokenizer
        _check_scale(_first_member(config.init or ""), features)
    elif config.vocab:
        tokenizer = vocabulary_named(kind.text_kind, config.vocab)
    else:
        texts = (episode.instruction for episode in real.episodes)
        tokenizer = tokenizer_from_texts(kind.text_kind, texts, config.min_word_count)
    sites = [split for split in splits if split.of_site]
    for site in sites:
        told = [episode.instruction for episode in site.episodes]
        tokenizer = with_words(tokenizer, kind.text_kind, told).having_learnt(told)

    inherited = {
        name: size
        for name, size in (origin.sizes if origin else {}).items()
        if name in kind.Config.model_fields
    }
    given: dict[str, Any] = {"feature_width": features.width, "vocab_size": tokenizer.size}
    if features.objects:
        is_shared = features.objects.width == features.width and not inherited.get("object_width")
        given["object_width"] = None if is_shared else features.objects.width
    sized = parse(kind.Config, preset_sizes(config) | inherited | given, "Model settings")
    base = sized.model_dump()
    for split in (real, *sites):
        base |= _limits(split, tokenizer, base, sized.move_cap)
    model = parse(kind.Config, base | config.model | given, "Model settings")
    config = config.model_copy(update={"model": model.model_dump()})
    return Setup(config, splits, validation, features, tokenizer, origin, guidance, teacher)


def _check_objects(kind: type[Policy], has_objects: bool, splits: list[Split]) -> None:
    reads_objects = issubclass(kind, ReverieDuet)
    if has_objects and not reads_objects:
        raise InputError(f"{kind.arch} reads no objects. With --objects, give --arch duet.")
    if not has_objects and (reads_objects or any(split.seeks_objects for split in splits)):
        raise InputError(
            "On REVERIE an agent learns to name an object. Give the objects' features with --objects, and "
            "train --arch duet."
        )


def _width_to_keep(stored: int, origin: Origin | None, config: TrainConfig) -> int | None:
    """If the file ends in logits that --init never read. A run that has read them says so in its settings."""
    if origin and origin.features and origin.features.width == stored - LOGITS:
        return parse(int, config.model.get("feature_width", origin.features.width), "model.feature_width")
    return None


def architecture_to_continue(init: str) -> str | None:
    """That of the member at `init`, or None for other weights."""
    path = _first_member(init)
    if not path.is_file():
        return None
    if is_safetensors(path):
        return read_header(path).arch
    kind = architecture_of(authors_weights(read_pickle(path)))
    return kind.arch if kind else None


def _first_member(init: str) -> Path:
    path = Path(init).expanduser()
    if path.exists() and is_ensemble_file(path):
        return Path(read_ensemble_file(path).members[0].path)
    return path


def _check_scale(init: Path, features: ViewFeatures) -> None:
    """Training may go on with other features. But weights that are kept expect values of the same size."""
    if init.is_file() and is_safetensors(init):
        trained_on = read_header(init).features
        if trained_on.width == features.width:
            check_scale(trained_on, features)
    else:
        check_scale(FeatureIdentity(width=features.width), features)


def _limits(
    split: Split, tokenizer: Tokenizer, model: dict[str, Any], move_cap: int | None
) -> dict[str, int]:
    """Raise the limits where episodes are longer than R2R's, as R4R's and RxR's are."""
    sample = split.episodes[:: max(1, len(split.episodes) // 5000)]
    lengths = [
        len(e.token_ids or ()) or tokenizer.encode(e.instruction, _TOKEN_STEP).full_length for e in sample
    ]
    tokens = _TOKEN_STEP * math.ceil(np.percentile(lengths, 98) / _TOKEN_STEP)
    # On R2R each architecture keeps its own, such as HAMT's 60.
    tokens = tokens if tokens > _TOKEN_STEP else 0
    # REVERIE's paths are R2R's, but for a handful.
    moves = 0 if split.seeks_objects else 2 * max(len(episode.path) - 1 for episode in split.episodes)
    return {
        "max_tokens": min(max(model["max_tokens"], tokens), model.get("positions", sys.maxsize)),
        "max_moves": min(max(model["max_moves"], moves), move_cap or sys.maxsize),
    }


def _with_sub_instructions(split: Split, source: str | None, data: Path) -> tuple[Split, str]:
    if source == "none":
        return split.subset(
            replace(e, sub_instructions=None) for e in split.episodes
        ), "none: no attention loss"
    if source == "clauses":
        return split.subset(map(with_clauses, split.episodes)), "automatic clauses, not FGR2R's annotations"
    beside = data / f"FGR2R_{split.name.partition(':')[0]}.json"
    if source or (beside.exists() and not any(episode.sub_instructions for episode in split.episodes)):
        annotated = {(e.id, e.path): e for e in load_split(data, source or str(beside)).episodes}
        split = split.subset(
            replace(e, sub_instructions=own.sub_instructions, chunk_views=own.chunk_views)
            for e in split.episodes
            for own in [annotated.get((e.id, e.path), e)]
        )
    count = sum(bool(episode.sub_instructions) for episode in split.episodes)
    if not count:
        raise InputError(
            f"The attention loss needs sub-instructions, and there are none for split {split.name}. "
            f"Give FGR2R's file with --sub-instructions, or put it at {beside}. Or pass "
            "`--sub-instructions clauses` for an automatic split into clauses, or `none` to do without."
        )
    return split, f"FGR2R, for {count} of {len(split.episodes)} instructions"
