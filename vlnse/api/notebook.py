"""The commands' work, as functions. Each raises InputError where its command would print an error."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from vlnse.base.errors import InputError
from vlnse.base.files import parse
from vlnse.base.terminal import progress
from vlnse.evaluation import local
from vlnse.evaluation.walks import Evaluation
from vlnse.world import features as feature_files
from vlnse.world.features import ViewFeatures
from vlnse.world.splits import Split, halves, load_split
from vlnse.world.trajectories import check_trajectories_output, read_submission

if TYPE_CHECKING:
    from vlnse.api.navigator import Navigator

Name: TypeAlias = str | os.PathLike[str]


def open_split(data: Name, split: Name, language: str | None = None) -> Split:
    """`split` is a name, such as val_unseen or val_unseen:a, or a file's path."""
    return load_split(Path(data), os.fspath(split), language)


def open_features(
    path: Name, name: str | None = None, drop_logits: bool = False, objects: Name | None = None
) -> ViewFeatures:
    """`name` says what the features are, such as places365, where their file does not."""
    features = feature_files.open_features(Path(path), name=name, drop_logits=drop_logits)
    return features.with_object_file(Path(objects)) if objects else features


def evaluate(
    ensemble: "Name | Navigator",
    split: Split,
    features: ViewFeatures,
    *,
    out: Name | None = None,
    no_revisit: bool = False,
) -> Evaluation:
    """Walk a split under a bundle, an ensemble file, or what `load` gave. `out` takes the trajectories."""
    from vlnse.api.navigator import Navigator, load

    if out is not None:
        check_trajectories_output(Path(out))
    engine = (ensemble if isinstance(ensemble, Navigator) else load(ensemble)).loaded.with_members.ensemble
    features = feature_files.features_for(engine.spec.features, features)
    with progress(split.name, len(split.episodes)) as advance:
        evaluation = local.evaluate(engine, split, features, no_revisit=no_revisit, advance=advance)
    if out is not None:
        evaluation.write_trajectories(Path(out))
    return evaluation


def score(trajectories: Name, split: Split) -> dict[str, float]:
    """The metrics of a file of walks. Its "episodes" says how many of the split's it covers."""
    split.require_goals()
    return read_submission(Path(trajectories), split).metrics()


def find_ensemble(
    sources: Name | Sequence[Name],
    split: Split,
    features: ViewFeatures,
    out: Name,
    *,
    holdout: bool | Split = False,
    memory: float = 8.0,
    device: str = "auto",
    **settings: Any,
) -> dict[str, Any]:
    """As `vlnse search --json`. `settings` are beam, size, min_size, exhaustive, metric, rule and vote.

    `holdout` is a split to report on, or True to choose on half of `split` and report on the other half.
    """
    from vlnse.base.distributed import Group
    from vlnse.search import run, strategy, summary

    paths = [Path(sources)] if isinstance(sources, str | os.PathLike) else list(map(Path, sources))
    if not paths:
        raise InputError("Give at least one run, member or ensemble file to search.")
    chosen, other = halves(split) if holdout is True else (split, holdout or None)
    findings = run.search(
        paths,
        chosen,
        features,
        Path(out),
        parse(strategy.Settings, settings, "Search settings"),
        Group(),
        holdout=other,
        memory=memory,
        device=device,
    )
    return summary.as_json(findings, Path(out))


def train(
    data: Name,
    features: ViewFeatures,
    out: Name,
    *,
    arch: str,
    preset: str,
    device: str = "auto",
    **settings: Any,
) -> list[Path]:
    """Train or resume a run, and give its snapshots. `settings` are those of `vlnse train --set`."""
    from vlnse.base.distributed import Group
    from vlnse.training import config, setup, trainer

    named = {
        name: os.fspath(each) if isinstance(each, os.PathLike) else each for name, each in settings.items()
    }
    resolved, group = config.resolve_config({"arch": arch, "preset": preset, **named}), Group()
    return trainer.train(setup.set_up(resolved, Path(data), features), Path(out), group.device(device), group)
