"""Members and bundles with seeded weights."""

import torch

from benchmarks.members import WORDS, make_bundle, make_member

__all__ = ["WORDS", "make_bundle", "make_member", "sharp_member"]


def sharp_member(arch, seed=0, gain=4):
    """With torch's default weights, attention is too flat for a mistake in it to show."""
    member = make_member(arch, hidden=128, layers=2, seed=seed)
    with torch.no_grad():
        for name, weight in member.policy.named_parameters():
            if name.endswith(("query.weight", "key.weight")):
                weight *= gain
    return member
