"""Goals that keep a planner out of closed places, and things that are found on the map from photos."""

import math
from itertools import pairwise, permutations

import numpy as np
import pytest
import yaml
from scipy.sparse.csgraph import dijkstra

from benchmarks.building import ROOMS, Building
from tests.robot.support import write_site
from tests.understanding.support import bag_of_words, interpreter_of
from vlnse.commissioning.build import current_layout
from vlnse.site.floor import cell
from vlnse.site.mapping import map_site
from vlnse.understanding.answers import Spot
from vlnse.understanding.meanings import listed
from vlnse.understanding.sights import Seen, fuse

SIDE_DOOR = (6.0, 10.8)  # between the kitchen and the office


def planned(floor, start, end):
    """The points of a grid planner's way, which knows the map and nothing of our edits."""
    first, last = (floor.numbers[cell(floor.occupancy.to_grid(np.array(each[:2])))] for each in (start, end))
    towards, cells = dijkstra(floor.steps, False, last, return_predecessors=True)[1], [first]
    while cells[-1] != last:
        cells.append(towards[cells[-1]])
    return floor.occupancy.to_map(floor.centres[cells])


def test_goals_are_added_only_where_the_planner_could_use_a_closed_door(tmp_path):
    site, _, _ = map_site(write_site(tmp_path) / "office.yaml", tmp_path, None)

    def nearest_pass(interpreter, start, text):
        [errand] = interpreter.understand(text, Spot(*ROOMS[start], 0.0)).errands
        legs = [planned(site.floor, *pair) for pair in pairwise([ROOMS[start], *errand.goals])]
        return len(errand.goals), np.hypot(*(np.concatenate(legs) - SIDE_DOOR).T).min()

    goals, gap = nearest_pass(interpreter_of(tmp_path), "kitchen", "office")
    assert goals == 1 and gap < 0.5
    door = min(site.included, key=lambda each: math.dist((each.x, each.y), SIDE_DOOR)).id
    places = yaml.safe_load((tmp_path / "places.yaml").read_text())
    (tmp_path / "places.yaml").write_text(yaml.dump(places | {"move": {door: list(SIDE_DOOR)}}))
    current_layout(tmp_path)
    (tmp_path / "places.yaml").write_text(yaml.dump(places | {"remove": [door]}))
    interpreter = interpreter_of(tmp_path)
    passes = {
        pair: nearest_pass(interpreter, *pair) for pair in permutations(["kitchen", "office", "lounge"], 2)
    }
    assert min(gap for _, gap in passes.values()) > 1
    assert passes["kitchen", "office"][0] > 1 and nearest_pass(interpreter, "lounge", "store room")[0] == 1


def test_a_place_to_keep_out_of_is_not_passed(tmp_path):
    places = write_site(tmp_path) / "places.yaml"
    places.write_text(
        yaml.dump({"add": {name: list(at) for name, at in ROOMS.items()} | {"hall": [6.2, 6.2]}})
    )
    interpreter, floor = interpreter_of(tmp_path), map_site(tmp_path / "office.yaml", tmp_path, None)[0].floor
    start, gaps = Spot(*ROOMS["workshop"], 0.0), []
    for text in ("Go to the library.", "Go to the library, but stay out of the hall."):
        [errand] = interpreter.understand(text, start).errands
        way = np.concatenate([planned(floor, *pair) for pair in pairwise([start, *errand.goals])])
        gaps.append(np.hypot(*(way - (6.2, 6.2)).T).min())
    assert gaps[0] < 1 < gaps[1]
    assert not interpreter.understand("Go to the hall, but keep out of the hall.", start).errands


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    """Each strip of a photo shows the thing that its middle ray first meets, or else a wall."""
    folder, solid = write_site(tmp_path_factory.mktemp("site")), Building().solid
    things = {"sofa": [(0.1, 9.0)], "desk": [(17.9, 3.5), (17.9, 9.0)], "plant": [(10.0, 12.3)]}
    layout, yaws, offsets = current_layout(folder), np.arange(12) * np.pi / 6, np.linspace(0.5, -0.5, 6)

    def shown(position, yaw):
        ray = position + np.arange(0, 25, 0.05)[:, None] * (np.cos(yaw), np.sin(yaw))
        hit = next(point for point in ray if solid[int(point[1] / 0.05), int(point[0] / 0.05)])
        return next((name for name, at in things.items() if min(math.dist(hit, p) for p in at) < 0.8), "wall")

    survey = []
    for position in layout.positions:
        vectors = 12 * bag_of_words([shown(position, yaw + each) for yaw in yaws for each in offsets])
        thumbnails = [f"{position} {number}".encode() for number in range(12)]
        survey.append(Seen(position, yaws, np.tile(offsets, (12, 1)), vectors.reshape(12, 6, -1), thumbnails))
    return interpreter_of(folder, fuse(layout, survey, bag_of_words(listed("things"))))


@pytest.mark.parametrize(
    ("text", "thing"),
    [
        ("Find the sofa.", (0.1, 9.0)),
        ("Go to the desk in the library.", (17.9, 9.0)),
        ("Go to the desk in the store room.", (17.9, 3.5)),
    ],
)
def test_it_goes_up_to_a_thing_and_faces_it(furnished, text, thing):
    answer = furnished.understand(text, Spot(9.0, 6.2, 0.0))
    assert (answer.kind, answer.sure) == ("thing", True), answer.why
    [(x, y, yaw, *_)] = answer.errands[0].goals
    assert math.dist((x, y), thing) < 1.5 and math.cos(yaw - math.atan2(thing[1] - y, thing[0] - x)) > 0.8
    assert answer.errands[0].photo.startswith(b"[")


def test_a_thing_that_was_not_seen_is_not_driven_to(furnished):
    assert not furnished.understand("Find the bathtub.", Spot(9.0, 6.2, 0.0)).sure


def test_a_route_s_turn_weighs_between_two_landmarks(furnished):
    def odds_on_the_left(turn):
        answer = furnished.understand(f"Go straight, turn {turn} and stop at the desk.", Spot(9.0, 6.2, 0.0))
        left, right = (
            next(each.chance for each in answer.errands if math.dist(each.goals[-1][:2], desk) < 2)
            for desk in [(17.9, 9.0), (17.9, 3.5)]
        )
        return left / right

    assert odds_on_the_left("left") > 2 * odds_on_the_left("right")
