"""Small cases, worked out on paper."""

import math

import numpy as np
import pytest
import torch

from vlnse.training import schedule
from vlnse.training.config import TrainConfig
from vlnse.training.course import Course
from vlnse.training.guidance import guide_of, with_clauses
from vlnse.training.rewards import discounted_returns, rewards
from vlnse.training.rollout import sample
from vlnse.world.episodes import Episode
from vlnse.world.graph import Graph
from vlnse.world.text import tokenizer_from_vocabulary

# A corridor with viewpoints at 0, 4, 8, 8.5 and 12 metres. The true path is the first three.
PLACES = np.array([[x, 0, 0] for x in (0, 4, 8, 8.5, 12)], float)
CORRIDOR = Graph("corridor", "abcde", PLACES, np.abs(np.arange(5) - np.arange(5)[:, None]) == 1)
PATH = [0, 1, 2]
COURSE = Course(CORRIDOR, PATH, True)


def test_plain_rewards():
    assert rewards(CORRIDOR, PATH, COURSE, [0, 1, 0], True, "plain") == [1, -1, -2]
    assert rewards(CORRIDOR, PATH, COURSE, [0, 1, 2, 3], True, "plain") == [1, 1, -1, 2]
    assert rewards(CORRIDOR, PATH, COURSE, [0, 1], False, "plain") == [1]


def test_shaped_rewards_measure_ndtw_in_hops_and_punish_leaving_the_goal():
    n = [math.exp(-dtw / 9) for dtw in (3, 1, 0, 1, 3)]
    expected = [1 + n[1] - n[0], 1 + n[2] - n[1], -1 + n[3] - n[2] - 2, -1 + n[4] - n[3] - 1, -2]
    assert rewards(CORRIDOR, PATH, COURSE, [0, 1, 2, 3, 4], True, "ndtw-hops") == pytest.approx(expected)
    assert rewards(CORRIDOR, PATH, COURSE, [0, 1, 2, 3], True, "ndtw-hops")[-1] == pytest.approx(2 + 2 * n[3])


def test_shaped_rewards_in_metres():
    n = [math.exp(-dtw / 9) for dtw in (12, 4, 0)]
    assert rewards(CORRIDOR, PATH, COURSE, PATH, True, "ndtw-metres") == pytest.approx(
        [1 + n[1] - n[0], 2 - n[1], 4]
    )


def test_a_path_that_turns_back_is_followed_leg_by_leg():
    path = [1, 0, 1, 2, 1]  # it ends where it began
    course, straight = Course(CORRIDOR, path, True), Course(CORRIDOR, path, False)
    assert course.aims(path) == [(0, 16), (2, 12), (2, 8), (1, 4), (1, 0)]
    assert rewards(CORRIDOR, path, course, path, True, "plain") == [1, 1, 1, 1, 2]
    assert rewards(CORRIDOR, path, course, [1], True, "plain") == [-2]
    assert course.aims([1, 2, 3]) == [(0, 16), (1, 4), (1, 4.5)]  # past a missed turn, it goes on
    assert rewards(CORRIDOR, path, straight, path, True, "plain") == [-1, 1, -1, 1, 2]


def test_returns():
    assert discounted_returns([1, -1, 2], 0.9, 0) == pytest.approx([1.72, 0.8, 2])
    assert discounted_returns([1, 1], 0.5, 8) == [3.5, 5]


def test_sampling_follows_the_softmax_and_never_picks_padding():
    scores = torch.tensor([[1.0, 3.0, 0.0]]).log().repeat(4, 1)
    assert sample(scores, np.array([0, 0.24, 0.26, 1 - 1e-16])).tolist() == [0, 0, 1, 1]


def rates(**settings):
    config = TrainConfig(arch="prevalent", preset="paper", learning_rate=1, **settings)
    return [schedule.learning_rate(config, iteration) for iteration in range(1, config.iterations + 1)]


def test_schedules():
    assert rates(iterations=3) == [1, 1, 1]
    assert rates(iterations=4, warmup=2, final_rate=0) == [0.5, 0.75, 0.5, 0.25]
    assert rates(iterations=8, periods=3, snapshots="cyclic") == pytest.approx(
        [1, 0.75, 0.25] * 2 + [1, 0.75]
    )
    assert rates(iterations=4, periods=2, snapshots="restart", warmup=2) == pytest.approx([0.5] * 4)
    config = TrainConfig(arch="prevalent", preset="paper", iterations=8, periods=3)
    assert [t for t in range(1, 9) if schedule.ends_period(config, t)] == [3, 6, 8]


def test_attention_targets():
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "pass", "chair", "##s", ".", "it", "is", "left", ",", "stop"]
    text, parts = "Pass chairs. It is left, stop", (("pass", "chair"), ("it", "be", "left"), ("stop",))
    episode = Episode("1_0", "1", "corridor", ("a", "b", "c"), 0.0, text, parts, ((1, 1), (1, 2), (3, 3)))
    guide = guide_of(episode, tokenizer_from_vocabulary("word-pieces", vocabulary).encode(text, 80))
    assert guide.parts.tolist() == [-1, 0, 0, 0, 0, 1, 1, 1, 1, 2, -1]
    by_part = [[1, 0.5, -1], [-1, 1, 0.5], [-1, -1, 1]]  # at a, at b, and at e, whose nearest is c
    expected = [[np.nan, *np.repeat(row, [4, 4, 1]), np.nan] for row in by_part]
    np.testing.assert_array_equal(guide.targets(CORRIDOR, PATH, [0, 1, 4]), expected)


def test_clauses():
    episode = with_clauses(
        Episode("1_0", "1", "x", tuple("abcd"), 0.0, "Go up the stairs, and then stop. Wait")
    )
    assert episode.sub_instructions == (("Go", "up", "the", "stairs"), ("and", "then", "stop"), ("Wait",))
    assert episode.chunk_views == ((1, 2), (3, 3), (4, 4))
