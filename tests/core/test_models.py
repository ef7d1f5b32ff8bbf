from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.plain import PlainEpisodes
from tests.members import sharp_member
from vlnse.bundle.scripts import random_observation, random_walk, varied_scripts
from vlnse.bundle.self_check import play
from vlnse.ensemble.vote import vote
from vlnse.runtimes.choice import torch_ensemble

ARCHS = ["prevalent", "oscar", "past-action", "envdrop", "hamt", "duet"]


@pytest.mark.parametrize("arch", ["prevalent", "past-action"])
@torch.no_grad()
def test_packing_and_caching_give_the_plain_scores(arch):
    member = sharp_member(arch)
    ensemble = torch_ensemble([member])
    scripts = varied_scripts(ensemble.spec)
    for script, found in zip(scripts, play(ensemble, scripts), strict=True):
        plain = PlainEpisodes(member.policy, [member.tokenizer.encode(script.instruction, 80).ids])
        for seen, scores in zip(script.observations, found, strict=True):
            np.testing.assert_allclose(scores, plain.step([seen]).scores, rtol=0, atol=1e-4)


@pytest.mark.parametrize("arch", ARCHS)
def test_an_episode_does_not_depend_on_its_batch(arch):
    ensemble = torch_ensemble([sharp_member(arch)])
    scripts = varied_scripts(ensemble.spec)
    for script, together in zip(scripts, play(ensemble, scripts), strict=True):
        np.testing.assert_allclose(
            np.hstack(together), np.hstack(play(ensemble, [script])[0]), rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("arch", ARCHS)
def test_one_episodes_nan_reaches_no_other(arch):
    ensemble, random = torch_ensemble([sharp_member(arch)]), np.random.default_rng(0)
    states = ensemble.start([ensemble.tokenize(text, False) for text in ("walk past the sofa", "stop")])
    many, few = (random_walk(random, 32, [count], True)[0] for count in (6, 1))
    bad, good = ensemble.step(states, [replace(many, features=many.features * np.nan), few])
    assert not bad.finite
    np.testing.assert_allclose(good.scores, ensemble.step(states[1:], [few])[0].scores, atol=1e-5)


def test_past_action_is_prevalent_at_the_first_step_only():
    original, aware = sharp_member("prevalent"), sharp_member("past-action")
    aware.policy.load_state_dict(original.policy.state_dict())
    ensemble = torch_ensemble([original, aware])
    first, *later = play(ensemble, varied_scripts(ensemble.spec)[:1])[0]
    np.testing.assert_allclose(first[0], first[1], rtol=0, atol=1e-6)
    assert all(np.abs(scores[0] - scores[1]).max() > 1e-2 for scores in later)


def test_candidate_order_changes_nothing():
    ensemble = torch_ensemble([sharp_member(arch) for arch in ARCHS if arch != "duet"])
    states = ensemble.start([ensemble.tokenize("turn left at the stairs", False)] * 2)
    seen = random_observation(np.random.default_rng(1), 32, 5, True)
    flipped = replace(
        seen, features=seen.features[::-1], headings=seen.headings[::-1], elevations=seen.elevations[::-1]
    )
    one, other = ensemble.step(states, [seen, flipped])
    np.testing.assert_allclose(one.member_scores, other.member_scores[:, [4, 3, 2, 1, 0, 5]], atol=1e-5)
    assert one.attention().shape == (5,)
    assert one.attention().sum() == pytest.approx(1)


def test_a_confident_member_wins_the_sum_but_not_the_mean_probability():
    scores = np.array([[10, 0, -np.inf], [0, 3, -np.inf], [0, 3, -np.inf]], np.float32)
    assert vote(scores, "sum").tolist() == [10, 6, -np.inf]
    np.testing.assert_allclose(vote(scores, "mean-probability"), [0.36493, 0.63507, 0], atol=1e-5)
