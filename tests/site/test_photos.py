"""Photos that face any way, as a survey saves them."""

import io
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.building import ROOMS, Building
from benchmarks.painting import make_picture_bundle, scenery
from tests.pictures.support import turned, write_encoder
from tests.robot.simulated import SimulatedRobot
from tests.robot.support import Script, write_site
from tests.servers import serving
from vlnse.base.errors import InputError
from vlnse.pictures.extraction import extract_features
from vlnse.pictures.folders import find_viewpoints
from vlnse.pictures.projection import WHOLE
from vlnse.protocol.pictures import SentPicture
from vlnse.world.features import open_features
from vlnse.world.observation import VIEW_HEADINGS
from vlnse_client import Client, InvalidInput
from vlnse_client.pictures import picture_bytes
from vlnse_client.robot import Pilot, Settings, Site


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return str(write_encoder(tmp_path_factory.mktemp("encoder")))


def save(path, image, **facing):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    if facing:
        path.with_suffix(".json").write_text(json.dumps(facing))


def test_a_heading_turns_a_panorama_back_and_a_corrected_one_encodes_it_again(encoder, tmp_path):
    scan, out, north = tmp_path / "photos" / "lab", tmp_path / "views.hdf5", scenery(360, 180)
    save(scan / "north.png", north, heading=0)
    save(scan / "ours.png", turned(north, 100), heading=math.radians(100))
    save(scan / "ros.png", turned(north, 100), yaw=1.0)

    def same_as_north():
        encoded = extract_features(scan.parent, encoder, out).encoded
        views = {name: open_features(out).panorama("lab", name) for name in ("north", "ours", "ros")}
        return encoded, [name for name in views if np.array_equal(views[name], views["north"])]

    assert same_as_north() == (3, ["north", "ours"])
    (scan / "ros.json").write_text(json.dumps({"yaw": math.radians(90 - 100)}))
    assert same_as_north() == (1, ["north", "ours", "ros"])


def test_a_heading_may_keep_its_photo_s_suffix_and_its_absence_is_said(tmp_path, capsys):
    save(tmp_path / "lab" / "door.jpg", scenery(16, 8))
    assert find_viewpoints(tmp_path, None)[0].heading == 0 and "face +y" in capsys.readouterr().err
    (tmp_path / "lab" / "door.jpg.json").write_text('{"heading": 1.2}')
    assert find_viewpoints(tmp_path, None)[0].heading == 1.2 and not capsys.readouterr().err


def test_waypoints_without_photos_are_named(encoder, tmp_path, capsys):
    site = Site.load(write_site(tmp_path))
    for id in site.positions.keys() - {"kitchen", "w3"}:
        save(tmp_path / "photos" / "office" / id / "0.png", scenery(16, 12), heading=0)
        for turn in range(1, 6):
            save(
                tmp_path / "photos" / "office" / id / f"{turn}.png",
                scenery(16, 12),
                heading=turn * math.tau / 6,
            )
    extract_features(tmp_path / "photos", encoder, tmp_path / "views.hdf5", tmp_path)
    assert "office has no photos of kitchen, w3." in capsys.readouterr().err


@pytest.mark.parametrize(("pitch", "roll"), [(0, 180), (20, 0), (0, -25), (-15, 40)])
@pytest.mark.parametrize(
    "form", ['<x GPano:Pose{0}Degrees="{1}"/>', "<GPano:Pose{0}Degrees>{1:.1f}</GPano:Pose{0}Degrees>"]
)
def test_a_panorama_is_levelled_by_its_own_metadata(tmp_path, pitch, roll, form):
    """Each pixel's colour is the direction in the world along which it looks."""

    def views(pitch, roll):
        turns, drops = np.meshgrid(
            (np.arange(360) - 179.5) * np.pi / 180, (np.arange(180) - 89.5) * np.pi / 180
        )
        rays = np.stack([np.sin(turns) * np.cos(drops), np.cos(turns) * np.cos(drops), -np.sin(drops)], -1)
        world = (
            rays @ Rotation.from_euler("XY", [pitch, roll], degrees=True).as_matrix().T
        )  # as Photo Sphere has it
        xmp = (form.format("Pitch", pitch) + form.format("Roll", roll)).encode()
        Image.fromarray((127.5 + 127 * world).astype(np.uint8)).save(
            photo, quality=95, subsampling=0, xmp=xmp
        )
        sent = SentPicture("It", picture_bytes(Image.open(photo)), 0.7, [3, 14])  # as a client sends it
        [viewpoint] = find_viewpoints(tmp_path, None)
        served = sent.cut(sent.read(10**6), SimpleNamespace(window=WHOLE, prepare=np.asarray))
        return np.array([*list(viewpoint.views())[::5], *served], int)

    save(photo := tmp_path / "lab" / "door.jpg", scenery(16, 8), heading=0.7)
    assert np.abs(views(pitch, roll) - views(0, 0)).max() <= 6


