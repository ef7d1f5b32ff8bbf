import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.training.small_world import brief_trainer
from vlnse.training.rollout import roll_out
from vlnse.training.symmetry import Symmetry, can_be_mirrored, draw_symmetry, mirrored_words
from vlnse.world.episodes import Episode
from vlnse.world.features import open_features
from vlnse.world.observation import direction, nearest_view
from vlnse.world.simulator import Pose, observe
from vlnse.world.splits import load_split

ALL = list(itertools.starmap(Symmetry, itertools.product([False, True], range(4))))


@pytest.mark.parametrize("symmetry", ALL)
def test_angles_positions_and_views_still_agree(world, symmetry):
    graph, features = (
        next(iter(load_split(world.data, "val_seen").graphs.values())),
        open_features(world.features),
    )
    for viewpoint in range(len(graph.viewpoints)):
        before = observe(graph, features, Pose(viewpoint, 7 * viewpoint % 36))
        seen = symmetry.applied_to(before)
        headings, elevations = direction(seen.positions[1:] - seen.positions[0])
        np.testing.assert_allclose(np.cos(headings - seen.heading - seen.headings), 1, atol=1e-6)
        np.testing.assert_allclose(elevations, seen.elevations, atol=1e-6)
        assert seen.headings.tolist() == ((-1 if symmetry.mirrored else 1) * before.headings).tolist()
        faced, now = (each.panorama[nearest_view(each.heading, each.elevation)] for each in (before, seen))
        assert (faced == now).all()


def episode(text):
    return Episode("1_0", "1", "house", ("a", "b"), 0.0, text)


def test_only_the_sides_are_exchanged():
    text = "Turn Right at the bright lamp, then two lefts to the left-hand door, the rightmost one."
    expected = "Turn left at the bright lamp, then two rights to the right-hand door, the leftmost one."
    assert can_be_mirrored(text)
    assert mirrored_words(episode(text)).instruction == expected


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("Turn left at the clock.", ALL),
        ("Make a right in front of the sink, go right, and wait just left of the upright piano.", ALL),
        ("Turn left and stop right in front of the sink.", ALL[:4]),
        ("Right after the stairs, turn left.", ALL[:4]),
        ("Turn right right at the mirror.", ALL[:4]),
        ("Make a left turn right before the door.", ALL[:4]),
        ("Turn left and walk right past the bed.", ALL[:4]),
        ("Turn right where the halls meet at a right angle.", ALL[:4]),
        ("All right, turn left.", ALL[:4]),
        ("Turn left. If you see a piano, you are in the right place.", ALL[:4]),
        ("Once you've left the room, turn right.", ALL[:4]),
        ("Turn right through the door that is left open.", ALL[:4]),
        ("Turn left, then turn rigth.", ALL[:4]),
        ("Turn left and goright.", ALL[:4]),
        ("Turn left, and go counter clock wise.", ALL[:4]),
        ("Biegen Sie links ab.", ALL[:4]),
        ("Turn left, and go clockwise round the table.", ALL[:4]),
        ("Turn right to the door at 2 o'clock.", ALL[:4]),
        ("Turn left and head north.", ALL[:1]),
    ],
)
def test_no_symmetry_makes_an_instruction_false(text, allowed):
    random = np.random.default_rng(0)
    assert {draw_symmetry(text, random) for _ in range(200)} == set(allowed)


def test_real_instructions_are_mirrored_unless_right_means_exactly(reference):
    texts = [each.instruction for each in load_split(reference / "r2r", "train").episodes]
    with_sides = [text for text in texts if re.search(r"\b(left|right)\b", text, re.IGNORECASE)]
    exactly = r"\b(stop|stopping|wait|stand|is|are|left) right (in|before|after|next|there|at|by|outside)\b"
    misleading = [text for text in texts if re.search(exactly, text, re.IGNORECASE)]
    assert len(misleading) > 100 and not any(map(can_be_mirrored, misleading))
    assert np.mean([*map(can_be_mirrored, with_sides)]) > 0.9


@pytest.mark.parametrize("arch", ["past-action", "duet"])
def test_words_and_views_are_mirrored_together(world, arch, tmp_path):
    entries = json.loads((world.data / "R2R_val_seen.json").read_text())
    for entry in entries:
        entry["instructions"] = [f"Turn left, not right. {text}" for text in entry["instructions"]]
    (split := tmp_path / "sides.json").write_text(json.dumps(entries))
    settings = f"arch={arch}", f"train_split={split}", "sub_instructions=clauses"
    settings += "batch=24", "a2c_weight=0", "correction_weight=0"
    plain, varied = brief_trainer(world, *settings), brief_trainer(world, *settings, "symmetry=true")
    batches = plain.draw_batch(1), varied.draw_batch(1)
    walks = (roll_out(plain.learner.policy, each, plain.setup.features).spaces for each in batches)
    assert {task.symmetry.mirrored for task in batches[1].tasks} == {False, True}
    for task, other, spaces, others in zip(*(each.tasks for each in batches), *walks, strict=True):
        sign = -1 if other.symmetry.mirrored else 1
        assert (task.tokens != other.tokens).any() == other.symmetry.mirrored
        for space, mirrored in zip(spaces, others, strict=True):
            assert (mirrored.seen.headings == sign * space.seen.headings).all()


def test_a_site_stays_as_it_is(world):
    stream = brief_trainer(world, "symmetry=true").streams[0]
    assert len({task.symmetry for task in stream.batch(0, 32)}) > 1
    stream.split = replace(stream.split, of_site=True)
    assert {task.symmetry for task in stream.batch(0, 32)} == {Symmetry()}
