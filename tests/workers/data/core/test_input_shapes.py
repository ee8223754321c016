from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ghostgraft.workers.data import Sample
from ghostgraft.workers.data.core.input_shapes import compute_input_shape, compute_max_box_side, fit_size

IMAGE_SIZES = st.tuples(st.integers(1, 9000), st.integers(1, 9000))
INPUT_SIDES = st.integers(2, 128).map(lambda multiple: 32 * multiple)


@pytest.mark.parametrize(
    ("image_sizes", "imgsz", "expected_shape"),
    [
        ([(1280, 960)], 640, (480, 640)),
        ([(1280, 720)], 640, (384, 640)),
        ([(1280, 720), (800, 600)], 640, (480, 640)),
        ([(1280, 960), (960, 1280)], 640, (640, 640)),
        ([(4096, 512)], 4096, (512, 4096)),
        ([(4096, 512)], 256, (64, 256)),
        ([(1, 4096)], 640, (640, 64)),
    ],
)
def test_the_input_shape_is_the_smallest_that_holds_every_image(image_sizes, imgsz, expected_shape):
    assert compute_input_shape(image_sizes, imgsz, stride=32) == expected_shape


@given(IMAGE_SIZES, st.tuples(INPUT_SIDES, INPUT_SIDES))
def test_a_fitted_image_is_inside_the_input_and_spans_one_of_its_sides(image_size, input_shape):
    width, height = fit_size(image_size, max(input_shape), input_shape)
    assert 1 <= height <= input_shape[0]
    assert 1 <= width <= input_shape[1]
    assert height == input_shape[0] or width == input_shape[1]


def test_the_longest_box_side_is_in_input_pixels():
    labelled = Sample(Path("a.png"), 400, 200, np.float32([[0, 0, 0.25, 1], [0, 0, 0.75, 0.1]]), np.array([0, 0]), "")
    background = Sample(Path("b.png"), 400, 200, np.zeros((0, 4), np.float32), np.zeros(0, int), "")
    assert compute_max_box_side([background, labelled], (96, 160)) == 120
    assert compute_max_box_side([background, labelled], (64, 160)) == 96
    assert compute_max_box_side([background], (64, 160)) == 0
