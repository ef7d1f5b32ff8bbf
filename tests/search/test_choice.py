"""The rules that choose, averaged weights as contenders, and the file of each size."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.members import make_member
from tests.search.support import plain_evaluation
from vlnse.base.distributed import Group
from vlnse.base.errors import InputError
from vlnse.base.files import read_json
from vlnse.cli.commands.average import command as write_average
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.loading import load_members
from vlnse.members.member import History
from vlnse.members.snapshot import load_snapshot, save_snapshot, snapshot_path, snapshots_of
from vlnse.report.record import Report
from vlnse.report.subject import load_subject
from vlnse.search import run as search_run
from vlnse.search import summary
from vlnse.search.comparison import Lead
from vlnse.search.run import search
from vlnse.search.strategy import Run, Settings, choose, demand_of, explore, worth_having
from vlnse.world.features import open_features
from vlnse.world.splits import halves, load_split
from vlnse_export.bundling import export_ensemble

ONE_RUN = [Run((0, 1, 2, 3), 4)]
THREE_RUNS = [Run((0, 1), 6), Run((2, 3), 7), Run((4, 5), 8)]


def choice(successes, runs, **options):
    """Any other ensemble has 40% success, and the noise is 4 points."""
    chosen = Settings(**options)

    def evaluate(teams, label, last):
        assert len(teams) <= demand_of(runs[-1].average + 1, chosen).ensembles
        return [{"sr": successes.get(team, 40), "spl": 0} for team in teams]

    def lead_of(ours, theirs):
        points = tried[ours]["sr"] - tried[theirs]["sr"]
        return Lead(metric="sr", points=points, noise=4 * (ours != theirs))

    tried = explore(runs[-1].average + 1, chosen, evaluate, runs)
    found = choose(tried, chosen, runs, lead_of)
    return found, worth_having(found, tried, chosen)


def test_the_average_is_left_only_for_a_lead_beyond_the_noise():
    found, worth = choice({(4,): 50, (0, 1): 53}, ONE_RUN)
    assert (found.team, found.doubt.rival) == ((4,), (0, 1))
    assert worth == [(4,), (0, 1)]
    assert choice({(4,): 50, (0, 1): 55}, ONE_RUN)[0].team == (0, 1)
    assert choice({(4,): 30, (2,): 45}, ONE_RUN)[0].team == (2,)


def test_each_size_has_its_own_no_search_choice():
    found, worth = choice({(4,): 50, (0, 1): 43}, ONE_RUN)
    assert (found.by_size, worth) == ([(4,), (2, 3), (1, 2, 3), (0, 1, 2, 3)], [(4,)])
    assert choice({(4,): 50}, ONE_RUN, min_size=3)[1] == [(1, 2, 3)]


def test_the_averages_of_several_runs_vote_and_the_best_runs_come_first():
    alone = {(6,): 40, (7,): 42, (8,): 41}
    assert choice(alone, THREE_RUNS)[0].team == (6, 7, 8)
    assert choice(alone, THREE_RUNS, size=2)[0].by_size == [(7,), (7, 8)]
    assert choice(alone | {(7,): 45}, THREE_RUNS)[0].team == (7,)


def test_of_two_that_always_do_the_same_the_cheaper_wins():
    tried = {team: {"sr": 100, "spl": 100} for team in [(6,), (7,), (8,), (6, 7), (6, 7, 8)]}
    same = Lead(metric="sr", points=0, noise=0)
    assert choose(tried, Settings(size=3), THREE_RUNS, lambda *_: same).team == (6,)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data(), runs=st.sampled_from([ONE_RUN, THREE_RUNS]), size=st.integers(1, 5))
def test_the_choice_is_allowed_listed_and_never_behind_the_no_search_one(data, runs, size):
    least, random = data.draw(st.integers(1, min(size, 4))), data.draw(st.randoms(use_true_random=True))

    class Successes(dict):
        def get(self, team, default):
            return self.setdefault(team, random.gauss(50, 2))

    found, worth = choice(successes := Successes(), runs, size=size, min_size=least)
    assert list(map(len, found.by_size)) == list(range(1, size + 1))
    assert found.team in worth and min(map(len, worth)) == least
    usual = found.doubt.unsearched
    assert found.team == usual or successes[found.team] > successes[usual] + 4


@pytest.fixture
def write_run(features, tmp_path):
    """Four snapshots that lie close together, as those of a real run do."""

    def write_run(name, arch="prevalent", seed=0):
        for period in range(1, 5):
            member = make_member(arch, 32, 1, features.width, seed, max_moves=4)
            random = torch.Generator().manual_seed(period)
            for weight in member.policy.parameters():
                weight.data += 0.01 * torch.randn(weight.shape, generator=random)
            notes = {"config": {"seed": seed}}
            history = History(trained_on=["elsewhere"], selected_on=[], period=period, notes=notes)
            save_snapshot(snapshot_path(tmp_path / name, period), replace(member, history=history))
        return tmp_path / name / "snapshots"

    return write_run


@pytest.mark.parametrize("parked", [False, True])
def test_averages_of_two_architectures_vote_and_every_file_is_ready(
    write_run, houses, split, features, tmp_path, monkeypatch, parked
):
    if parked:
        monkeypatch.setattr(search_run, "resident_weights", lambda budget: 0)
    runs, out = [write_run("one"), write_run("two", "envdrop", 1)], tmp_path / "found" / "best.json"
    first, second = halves(split)
    findings = search(runs, first, houses.features, out, Settings(size=3), Group(), holdout=second)
    assert findings.provenance.names == [
        f"mean({run}/snapshots/period-03..period-04)" for run in ("one", "two")
    ]
    assert findings.provenance.verdict.kept and findings.provenance.holdout.held_out

    for run, mean in zip(runs, load_members(read_ensemble_file(out).members), strict=True):
        late = [load_snapshot(path, "").policy.state_dict() for path in snapshots_of(run.parent)[2:]]
        for key, weight in mean.policy.state_dict().items():
            torch.testing.assert_close(weight, (late[0][key] + late[1][key]) / 2)

    rows = [row for row in summary.as_json(findings, out)["sizes"] if row["file"]]
    assert len(rows) >= 2
    for row in rows:
        subject = load_subject(Path(row["file"]))
        assert subject.table == findings.table and subject.provenance.names == row["members"]
        assert not subject.provenance.single_name.startswith("mean")
        assert row["holdout_metrics"] == pytest.approx(plain_evaluation(subject.members, second, features)[0])
        assert Path(row["file"]).name in summary.as_text(findings, out)
    if not parked:
        manifest = export_ensemble(out, tmp_path / "bundle")
        assert manifest.provenance["history"]["selected_on"] == first.scans


def test_an_average_that_is_far_behind_is_left(world, trained_run, tmp_path):
    """The last snapshot is paired with its own negation, so their mean knows nothing."""
    member = load_snapshot(snapshots_of(trained_run)[-1], "")
    for period in (1, 2):
        history = member.history.model_copy(update={"period": period})
        save_snapshot(tmp_path / "run" / f"{period}.safetensors", replace(member, history=history))
        for weight in member.policy.parameters():
            weight.data *= -1
    split, out = load_split(world.data, "val_unseen:a"), tmp_path / "best.json"
    findings = search([tmp_path / "run"], split, world.features, out, Settings(size=1), Group())
    assert (findings.provenance.names, findings.provenance.verdict.kept) == (["1"], False)
    assert "This one beats it by" in summary.as_text(findings, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.json", "best.search.json", "run"]


def test_a_later_search_replaces_the_sizes_and_spoils_no_copy(write_run, houses, split, tmp_path):
    def searched(*sources, **options):
        return search(sources, split, houses.features, tmp_path / "best.json", Settings(**options), Group())

    searched(write_run("one"), write_run("two", seed=1), size=2)
    shutil.copy(tmp_path / "best.json", tmp_path / "copy.json")
    with pytest.raises(InputError, match="also an input"):
        searched(tmp_path / "best.size-1.json")
    searched(write_run("one", seed=2), size=1)
    assert not list(tmp_path.glob("best.size-*"))
    assert len(load_members(read_ensemble_file(tmp_path / "copy.json").members)) == 2


def test_files_of_unknown_order_are_averaged_but_the_highest_metric_decides(houses, split, seeded, tmp_path):
    findings = search([seeded], split, houses.features, tmp_path / "best.json", Settings(size=2), Group())
    assert [each.average_of for each in findings.table.candidates] == [(), (), (), (), (1, 3)]
    assert findings.provenance.verdict is None
    assert findings.provenance.selection.ensemble["sr"] == max(
        each.metrics["sr"] for each in findings.table.ensembles
    )


@pytest.mark.parametrize(("release", "rule"), [("0.1.0", "paper"), ("0.2.0", "steady")])
def test_what_a_released_search_and_its_report_stored_is_read_whole(release, rule):
    """0.2.0's files are of a search of 0.1.0's run."""
    folder = Path(__file__).parents[1] / "released" / release
    subject, report = load_subject(folder / "best.json"), read_json(folder / "best.report.json")
    for record, stored in [
        (subject.table, read_json(folder / "best.search.json")),
        (subject.provenance, subject.file.provenance["search"]),
        (Report.model_validate(report), report),
    ]:
        assert json.loads(record.model_dump_json(exclude_unset=True)) == stored
    assert subject.table.settings.rule == subject.provenance.settings.rule == rule


def test_the_papers_rule_offers_the_average_that_the_command_writes(world, trained_run, tmp_path):
    whole, out = load_split(world.data, "val_unseen"), tmp_path / "best.json"
    first, second = halves(whole.subset(whole.episodes[::3]))
    early, paper = snapshots_of(trained_run)[:3], Settings(min_size=3, rule="paper")  # which still fail
    findings = search(early, first, world.features, out, paper, Group(), holdout=second)
    write_average(out)
    mean = load_snapshot(tmp_path / "best.average.safetensors", "mean")
    metrics, offered = (
        plain_evaluation([mean], second, open_features(world.features))[0],
        findings.provenance.average,
    )
    assert offered.metrics == pytest.approx(metrics)
    assert offered.gain["sr"].gain == pytest.approx(
        metrics["sr"] - findings.provenance.holdout.ensemble["sr"]
    )
    assert ("at 1/3 of the cost" in summary.as_text(findings, out)) == offered.as_good


def test_members_of_different_kinds_have_no_average(houses, split, seeded, tmp_path):
    paper = Settings(min_size=4, rule="paper")
    findings = search([seeded], split, houses.features, tmp_path / "best.json", paper, Group())
    assert findings.provenance.average is None
