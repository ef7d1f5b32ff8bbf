"""A search from start to end."""

import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.files import check_writable, key_of
from vlnse.base.terminal import note
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.search.budget import GB, Demand
from vlnse.search.contenders import load_contenders
from vlnse.search.evaluator import SharedEvaluator
from vlnse.search.findings import Findings, best_by_size, gather_findings
from vlnse.search.results import VERSION, Work, table_path
from vlnse.search.sources import find_contenders
from vlnse.search.strategy import Settings, demand_of, explore
from vlnse.world.features import check_features, open_features
from vlnse.world.splits import Split


def search(
    sources: Sequence[Path],
    split: Split,
    feature_file: Path,
    out: Path,
    settings: Settings,
    group: Group,
    *,
    holdout: Split | None = None,
    memory: float = 8.0,
    device: str = "auto",
    features_name: str | None = None,
    drop_logits: bool = False,
) -> Findings:
    """Choose on `split`, report also on `holdout`, and write `out` and its table. `memory` is in GB."""
    started = time.monotonic()
    splits = [split] if holdout is None else [split, holdout]
    for each in splits:
        each.require_goals()
    _check_target(out, sources)
    entries = find_contenders(sources)
    demand = demand_of(len(entries), settings)

    with _work_folder(out, group) as home:
        contenders = load_contenders(entries, group.device(device), memory * GB, home)
        features = open_features(
            feature_file, name=features_name, width=contenders.features.width, drop_logits=drop_logits
        )
        for each in splits:
            check_features(contenders.features, features, each)
        key = key_of(
            VERSION, version("vlnse"), contenders.key, features.digest, split.digest, settings.model_dump()
        )
        if any(each != key for each in group.gather(key)):
            raise InputError("The processes of this search were given different members, data or settings.")
        if (home / key).exists() and group.is_main:
            note(f"Resuming from {home}")

        evaluator = partial(
            SharedEvaluator, contenders.backends, budget=memory * GB, folder=home / key, group=group
        )
        selection = evaluator(split, features, settings.vote, demand=demand)
        few = Demand(ensembles=demand.size, kept=0, size=demand.size)
        reporting = evaluator(holdout, features, settings.vote, demand=few) if holdout else None
        tried = explore(len(entries), settings, selection.metrics)
        if reporting:
            reporting.metrics(
                best_by_size(tried, settings), f"Reporting on {reporting.split.name}", last=True
            )

        work = Work(ensembles=len(tried), seconds=time.monotonic() - started, **selection.work)
        findings = gather_findings(contenders, tried, settings, selection, reporting, work, key, out)
        if group.is_main:
            contenders.check_unchanged(findings.team)
            findings.write(out)
    return findings


def _check_target(out: Path, sources: Sequence[Path]) -> None:
    """Only an earlier search's result may be replaced."""
    for target in (out, table_path(out)):
        check_writable(target, sources)
    if not out.exists() or not out.stat().st_size:
        return
    with suppress(InputError):
        if "search" in read_ensemble_file(out).provenance:
            return
    raise InputError(f"{out} exists, and is not the result of a search. Remove it, or choose another --out.")


@contextmanager
def _work_folder(out: Path, group: Group) -> Iterator[Path]:
    """It outlives a search that fails, if anything was saved in it."""
    home = out.with_name(f"{out.name}.work")
    home.mkdir(parents=True, exist_ok=True)
    try:
        yield home
        group.barrier()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            for saved in home.glob("[0-9a-f]" * len(key_of())):
                shutil.rmtree(saved, ignore_errors=True)  # machines may share the folder
    finally:
        with suppress(OSError):
            home.rmdir()
