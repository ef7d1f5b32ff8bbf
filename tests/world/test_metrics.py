import math
import random
from dataclasses import replace
from functools import cache

import pytest

from vlnse.world.metrics import Scores, dtw_row, score_walk, summarise


@pytest.fixture
def score(split, graph):
    def score(path, walk):
        episode = replace(split.episodes[0], path=tuple(path))
        return score_walk(graph, episode, [graph.index[name] for name in walk])

    return score


def test_a_detour_that_stops_two_metres_short(score):
    ndtw = math.exp(-(0 + 2 + 2 + 2) / (3 * 3))  # pairing a with a, d with a, c with b, and b with c
    coverage = 1.0
    assert score("abc", "adcb") == pytest.approx((8, 2, 1, 1, 6 / 8, ndtw, ndtw, coverage * 6 / (6 + 2)))


def test_passing_the_goal_counts_only_for_the_oracle(score):
    scores = score("ab", "abf")
    assert (scores.ne, scores.sr, scores.osr, scores.spl, scores.sdtw) == (6, 0, 1, 0, 0)


def test_standing_still(score):
    coverage = (1 + math.exp(-4 / 3) + math.exp(-10 / 3)) / 3
    assert score("abf", "a") == pytest.approx((0, 10, 0, 0, 0, math.exp(-14 / 9), 0, coverage / 2))


def test_the_true_path_scores_one_however_much_the_agent_turns(score):
    assert score("abf", "aaabbf") == Scores(10, 0, 1, 1, 1, 1, 1, 1)


def test_a_loop_has_no_shortest_length(score):
    assert score("abcda", "a").spl == 1
    assert score("abcda", "abcda").spl == 0
    assert score("a", "a") == Scores(0, 0, 1, 1, 1, 1, 1, 1)


def test_exactly_three_metres_is_a_failure(graph, score):
    graph.positions[graph.index["b"], 0] = 3
    assert (score("ab", "a").ne, score("ab", "a").sr) == (3, 0)


@pytest.mark.parametrize("seed", range(20))
def test_rows_give_the_recursive_definition_of_dtw(seed):
    draw = random.Random(seed)
    rows, columns = draw.randint(1, 8), draw.randint(1, 8)
    costs = [[draw.random() for _ in range(columns)] for _ in range(rows)]

    @cache
    def dtw(i, j):
        if i < 0 or j < 0:
            return 0 if i == j else math.inf
        return costs[i][j] + min(dtw(i - 1, j), dtw(i, j - 1), dtw(i - 1, j - 1))

    row = None
    for i in range(rows):
        row = dtw_row(row, costs[i])
        assert row == pytest.approx([dtw(i, j) for j in range(columns)])


def test_the_summary_gives_metres_and_percentages():
    summary = summarise([Scores(10, 0, 1, 1, 1, 1, 1, 1), Scores(2, 8, 0, 1, 0, 0.5, 0, 0.25)])
    expected = {"tl": 6, "ne": 4, "sr": 50, "osr": 100, "spl": 50, "ndtw": 75, "sdtw": 50, "cls": 62.5}
    assert summary == {"episodes": 2, **expected}
