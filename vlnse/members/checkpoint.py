"""Checkpoints as the authors' training code saves them."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vlnse.base.errors import InputError, some_of
from vlnse.base.files import parse
from vlnse.members.authors_keys import LAYOUTS, Layout
from vlnse.members.member import Member, empty_policy, fill
from vlnse.members.vocabulary import BERT, load_tokenizer
from vlnse.models.policy import ANGLE_WIDTH
from vlnse.models.registry import architecture
from vlnse.world.feature_identity import FeatureIdentity

HEAD_WIDTH = 64
PUBLISHED_WIDTH = 2048


def read_pickle(path: Path) -> Any:
    """Tensors and plain values only: nothing in the file is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # Mapping the file skips the optimiser's state, which is two thirds of it.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file raises nearly anything from inside torch
        code = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and code:
            raise InputError(
                f"{path} is a pickle that would run code ({code[1]}), so it was not loaded. "
                "If you trust it, save it again with only its tensors."
            ) from None
        raise InputError(f"{path} is not a checkpoint, or is cut off. Download or copy it again.") from None


def navigation_weights(saved: Any) -> dict[str, Tensor]:
    """By "<part>/<key>". Empty for a file that the authors' navigation trainers did not write."""
    return {
        f"{part}/{re.sub(r'(^|(?<=[.]))module[.]', '', str(key))}": weight
        for part, content in (saved.items() if isinstance(saved, dict) else ())
        if isinstance(content, dict) and isinstance(content.get("state_dict"), dict)
        for key, weight in content["state_dict"].items()
        if isinstance(weight, Tensor)
    }


def load_checkpoint(
    path: Path, name: str, vocab: Path | str | None = None, arch: str | None = None, **settings: Any
) -> Member:
    theirs = navigation_weights(read_pickle(path))
    found = _architecture_of(theirs, path)
    layout = LAYOUTS[found]
    kind = architecture(arch or found)
    if LAYOUTS.get(kind.arch) is not layout:
        raise InputError(f"{path} has the weights of a {found} model, but its entry says arch {arch!r}.")

    config = parse(kind.Config, sizes_of(found, layout, theirs, path) | settings, path)
    policy = empty_policy(kind, config)
    labels = {key: layout.theirs(key) for key in policy.state_dict()}
    if unknown := [key for key in theirs.keys() - labels.values() if not re.search(layout.unused, key)]:
        raise InputError(f"{path} has weights that a {found} model does not: {some_of(unknown)}.")
    # Copies, because the authors' trainer overwrites its files in place.
    ours = {
        key: theirs[label].to(torch.float32, copy=True) for key, label in labels.items() if label in theirs
    }
    fill(policy, ours, path, labels)

    assumed = [f"arch {found}"] if arch is None else []
    assumed += [
        f"{field} {getattr(config, field)}"
        for field in ("subout", "max_tokens", "max_moves")
        if field not in settings and hasattr(config, field)
    ]
    if vocab is None:
        if kind.text_kind == "words":
            raise InputError(
                f"{path} does not carry its vocabulary. In an ensemble file, give it as "
                '{"path": ..., "vocab": "train_vocab.txt"}.'
            )
        vocab = BERT
        assumed.append(f"vocab {vocab}")
    tokenizer = load_tokenizer(kind.text_kind, vocab)
    if tokenizer.size != config.vocab_size:
        raise InputError(
            f"{path} was trained with {config.vocab_size} tokens, and the vocabulary {vocab} gives "
            f'{tokenizer.size}. Give the one that it was trained with as its "vocab" in the ensemble file.'
        )
    origin = layout.features if config.feature_width == PUBLISHED_WIDTH else None
    return Member(
        name,
        policy,
        tokenizer,
        FeatureIdentity(width=config.feature_width, name=origin),
        assumptions=(*assumed,),
    )


def _architecture_of(weights: dict[str, Tensor], path: Path) -> str:
    for arch, layout in LAYOUTS.items():
        if any(key.startswith(layout.marker) for key in weights):
            return arch
    raise InputError(
        f"{path} is not a navigation checkpoint of Recurrent VLN-BERT or EnvDrop. It may be another "
        "project's, or pretraining weights, which cannot navigate until `vlnse train --init` trains them."
    )


def sizes_of(arch: str, layout: Layout, weights: dict[str, Tensor], path: object) -> dict[str, int]:
    def shape(key: str) -> torch.Size:
        label = layout.theirs(f"{key}.weight")
        if label not in weights or weights[label].ndim != 2:
            raise InputError(f"{path} lacks the matrix {label}.")
        return weights[label].shape

    def layers(key: str) -> int:
        prefix = layout.theirs(key).split(".0.")[0]
        numbers = (re.match(rf"{re.escape(prefix)}\.(\d{{1,3}})\.", label) for label in weights)
        return 1 + max((int(number[1]) for number in numbers if number), default=0)

    if arch == "envdrop":
        (vocab_size, embedding), (view_width, hidden) = shape("tokens"), shape("view_query")
        sizes = {"embedding": embedding, "pose_width": shape("pose")[0]}
    else:
        (vocab_size, hidden), view_width = shape("text.tokens"), shape("view")[1]
        sizes = {
            "heads": max(1, hidden // HEAD_WIDTH),
            "positions": shape("text.positions")[0],
            "feed_forward": shape("text.layers.0.feed_forward.expand")[0],
            "text_layers": layers("text.layers.0.attention.query.weight"),
        }
        if arch == "prevalent":
            sizes["step_layers"] = layers("readers.0.query.weight")
    return sizes | {"vocab_size": vocab_size, "hidden": hidden, "feature_width": view_width - ANGLE_WIDTH}
