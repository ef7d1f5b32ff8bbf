import array
import io
import math
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.painting import saved, scenery
from vlnse.pictures.decoding import read_view
from vlnse_client import InvalidInput, heading_from_quaternion, observation_from_pose
from vlnse_client.pictures import picture_bytes

FACING_X = (0, 0, 0, 1)


@pytest.mark.parametrize("shape", [(9, 13), (9, 13, 1), (9, 13, 3), (9, 13, 4)])
@pytest.mark.parametrize("kind", ["u1", "<u2", ">u2"])
def test_arrays_reach_the_encoder_as_they_were(shape, kind):
    bits = 8 * np.dtype(kind).itemsize
    pixels = np.random.default_rng(0).integers(2**bits, size=shape).astype(kind)[::-1, ::-1]
    Image.open(io.BytesIO(data := picture_bytes(pixels))).verify()
    expected = np.atleast_3d(pixels >> (bits - 8))[..., :3]
    assert (np.asarray(read_view(data, "It").decode()) == expected).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_file_s_bytes_are_taken_in_any_container(kind):
    data = saved(scenery(16, 12), kind)
    flat = np.frombuffer(data, np.uint8)
    for picture in (array.array("B", data), flat, flat[:, None], flat[None], memoryview(flat)):
        assert picture_bytes(picture) == data


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("I;16", "PNG")]
)
def test_a_pil_image_reaches_the_encoder_as_its_file_would(mode, kind):
    image = (
        Image.fromarray(np.arange(192, dtype="u2").reshape(12, 16) * 300)
        if mode == "I;16"
        else scenery(16, 12).convert(mode)
    )
    (exif := Image.Exif())[0x0112] = 6  # on its side
    data = saved(image, kind, exif=exif)
    ours, theirs = (
        read_view(each, "It").decode() for each in (picture_bytes(Image.open(io.BytesIO(data))), data)
    )
    assert ours.size == (12, 16) and np.array_equal(ours, theirs)


def test_the_client_does_not_import_pillow():
    subprocess.run(
        [sys.executable, "-c", "import sys, vlnse_client; assert 'PIL' not in sys.modules"], check=True
    )


def test_heading_is_a_quarter_turn_minus_yaw():
    for yaw, pitch, roll in np.random.default_rng(0).uniform(-1, 1, (50, 3)) * (math.pi, 0.4, 0.4):
        quaternion = Rotation.from_euler("ZYX", [yaw, pitch, roll]).as_quat()
        for same in (quaternion, -quaternion):
            assert heading_from_quaternion(same) == pytest.approx((math.pi / 2 - yaw) % math.tau)


def test_waypoints_become_candidates():
    waypoints = {"ahead": (3, 1), "left": (1, 4), "upstairs": (1, -1, 2.5)}
    seen = observation_from_pose((1, 1, 0.5), FACING_X, waypoints, b"photo", camera_yaw=math.pi / 2)
    assert (seen.heading, seen.panorama_heading) == pytest.approx((math.pi / 2, 0))  # the camera faces +y
    assert [each.id for each in seen.candidates] == list(waypoints)
    angles = np.degrees([(each.heading, each.elevation) for each in seen.candidates])
    np.testing.assert_allclose(angles, [(0, 0), (-90, 0), (90, 45)], atol=1e-9)


@pytest.mark.parametrize(
    ("quaternion", "waypoint", "reason"),
    [
        ((0, 0, 0, 0), (1, 1), "unit quaternion"),
        ((0, 0, 1), (1, 1), "unit quaternion"),
        ((1, 0, 0, 0), (1, 1), "is w first"),
        (FACING_X, (0, 0), "stands at"),
        (FACING_X, (1,), r"\(x, y\)"),
    ],
)
def test_impossible_poses_are_refused(quaternion, waypoint, reason):
    with pytest.raises(InvalidInput, match=reason):
        observation_from_pose((0, 0), quaternion, {"a": waypoint}, b"photo")
