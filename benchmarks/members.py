"""Members with seeded weights. They prove arithmetic and speed, and cannot navigate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from vlnse.members.member import Member
from vlnse.models.registry import architecture
from vlnse.world.feature_identity import FeatureIdentity
from vlnse.world.text import tokenizer_from_texts
from vlnse_export.bundling import export_members

WORDS = (
    "walk go turn left right past the a sofa table stairs door kitchen bedroom hall and then stop "
    "wait at by into through pass enter exit up down , ."
)


def make_member(
    arch: str = "prevalent",
    hidden: int = 64,
    layers: int = 1,
    width: int = 32,
    seed: int = 0,
    **settings: Any,
) -> Member:
    kind = architecture(arch)
    tokenizer = tokenizer_from_texts(kind.text_kind, [WORDS], min_count=1)
    sizes = {
        "hidden": hidden,
        "heads": max(1, hidden // 64),
        "feed_forward": 4 * hidden,
        "text_layers": layers,
        "step_layers": layers,
        "embedding": hidden // 2,
        "feature_width": width,
        "vocab_size": tokenizer.size,
    }
    config = {name: size for name, size in sizes.items() if name in kind.Config.model_fields} | settings
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        policy = kind(kind.Config(**config)).eval()
    objects = FeatureIdentity(width=policy.object_width) if policy.object_width else None
    return Member(f"{arch}-{seed}", policy, tokenizer, FeatureIdentity(width=width, objects=objects))


def make_full_size(arch: str = "prevalent", seed: int = 0, **settings: Any) -> Member:
    """At the published sizes and feature widths."""
    fields = architecture(arch).Config.model_fields
    sizes = {name: field.default for name, field in fields.items() if not field.is_required()}
    return make_member(
        arch, seed=seed, **sizes | {"width": 768 if "panorama_layers" in fields else 2048} | settings
    )


def make_bundle(
    folder: Path,
    members: int = 2,
    hidden: int = 64,
    layers: int = 1,
    width: int = 32,
    seed: int = 0,
    archs: Sequence[str] = ("prevalent",),
    max_tokens: int = 80,
) -> Path:
    """Members take the architectures in turn."""
    made = [
        make_member(archs[index % len(archs)], hidden, layers, width, seed + index, max_tokens=max_tokens)
        for index in range(members)
    ]
    bundle = folder / "seeded.bundle"
    export_members(made, "sum", bundle, {"weights": "seeded"})
    return bundle
