"""From the ensembles that a search tried to its result."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vlnse import __version__
from vlnse.base.files import write_json
from vlnse.members.ensemble_file import EnsembleFile, write_chosen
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
    Table,
    Tried,
    Work,
    by_periods,
    table_path,
)
from vlnse.search.strategy import Metrics, Settings, best_by_size
from vlnse.search.walking import Team
from vlnse.world.metrics import Scores, summarise


@dataclass(frozen=True)
class Findings:
    team: Team
    file: EnsembleFile
    provenance: Provenance
    table: Table

    def write(self, out: Path) -> None:
        write_json(table_path(out), self.table.model_dump(), indent=None)
        write_chosen(out, self.file)


def gather_findings(
    contenders: Contenders,
    tried: Mapping[Team, Metrics],
    chosen: Team,
    settings: Settings,
    selection: SharedEvaluator,
    holdout: SharedEvaluator | None,
    average: Averaged | None,
    work: Work,
    key: str,
    out: Path,
    chosen_before: list[str] | None,
) -> Findings:
    """`chosen_before` holds the buildings of earlier searches whose results were among the contenders."""
    sizes = best_by_size(tried, settings)
    single = sizes[0]

    @cache
    def scores(on: SharedEvaluator, team: Team) -> list[Scores]:
        return on.scores(team)

    @cache
    def gain(on: SharedEvaluator, team: Team) -> dict[str, Interval]:
        return paired_gain(on.split, scores(on, team), scores(on, single))

    def side(on: SharedEvaluator) -> Side:
        compared = [
            (contenders.names[place], contenders.histories[place]) for place in sorted({*chosen, *single})
        ]
        caveat = why_not_held_out(on.split.scans, selection.split.scans, compared, chosen_before)
        if caveat and routes_are_held_out(on.split, selection.split, [h for _, h in compared], chosen_before):
            caveat = ONLY_ROUTES
        return Side(
            split=on.split.name,
            digest=on.split.digest,
            buildings=on.split.scans,
            ensemble=summarise(scores(on, chosen)),
            single=summarise(scores(on, single)),
            gain=gain(on, chosen),
            truncated=on.truncated(chosen),
            held_out=caveat is None,
            caveat=caveat,
        )

    candidates = [
        Contender(
            name=name, entry=entry.relative_to(out.parent), arch=backend.spec.arch, period=history.period
        )
        for name, entry, backend, history in zip(
            contenders.names, contenders.entries, contenders.backends, contenders.histories, strict=True
        )
    ]
    table = Table(
        key=key,
        split=selection.split.name,
        holdout_split=holdout.split.name if holdout else None,
        settings=settings,
        candidates=candidates,
        by_size=[
            BestOfSize(
                members=team,
                metrics=tried[team],
                gain=gain(selection, team),
                holdout_metrics=summarise(scores(holdout, team)) if holdout else None,
                holdout_gain=gain(holdout, team) if holdout else None,
            )
            for team in sizes
        ],
        by_periods=by_periods(candidates, tried, settings, lambda team: gain(selection, team)),
        ensembles=[Tried(members=team, metrics=metrics) for team, metrics in tried.items()],
    )
    provenance = Provenance(
        vlnse=__version__,
        settings=settings,
        features_digest=selection.features.digest,
        candidates=len(candidates),
        names=[contenders.names[place] for place in chosen],
        digests=[contenders.entries[place].sha256 for place in chosen],
        single=candidates[single[0]].entry,
        single_name=contenders.names[single[0]],
        selection=side(selection),
        holdout=side(holdout) if holdout else None,
        average=average,
        work=work,
        table=table_path(out).name,
        table_key=key,
    )
    file = EnsembleFile(
        members=[contenders.entries[place] for place in chosen],
        vote=settings.vote,
        metrics=dict(provenance.selection.ensemble),
        provenance={"search": provenance.model_dump(mode="json")},
    ).recording_choice(union([selection.split.scans, chosen_before]))
    return Findings(chosen, file, provenance, table)
