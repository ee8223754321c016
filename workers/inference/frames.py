"""Selecting the few images that are timed or calibrated on, and fitting images to a file's input shape."""

from collections.abc import Iterator

import numpy as np

from ghostgraft.workers.data.pixel_store import PADDING, Images
from ghostgraft.workers.jobs import InputShape


def sample_images(images: Images, image_count: int) -> Images:
    """Return at most `image_count` evenly spaced `images`, with their labels and with their pixels in memory."""
    indices = np.linspace(0, len(images) - 1, min(image_count, len(images))).round().astype(int)
    return Images(
        images.pixels[indices],
        [images.boxes[index] for index in indices],
        [images.classes[index] for index in indices],
        [images.ignored[index] for index in indices] if images.ignored else (),
    )


def pad_pixels(pixels: np.ndarray, input_shape: InputShape) -> np.ndarray:
    """Pad NHWC `pixels` at the bottom and right to `input_shape`, so that their boxes keep their coordinates.

    Raises:
        ValueError: If `pixels` are larger than `input_shape`.
    """
    padding = np.subtract(input_shape, pixels.shape[1:3])
    if padding.min() < 0:
        raise ValueError(f"images of shape {pixels.shape[1:3]} do not fit in input_shape={input_shape}")
    if not padding.any():
        return pixels
    return np.pad(pixels, [(0, 0), (0, padding[0]), (0, padding[1]), (0, 0)], constant_values=PADDING)


def split_into_batches(pixels: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    """Yield batches of exactly `batch_size` images. The first images of `pixels` fill up the last batch."""
    for start in range(0, len(pixels), batch_size):
        yield pixels[np.arange(start, start + batch_size) % len(pixels)]
