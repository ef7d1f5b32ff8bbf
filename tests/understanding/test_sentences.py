"""What grammar and spelling decide, with no pretrained model."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.building import ROOMS
from tests.robot.support import write_site
from tests.understanding.support import WORDS, interpreter_of, is_word
from vlnse.understanding.answers import Spot
from vlnse.understanding.spelling import Speller, words_of

COMMON = ["the", "the", "to", ",", ".", "and", "3", "@0", "m"]
CORRIDOR = Spot(9.0, 6.2, 0.0)


@pytest.fixture(scope="module")
def interpreter(tmp_path_factory):
    return interpreter_of(write_site(tmp_path_factory.mktemp("site")))


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        ("Go to the kitchen.", "kitchen"),
        ("  LIBRARY!! ", "library"),
        ("Could you please take me to the storeroom, thanks", "store room"),
        ("go to the work shop", "workshop"),
        ("go to the libary", "library"),
        ("Don\u2019t go to the kitchen, go to the office.", "office"),
        ("Go to the office, not the kitchen.", "office"),
        ("Not the office. The kitchen.", "kitchen"),
        ("Go to the lounge instead of the office.", "lounge"),
        ("Go to the office, no wait, the library.", "library"),
        ("go to the office no the library", "library"),
        ("Don't forget to go to the office.", "office"),
        ("Go to the office if you don't mind.", "office"),
        ("Take this from the kitchen to the library.", "library"),
        ("Go to the kitchen, then the office.", "kitchen, then office"),
        ("Go to the office, wait there, then go to the kitchen.", "office, then kitchen"),
        ("Go to the office, then repair things.", "office, then workshop"),
        ("Go to the kitchen after the office.", "office, then kitchen"),
        ("Go to the kitchen, but first the office.", "office, then kitchen"),
        ("Before you go to the kitchen, stop at the office.", "office, then kitchen"),
        ("Go to the kitchen via the workshop.", "workshop, then kitchen"),
        ("Go through the workshop and stop in the library.", "workshop, then library"),
        ("Turn left, leave the office and wait in the library.", "library"),
    ],
)
def test_it_sets_out_for(interpreter, text, stops):
    answer = interpreter.understand(text, CORRIDOR)
    assert answer.sure, answer.why
    [errand] = answer.errands
    assert errand.label == stops
    assert [goal[:2] for goal in errand.goals] == [ROOMS[name] for name in stops.split(", then ")]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Never enter the kitchen.",
        "You can't go to the kitchen.",
        "Don't go to the kitchen or the office.",
        "Avoid the kitchen, the office and the library.",
        "Go anywhere but the kitchen.",
        "Go to the kitchen. No, don't.",
        "Go to the kitchen... never mind",
        "Get out of the kitchen.",
        "Go to the kitchen or the office.",
        "Go straight to the kitchen or the office.",
        "If the office is busy, go to the kitchen.",
        "Go to the kitchen in ten minutes.",
        "Go to the guest kitchen.",
        "Wait outside the office.",
        "Go to the kitten.",
        "Go to the garage, and then the kitchen.",
        "Go to the kitchen, but avoid the rug.",
        "Geh nicht zur kitchen",
        "Go forward.",
        "Go to the office, then come back here.",
        f"Go {'9' * 400} metres.",
        "Turn left, and go 3 steps.",
        "Go forward 100 metres.",
        "Turn left and go 3 metres.",  # through a wall
        "Go past the sofa and stop at the piano.",
        "Go to the office, " * 50,
    ],
)
def test_it_stays_and_says_why(interpreter, text):
    answer = interpreter.understand(text, Spot(11.5, 6.2, 0.0))
    assert not answer.sure and answer.why


@pytest.mark.parametrize(
    ("text", "end"),
    [
        ("Go straight for 4 metres and stop.", (13, 6.2, 0)),
        ("please back up 2.5m", (6.5, 6.2, 0)),
        ("Turn around and drive ten feet.", (5.952, 6.2, 180)),
        ("Make a U-turn, go one metre, turn right, then go 2,5 metres.", (8, 8.7, 90)),
        ("Turn right after 1.2 metres.", (10.2, 6.2, -90)),
        ("Turn 30 degrees to the left.", (9, 6.2, 30)),
    ],
)
def test_turns_and_distances_are_measured_from_the_pose(interpreter, text, end):
    answer = interpreter.understand(text, CORRIDOR)
    assert (answer.kind, answer.sure) == ("route", True), answer.why
    x, y, yaw, *_ = answer.errands[0].goals[-1]
    assert (x, y) == pytest.approx(end[:2]) and math.cos(yaw - math.radians(end[2])) == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("aisle one", ["Aisle 1"]),
        ("asile 1", ["Aisle 1"]),
        ("asile 7", []),
        ("ward b", []),
        ("exit the caf\u00e9", ["Caf\u00e9"]),
        ("cafe\u0301 and exit", ["Caf\u00e9", "exit"]),
        ("r&d and testing", ["R&D and Testing"]),
        ("\u53a8\u623f", ["\u53a8\u623f"]),
    ],
)
def test_names_are_found_but_not_their_neighbours(text, found):
    speller = Speller(["Aisle 1", "ward A", "exit", "Caf\u00e9", "R&D and Testing", "\u53a8\u623f"], is_word)
    assert [each.name for each in speller.mentions(words_of(text))] == found


def test_a_word_that_several_names_share_is_asked_about(tmp_path):
    (write_site(tmp_path) / "places.yaml").write_text("add: {lab 1: [3, 9.8], lab 2: [9, 9.8]}")
    answer = interpreter_of(tmp_path).understand("Go to the lab.", CORRIDOR)
    assert not answer.sure and [each.label for each in answer.errands] == ["lab 2", "lab 1"]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from([*WORDS, *ROOMS, *COMMON * 12]) | st.text(max_size=4)))
def test_any_words_get_an_answer_on_the_floor(interpreter, words):
    answer, floor = interpreter.understand(" ".join(words), CORRIDOR), interpreter.places.layout.floor
    assert answer.why and len(answer.errands) <= 3
    for errand in answer.errands:
        assert 0 <= errand.chance <= 1 and errand.goals
        assert all(floor.nearest_reachable(goal.x, goal.y, 0.1) for goal in errand.goals)
