"""The last contender: one model with the mean of the chosen members' weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from vlnse.members.averaging import average, of_one_run, why_not_averageable
from vlnse.members.loading import load_member
from vlnse.members.member import Member
from vlnse.search.comparison import paired_gain
from vlnse.search.contenders import ContenderBackend, Contenders
from vlnse.search.evaluator import SharedEvaluator
from vlnse.search.results import Averaged
from vlnse.search.strategy import Metric, noise
from vlnse.search.walking import Team
from vlnse.world.metrics import summarise


def try_average(
    contenders: Contenders,
    team: Team,
    walked: SharedEvaluator,
    evaluator_of: Callable[[Sequence[ContenderBackend]], SharedEvaluator],
    metric: Metric,
    folder: Path,
) -> Averaged | None:
    """On the split where `walked` has walked the team. None unless its members come from one run."""
    if (member := _average(contenders, team)) is None:
        return None
    parked = any(backend.parked for backend in contenders.backends)
    alone = evaluator_of(
        [ContenderBackend(member, contenders.backends[0].device, folder if parked else None)]
    )
    # As many threads as each contender had. More would wait on each other wherever the cores are busy.
    alone.division = replace(alone.division, threads=walked.division.threads)
    [metrics] = alone.metrics([(0,)], "Their weights, averaged", last=True)
    ensemble = walked.scores(team)
    gain = paired_gain(walked.split, alone.scores((0,)), ensemble)
    as_good = gain[metric].gain >= -noise(summarise(ensemble))
    return Averaged(split=walked.split.name, metrics=metrics, gain=gain, as_good=as_good)


def _average(contenders: Contenders, team: Team) -> Member | None:
    paths = [contenders.entries[place].path for place in team]
    if len(team) == 1 or not of_one_run(paths, [contenders.histories[place] for place in team]):
        return None
    members = (load_member(contenders.entries[place], contenders.names[place]) for place in team)
    mean = next(members)
    for count, member in enumerate(members, 2):  # one at a time, to spare memory
        if why_not_averageable(mean, member):
            return None
        mean = average([mean, member], [1 - 1 / count, 1 / count])
    return mean
