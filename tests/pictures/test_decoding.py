import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from benchmarks.painting import saved, scenery
from vlnse.base.errors import InputError
from vlnse.pictures.decoding import read_panorama, read_view

PHOTO = scenery(128, 64)
GREY = PHOTO.convert("L")


def claiming(width, height):
    """A small PNG whose header claims this size."""
    data = saved(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("stored", "plain"),
    [
        (GREY, GREY),
        (GREY.convert("LA"), GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), GREY),
        (PHOTO.convert("RGBA"), PHOTO),
        (PHOTO.convert("RGBA").quantize(), PHOTO.convert("RGBA").quantize()),
    ],
    ids=lambda image: image.mode,
)
def test_other_modes_give_the_same_rgb(stored, plain):
    assert np.array_equal(read_panorama(saved(stored), "It").decode(), plain.convert("RGB"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotated_panoramas_come_upright(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(
        PHOTO.transpose(Image.Transpose.ROTATE_90) if 5 <= orientation <= 8 else PHOTO, kind, exif=exif
    )
    assert np.array_equal(
        read_panorama(data, "It").decode(), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    )


def test_jpegs_as_cameras_save_them():
    plain = read_panorama(saved(PHOTO, "JPEG"), "It").decode()
    for data in (
        saved(PHOTO, "JPEG", progressive=True),
        saved(PHOTO, "JPEG") + b"the maker's trailer" * 100,
        saved(PHOTO, "MPO", save_all=True, append_images=[GREY]),
    ):
        assert np.array_equal(read_panorama(data, "It").decode(), plain)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (saved(PHOTO)[:-200], "cut off"),
        (saved(PHOTO, "JPEG", comment=saved(GREY, "JPEG"))[:-200], "cut off"),  # its thumbnail is whole
        (saved(PHOTO, "JPEG")[:30], "cut off"),
        (b"", "neither a JPEG nor a PNG"),
        *[(saved(PHOTO, kind), "neither a JPEG nor a PNG") for kind in ("GIF", "BMP", "TIFF", "WEBP")],
        (saved(PHOTO.resize((128, 96))), "128 x 96 pixels, which is not 2:1"),
        (saved(PHOTO, "JPEG", progressive=True) + b"\xff\xda" * 500, "more than 500 scans"),
        (claiming(60_000, 30_000), "limit is 80,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_come_before_any_decoding(data, reason, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match=f"^The photo .*{reason}"):
        read_panorama(data, "The photo")


def test_a_sliver_is_refused_because_resizing_would_blow_it_up():
    with pytest.raises(InputError, match="at most 4 times"):
        read_view(claiming(50_000, 1), "It")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_damage_anywhere_gives_a_picture_or_a_refusal(kind):
    exif = Image.Exif()
    exif[0x0112] = 3
    sound, random, refused = saved(PHOTO, kind, exif=exif), np.random.default_rng(0), 0
    for _ in range(500):
        data = bytearray(sound)
        for place in random.integers(random.choice([70, 700, len(data)]), size=2):
            data[place] = random.integers(256)
        try:
            picture = read_view(bytes(data), "It", 10**6)
            image = picture.decode()
        except InputError:
            refused += 1
        else:
            assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    assert refused > 20
