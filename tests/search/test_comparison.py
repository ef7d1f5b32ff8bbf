"""The interval, the held-out label, and the table by periods."""

from dataclasses import replace

import numpy as np
import pytest

from tests.members import make_member
from tests.search.support import plain_evaluation, save_members
from vlnse.base.distributed import Group
from vlnse.members.ensemble_file import MemberEntry
from vlnse.members.member import History
from vlnse.search.comparison import lead, paired_gain, why_not_held_out
from vlnse.search.results import Contender, by_periods
from vlnse.search.run import search
from vlnse.search.strategy import Settings
from vlnse.world.episodes import Episode
from vlnse.world.metrics import Scores
from vlnse.world.splits import Split, halves


def walks_of(ours, theirs, per_path):
    """A split and two lists of scores. Each path's outcome is repeated for all its instructions."""
    episodes = [
        Episode(f"{path}_{n}", str(path), "a", (), 0, "go")
        for path in range(len(ours))
        for n in range(per_path)
    ]
    scores = ([Scores(*[float(each)] * 8) for each in np.repeat(side, per_path)] for side in (ours, theirs))
    return Split("made", episodes, {}, True), *scores


def test_the_luckiest_of_equal_policies_seldom_has_a_lead_and_a_better_one_does():
    random = np.random.default_rng(0)

    def luckiest_leads(advantage):
        chances = random.choice([0.1, 0.9], 200)  # paths are easy or hard, for every policy
        ours = max(random.random((50, 200)) < chances + advantage * (chances < 0.5), key=np.sum)
        found = lead(*walks_of(ours, random.random(200) < chances, per_path=3), ["sr"], tried=50)
        return found.points > 0, found.points > found.noise

    ahead, beyond_noise = np.mean([luckiest_leads(0) for _ in range(100)], axis=0)
    assert ahead > 0.9 and beyond_noise <= 0.05
    assert np.mean([luckiest_leads(0.25)[1] for _ in range(20)]) > 0.9


def test_a_lead_is_in_spl_only_where_success_never_differs():
    split, ours, _ = walks_of([1] * 50, [1] * 50, per_path=1)
    found = lead(split, ours, [each._replace(spl=0.5) for each in ours], ["sr", "spl"], tried=10)
    assert (found.metric, found.points) == ("spl", pytest.approx(50)) and found.points > found.noise > 0
    assert lead(split, ours, ours, ["sr", "spl"], tried=10).noise == 0


def test_the_interval_is_that_of_paired_paths():
    random = np.random.default_rng(0)
    theirs = random.random(800) < 0.5
    ours = theirs ^ (random.random(800) < 0.1)
    difference = 100 * (ours.astype(float) - theirs)
    gains = paired_gain(*walks_of(ours, theirs, per_path=3))
    assert gains["sr"].gain == pytest.approx(difference.mean())
    # Unpaired, this would be 2.2 times as wide; by instruction, 1.7 times as narrow.
    assert gains["sr"].high - gains["sr"].low == pytest.approx(
        2 * 1.96 * difference.std() / 800**0.5, rel=0.06
    )
    assert gains["ne"].gain == pytest.approx(difference.mean() / 100)  # metres are no percentage


@pytest.mark.parametrize(
    ("chosen_on", "history", "reason"),
    [
        (["a"], History(trained_on=["t"], selected_on=[]), None),
        (["b", "c"], History(trained_on=["t"], selected_on=[]), "the ensemble was chosen on these buildings"),
        (["a"], History(trained_on=["b"], selected_on=[]), "m was trained on 1 of these buildings"),
        (["a"], History(selected_on=["a", "b", "c"]), "m was selected on these buildings"),
        (["a"], History(trained_on=["t"]), "it is not known on which buildings m was selected"),
        (
            None,
            History(trained_on=[], selected_on=[]),
            "it is not known on which buildings the ensemble was chosen",
        ),
    ],
)
def test_held_out_needs_proof(chosen_on, history, reason):
    assert why_not_held_out(["b", "c"], chosen_on, [("m", history)]) == reason


@pytest.mark.parametrize("leak", [False, True])
def test_the_holdout_is_reported_on_and_never_chosen_on(houses, split, features, tmp_path, leak):
    first, second = halves(split)
    history = History(trained_on=["elsewhere"], selected_on=split.scans if leak else first.scans)
    members = [
        replace(make_member(width=features.width, seed=seed, max_moves=4), history=history)
        for seed in range(3)
    ]
    arguments = (
        save_members(tmp_path, members),
        first,
        houses.features,
        tmp_path / "best.json",
        Settings(rule="paper"),
        Group(),
    )
    findings = search(*arguments, holdout=second)
    assert findings.table.ensembles == search(*arguments).table.ensembles

    side, single = findings.provenance.holdout, findings.table.by_size[0].members
    assert side.ensemble == plain_evaluation([members[place] for place in findings.team], second, features)[0]
    assert side.single == plain_evaluation([members[single[0]]], second, features)[0]
    assert side.gain["ndtw"].gain == pytest.approx(side.ensemble["ndtw"] - side.single["ndtw"])
    assert side.held_out is not leak
    assert not findings.provenance.selection.held_out


def test_merged_periods_keep_their_best_snapshot():
    candidates = [
        Contender(name=str(period), entry=MemberEntry(path=f"run/{period}"), arch="prevalent", period=period)
        for period in (1, 2, 3, 4)
    ]
    successes = {(0,): 10, (1,): 20, (2,): 40, (3,): 30, (1, 2): 45, (2, 3): 50}
    tried = {team: {"sr": each, "spl": 0, "ndtw": 0} for team, each in successes.items()}
    rows = by_periods(candidates, tried, Settings(size=2), lambda team: {})
    assert [(row.periods, row.candidates, row.members, row.tried, row.possible) for row in rows] == [
        (1, [2], (2,), 1, 1),
        (2, [1, 2], (1, 2), 3, 3),
        (4, [0, 1, 2, 3], (2, 3), 6, 10),
    ]
