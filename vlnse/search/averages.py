"""Averaged weights as contenders: one model that stands for several snapshots of a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlnse.base.files import sha256
from vlnse.members.averaging import average, of_one_run, why_not_averageable
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.loading import load_member
from vlnse.members.member import Member, union
from vlnse.members.snapshot import SUFFIX, save_snapshot
from vlnse.search.comparison import paired_gain
from vlnse.search.contenders import ContenderBackend, Contenders
from vlnse.search.evaluator import SharedEvaluator
from vlnse.search.results import Averaged
from vlnse.search.strategy import Metric, Run
from vlnse.search.walking import Team
from vlnse.world.metrics import summarise


def add_averages(contenders: Contenders, chosen_before: list[str] | None, folder: Path) -> list[Run]:
    """Each run's later half becomes one more contender, whose file is in `folder`.

    It gives the runs whose snapshots record their order. Of the others, nobody knows which came last.
    """
    runs = []
    for snapshots in _by_run(contenders):
        late = snapshots[-max(2, len(snapshots) // 2) :]
        member = mean_of(contenders, late, chosen_before)
        save_snapshot(path := folder / f"{late[0]}{SUFFIX}", member)
        place = contenders.add(MemberEntry(path=str(path.absolute()), sha256=sha256(path)), member)
        contenders.averages[place] = late
        if all(contenders.members[each].history.period for each in snapshots):
            runs.append(Run(snapshots, place))
    return runs


def mean_of(contenders: Contenders, team: Team, chosen_before: Sequence[str] | None = ()) -> Member:
    """The members are read again, one at a time, to spare memory."""
    members = (load_member(contenders.entries[place]) for place in team)
    mean = next(members)
    for count, member in enumerate(members, 2):
        mean = average([mean, member], [1 - 1 / count, 1 / count])

    histories = [contenders.members[place].history for place in team]
    notes: dict[str, Any] = {"average_of": [Path(contenders.entries[place].path).name for place in team]}
    # The snapshots of one run agree on these. They say which run it is of, and which routes are held out.
    notes |= {key: value for key, value in histories[-1].notes.items() if key in ("config", "routes")}
    selected_on = union([mean.history.selected_on, chosen_before])
    first, *_, last = contenders.names(team)
    return replace(
        mean,
        name=f"mean({first}..{Path(last).name})",
        history=mean.history.model_copy(update={"notes": notes, "selected_on": selected_on}),
    )


def try_average(
    contenders: Contenders,
    team: Team,
    walked: SharedEvaluator,
    evaluator_of: Callable[[Sequence[ContenderBackend]], SharedEvaluator],
    metric: Metric,
) -> Averaged | None:
    """The team's mean, on the split where `walked` has walked the team. None unless it is of one run."""
    if len(team) == 1 or not all(_of_one_run(contenders, team[0], other) for other in team[1:]):
        return None
    park_in = contenders.folder if any(backend.parked for backend in contenders.backends) else None
    alone = evaluator_of([ContenderBackend(mean_of(contenders, team), contenders.device, park_in)])
    # As many threads as each contender had. More would wait on each other wherever the cores are busy.
    alone.division = replace(alone.division, threads=walked.division.threads)
    [metrics] = alone.metrics([(0,)], "Their weights, averaged", last=True)
    ensemble = walked.scores(team)
    gain, success = paired_gain(walked.split, alone.scores((0,)), ensemble), summarise(ensemble)["sr"]
    standard_error = (max(0.0, success * (100 - success)) / len(ensemble)) ** 0.5
    as_good = gain[metric].gain >= -standard_error
    return Averaged(split=walked.split.name, metrics=metrics, gain=gain, as_good=as_good)


def _by_run(contenders: Contenders) -> list[Team]:
    """The runs that have several contenders: by period, or else in the order in which they were named."""
    runs: list[list[int]] = []
    histories = [member.history for member in contenders.members]
    for place, history in enumerate(histories):
        if "average_of" in history.notes:
            continue
        if run := next((run for run in runs if _of_one_run(contenders, run[0], place)), None):
            run.append(place)
        else:
            runs.append([place])
    return [tuple(sorted(run, key=lambda place: histories[place].period or 0)) for run in runs if run[1:]]


def _of_one_run(contenders: Contenders, *pair: int) -> bool:
    members = [contenders.members[place] for place in pair]
    paths = [contenders.entries[place].path for place in pair]
    return of_one_run(paths, [member.history for member in members]) and not why_not_averageable(*members)
