import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from ghostgraft.errors import InputError
from ghostgraft.workers.data import read_pixels
from ghostgraft.workers.data.core.filesystem import MAX_FILE_BYTES
from ghostgraft.workers.data.core.image_io import read_header

NOISE = np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8)


def make_palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    image.info["transparency"] = bytes([0, 128])
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "suffix", "colour"),
    [
        (Image.new("RGB", (4, 4), (10, 20, 30)), "bmp", [10, 20, 30]),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 0)), "png", [10, 20, 30]),
        (Image.new("L", (4, 4), 77), "png", [77] * 3),
        (Image.new("LA", (4, 4), (77, 9)), "png", [77] * 3),
        (Image.new("1", (4, 4), 1), "png", [255] * 3),
        (Image.new("I;16", (4, 4), 0x4080), "png", [0x40] * 3),
        (Image.new("I;16B", (4, 4), 0x4080), "tif", [0x40] * 3),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "tif", [255, 0, 0]),
        (make_palette_image(), "png", [10, 20, 30]),
    ],
)
def test_every_mode_becomes_8_bit_rgb(tmp_path, image, suffix, colour):
    image.save(path := tmp_path / f"a.{suffix}")
    pixels = read_pixels(path, (3, 2))
    assert (pixels.tolist(), pixels.dtype) == ([[colour] * 3] * 2, np.uint8)


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(NOISE).save(path := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    header = read_header(path, path.read_bytes())
    assert np.array_equal(read_pixels(path, (header.width, header.height)), np.rot90(NOISE, turns))


def test_rotated_jpeg_matches_opencv(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(NOISE).save(path := tmp_path / "a.jpg", exif=exif)
    expected = cv2.resize(cv2.imread(str(path)), (8, 16), interpolation=cv2.INTER_LINEAR)[..., ::-1]
    assert read_header(path, path.read_bytes())[:2] == (20, 40)
    assert np.array_equal(read_pixels(path, (8, 16)), expected)


@pytest.mark.parametrize("byte_count", [0, 10, 800])
def test_truncated_file_is_rejected(tmp_path, byte_count):
    Image.fromarray(NOISE).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"a\.jpg: not a readable image"):
        read_pixels(path, (8, 8))


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
def test_read_header_detects_truncation_but_allows_trailing_bytes(tmp_path, format_name):
    Image.fromarray(NOISE).save(file := io.BytesIO(), format_name)
    assert read_header(tmp_path, file.getvalue() + b"from the camera")[:2] == (40, 20)
    with pytest.raises(InputError, match="not a readable image"):
        read_header(tmp_path, file.getvalue()[:-200])


def test_read_header_rejects_too_many_pixels(tmp_path):
    Image.new("1", (1, 1)).save(file := io.BytesIO(), "PNG")
    chunk = b"IHDR" + struct.pack(">II", 20_000, 20_000) + file.getvalue()[24:29]
    with pytest.raises(InputError, match="more pixels than the limit"):
        read_header(
            tmp_path, file.getvalue()[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + file.getvalue()[33:]
        )


def test_huge_files_and_pipes_are_not_opened(tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2 * MAX_FILE_BYTES)
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(InputError, match="has 512 MiB, and the limit is 256 MiB"):
        read_pixels(tmp_path / "huge.png")
    with pytest.raises(InputError, match="not a regular file"):
        read_pixels(tmp_path / "pipe.png")