@pytest.mark.parametrize(("camera", "views"), [("panorama", range(12, 24)), ("forward", range(36))])
def test_each_view_of_a_survey_shows_what_lies_that_way(encoder, tmp_path, camera, views):
    site = Site.load(write_site(tmp_path))
    site = replace(site, positions={"office": site.positions["office"]}, neighbours={"office": []})
    pilot = Pilot(SimulatedRobot(camera, 0.8), site, Settings(camera=camera, camera_yaw=0.8))
    pilot.survey(tmp_path / "photos")
    assert pilot.wait(60).state == "surveyed"
    [viewpoint] = find_viewpoints(tmp_path / "photos", tmp_path)
    found = [np.asarray(view.resize((128, 96)), float) for view in viewpoint.views()]
    truth = np.array([Building().photo(*ROOMS["office"], math.pi / 2 - each) for each in VIEW_HEADINGS[:12]])
    for view in views:
        assert np.abs(truth - found[viewpoint.shown[view]]).mean((1, 2, 3)).argmin() == view % 12
    extract_features(tmp_path / "photos", encoder, tmp_path / "views.hdf5", tmp_path)
    assert open_features(tmp_path / "views.hdf5").panorama("office", "office").shape == (36, 32)


@pytest.mark.parametrize(
    ("photos", "message"),
    [
        ({"a.png": {"yaw": 90}}, "probably in degrees"),
        ({"a.png": {"yaw": 1, "heading": 1}}, "needs either"),
        ({"a.png": {"angle": 1}}, "needs either"),
        ({"a.png": {"yaw": 1, "version": 2}}, "Upgrade vlnse"),
        ({"a.png": {"yaw": 1}, "b.png": {}}, r"which way .*b\.png faces"),
        ({f"a/{turn}.png": {"heading": turn / 2} for turn in range(8)}, "no photo within 30 degrees"),
        ({"a/0.png": {"yaw": 0}, "a/1.png": {}}, r"which way .*1\.png faces"),
    ],
)
def test_an_unknown_heading_is_refused(tmp_path, photos, message):
    for name, facing in photos.items():
        save(tmp_path / "lab" / name, scenery(16, 8), **facing)
    with pytest.raises(InputError, match=message):
        find_viewpoints(tmp_path, None)


def test_a_duet_sees_a_forward_camera_s_ring_as_it_was_trained_on_it(encoder, tmp_path):
    site, robot = Site.load(write_site(tmp_path)), SimulatedRobot("forward")
    robot.at, script = (*site.positions["office"], 0.3), Script()
    script.needs_panorama = True
    pilot = Pilot(robot, site, Settings(camera="forward"))
    pilot.follow(script, "Go.")
    assert pilot.wait(30).state == "arrived"
    [seen], folder = script.seen, tmp_path / "photos" / "office" / "office"
    for number, (picture, (_, _, yaw)) in enumerate(zip(seen.ring, robot.goals, strict=True)):
        save(folder / f"{number:02}.png", Image.open(io.BytesIO(picture)), yaw=yaw)
    spec = extract_features(tmp_path / "photos", encoder, tmp_path / "views.hdf5").encoder
    stored = replace(
        seen, ring=None, panorama=open_features(tmp_path / "views.hdf5").panorama("office", "office")
    )

    bundle = make_picture_bundle(tmp_path / "bundle", spec, ["duet"])
    with serving(bundle) as server, Client(server.address) as client:
        live, trained = (client.episode("go on").step(each).scores for each in (seen, stored))
        turned_round = client.episode("go on").step(replace(seen, ring=seen.ring[6:] + seen.ring[:6])).scores
        assert np.abs(live - trained).max() < 1e-4 < np.abs(turned_round - trained).max()
        with pytest.raises(InvalidInput, match="has 11 pictures"):
            client.episode("go on").step(replace(seen, ring=seen.ring[1:]))
