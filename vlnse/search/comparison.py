"""One policy against another: how large the gain is, how sure, and whether it is held out."""

from collections.abc import Collection, Sequence
from statistics import NormalDist

import numpy as np

from vlnse.base.arrays import Doubles, Ints
from vlnse.base.files import Record
from vlnse.members.member import History
from vlnse.world.metrics import AnyScores, summarise
from vlnse.world.routes import routes_of
from vlnse.world.splits import Split

RESAMPLES = 10_000
FALSE_LEADS = 0.05  # the most searches in which luck alone may pass for a lead
_BLOCK = 250
ONLY_ROUTES = "these routes are new to the members, but the building is not"


class Interval(Record):
    """A difference, and the middle 95% of its bootstrap."""

    gain: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.gain:+.2f} (95% interval {self.low:+.2f} to {self.high:+.2f})"


class Lead(Record):
    """One policy's lead over another, and the most that luck would give the best of all that were tried."""

    metric: str
    points: float
    noise: float  # 0 where the two never differ


def _by_path(split: Split, ours: Sequence[AnyScores], theirs: Sequence[AnyScores]) -> tuple[Doubles, Ints]:
    """(paths, metrics) sums of ours less theirs, and (paths,) counts. A path's instructions fail together."""
    _, paths = np.unique([f"{each.scan}/{each.path_id}" for each in split.episodes], return_inverse=True)
    keys = ours[0]._fields
    units = summarise([type(ours[0])(*[1.0] * len(keys))])
    differences = (np.array(ours) - np.array(theirs)) * [units[key] for key in keys]
    return np.stack([np.bincount(paths, column) for column in differences.T], axis=1), np.bincount(paths)


def lead(
    split: Split, ours: Sequence[AnyScores], theirs: Sequence[AnyScores], metrics: Sequence[str], tried: int
) -> Lead:
    """In the first of `metrics` in which they ever differ.

    Were the two alike, each path's difference would be as likely to have the other sign. That gives the
    standard error. Ours is the luckiest of `tried`, so the test has Bonferroni's correction.
    """
    sums = dict(zip(ours[0]._fields, _by_path(split, ours, theirs)[0].T / len(ours), strict=True))
    metric = next((key for key in metrics if sums[key].any()), metrics[0])
    errors = NormalDist().inv_cdf(1 - FALSE_LEADS / tried)
    return Lead(metric=metric, points=sums[metric].sum(), noise=errors * float(np.linalg.norm(sums[metric])))


def paired_gain(split: Split, ours: Sequence[AnyScores], theirs: Sequence[AnyScores]) -> dict[str, Interval]:
    """Ours less theirs, by metric. It resamples whole paths."""
    sums, sizes = _by_path(split, ours, theirs)
    random, means = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _BLOCK):
        draws = random.integers(len(sizes), size=(_BLOCK, len(sizes)))
        times = np.array([np.bincount(draw, minlength=len(sizes)) for draw in draws], float)
        means.append(times @ sums / (times @ sizes)[:, None])
    lows, highs = np.percentile(np.concatenate(means), [2.5, 97.5], axis=0)
    return {
        key: Interval(gain=gain, low=low, high=high)
        for key, gain, low, high in zip(ours[0]._fields, sums.sum(0) / len(ours), lows, highs, strict=True)
    }


def why_not_held_out(
    buildings: Collection[str],
    chosen_on: Collection[str] | None,
    members: Sequence[tuple[str, History]],
    chosen_before: Collection[str] | None = (),
) -> str | None:
    """None only if it is known that nothing was trained, selected or chosen on any of `buildings`."""
    uses = [("the ensemble was chosen", chosen_on), ("the contenders were chosen", chosen_before)]
    for name, history in members:
        uses += [(f"{name} was trained", history.trained_on), (f"{name} was selected", history.selected_on)]
    for use, scans in uses:
        if shared := set(scans or ()) & set(buildings):
            part = "" if len(shared) == len(buildings) else f"{len(shared)} of "
            return f"{use} on {part}these buildings"
    return next((f"it is not known on which buildings {use}" for use, scans in uses if scans is None), None)


def routes_are_held_out(
    split: Split, chosen_on: Split, histories: Sequence[History], chosen_before: Collection[str] | None
) -> bool:
    """Whether a split of one building is known to share no route with training, selection or this choice."""
    if len(split.scans) > 1 or chosen_before is None or (scan := split.scans[0]) in chosen_before:
        return False
    used = [
        routes_of(e for e in chosen_on.episodes if e.scan == scan),
        *(h.routes_in(scan) for h in histories),
    ]
    return all(routes is not None and routes.isdisjoint(routes_of(split.episodes)) for routes in used)
