"""A plain search to compare with: every ensemble is evaluated in turn, by `eval`'s own loop."""

from itertools import combinations

import numpy as np

from vlnse.evaluation.local import evaluate
from vlnse.members.snapshot import save_snapshot
from vlnse.runtimes.choice import torch_ensemble

ROUNDING = 3e-7  # a closer vote may go either way, since the shape of a batch changes rounding


def save_members(folder, members):
    paths = [folder / f"m{place}.safetensors" for place in range(len(members))]
    for path, member in zip(paths, members, strict=True):
        save_snapshot(path, member)
    return paths


def plain_evaluation(members, split, features, vote="sum"):
    """The metrics, and the number of episodes in which rounding may have decided a vote."""
    unclear = set()

    def watch(row, outcome):
        if len(outcome.scores) > 1 and np.ptp(np.sort(outcome.scores)[-2:]) < ROUNDING:
            unclear.add(row)

    return evaluate(torch_ensemble(members, vote), split, features, on_step=watch).metrics(), len(unclear)


def plain_search(count, metrics_of, settings):
    """The ensembles tried, and the one that the paper's rule chooses."""

    def order(team):
        metrics = metrics_of(team)
        first, second = [metrics["sr"], metrics["spl"]][:: 1 if settings.metric == "sr" else -1]
        return -round(first, 6), -round(second, 6), len(team), team

    tried, kept = [], [set()]
    for size in range(1, min(settings.size, count) + 1):
        teams = [team for team in combinations(range(count), size) if any(each < set(team) for each in kept)]
        tried += teams
        kept = [
            set(team) for team in sorted(teams, key=order)[: None if settings.exhaustive else settings.beam]
        ]
    return tried, min(tried, key=order)
