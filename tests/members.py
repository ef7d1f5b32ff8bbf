"""Seeded members and bundles, which tests share with the benchmarks."""

from benchmarks.members import WORDS, make_bundle, make_member

__all__ = ["WORDS", "make_bundle", "make_member"]
