"""`vlnse eval` on an ensemble file, which runs under torch, beside its bundle."""

from pathlib import Path

from benchmarks.commands import timed
from vlnse.world.features import open_features


def main(ensemble: Path, bundle: Path, data: Path, features: Path, split: str, rounds: int = 1) -> None:
    """Whole commands, loading included, in turns. Search, report and distill stand on the torch path too."""
    inputs = "--data", data, "--features", features, "--split", split
    open_features(features)  # which converts them, once
    for _ in range(rounds):
        timed("eval --ensemble", 1, "vlnse", "eval", "--ensemble", ensemble, *inputs)
        timed("eval --bundle", 1, "vlnse", "eval", "--bundle", bundle, *inputs)
