"""The shape of a model's input, and the size that an image has when it is letterboxed into it."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ghostgraft.workers.data.core.dataset import Sample
from ghostgraft.workers.data.core.image_io import scale_size
from ghostgraft.workers.jobs import InputShape

Size = tuple[int, int]  # width, height


def compute_input_shape(image_sizes: Iterable[Size], imgsz: int, stride: int) -> InputShape:
    """Return the smallest shape that holds each image when its long side is `imgsz`.

    Args:
        image_sizes: Before scaling.
        imgsz: The long side.
        stride: Both sides of the result are multiples of it, and at least twice as long.
    """
    widths, heights = zip(*(scale_size(*size, imgsz) for size in set(image_sizes)), strict=True)
    height, width = (max(math.ceil(max(sides) / stride), 2) * stride for sides in (heights, widths))
    return height, width


def fit_size(image_size: Size, imgsz: int, input_shape: InputShape) -> Size:
    """Scale `image_size` so that its long side is `imgsz`, or further down if it would not fit in `input_shape`."""
    max_height, max_width = input_shape
    width, height = scale_size(*image_size, imgsz)
    if width <= max_width and height <= max_height:
        return width, height
    scale = min(max_width / image_size[0], max_height / image_size[1])
    return max(round(image_size[0] * scale), 1), max(round(image_size[1] * scale), 1)


def compute_max_box_side(samples: Sequence[Sample], input_shape: InputShape) -> float:
    """Return the longest side, in input pixels, of any box of `samples`. It is 0 if they have no boxes."""
    max_sides = (
        ((sample.boxes[:, 2:] - sample.boxes[:, :2]) * _fit_sample(sample, input_shape)).max(initial=0)
        for sample in samples
    )
    return float(max(max_sides, default=0))


def compute_fill_ratio(samples: Sequence[Sample], input_shape: InputShape) -> float:
    """Return the mean fraction of the input's pixels that are not padding."""
    return float(np.mean([math.prod(_fit_sample(sample, input_shape)) for sample in samples])) / math.prod(input_shape)


def _fit_sample(sample: Sample, input_shape: InputShape) -> Size:
    return fit_size((sample.width, sample.height), max(input_shape), input_shape)
