"""From the ensembles that a search tried to the files that it leaves."""

import glob
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from vlnse import __version__
from vlnse.base.errors import InputError
from vlnse.base.files import atomic, check_output, holds_keys, read_json, write_json
from vlnse.members.ensemble_file import EnsembleFile, MemberEntry, read_ensemble_file, write_chosen
from vlnse.members.member import union
from vlnse.search.comparison import ONLY_ROUTES, Interval, paired_gain, routes_are_held_out, why_not_held_out
from vlnse.search.contenders import Contenders
from vlnse.search.evaluator import SharedEvaluator
from vlnse.search.results import (
    Averaged,
    BestOfSize,
    Contender,
    Provenance,
    Side,
    StoredSettings,
    Table,
    Tried,
    Verdict,
    Work,
    average_path,
    by_periods,
    size_path,
    table_path,
)
from vlnse.search.strategy import Chosen, Metrics, Settings, worth_having
from vlnse.search.walking import Team
from vlnse.world.metrics import AnyScores, summarise


@dataclass(frozen=True)
class Findings:
    team: Team  # the one to serve
    provenance: Provenance  # of that one
    table: Table
    files: dict[Path, EnsembleFile]  # of each size that is worth having
    averages: dict[Path, Path]  # those among their members: where each belongs, and where it is now

    def write(self, out: Path) -> None:
        for target, source in self.averages.items():
            with atomic(target) as draft:
                shutil.copyfile(source, draft)
        write_json(table_path(out), self.table.model_dump(), indent=None)
        for path, file in self.files.items():
            write_chosen(path, file)
        for outdated in set(_earlier_sizes(out)) - set(self.files):
            outdated.unlink()


def check_outputs(out: Path, largest: int, sources: Sequence[Path]) -> None:
    """That a search of up to `largest` members would replace only what an earlier one to `out` wrote."""
    check_output(out, "the result of a search", _is_result, inputs=sources)
    check_output(table_path(out), "a search's table", holds_keys("version", "candidates", "ensembles"))
    for path in sorted({*_earlier_sizes(out), *(size_path(out, size) for size in range(1, largest + 1))}):
        check_output(path, f"from an earlier search to {out}", partial(_is_beside, out), inputs=sources)


def _is_result(path: Path) -> bool:
    return holds_keys("members", "provenance")(path) and "search" in read_ensemble_file(path).provenance


def _is_beside(out: Path, path: Path) -> bool:
    """Whether a search to `out` wrote this file, and nobody has changed its members since."""
    try:
        table = _is_result(path) and read_json(path)["provenance"]["search"]["table"]
        return table == table_path(out).name and read_ensemble_file(path).choice is not None
    except (InputError, OSError, KeyError, TypeError):
        return False


def _earlier_sizes(out: Path) -> list[Path]:
    pattern = size_path(Path(glob.escape(out.name)), "*").name
    return [
        path
        for path in out.parent.glob(pattern)
        if path.stem.rpartition("-")[2].isdigit() and _is_beside(out, path)
    ]


def gather_findings(
    contenders: Contenders,
    tried: Mapping[Team, Metrics],
    chosen: Chosen,
    single: Team,
    settings: Settings,
    selection: SharedEvaluator,
    holdout: SharedEvaluator | None,
    average: Averaged | None,
    work: Work,
    key: str,
    out: Path,
    chosen_before: list[str] | None,
) -> Findings:
    """`single` is the best snapshot, from which gains are measured.

    `chosen_before` holds the buildings of earlier searches whose results were among the contenders.
    """
    stored = StoredSettings(**settings.model_dump())
    paths = {
        team: out if team == chosen.team else size_path(out, len(team))
        for team in worth_having(chosen, tried, settings)
    }
    entries: dict[int, MemberEntry] = {}  # as they will be once the search has ended
    averages = {}
    for place, entry in enumerate(contenders.entries):
        if place not in contenders.averages:
            entries[place] = entry
        elif any(place in team for team in paths):
            averages[target := average_path(out.absolute(), entry.digest())] = Path(entry.path)
            entries[place] = entry.model_copy(update={"path": str(target)})

    @cache
    def scores(on: SharedEvaluator, team: Team) -> list[AnyScores]:
        return on.scores(team)

    @cache
    def gain(on: SharedEvaluator, team: Team) -> dict[str, Interval]:
        return paired_gain(on.split, scores(on, team), scores(on, single))

    def side(on: SharedEvaluator, team: Team) -> Side:
        members = [contenders.members[place] for place in sorted({*team, *single})]
        compared = [(member.name, member.history) for member in members]
        caveat = why_not_held_out(on.split.scans, selection.split.scans, compared, chosen_before)
        if caveat and routes_are_held_out(on.split, selection.split, [h for _, h in compared], chosen_before):
            caveat = ONLY_ROUTES
        return Side(
            split=on.split.name,
            digest=on.split.digest,
            buildings=on.split.scans,
            ensemble=summarise(scores(on, team)),
            single=summarise(scores(on, single)),
            gain=gain(on, team),
            truncated=on.truncated(team),
            held_out=caveat is None,
            caveat=caveat,
        )

    candidates = [
        Contender(
            name=member.name,
            entry=entries[place].relative_to(out.parent) if place in entries else None,
            arch=member.policy.arch,
            period=member.history.period,
            average_of=contenders.averages.get(place, ()),
        )
        for place, member in enumerate(contenders.members)
    ]
    table = Table(
        key=key,
        split=selection.split.name,
        holdout_split=holdout.split.name if holdout else None,
        settings=stored,
        candidates=candidates,
        by_size=[
            BestOfSize(
                members=team,
                metrics=tried[team],
                gain=gain(selection, team),
                holdout_metrics=summarise(scores(holdout, team)) if holdout else None,
                holdout_gain=gain(holdout, team) if holdout else None,
                weights=sum(
                    each.numel() for place in team for each in contenders.members[place].policy.parameters()
                ),
                file=paths[team].name if team in paths else None,
            )
            for team in chosen.by_size
        ],
        by_periods=by_periods(candidates, tried, settings, lambda team: gain(selection, team)),
        ensembles=[Tried(members=team, metrics=metrics) for team, metrics in tried.items()],
    )
    verdict = chosen.doubt and Verdict(
        unsearched=contenders.names(chosen.doubt.unsearched),
        rival=contenders.names(chosen.doubt.rival),
        lead=chosen.doubt.lead,
        kept=chosen.team == chosen.doubt.unsearched,
    )
    provenances = {
        team: Provenance(
            vlnse=__version__,
            settings=stored,
            features_digest=selection.features.digest,
            candidates=len(candidates),
            names=contenders.names(team),
            digests=[entries[place].sha256 for place in team],
            single=entries[single[0]].relative_to(out.parent),
            single_name=candidates[single[0]].name,
            selection=side(selection, team),
            holdout=side(holdout, team) if holdout else None,
            verdict=verdict if team == chosen.team else None,
            average=average if team == chosen.team else None,
            work=work,
            table=table_path(out).name,
            table_key=key,
        )
        for team in paths
    }
    files = {
        paths[team]: EnsembleFile(
            members=[entries[place] for place in team],
            vote=settings.vote,
            metrics=dict(provenance.selection.ensemble),
            provenance={"search": provenance.model_dump(mode="json")},
        ).recording_choice(union([selection.split.scans, chosen_before]))
        for team, provenance in provenances.items()
    }
    return Findings(chosen.team, provenances[chosen.team], table, files, averages)
