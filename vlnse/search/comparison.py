"""An ensemble against a single member: how large the gain is, how sure, and whether it is held out."""

from collections.abc import Collection, Sequence

import numpy as np

from vlnse.base.files import Record
from vlnse.members.member import History
from vlnse.world.metrics import Scores, summarise
from vlnse.world.routes import routes_of
from vlnse.world.splits import Split

RESAMPLES = 10_000
_BLOCK = 250
ONLY_ROUTES = "these routes are new to the members, but the building is not"


class Interval(Record):
    """A difference, and the middle 95% of its bootstrap."""

    gain: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.gain:+.2f} (95% interval {self.low:+.2f} to {self.high:+.2f})"


def paired_gain(split: Split, ours: Sequence[Scores], theirs: Sequence[Scores]) -> dict[str, Interval]:
    """Ours less theirs, by metric. It resamples whole paths, whose instructions tend to fail together."""
    _, paths = np.unique([f"{each.scan}/{each.path_id}" for each in split.episodes], return_inverse=True)
    sizes = np.bincount(paths)
    units = summarise([Scores(*[1.0] * len(Scores._fields))])
    differences = (np.array(ours) - np.array(theirs)) * [units[key] for key in Scores._fields]
    sums = np.stack([np.bincount(paths, column) for column in differences.T], axis=1)  # (paths, 8)

    random, means = np.random.default_rng(0), []
    for _ in range(RESAMPLES // _BLOCK):
        draws = random.integers(len(sizes), size=(_BLOCK, len(sizes)))
        times = np.array([np.bincount(draw, minlength=len(sizes)) for draw in draws], float)
        means.append(times @ sums / (times @ sizes)[:, None])
    lows, highs = np.percentile(np.concatenate(means), [2.5, 97.5], axis=0)
    return {
        key: Interval(gain=gain, low=low, high=high)
        for key, gain, low, high in zip(Scores._fields, differences.mean(0), lows, highs, strict=True)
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
