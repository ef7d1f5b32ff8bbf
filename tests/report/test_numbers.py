"""The report's numbers, each worked out again in the plainest way."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from vlnse.base.errors import InputError
from vlnse.ensemble.vote import softmax
from vlnse.evaluation.calibration import UNDECIDED
from vlnse.evaluation.local import evaluate
from vlnse.members.averaging import average
from vlnse.members.ensemble_file import EnsembleFile
from vlnse.report.outcomes import long_moves
from vlnse.report.page import render
from vlnse.report.study import Options, study
from vlnse.report.subject import load_subject
from vlnse.runtimes.choice import torch_ensemble

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def plain(made):
    """Each member's evaluation, then the ensemble's, and the ensemble's steps."""
    members, steps = load_subject(made.ensemble).members, []
    alone = [evaluate(torch_ensemble([member]), made.split, made.features) for member in members]
    together = evaluate(
        torch_ensemble(members), made.split, made.features, on_step=lambda *step: steps.append(step)
    )
    return members, [*alone, together], steps


def test_metrics_and_outcomes(made, plain):
    numbers, evaluations, episodes = made.numbers, plain[1], made.split.episodes
    failed = [
        {each.id for each, scores in zip(episodes, own.scores(), strict=True) if not scores.sr}
        for own in evaluations
    ]
    *members, ensemble = failed
    for agent, evaluation, own in zip(
        [*numbers["members"], numbers["ensemble"]], evaluations, failed, strict=True
    ):
        assert agent["metrics"] == evaluation.metrics()
        long = {
            each.id
            for each, walk in zip(episodes, evaluation.walks, strict=True)
            if len(walk) - 1 >= numbers["long_moves"]
        }
        assert agent["long_navigations"] == {"count": len(long), "failed": len(long & own)}

    assert (
        set(numbers["differences"]["episodes"]) == set.union(*members) - set.intersection(*members) != set()
    )
    assert numbers["differences"]["pairs"] == [[len(one ^ other) for other in members] for one in members]
    assert sum(region["episodes"] for region in numbers["failure_overlap"]) == len(episodes)
    for region in numbers["failure_overlap"]:
        inside = {each.id for each in episodes if [each.id in own for own in members] == region["failed"]}
        assert (region["episodes"], region["ensemble_succeeds"]) == (len(inside), len(inside - ensemble))
    for building in numbers["buildings"]:
        inside = {each.id for each in episodes if each.scan == building["scan"]}
        assert [*building["members"], building["ensemble"]] == [len(inside - own) for own in failed]


def test_likeness(made, plain):
    scores = [outcome.member_scores for _, outcome in plain[2]]
    likeness = made.numbers["likeness"]
    np.testing.assert_allclose(
        likeness["correlation"], np.corrcoef(np.hstack([*map(softmax, scores)])), atol=1e-5
    )
    same = np.mean([each[0].argmax() == each[1].argmax() for each in scores])
    assert likeness["same_choice"][0][1] == pytest.approx(100 * same)


def test_the_line_runs_from_the_first_member_to_the_second(made, plain):
    members, line = plain[0], made.numbers["line"]
    assert [point["share"] for point in line["points"]] == pytest.approx([0, 1 / 3, 2 / 3, 1])
    first, second = (members[place] for place in line["members"])
    near_first = evaluate(torch_ensemble([average([first, first, second])]), made.split, made.features)
    assert line["points"][1]["metrics"] == pytest.approx(near_first.metrics())
    assert line["points"][-1]["metrics"] == plain[1][line["members"][1]].metrics()


def test_the_single_member_is_the_one_that_the_search_chose(made):
    found, comparison = made.findings.provenance, made.numbers["comparison"]
    assert comparison["chosen_on"] == found.selection.split != made.numbers["split"]
    assert comparison["single"]["metrics"] == found.holdout.single
    assert comparison["gain"] == found.holdout.model_dump()["gain"]
    assert comparison["held_out"]


def test_an_edited_file_loses_the_search_and_the_held_out_label(made, tmp_path):
    file = json.loads(made.ensemble.read_text())
    file["members"] = [str(made.ensemble.parent / file["members"][0]["path"])]
    (tmp_path / "one.json").write_text(json.dumps(file))
    subject, few = load_subject(tmp_path / "one.json"), made.split.subset(made.split.episodes[1:7])
    report = study(subject, few, made.features, CPU, Options(episodes=0, episode_ids=[few.episodes[3].id]))
    assert (report.search, report.line, report.comparison.held_out) == (None, None, False)
    assert [each.id for each in report.viewer.episodes] == [few.episodes[3].id]
    assert "Not held out" in render(report)


def test_bad_options_are_refused_before_any_walk(made):
    subject = load_subject(made.ensemble)
    for options, message in [
        (Options(episode_ids=["x"]), "no episode x"),
        (Options(between=(0, 1)), "from 1 to"),
    ]:
        with pytest.raises(InputError, match=message):
            study(subject, made.split, None, CPU, options)


@pytest.mark.parametrize(("viewpoints", "limit", "expected"), [(7, 15, 15), (7, 35, 15), (16, 30, 30)])
def test_long_is_the_papers_15_on_r2r_and_more_on_r4r(made, viewpoints, limit, expected):
    split = made.split.subset([replace(made.split.episodes[0], path=("a",) * viewpoints)])
    assert long_moves(split, limit) == expected


@pytest.mark.parametrize("arch", ["prevalent", "duet"])
def test_a_walk_that_the_limit_ends_has_no_confidence(seeded_report, arch, monkeypatch):
    made = seeded_report(arch, 2)
    monkeypatch.setattr(EnsembleFile, "valid_calibration", lambda _: UNDECIDED)
    subject = load_subject(made.page.with_name("all.json"))
    shown = study(subject, made.split, made.features, CPU, Options(line_points=0)).viewer.episodes
    voted_on = [int(np.argmax(each.steps[-1].vote)) < len(each.steps[-1].options) for each in shown]
    assert any(voted_on)
    for episode, is_cut_short in zip(shown, voted_on, strict=True):
        expected = [0.5] * (len(episode.steps) - 1) + [0 if is_cut_short else 0.5]
        assert [step.confidence for step in episode.steps] == expected


def test_a_duets_moves_are_not_its_hops(seeded_report):
    made, decisions = seeded_report("duet", 2), defaultdict(list)

    def watch(place, outcome):
        decisions[place].append((outcome.state.space.seen.viewpoint, outcome.decide(6)))

    walks = evaluate(torch_ensemble(made.members), made.split, made.features, on_step=watch).walks
    moves = [sum(not decision.stop for _, decision in decisions[place]) for place in range(len(walks))]
    assert moves != [len(walk) - 1 for walk in walks]
    assert [each.ensemble.moves for each in made.report.viewer.episodes] == moves
    assert made.report.ensemble.long_navigations.count == sum(
        each >= made.report.long_moves for each in moves
    )
    for place, episode in enumerate(made.report.viewer.episodes):
        names = made.report.viewer.maps[episode.scan].viewpoints
        for step, (viewpoint, decision) in zip(episode.steps, decisions[place], strict=True):
            assert names[episode.ensemble.viewpoints[step.at]] == viewpoint
            assert [names[each] for each in step.options] == list(decision.options)
