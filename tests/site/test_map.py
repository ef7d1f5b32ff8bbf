import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from benchmarks.building import Building
from tests.commands import refusal, run, run_json
from tests.site.support import write_map
from vlnse.base.errors import InputError
from vlnse.site.graph_files import read_graph
from vlnse.site.mapping import map_site
from vlnse.site.occupancy import read_map
from vlnse.world.graph import load_graph
from vlnse_client.robot import Site


def measure(map_file, graph, radius):
    """The edges' least clearance and the share of floor covered, from the image and none of our code."""
    settings = yaml.safe_load(map_file.read_text())
    size, corner = settings["resolution"], np.array(settings["origin"][:2])
    pixels = np.asarray(Image.open(map_file.parent / settings["image"]))[::-1]
    free = 1 - pixels / 255 < settings["free_thresh"]
    assert np.isfinite(graph.distances).all()

    def centres(cells):
        return corner + (np.argwhere(cells)[:, ::-1] + 0.5) * size

    obstacles, points = centres(~free & ndimage.binary_dilation(free)), graph.positions[:, :2]
    along = np.concatenate([np.linspace(*points[edge], 400) for edge in np.argwhere(np.triu(graph.joined))])
    assert free[tuple(((along - corner) // size).astype(int).T[::-1])].all()
    offsets = np.abs(obstacles[KDTree(obstacles).query(along, 6)[1]] - along[:, None])
    clearance = np.linalg.norm((offsets - size / 2).clip(0), axis=-1).min()
    fits = ndimage.distance_transform_edt(free, size) - size / 2 >= radius
    parts = ndimage.label(fits)[0]
    floor = centres(parts == np.bincount(parts[fits]).argmax())
    return clearance, np.mean(KDTree(points).query(floor)[0] <= 2)


@pytest.fixture
def office(tmp_path):
    return Building().write_map(tmp_path / "office.yaml")


def waypoints(site):
    return {each.id: each for each in read_graph(site, "office")[0] if each.included}


@pytest.mark.parametrize("radius", [0.2, 0.3])
@pytest.mark.parametrize("name", ["coda", "depot"])
def test_real_maps_get_one_clear_graph_that_covers_them(reference, tmp_path, name, radius):
    map_file = reference / "cases" / "maps" / f"{name}.yaml"
    path = map_site(map_file, tmp_path, radius)[1]
    clearance, covered = measure(map_file, load_graph(tmp_path, name), radius)
    assert clearance >= radius and covered >= 0.95
    first = path.read_bytes()
    map_site(map_file, tmp_path, radius)
    assert path.read_bytes() == first


def test_coda_agrees_with_its_survey_and_keeps_out_of_stray_rays(reference, tmp_path):
    map_site(reference / "cases" / "maps" / "coda.yaml", tmp_path, 0.25)
    ours, theirs = load_graph(tmp_path, "coda"), load_graph(reference / "cases" / "coda", "yZVvKaJZghh")
    gaps, nearest = KDTree(ours.positions[:, :2]).query(theirs.positions[:, :2])
    far = theirs.distances > 5
    stretch = ours.distances[np.ix_(nearest, nearest)][far] / theirs.distances[far]
    print(
        f"gaps {gaps.mean():.2f} m, at most {gaps.max():.2f}; routes {np.median(stretch):.3f} times as long"
    )
    assert gaps.max() <= 2 and 0.9 < np.median(stretch) < 1.1
    x, y, _ = ours.positions.T
    north, east, fans = y > 14.4, (x > 8) | ((x > 2.8) & (y > 10)), (x > 1.3) & (y < -1.4)
    assert not (north | east | fans).any()


@pytest.mark.parametrize("seed", range(8))
def test_cluttered_rooms_get_one_clear_graph(tmp_path, seed):
    random = np.random.default_rng(seed)
    pixels, radius = np.full((160, 220), 254, np.uint8), random.uniform(0.1, 0.4)
    for _ in range(14):
        row, column = random.integers((160, 220))
        height, width = random.permutation([random.integers(1, 12), random.integers(1, 90)])
        pixels[row : row + height, column : column + width] = 0
    map_file = write_map(tmp_path, np.pad(pixels, 1))
    map_site(map_file, tmp_path / "site", radius)
    assert measure(map_file, load_graph(tmp_path / "site", "lab"), radius)[0] >= radius


def test_the_command_draws_the_graph_and_names_a_room_behind_a_shut_door(tmp_path):
    map_file = Building(closed=3).write_map(tmp_path / "office.yaml")
    said = run_json("vlnse", "site", "map", map_file, "--out", tmp_path / "site", "--robot-radius", 0.3)
    graph = load_graph(tmp_path / "site", "office")
    clearance, covered = measure(map_file, graph, 0.3)
    assert clearance >= 0.3 and covered >= 0.95
    assert said["waypoints"] == len(graph.viewpoints) and 1.8 < said["mean_edge"] < 2.5
    [workshop] = said["unreachable"]
    assert math.dist((workshop["x"], workshop["y"]), (3, 2.6)) < 1.5 and workshop["square_metres"] > 15
    assert Image.open(tmp_path / "site" / "graph.png").width > 600
    again = run("vlnse", "site", "map", map_file, "--out", tmp_path / "site").stdout
    assert "Cannot be reached" in again and "radius 0.3 m" in again  # a rerun keeps the radius


@pytest.mark.parametrize("yaw", [math.pi / 2, "-nan", ".nan"])
def test_the_yaw_of_an_origin_is_ignored_as_nav2_ignores_it(tmp_path, capsys, yaw):
    pixels = np.pad(np.full((60, 200), 254, np.uint8), ((100, 1), (1, 1)))
    level = map_site(write_map(tmp_path, pixels), tmp_path / "a", 0.2)[0].positions
    moved = map_site(write_map(tmp_path, pixels, origin=[5, -2, yaw]), tmp_path / "b", 0.2)[0]
    assert abs(np.median(level[:, 1]) - 1.55) < 0.05  # the middle of the corridor, at the image's bottom
    assert np.allclose(moved.positions, level + np.array([5, -2]))
    assert ("has a yaw of 1.5708" in capsys.readouterr().err) == (yaw == math.pi / 2)


def test_a_released_site_that_was_turned_keeps_each_name_on_its_pixel(tmp_path):
    """0.2.0 wrote it, from a corridor along the image's x that its yaw turned to the map's y."""
    shutil.copytree(
        Path(__file__).parents[1] / "released" / "0.2.0" / "turned-site", site := tmp_path / "site"
    )
    before = {each.id: each for each in read_graph(site, "lab")[0] if each.included}
    assert Site.load(site).positions == {id: (each.x, each.y) for id, each in before.items()}
    with pytest.raises(InputError, match=r"position of रसोई is turned .* Write \[13.000, -0.500\]"):
        map_site(site / "lab.yaml", site, None)
    (site / "places.yaml").write_text("name: {w1: hall}\nadd: {रसोई: [13, -0.5]}")
    for _ in range(2):
        after = {each.id: each for each in map_site(site / "lab.yaml", site, None)[0].included}
        assert after.keys() == before.keys() and after["w1"].names == ("hall",)
        assert all(
            (after[id].x, after[id].y) == pytest.approx((5 + y + 2, -2 - x + 5))
            for id, (x, y) in ((id, (each.x, each.y)) for id, each in before.items())
        )


GREYS = np.array([[0, 80, 100, 205, 215, 254]], np.uint8)


@pytest.mark.parametrize(
    ("pixels", "settings", "expected"),
    [
        (GREYS, {}, "oo??.."),
        (GREYS, {"free_thresh": 0.25}, "oo??.."),  # the savers' grey stays unknown
        (GREYS, {"free_thresh": 0.1, "occupied_thresh": 0.5, "resolution": "5e-2"}, "ooo??."),
        (255 - GREYS, {"negate": 1}, "oo??.."),
        (255 - GREYS, {"negate": True, "mode": "Trinary"}, "oo??.."),
        (GREYS.astype(np.uint16) * 257, {}, "oo??.."),
        (np.array([[0, 50, 100, 255]], np.uint8), {"mode": "raw"}, ".?o?"),
        (np.array([[(255, 0, 255), (255, 255, 200)]], np.uint8), {"image": "a.png"}, "?."),
        (np.array([[(0, 255), (200, 255), (254, 255), (254, 9)]], np.uint8), {"image": "a.png"}, "o?.?"),
        (np.array([[(0, 255), (254, 0), (254, 255)]], np.uint8), {"image": "a.png", "mode": "scale"}, "o?."),
    ],
)
def test_cells_are_free_occupied_or_unknown_by_the_settings(tmp_path, pixels, settings, expected):
    found = read_map(write_map(tmp_path, pixels, **settings))
    assert "".join(np.where(found.free, ".", np.where(found.occupied, "o", "?"))[0]) == expected


def test_a_rerun_keeps_edits_and_ids_when_the_map_changes(office, tmp_path):
    map_site(Building(closed=3).write_map(office), site := tmp_path / "site", 0.25)
    before = waypoints(site)
    edits = "name:\n  w1: 101\nmove: {w2: [16, 10.9]}\nadd:\n  Café bar: [17.3, 6.2]\nremove: [w3]\n# mine\n"
    (site / "places.yaml").write_text(edits)
    for _ in range(2):
        map_site(Building().write_map(office), site, 0.25)
        after = waypoints(site)
        assert (after["w1"].names, after["w2"].x, after["café-bar"].names) == (("101",), 16, ("Café bar",))
        assert "w3" not in after and all(after[id] == before[id] for id in before.keys() - {"w1", "w2", "w3"})
        assert any(each.x < 6 and each.y < 5 for each in after.values())  # the room that has opened
        assert measure(office, load_graph(site, "office"), 0.25)[0] >= 0.25
    assert (site / "places.yaml").read_text() == edits
    (site / "places.yaml").write_text("")
    map_site(office, site, 0.25)
    assert waypoints(site)["w3"] == before["w3"] and "café-bar" not in waypoints(site)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ("add: {desk: [0.1, 0.1]}", r"desk at \[0.1, 0.1\] is within the robot's radius"),
        ("add: {desk: [900, 2]}", "is off the map"),
        ("add: {desk: [3, 3], Desk: [9, 3]}", "would get the id desk"),
        ("move: {w1: [3, 3], w2: [3, 3.1]}", "less than 0.5 m apart"),
        ("name: {w999: desk}", "no waypoint 'w999'"),
        ("name: {w1: desk}\nname: {w2: sofa}", "name is there twice"),
        ("nmae: {w1: desk}", "nmae"),
        ("move: {w1: [1]}", r"move.w1: give \[x, y\]"),
        ("add: {desk: [3, nan]}", r"add.desk: give \[x, y\]"),
        ("remove: [[w1, w2, w3]]", "remove.0"),
        ("version: 2", "Upgrade vlnse"),
    ],
)
def test_a_bad_edit_is_named_and_changes_nothing(office, tmp_path, edits, message):
    path = map_site(office, tmp_path / "site", 0.25)[1]
    before = path.read_bytes()
    (tmp_path / "site" / "places.yaml").write_text(edits)
    with pytest.raises(InputError, match=f"places.yaml.*{message}"):
        map_site(office, tmp_path / "site", 0.25)
    assert path.read_bytes() == before


def test_bad_maps_get_a_clear_error(office, tmp_path):
    site, image = tmp_path / "site", office.with_suffix(".pgm")
    with pytest.raises(InputError, match="fits nowhere"):
        map_site(office, site, 4)
    for damaged in (image.read_bytes()[:5000], b"", b"P5\n9 x\n"):
        image.write_bytes(damaged)
        with pytest.raises(InputError, match=r"office\.pgm is cut off, damaged"):
            map_site(office, site, 0.25)
    image.write_bytes(b"P5\n9000 9000\n255\n")
    with pytest.raises(InputError, match="more than 64,000,000 pixels"):
        map_site(office, site, 0.25)
    image.unlink()
    assert "office.pgm, which is missing" in refusal("vlnse", "site", "map", office, "--out", site)
    office.write_text("")
    with pytest.raises(InputError, match=r"office\.yaml is empty"):
        map_site(office, site, 0.25)
    assert not list(site.glob("*"))


def test_a_graph_or_picture_that_we_did_not_make_is_not_replaced(office, tmp_path):
    (tmp_path / "a" / "connectivity").mkdir(parents=True)
    (tmp_path / "a" / "connectivity" / "lab_connectivity.json").write_text(json.dumps([]))
    with pytest.raises(InputError, match="made another way"):
        map_site(office, tmp_path / "a", 0.25)
    Image.new("L", (4, 4)).save(tmp_path / "graph.png")
    with pytest.raises(InputError, match="would be lost"):
        map_site(office, tmp_path, 0.25)
