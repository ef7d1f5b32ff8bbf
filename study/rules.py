"""Which way of choosing an ensemble does best in buildings that it was not chosen in.

Every ensemble of a run walks val_unseen once. A rule can then be tried on any of its episodes for nothing.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vlnse.base.arrays import Bools, Doubles
from vlnse.base.distributed import Group
from vlnse.base.files import key_of
from vlnse.search.budget import GB
from vlnse.search.contenders import load_contenders
from vlnse.search.evaluator import SharedEvaluator
from vlnse.search.sources import find_contenders
from vlnse.search.strategy import Metrics, Rule, Settings, choose, demand_of, explore
from vlnse.search.walking import Team
from vlnse.world.features import ViewFeatures
from vlnse.world.metrics import Scores
from vlnse.world.splits import Split, halves

SIZE, RESAMPLES = Settings().size, 30
_KEPT = ("sr", "spl", "ndtw")


class Walked:
    """`table` is (ensembles, episodes, 3): each episode's SR, SPL and nDTW, in percent."""

    def __init__(self, run: Path, split: Split, features: ViewFeatures, cache: Path):
        entries = find_contenders([run])
        self.count, sizes = len(entries), range(1, SIZE + 1)
        self.teams = [team for size in sizes for team in combinations(range(self.count), size)]
        file = cache / f"{key_of(split.digest, features.digest, *(each.sha256 for each in entries))}.npy"
        if not file.exists():
            with tempfile.TemporaryDirectory() as work:
                backends = load_contenders(entries, torch.device("cpu"), 8 * GB, Path(work)).backends
                demand = demand_of(self.count, Settings(exhaustive=True))
                evaluator = SharedEvaluator(
                    backends,
                    split,
                    features,
                    "sum",
                    budget=8 * GB,
                    demand=demand,
                    folder=Path(work),
                    group=Group(),
                )
                evaluator.metrics(self.teams, f"Every ensemble of {run.name}", last=True)
                table = np.array([evaluator.scores(team) for team in self.teams])
            cache.mkdir(parents=True, exist_ok=True)
            np.save(file, 100 * table[:, :, [Scores._fields.index(key) for key in _KEPT]])
        self.table: Doubles = np.load(file)

    def search(self, weights: Doubles, rule: Rule, size: int = SIZE, **stand_ins: Doubles) -> Team:
        """The product's search, on episodes that count `weights` times.

        `stand_ins` replace a metric by a mix of the three, to try half of a rule by itself.
        """
        mixes = dict(zip(_KEPT, np.eye(3), strict=True)) | stand_ins
        means = weights @ self.table / weights.sum() @ np.array(list(mixes.values())).T
        rows = dict(zip(self.teams, means.tolist(), strict=True))

        def metrics(teams: Sequence[Team], label: str, last: bool) -> list[Metrics]:
            return [dict(zip(mixes, rows[team], strict=True), episodes=weights.sum()) for team in teams]

        settings = Settings(rule=rule, size=size)
        return choose(explore(self.count, settings, metrics), settings)

    def most_often_chosen(self, weights: Doubles) -> Team:
        random = np.random.default_rng(0)
        chosen = [self.search(weights * random.poisson(1, len(weights)), "paper") for _ in range(RESAMPLES)]
        counts = Counter(member for team in chosen for member in team)
        return tuple(sorted(member for member, _ in counts.most_common(SIZE)))

    def success(self, team: Team, episodes: Bools) -> float:
        return float(self.table[self.teams.index(team), episodes, 0].mean())


RULES: dict[str, Callable[[Walked, Doubles], Team]] = {
    "the paper's": lambda run, weights: run.search(weights, "paper"),
    "a smoother metric": lambda run, weights: run.search(weights, "paper", sr=np.array([0.5, 0, 0.5])),
    "more members within the noise": lambda run, weights: run.search(weights, "steady", ndtw=np.eye(3)[0]),
    "both of those (steady)": lambda run, weights: run.search(weights, "steady"),
    "most often chosen under resampling": Walked.most_often_chosen,
    "the last four, with no search": lambda run, weights: tuple(range(run.count))[-SIZE:],
}


def gains(runs: Sequence[Walked], divisions: Sequence[tuple[Bools, Bools]]) -> dict[str, float]:
    """Each rule's mean gain in success over the best snapshot. A division chooses, and then judges."""
    found: dict[str, list[float]] = {name: [] for name in RULES}
    for run in runs:
        for choosing, judging in divisions:
            weights = choosing.astype(float)
            single = run.success(run.search(weights, "paper", size=1), judging)
            for name, rule in RULES.items():
                found[name].append(run.success(rule(run, weights), judging) - single)
    return {name: float(np.mean(values)) for name, values in found.items()}


def divisions_of(split: Split, buildings: Sequence[str]) -> list[tuple[Bools, Bools]]:
    """Every way to choose in half of these buildings, and judge in the others."""
    scans = np.array([episode.scan for episode in split.episodes])
    parts = combinations(buildings, len(buildings) // 2)
    return [(own := np.isin(scans, part), np.isin(scans, buildings) & ~own) for part in parts if part]


def compare(runs: Sequence[Walked], split: Split) -> dict[str, Any]:
    first = halves(split)[0].scans
    in_first = np.isin([episode.scan for episode in split.episodes], first)
    everywhere = divisions_of(split, split.scans)
    return {
        "within half a": gains(runs, divisions_of(split, first) or [(in_first, in_first)]),
        "from half a to half b": gains(runs, [(in_first, ~in_first)]),
        "among all buildings": gains(runs, everywhere[:: max(1, len(everywhere) // 40)]),
    }


def spread(run: Walked, split: Split) -> dict[str, float]:
    """Success on half b, over all that a search could have chosen there."""
    success = run.table[:, np.isin([each.scan for each in split.episodes], halves(split)[1].scans), 0].mean(1)
    sizes = np.array(list(map(len, run.teams)))
    largest = success[sizes == sizes.max()]
    return {
        "mean snapshot": success[sizes == 1].mean(),
        "mean ensemble of the largest size": largest.mean(),
        "their standard deviation": largest.std(),
        "the luckiest of them": largest.max(),
    }
