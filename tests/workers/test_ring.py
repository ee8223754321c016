from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from ghostgraft.workers.ring import find_ring, prepare

PHOTOS = Path(__file__).resolve().parents[2].parent / "shared" / "data" / "o-rings"
RING = (190, 40, 390, 240)


def make_photo(
    background=210,
    ring_level=40,
    noise=3,
    thickness=24,
    arcs=((0, 360),),
    aspect_ratio=1.0,
    shadow=0.0,
    draw_extras=lambda grey: None,
):
    """A synthetic photo, whose ring has the bounding box RING."""
    mask = np.zeros((300, 420), np.float32)
    for start, end in arcs:
        cv2.ellipse(mask, (290, 140), (100, round(100 * aspect_ratio)), 0, start, end, 1, -1)
    cv2.ellipse(mask, (290, 140), (100 - thickness, round(100 * aspect_ratio) - thickness), 0, 0, 360, 0, -1)
    shade = cv2.GaussianBlur(np.roll(mask, (12, 9), (0, 1)), (0, 0), 6)
    grey = np.where(mask, ring_level, background * np.linspace(0.85, 1.1, 420) * (1 - shadow * shade))
    draw_extras(grey)
    grey += np.random.default_rng(0).normal(0, noise, grey.shape)
    return np.dstack([grey.clip(0, 255).astype(np.uint8)] * 3)


def assert_tight_crop(crop, box):
    margins = (np.array(crop) - box) * [-1, -1, 1, 1] / (box[2] - box[0])
    assert margins.min() >= 0, crop
    assert margins.max() < 0.12, crop


def darken_right(grey):
    grey[:, 300:] *= 0.6


def add_dust(grey):
    for centre in [(20, 20), (60, 270), (400, 285), (290, 140)]:
        cv2.circle(grey, centre, 4, 30, -1)


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"background": 30, "ring_level": 200},
        {"background": 150, "ring_level": 110},
        {"noise": 25},
        {"thickness": 5},
        {"thickness": 50},
        {"shadow": 0.4},
        {"arcs": [(30, 330)]},
        {"arcs": [(4, 116), (124, 236), (244, 356)]},
        {"draw_extras": darken_right},
        {"draw_extras": add_dust},
    ],
)
def test_crop_contains_the_ring_with_a_small_margin(style):
    assert_tight_crop(find_ring(make_photo(**style)), RING)


def test_an_oval_ring_a_large_photo_and_two_rings():
    assert_tight_crop(find_ring(make_photo(aspect_ratio=0.7)), (190, 70, 390, 210))
    assert_tight_crop(find_ring(cv2.resize(make_photo(), (4200, 3000))), 10 * np.array(RING))
    assert_tight_crop(
        find_ring(make_photo(draw_extras=lambda grey: cv2.circle(grey, (70, 230), 45, 40, 10))), (20, 40, 390, 280)
    )


@pytest.mark.parametrize(
    "draw_extras",
    [add_dust, darken_right, lambda grey: cv2.circle(grey, (200, 150), 80, 40, -1)],
    ids=["dust", "shade", "disc"],
)
@pytest.mark.parametrize("noise", [0, 30])
def test_a_photo_with_no_ring_stays_whole(draw_extras, noise):
    pixels = make_photo(arcs=[], draw_extras=draw_extras, noise=noise)
    prepared, crop = prepare(pixels)
    assert crop is None
    assert np.array_equal(prepared, 255 - pixels)


def test_a_prepared_photo_is_grey_cropped_and_inverted():
    pixels = make_photo() * np.array([1, 1, 0], np.uint8)
    prepared, crop = prepare(pixels)
    expected = 255 - np.asarray(Image.fromarray(pixels).crop(crop).convert("L").convert("RGB"))
    np.testing.assert_allclose(prepared.astype(int), expected, atol=1)


@given(arrays(np.uint8, st.tuples(st.integers(1, 9), st.integers(1, 9), st.just(3))), st.integers(1, 80))
def test_any_pixels_give_a_non_empty_image(blocks, scale):
    assert prepare(blocks.repeat(scale, 0).repeat(scale, 1))[0].size


@pytest.mark.skipif(not PHOTOS.is_dir(), reason="the O-ring photos are not in ../shared/data")
def test_the_ring_is_found_in_real_photos():
    photos = [Image.open(path) for path in PHOTOS.glob("*.jpg")]
    assert len(photos) == 8
    for image in photos:
        left, top, width, height = cv2.boundingRect((np.asarray(image) < 0.55 * np.median(image)).astype(np.uint8))
        assert_tight_crop(find_ring(np.asarray(image.convert("RGB"))), (left, top, left + width, top + height))
