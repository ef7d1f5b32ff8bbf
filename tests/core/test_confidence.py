"""`vlnse calibrate`, and the confidence that it gives."""

import json
import shutil
from contextlib import suppress

import numpy as np
import pytest

import vlnse
from tests.commands import refusal, run, run_json
from tests.core.authors import write_ensemble
from tests.members import make_member
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.ensemble.confidence import INPUTS, logistic
from vlnse.evaluation.calibration import UNDECIDED, Case, calibrate, judge, walk_cases
from vlnse.evaluation.local import evaluate
from vlnse.members.ensemble_file import read_ensemble_file
from vlnse.members.snapshot import snapshots_of
from vlnse.runtimes.choice import torch_ensemble
from vlnse.world.features import open_features
from vlnse.world.splits import load_split
from vlnse_client import Client, Observation


def cases(count, slope, seed=0, ease=0):
    """Episodes of two steps, whose success follows one input of the second."""
    random = np.random.default_rng(seed)
    inputs = random.normal(5, 2, (count, 2, INPUTS))
    chances = logistic(slope * (inputs[:, 1, 3] - 5) / 2 + ease)
    wins = random.random(count) < chances
    return [
        Case([(own[0], False), (own[1], True)], won, str(n // 3))
        for n, (own, won) in enumerate(zip(inputs, wins, strict=True))
    ], chances


def test_it_finds_the_true_probabilities():
    (made, _), (new, chances) = cases(3000, slope=2), cases(500, slope=2, seed=1)
    fitted, quality = calibrate(made)
    found = [fitted.confidence(*case.evidence[1]) for case in new]
    assert np.abs(found - chances).mean() < 0.06
    assert quality.auroc > 0.8 and quality.calibration_error < 0.04
    assert np.mean([fitted.confidence(*case.evidence[0]) for case in new]) == pytest.approx(0.5, abs=0.05)


def test_familiar_buildings_sharpen_the_fit_and_do_not_raise_it():
    (few, _), (new, chances) = cases(200, slope=2), cases(500, slope=2, seed=1)
    easier = [case._replace(familiar=True) for case in cases(3000, slope=2, seed=2, ease=1.5)[0]]
    (alone, _), (helped, quality) = calibrate(few), calibrate(few + easier)
    before, after = (
        [each.confidence(*case.evidence[1]) for case in new] - chances for each in (alone, helped)
    )
    assert np.abs(after).mean() < 0.6 * np.abs(before).mean()
    assert abs(after.mean()) < 0.06 < np.mean([case.success for case in easier]) - 0.6
    assert (quality.episodes, calibrate(easier)[1].episodes) == (200, 3000)
    with pytest.raises(InputError, match="where no member was trained"):
        calibrate(few[:10] + easier)


def test_calibrate_takes_several_splits_but_no_building_twice(world, trained_run, tmp_path):
    ensemble = write_ensemble(tmp_path, str(snapshots_of(trained_run)[0]))
    command = "vlnse", "calibrate", "--ensemble", ensemble, "--data", world.data, "--features", world.features
    assert "share a building" in refusal(*command, "--split", "val_unseen", "--split", "val_unseen:a")
    quality = run_json(*command, "--split", "val_unseen:a", "--split", "val_seen")
    assert quality["episodes"] == len(load_split(world.data, "val_unseen:a").episodes)


def test_noise_is_not_reported_as_skill():
    """Judged on the episodes that it was fitted to, it would have an AUROC near 0.8."""
    with pytest.raises(InputError, match=r"no better than chance.* AUROC is 0\.[345]"):
        calibrate(cases(100, slope=0)[0])
    with pytest.raises(InputError, match="at least 20 episodes"):
        calibrate(cases(19, slope=0)[0])


def test_noise_seldom_passes_for_skill_though_half_of_it_is_above_one_half():
    random, passed = np.random.default_rng(0), 0
    for _ in range(400):
        with suppress(InputError):
            judge(random.random((60, 1)), np.arange(60) < 45).require_skill()
            passed += 1
    assert 8 < passed < 32


@pytest.mark.parametrize(("success", "ending"), [(True, "succeeded"), (False, "failed")])
def test_episodes_that_all_end_alike_give_no_calibration(success, ending):
    with pytest.raises(InputError, match=f"All 60 episodes {ending}"):
        calibrate([case._replace(success=success) for case in cases(60, slope=0)[0]])


def test_a_stop_that_the_limit_forced_is_neither_fitted_nor_judged_as_a_move():
    made, lost = cases(300, slope=2)[0], cases(60, slope=0, seed=1)[0]

    def with_forced_stops(inputs):
        forced = [case._replace(evidence=[case.evidence[0], (inputs, False)], success=False) for case in lost]
        return calibrate([case.under_limit(max_moves=1) for case in made + forced])

    (fitted, quality), (other, _) = (with_forced_stops(np.full(INPUTS, size)) for size in (5.0, 50.0))
    assert fitted == other
    lowest = quality.thresholds[0].at_end
    assert lowest.handed_over >= 100 * 60 / 360 and lowest.success_of_rest > 45


@pytest.mark.parametrize("arch", ["prevalent", "duet"])
def test_walks_that_run_out_of_moves_are_judged_by_the_confidence_that_eval_gives(world, arch):
    split, features = load_split(world.data, "val_unseen:a"), open_features(world.features)
    member = make_member(arch, width=features.width, max_moves=2)
    ensemble = torch_ensemble([member], calibration=UNDECIDED)
    found = walk_cases(ensemble, split, features, (), lambda count: None)
    assert any(case.is_cut_short for case in found)
    assert all(len(case.evidence) == 2 for case in found if case.is_cut_short)
    ends = [case.confidences(UNDECIDED)[-1] for case in found]
    assert ends == evaluate(ensemble, split, features).confidences


def test_the_figures_on_paper():
    traces = [np.array(each) for each in ([0.2, 0.95], [0.95], [0.55], [0.55], [0.15])]
    quality = judge(traces, np.array([True, True, True, False, False]))
    assert quality.auroc == pytest.approx(5.5 / 6)
    assert quality.calibration_error == pytest.approx((0.1 + 0.1 + 0.15) / 5)
    assert [quality.false_arrivals[percent] for percent in (0, 15, 16, 55, 56)] == [40, 40, 20, 20, 0]
    half = next(row for row in quality.thresholds if row.confidence == 0.5)
    assert [*half.at_end.model_dump().values()] == pytest.approx([20, 75])
    assert [*half.at_any_step.model_dump().values()] == pytest.approx([40, 200 / 3])


def test_the_confidence_reaches_every_route(world, trained_run, tmp_path):
    for path in snapshots_of(trained_run)[:2]:  # the earliest, which still fail now and then
        shutil.copy(path, tmp_path)
    names = sorted(path.name for path in tmp_path.iterdir())
    ensemble, inputs = write_ensemble(tmp_path, *names), ("--data", world.data, "--features", world.features)

    def per_episode(*route):
        out = tmp_path / "episodes.jsonl"
        metrics = run_json("vlnse", "eval", *inputs, "--split", "val_unseen", *route, "--per-episode", out)
        rows = [json.loads(line) for line in out.read_text().splitlines()]
        assert np.mean([row["spl"] for row in rows]) == pytest.approx(metrics["spl"])
        return np.array([(row["confidence"], row["sr"]) for row in rows]).T

    assert set(per_episode("--bundle", trained_run.parent / "best.bundle")[0]) == {None}
    uncalibrated = vlnse.load(ensemble)
    ensemble.chmod(0o600)
    quality = run_json("vlnse", "calibrate", "--ensemble", ensemble, *inputs, "--split", "val_seen")
    assert ensemble.stat().st_mode & 0o777 == 0o600
    assert quality["auroc"] > 0.6
    assert json.loads(ensemble.read_text())["members"] == names
    run("vlnse-export", "--ensemble", ensemble)
    confidence, success = per_episode("--ensemble", ensemble)
    assert confidence[success > 0].mean() > confidence[success == 0].mean() + 0.03
    for served in (ensemble, ensemble.with_suffix(".bundle")):
        with serving(served) as server, Client(server.address) as client:
            assert client.describe().false_arrivals == pytest.approx(
                np.divide(quality["false_arrivals"], 100)
            )
            np.testing.assert_allclose(
                per_episode("--server", server.address)[0], confidence, atol=1e-4, rtol=0
            )
    navigator = vlnse.load(ensemble)
    assert navigator.describe().bundle != uncalibrated.describe().bundle
    seen = Observation(0.0, 0.0, [])
    for each in (navigator, uncalibrated):
        decision = each.episode("go to the sofa", allow_unfamiliar=True).step(seen)
        assert (decision.confidence is None, decision.probabilities.tolist()) == (each is uncalibrated, [1])
    assert "would be lost" in refusal(
        "vlnse", "eval", *inputs, "--split", "val_seen", "--ensemble", ensemble, "--per-episode", ensemble
    )

    ensemble.write_text(json.dumps(json.loads(ensemble.read_text()) | {"members": names[:1]}))
    assert read_ensemble_file(ensemble).valid_calibration() is None
