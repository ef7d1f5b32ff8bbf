import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.painting import scenery
from tests.pictures.support import (
    MARKER_COLOURS,
    direction,
    paint_directions,
    paint_markers,
    panorama_directions,
    skybox_directions,
    turned,
)
from vlnse.base.errors import InputError
from vlnse.pictures.folders import find_viewpoints
from vlnse.pictures.projection import cut_panorama, cut_skybox
from vlnse.pictures.spec import Preprocessing
from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS

LEVEL = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # Matterport's camera: x right, y down, z along +y
POSE = Rotation.from_euler("xyz", [3, -2, 113], degrees=True).as_matrix() @ LEVEL


def assert_markers_are_centred(views):
    for view, colour in zip(views, MARKER_COLOURS, strict=True):
        assert view.size == (640, 480)
        assert view.getpixel((320, 240)) == tuple(colour)
        blue = np.asarray(view)[200:280, 280:360, 2]
        rows, columns = np.indices(blue.shape)
        centre = np.average(rows, weights=blue), np.average(columns, weights=blue)
        assert centre == pytest.approx((39.5, 39.5), abs=1)


@pytest.mark.parametrize("heading", [0.0, -2.2])
def test_markers_in_a_panorama_land_at_the_centres_of_their_views(heading):
    assert_markers_are_centred(cut_panorama(paint_markers(panorama_directions(1000, heading)), heading))


def write_skybox(folder, faces):
    scan = folder / "scans/house/matterport_skybox_images"
    scan.mkdir(parents=True)
    for name, face in faces.items():
        face.save(scan / f"door_skybox{name}.png")
    pose = np.eye(4)
    pose[:3, :3] = POSE
    (folder / "connectivity").mkdir()
    nodes = [{"image_id": "door", "pose": pose.ravel().tolist()}]
    (folder / "connectivity/house_connectivity.json").write_text(json.dumps(nodes))
    return scan


def test_markers_in_a_skybox_land_at_the_centres_of_their_views(tmp_path):
    faces = [paint_markers(face) for face in skybox_directions(256, POSE)]
    scan = write_skybox(tmp_path, {f"{number}_sami": face for number, face in enumerate(faces)})
    [viewpoint] = find_viewpoints(tmp_path / "scans", tmp_path)
    assert viewpoint.key == "house_door"
    assert_markers_are_centred(viewpoint.views((280, 200, 360, 280)))

    with pytest.raises(InputError, match="--data"):
        find_viewpoints(tmp_path / "scans", None)
    faces[3].resize((200, 200)).save(scan / "door_skybox3_sami.png")
    with pytest.raises(InputError, match="square faces of one size"):
        viewpoint.checksum()
    (scan / "door_skybox3_sami.png").unlink()
    with pytest.raises(InputError, match="lacks the face door_skybox3"):
        find_viewpoints(tmp_path / "scans", tmp_path)


def test_the_simulators_downsized_strip_is_a_skybox_too(tmp_path):
    strip = paint_markers(np.hstack(skybox_directions(256, POSE)))
    write_skybox(tmp_path, {"_small": strip, "_depth_small": Image.new("I;16", strip.size)})
    [viewpoint] = find_viewpoints(tmp_path / "scans", tmp_path)
    assert_markers_are_centred(viewpoint.views((280, 200, 360, 280)))


@pytest.mark.parametrize("kind", ["panorama", "skybox"])
def test_every_pixel_looks_where_an_upright_60_degree_camera_would(kind):
    if kind == "panorama":
        views = cut_panorama(paint_directions(panorama_directions(512)))
    else:
        views = cut_skybox([paint_directions(face) for face in skybox_directions(128, POSE)], POSE)
    rows, columns = np.mgrid[0:480:8, 0:640:8][..., None] + 0.5
    for view, heading, elevation in zip(views, VIEW_HEADINGS, VIEW_ELEVATIONS, strict=True):
        right, up = direction(heading + np.pi / 2, 0.0), direction(heading, elevation + np.pi / 2)
        offsets = ((columns - 320) * right + (240 - rows) * up) / 240 * np.tan(np.radians(30))
        rays = direction(heading, elevation) + offsets
        expected = 127.5 + 127.5 * rays / np.linalg.norm(rays, axis=-1, keepdims=True)
        assert np.abs(np.asarray(view)[::8, ::8] - expected).max() < 2


def test_a_turned_panorama_that_says_so_gives_the_same_views():
    photo, random = scenery(998, 499), np.random.default_rng(0)
    for columns in random.integers(-1500, 1500, 6):
        chosen = random.integers(36, size=2).tolist()
        found = cut_panorama(turned(photo, columns), columns / 998 * 2 * np.pi, chosen)
        assert np.array_equal(list(found), list(cut_panorama(photo, 0.0, chosen)))


@pytest.mark.parametrize("resample", Image.Resampling)
def test_cutting_only_the_window_changes_no_pixel_that_the_encoder_reads(resample):
    photo = scenery(512, 256)
    for resize, crop in [(256, (224, 224)), ((224, 224), (224, 224)), (50, (9, 20)), (700, (518, 518))]:
        plan = Preprocessing(
            resize=resize, resample=resample, crop=crop, scale=1, mean=(0,) * 3, std=(1,) * 3
        )
        [whole], [part] = cut_panorama(photo, 0, [18]), cut_panorama(photo, 0, [18], plan.window)
        assert np.array_equal(plan.prepare(whole), plan.prepare(part))
