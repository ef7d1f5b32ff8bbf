"""Sharing work must change no result."""

from functools import cache

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.members import make_member
from tests.search.support import plain_evaluation, plain_search, save_members
from vlnse.base.distributed import Group
from vlnse.ensemble.spec import Ragged
from vlnse.evaluation.local import evaluate
from vlnse.members.loading import load_members
from vlnse.runtimes.choice import torch_ensemble
from vlnse.search import budget, run, walking
from vlnse.search.run import search
from vlnse.search.sources import find_contenders
from vlnse.search.stores import PrefixStates
from vlnse.search.strategy import Settings, explore, ranked
from vlnse.world.features import open_features
from vlnse.world.splits import load_split

ARCHS = ["prevalent", "past-action", "oscar", "envdrop", "hamt"]


def check_against_plain(findings, members, split, features, chosen):
    table = {each.members: each.metrics for each in findings.table.ensembles}
    plain = cache(
        lambda team: plain_evaluation([members[place] for place in team], split, features, chosen.vote)
    )
    tried, best = plain_search(len(members), lambda team: plain(team)[0], chosen)
    assert list(table) == tried
    for team in tried:
        metrics, unclear = plain(team)
        assert table[team] == pytest.approx(metrics, abs=1e-7 + 100 * unclear / len(split.episodes))
    assert sum(plain(team)[1] for team in tried) <= len(tried) / 4
    assert findings.team == best


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    kinds=st.sampled_from([ARCHS, ["duet"]]).flatmap(
        lambda archs: st.lists(
            st.tuples(st.sampled_from(archs), st.integers(1, 7), st.sampled_from([6, 80])),
            min_size=2,
            max_size=4,
        )
    ),
    seed=st.integers(0, 1000),
    chosen=st.builds(
        Settings,
        beam=st.integers(1, 3),
        size=st.integers(2, 4),
        exhaustive=st.booleans(),
        metric=st.sampled_from(["sr", "spl"]),
        vote=st.sampled_from(["sum", "mean-probability"]),
        rule=st.just("paper"),
    ),
    cramped=st.booleans(),
)
@example([(arch, 3 + place, 80) for place, arch in enumerate(ARCHS)], 0, Settings(beam=2, rule="paper"), True)
@example([("duet", moves, 80) for moves in (6, 2, 5)], 0, Settings(beam=2, rule="paper"), True)
@example([("duet", 5, 80)] * 3, 3, Settings(exhaustive=True, vote="mean-probability", rule="paper"), False)
def test_any_mix_of_members_equals_the_plain_search(
    houses, split, features, tmp_path_factory, kinds, seed, chosen, cramped
):
    folder = tmp_path_factory.mktemp("mix")
    members = [
        make_member(arch, 32, 1, features.width, seed + place, max_moves=moves, max_tokens=tokens)
        for place, (arch, moves, tokens) in enumerate(kinds)
    ]
    with pytest.MonkeyPatch.context() as patch:
        if cramped:  # several chunks, batches and cohorts, and all weights parked
            patch.setattr(budget, "_MOST_EPISODES", 13)
            patch.setattr(budget, "_BATCH", 1)
            patch.setattr(walking, "COHORT", 17)
            patch.setattr(run, "resident_weights", lambda budget: 0)
        findings = search(
            save_members(folder, members), split, houses.features, folder / "best.json", chosen, Group()
        )
    check_against_plain(findings, members, split, features, chosen)


def test_trained_snapshots_equal_the_plain_search(world, trained_run, tmp_path, device):
    whole = load_split(world.data, "val_unseen")
    split, chosen = whole.subset(whole.episodes[::3]), Settings(beam=2, size=3, rule="paper")
    findings = search(
        [trained_run], split, world.features, tmp_path / "best.json", chosen, Group(), device=device
    )
    members = load_members(find_contenders([trained_run]))
    check_against_plain(findings, members, split, open_features(world.features), chosen)
    assert findings.table.by_periods[-1].members == findings.team


def test_no_encoding_or_step_is_done_twice(houses, split, features, seeded, tmp_path):
    chosen = Settings(size=3, rule="paper")
    findings = search([seeded], split, houses.features, tmp_path / "best.json", chosen, Group())
    members, prefixes = load_members(find_contenders([seeded])), set()
    for each in findings.table.ensembles:
        ensemble = torch_ensemble([members[place] for place in each.members])
        for episode, walk in enumerate(evaluate(ensemble, split, features).walks):
            ends = range(1, min(len(walk), ensemble.spec.max_moves) + 1)
            prefixes |= {(member, episode, *walk[:end]) for member in each.members for end in ends}
    assert findings.provenance.work.encodes == len(members) * len(split.episodes)
    assert findings.provenance.work.steps == len(prefixes)


def test_ties_go_to_spl_and_then_to_fewer_members():
    tried = {
        (0, 1): {"sr": 50, "spl": 45},
        (0,): {"sr": 50, "spl": 40},
        (2,): {"sr": 50, "spl": 45},
        (1,): {"sr": 49, "spl": 48},
    }
    assert ranked(tried, tried, "sr") == [(2,), (0, 1), (0,), (1,)]
    assert ranked(tried, tried, "spl") == [(1,), (2,), (0, 1), (0,)]


def test_the_exhaustive_search_of_twenty_tries_6195():
    tried = explore(20, Settings(exhaustive=True), lambda teams, label, last: [{}] * len(teams))
    assert len(tried) == 6195


@pytest.mark.parametrize(
    ("length", "newest_first", "rows_each"),
    [("steps", True, 4), ("steps", False, 1 + 2 + 3 + 4), ("nodes", False, 4)],
)
def test_states_come_back_however_they_grow(tmp_path, length, newest_first, rows_each):
    random = np.random.default_rng(0)
    state = {"state": np.ones((3, 4), np.float32), "past": np.zeros((3, 2, 0, 5), np.float32)}
    store = PrefixStates(tmp_path / "member", state, {"past": Ragged(axis=2, length=length)})
    tickets = [-1, -2, -3]
    for steps in range(5):
        taken = store.gather(tickets[::-1])
        for name in state:
            np.testing.assert_array_equal(taken[name], state[name][::-1])
        if steps < 4:
            parts = [random.random((3, 2, 1, 5), np.float32), taken["past"]][:: 1 if newest_first else -1]
            state = {"state": random.random((3, 4), np.float32), "past": np.concatenate(parts, 2)}
            tickets = store.keep(state, {"tokens": [9] * 3, length: [steps + 1] * 3})
    assert (tmp_path / f"member.{length}.rows").stat().st_size == 3 * rows_each * 2 * 5 * 4
