"""What people's maps and lists of places really look like."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from benchmarks.building import Building
from tests.commands import refusal, run
from tests.site.support import write_map
from vlnse.base.errors import InputError
from vlnse.site.mapping import map_site
from vlnse.site.occupancy import read_map
from vlnse.world.graph import load_graph
from vlnse_client.robot import Site


def painted(width, height, shade, *boxes):
    """Boxes are (left, low, right, high, shade), in metres."""
    pixels = np.full((round(20 * height), round(20 * width)), shade, np.uint8)
    for *corners, own in boxes:
        left, low, right, high = (round(20 * each) for each in corners)
        pixels[low:high, left:right] = own
    return pixels[::-1]


def flat(page=205, floor=254):
    """One room, from [4, 4] to [12, 9]."""
    return painted(16, 13, page, (3.9, 3.9, 12.1, 9.1, 0), (4, 4, 12, 9, floor))


def is_indoors(site):
    return ((site.positions > 4) & (site.positions < (12, 9))).all()


def along_edges(site):
    return np.concatenate([np.linspace(*site.positions[list(edge)], 100) for edge in site.edges])


@pytest.mark.parametrize("grey", [195, 200, 205, 211, 230])
@pytest.mark.parametrize("image", ["lab.png", "lab.jpg"])
def test_a_flat_grey_is_unknown_space_whatever_its_shade(tmp_path, grey, image):
    pixels = np.minimum(flat(grey), painted(16, 13, 255, (4, 4, 7, 9, grey)))  # with a part painted out
    pixels[painted(16, 13, 0, (8, 3.9, 10, 4, 1)) > 0] = grey  # and a gap in the wall
    site = map_site(write_map(tmp_path, pixels, image, free_thresh=0.25), tmp_path, 0.25)[0]
    assert is_indoors(site) and site.positions[:, 0].min() > 7


@pytest.mark.parametrize("page", [255, 128])
def test_a_floor_may_be_light_grey(tmp_path, page):
    assert is_indoors(map_site(write_map(tmp_path, flat(page, 230)), tmp_path, 0.25)[0])


def test_a_building_wins_against_its_white_page_unless_the_user_says_otherwise(tmp_path):
    command = "vlnse", "site", "map", write_map(tmp_path, flat(255)), "--out", tmp_path / "a"
    assert "as outdoors" in run(*command).stderr
    assert all(4 < x < 12 and 4 < y < 9 for x, y in Site.load(tmp_path / "a").positions.values())
    assert "may be outdoors" in run(*command, "--start", 1, 1).stderr
    assert not is_indoors(map_site(command[3], tmp_path / "a", None)[0])  # the next run stays there
    assert "--start -1 2 is off the map" in refusal(*command, "--start", -1, 2)


def test_named_places_choose_the_area(tmp_path):
    pixels = painted(20, 8, 0, (1, 1, 6, 7, 254), (7, 1, 19, 7, 254))
    (tmp_path / "places.yaml").write_text("add: {desk: [2, 2], sofa: [5, 6]}")
    assert map_site(write_map(tmp_path, pixels), tmp_path, 0.25)[0].positions[:, 0].max() < 6


def test_a_corridor_with_unknown_walls_gets_waypoints_and_a_ray_does_not(tmp_path):
    halls = (1, 1, 6, 12, 254), (18, 1, 23, 12, 254), (6, 9, 18, 11, 254)
    pixels = painted(34, 13, 205, *halls, (6, 2, 18, 3.1, 254), (23, 5, 33, 6.1, 254))
    x, y = map_site(write_map(tmp_path, pixels), tmp_path, 0.25)[0].positions.T
    graph = load_graph(tmp_path, "lab")
    west, east = (np.hypot(x - end, y - 2.5).argmin() for end in (5, 19))
    assert ((x > 7) & (x < 17) & (y < 4)).sum() >= 3 and graph.distances[west, east] < 20 and x.max() < 23


@pytest.mark.parametrize(("resolution", "origin"), [(0.05, (0, 0)), (0.2, (5, 3)), (0.02, (6.01, 4.99))])
def test_a_keepout_mask_has_its_own_grid_and_is_kept_for_the_next_run(tmp_path, resolution, origin):
    """It holds a glass wall, one cell thick, from [8, 5] to [8, 9.2]."""
    mask = np.full((round(7 / resolution) + 100, round(9 / resolution)), 255, np.uint8)
    column, low, high = (
        round(each / resolution) for each in (8 - origin[0], 5.2 - origin[1], 9.2 - origin[1])
    )
    mask[low:high, column] = 0
    keepout = write_map(tmp_path, mask[::-1], "mask.png", resolution=resolution, origin=[*origin, 0])
    map_file, folder = write_map(tmp_path, flat()), tmp_path / "site"

    def crosses(*options):
        x, y = along_edges(map_site(map_file, folder, 0.25, *options)[0]).T
        return ((abs(x - 8) < 0.2) & (y > 5.2)).any()

    assert [crosses(), crosses(keepout), crosses()] == [True, False, False]
    keepout.unlink()
    with pytest.raises(InputError, match=r"keepout mask .*mask\.yaml, which is missing"):
        crosses()
    assert crosses(type(keepout)("none"))


def test_a_removed_edge_is_not_replaced_and_what_it_cuts_off_is_left_out(tmp_path):
    map_file = Building().write_map(tmp_path / "office.yaml")

    def edges():
        map_site(map_file, tmp_path, 0.25)
        return {frozenset((a, b)) for a, others in Site.load(tmp_path).neighbours.items() for b in others}

    before, site = edges(), Site.load(tmp_path)
    workshop = {id for id, (x, y) in site.positions.items() if x < 6 and y < 5.2}
    doors = {edge for edge in before if len(edge & workshop) == 1}
    other = min(
        (edge for edge in before if all(len(site.neighbours[id]) > 3 for id in edge) and not edge & workshop),
        key=sorted,
    )
    removal = f"remove: {json.dumps([sorted(edge) for edge in (*doors, other)])}\n"
    (tmp_path / "places.yaml").write_text(removal)
    assert edges() == edges() == {edge for edge in before if not edge & workshop} - {other}
    (tmp_path / "places.yaml").write_text(f"{removal}name: {{{min(workshop)}: bench, {min(other)}: hall}}")
    with pytest.raises(InputError, match=r"bench at .* is cut off by the edges under `remove`"):
        edges()
    (tmp_path / "places.yaml").write_text("")
    assert edges() == before


@pytest.mark.parametrize("name", ["/home/robot/maps/lab.pgm", "maps/lab.pgm", r"C:\maps\lab.pgm"])
def test_an_image_is_found_beside_its_map(tmp_path, capsys, name):
    (path := write_map(tmp_path, flat())).write_text(path.read_text().replace("lab.pgm", name))
    assert read_map(path).image == tmp_path / "lab.pgm" and "beside" in capsys.readouterr().err


def test_places_may_have_a_yaw_share_a_spot_and_be_in_any_script(tmp_path, recwarn):
    (tmp_path / "places.yaml").write_text(
        "add:\n  entrance: [5, 5, 1.57]\n  exit: {x: 5.1, y: 5}\n"
        "  कमरा: [7, 8]\n  कमरी: [9, 8]\n  厨房: [11, 5]\n"
        "name:\n  厨房: [厨房, galley]\n"
    )
    for _ in range(2):
        said = run("vlnse", "site", "map", write_map(tmp_path, flat()), "--out", tmp_path).stderr
        site = Site.load(tmp_path)
        assert site.all_names() == {"entrance", "exit", "कमरा", "कमरी", "厨房", "galley"}
        assert site.label("entrance") == "entrance / exit (entrance)" and "Warning" not in said


def test_one_run_names_every_bad_place_with_its_own_cause(tmp_path):
    places = "dock: [4.1, 6], shelf: [3.95, 6], garage: [40, 3], lawn: [1, 1]"
    (tmp_path / "places.yaml").write_text(f"add: {{{places}}}\nname: {{w99: desk}}")
    with pytest.raises(InputError) as raised:
        map_site(map_file := write_map(tmp_path, flat()), tmp_path, 0.25)
    causes = ["5 faults", "'w99'", "robot's radius", "in a wall", "off the map", "in unknown space"]
    lines = str(raised.value).splitlines()
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))
    (tmp_path / "places.yaml").write_text(f"add: {{dock: {lines[2].rpartition(' is ')[2].rstrip('.')}}}")
    map_site(map_file, tmp_path, 0.25)  # the spot that it suggests will do


@pytest.mark.parametrize("page", [205, 255])
def test_memory_follows_the_floor_and_not_the_canvas(tmp_path, page):
    canvas = Image.new("L", (4000, 4000), page)
    canvas.paste(Image.open(Building().write_map(tmp_path / "office.yaml").with_suffix(".pgm")), (1700, 1900))
    for corner in (10, 3900):  # what a laser saw far away
        canvas.paste(254, (corner, corner, corner + 60, corner + 60))
    program = "from vlnse.cli import main\ntry: main()\nfinally: print(open('/proc/self/status').read())"
    arguments = "site", "map", write_map(tmp_path, np.asarray(canvas)), "--out", tmp_path
    said = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True
    )
    assert "40 waypoints" in said.stdout and int(said.stdout.split("VmHWM:")[1].split()[0]) < 500_000
