"""A search from start to end."""

import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from vlnse import __version__
from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.files import key_of
from vlnse.base.locks import InUse, locked, naming_full_disk
from vlnse.base.terminal import note
from vlnse.search.averages import add_averages, try_average
from vlnse.search.budget import GB, Demand, resident_weights
from vlnse.search.comparison import Lead, lead
from vlnse.search.contenders import ContenderBackend, Contenders
from vlnse.search.evaluator import SharedEvaluator
from vlnse.search.findings import Findings, check_outputs, gather_findings
from vlnse.search.results import VERSION, Work
from vlnse.search.sources import earlier_choices, find_contenders
from vlnse.search.strategy import Settings, choose, demand_of, explore, in_turn, ranked
from vlnse.search.walking import Team
from vlnse.world.features import ViewFeatures, features_for
from vlnse.world.splits import Split


def search(
    sources: Sequence[Path],
    split: Split,
    views: Path | ViewFeatures,
    out: Path,
    settings: Settings,
    group: Group,
    *,
    holdout: Split | None = None,
    memory: float = 8.0,
    device: str = "auto",
    features_name: str | None = None,
    drop_logits: bool = False,
    objects: Path | None = None,
) -> Findings:
    """Choose on `split`, report also on `holdout`, and write `out` and more beside it. `memory` is in GB."""
    started = time.monotonic()
    splits = [split] if holdout is None else [split, holdout]
    for each in splits:
        each.require_winnable()
        if settings.metric.startswith("rgs") and not each.seeks_objects:
            raise InputError(
                f"--metric {settings.metric} is REVERIE's, and split {each.name} asks for no objects."
            )
    entries, chosen_before = find_contenders(sources), earlier_choices(sources)
    check_outputs(out, demand_of(len(entries), settings).size, sources)

    with _work_folder(out, group) as home, _emptied(home / key_of("averages", group.rank)) as scratch:
        room = resident_weights(memory * GB)
        contenders = Contenders(entries, group.device(device, may_share=True), room, home)
        features = features_for(
            contenders.features, views, *splits, name=features_name, drop_logits=drop_logits, objects=objects
        )
        key = key_of(
            VERSION, __version__, contenders.key, features.digest, split.digest, settings.model_dump()
        )
        if any(each != key for each in group.gather(key)):
            raise InputError("The processes of this search were given different members, data or settings.")
        if (home / key).exists() and group.is_main:
            note(f"Resuming from {home}")

        def evaluator(
            backends: Sequence[ContenderBackend], on: Split, demand: Demand, folder: str = ""
        ) -> SharedEvaluator:
            saved = home / key / folder
            return SharedEvaluator(
                backends,
                on,
                features,
                settings.vote,
                budget=memory * GB,
                demand=demand,
                folder=saved,
                group=group,
            )

        runs = add_averages(contenders, chosen_before, scratch) if settings.rule == "steady" else []
        demand = demand_of(len(contenders.entries), settings)
        selection = evaluator(contenders.backends, split, demand)
        few = Demand(ensembles=demand.size + 1, kept=0, size=demand.size)
        reporting = evaluator(contenders.backends, holdout, few) if holdout else None
        tried = explore(len(contenders.entries), settings, selection.metrics, runs)

        def lead_of(ours: Team, theirs: Team) -> Lead:
            walks = selection.scores(ours), selection.scores(theirs)
            return lead(split, *walks, in_turn(settings.metric), len(tried))

        chosen = choose(tried, settings, runs, lead_of)
        single = ranked([(place,) for place in range(len(entries))], tried, settings.metric)[0]
        if reporting:
            reported = list(dict.fromkeys([single, *chosen.by_size]))
            reporting.metrics(reported, f"Reporting on {reporting.split.name}", last=True)
        averaged = None
        if settings.rule == "paper":
            last = reporting or selection
            alone = partial(evaluator, on=last.split, demand=Demand(1, 0, 1), folder="average")
            averaged = try_average(contenders, chosen.team, last, alone, settings.metric)

        work = Work(ensembles=len(tried), seconds=time.monotonic() - started, **selection.work)
        findings = gather_findings(
            contenders,
            tried,
            chosen,
            single,
            settings,
            selection,
            reporting,
            averaged,
            work,
            key,
            out,
            chosen_before,
        )
        if group.is_main:
            contenders.check_unchanged(
                {place for row in findings.table.by_size if row.file for place in row.members}
            )
            findings.write(out)
    return findings


@contextmanager
def _emptied(folder: Path) -> Iterator[Path]:
    """For files that are quick to make again. Its name is fixed, so a killed search leaves none for good."""
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _work_folder(out: Path, group: Group) -> Iterator[Path]:
    """Held for this search alone. It outlives a search that fails, if anything was saved in it."""
    home = out.with_name(f"{out.name}.work")
    # The processes of one search may share a disk or not. On each disk one of them gets the lock, and signs.
    owner, signature = home / ".owner", group.gather(uuid.uuid4().hex)[0]
    with ExitStack() as stack:
        refusal = None
        try:
            stack.enter_context(locked(home, out))
            stack.callback(owner.unlink, missing_ok=True)
            owner.write_text(signature)
        except InUse as error:
            refusal = error
        group.barrier()
        holds, ours = refusal is None, False
        with suppress(FileNotFoundError):
            ours = owner.read_text() == signature
        if refusals := [each for each in group.gather(None if ours else refusal) if each]:
            raise refusals[0]
        with naming_full_disk(out):
            yield home
        group.barrier()
        for saved in home.glob("[0-9a-f]" * len(key_of())) if holds else ():
            shutil.rmtree(saved, ignore_errors=True)
