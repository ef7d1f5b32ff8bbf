"""Checkpoints as the authors' training code saves them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlnse.base.errors import InputError, some_of
from vlnse.base.files import parse
from vlnse.members.checkpoint_files import authors_weights, read_pickle
from vlnse.members.frozen import check_settings, frozen_encoders
from vlnse.members.member import Member, empty_policy, fill
from vlnse.members.vocabulary import load_tokenizer, usual_vocabulary
from vlnse.models.checkpoint_keys import CheckpointKeys, Shapes
from vlnse.models.policy import ANGLE_WIDTH, Policy
from vlnse.models.registry import architecture, architectures
from vlnse.world.feature_identity import FeatureIdentity


def architecture_of(weights: dict[str, Tensor]) -> type[Policy] | None:
    """The first whose keys they have. past-action adds no weights, so only `arch` can ask for that."""
    for kind in architectures().values():
        if kind.checkpoint and any(re.search(kind.checkpoint.marker, key) for key in weights):
            return kind
    return None


def load_checkpoint(
    path: Path,
    name: str,
    vocab: Path | str | None = None,
    allow_pretraining: bool = False,
    arch: str | None = None,
    **settings: Any,
) -> Member:
    theirs = authors_weights(saved := read_pickle(path))
    if not (matching := architecture_of(theirs)) or not (keys := matching.checkpoint):
        raise InputError(
            f"{path} is not a navigation checkpoint of Recurrent VLN-BERT, EnvDrop, HAMT, DUET or ETPNav. It "
            "may be another project's, or pretraining weights, which cannot navigate until `vlnse train "
            "--init` trains them."
        )
    found, kind = matching.arch, architecture(arch or matching.arch)
    if issubclass(matching, kind):  # to its users, a DUET for REVERIE is a "duet" too
        kind = matching
    if kind.checkpoint is not keys:
        raise InputError(f"{path} has the weights of a {found} model, but its entry says arch {arch!r}.")
    is_pretraining = keys.pretraining and any(re.search(keys.pretraining, key) for key in theirs)
    if is_pretraining and not allow_pretraining:
        raise InputError(
            f"{path} is a {found} model's pre-training file, which navigates far worse than the fine-tuned "
            "model of the published figures. Fine-tune it with `vlnse train --init`. To run it as it is, "
            'list it in an ensemble file as {"path": ..., "pretraining": true}.'
        )
    frozen = {
        match[1]: theirs[match[0]] for key in theirs if keys.frozen and (match := re.match(keys.frozen, key))
    }
    try:
        theirs = keys.prepare(theirs)
        sizes = keys.sizes(Shapes(keys, theirs))
        lacking = ANGLE_WIDTH - keys.angle_width(Shapes(keys, theirs)) if keys.angle_width else 0
    except InputError as error:
        raise InputError(f"{path} has a {found} model's weights, but {error}") from None
    if lacking < 0 or lacking % 4:
        raise InputError(
            f"{path} was trained with --angleFeatSize {ANGLE_WIDTH - lacking}. Only multiples of 4 up to "
            f"{ANGLE_WIDTH} are supported."
        )

    config = parse(kind.Config, sizes | settings, path)
    policy = empty_policy(kind, config)
    wanted = policy.state_dict()
    labels = {key: keys.theirs(key) for key in wanted}
    if unknown := [key for key in theirs.keys() - labels.values() if not re.search(keys.unused, key)]:
        raise InputError(f"{path} has weights that a {found} model does not: {some_of(unknown)}.")
    ours = {
        key: _own_copy(theirs[label], wanted[key], lacking)
        for key, label in labels.items()
        if label in theirs
    }
    fill(policy, ours, path, labels)

    assumed = [f"arch {found}"] if arch is None else []
    assumed += [
        f"{field} {getattr(config, field)}"
        for field in ("subout", "no_lang_ca", "max_tokens", "max_moves")
        if field not in settings and hasattr(config, field)
    ]
    if vocab is None:
        if kind.text_kind == "words":
            raise InputError(
                f"{path} does not carry its vocabulary. In an ensemble file, give it as "
                '{"path": ..., "vocab": "train_vocab.txt"}.'
            )
        vocab = usual_vocabulary(config.vocab_size)
        assumed.append(f"vocab {vocab}")
    tokenizer = load_tokenizer(kind.text_kind, vocab)
    if tokenizer.size != config.vocab_size:
        raise InputError(
            f"{path} was trained with {config.vocab_size} tokens, and the vocabulary {vocab} gives "
            f'{tokenizer.size}. Give the one that it was trained with as its "vocab" in the ensemble file.'
        )
    if frozen:
        check_settings(saved, path)
        encoders, features = frozen_encoders(frozen, config.feature_width)
        return Member(name, policy, tokenizer, features, assumptions=(*assumed,), frozen=encoders)
    features = FeatureIdentity(
        width=config.feature_width,
        name=_published_features(keys, path, config.feature_width),
        objects=FeatureIdentity(width=policy.object_width) if policy.object_width else None,
    )
    return Member(name, policy, tokenizer, features, assumptions=(*assumed,))


def _published_features(keys: CheckpointKeys, path: Path, width: int) -> str | None:
    """A model lies in its published folder, or in that folder's ckpts/. `path` may be a link to it."""
    folders = [folder.name for each in (path.resolve(), path.absolute()) for folder in each.parents[:2]]
    return keys.features.get(width) or next(filter(None, map(keys.features_by_folder.get, folders)), None)


def _own_copy(weight: Tensor, wanted: Tensor, lacking: int) -> Tensor:
    """A copy, because the authors' trainer overwrites its files in place.

    A model that repeats its angles fewer times than ours, `lacking` values fewer, gets zeros for the rest.
    """
    weight = weight.to(torch.float32, copy=True)
    if lacking and weight.ndim == wanted.ndim == 2:
        rows, columns = (size - own for size, own in zip(wanted.shape, weight.shape, strict=True))
        if {rows, columns} == {0, lacking}:
            return torch.nn.functional.pad(weight, (0, columns, 0, rows))
    return weight
