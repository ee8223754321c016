"""Each split is decoded once into a cached file, from which all workers on the machine read their batches."""

import math
import threading
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np

from ghostgraft.errors import InputError
from ghostgraft.workers.cache.file_cache import CacheFullError, ensure_entry, make_entry_name
from ghostgraft.workers.cache.paths import get_cache_directory
from ghostgraft.workers.data.core.dataset import Dataset, IgnoredBoxes, Sample
from ghostgraft.workers.data.core.image_io import (
    convert_to_grey,
    estimate_max_pixels,
    map_in_threads,
    read_sample_pixels,
    resize_pixels,
)
from ghostgraft.workers.data.core.input_shapes import Size, compute_input_shape, fit_size
from ghostgraft.workers.jobs import InputShape

PADDING = 114  # the grey level that ultralytics pads with

_PIXELS_VERSION = 2  # increment it when the same image would be decoded differently


@dataclass(frozen=True)
class PixelFile:
    """A file that is indexed like an array of images. It is not memory-mapped, since mapped pages count as RSS."""

    name: str  # relative to the cache directory, which differs between machines
    shape: tuple[int, ...]
    indices: range | None = None  # of the file's images that this view holds; None for all

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> np.ndarray:
        file, lock, file_indices = self._handle
        selected_indices = file_indices[index]
        pixels = np.empty((*selected_indices.shape, *self.shape[1:]), np.uint8)
        buffers = pixels.reshape(-1, math.prod(self.shape[1:]))
        with lock:
            for buffer, file_index in zip(buffers, selected_indices.flat, strict=True):
                file.seek(int(file_index) * buffer.size)
                if file.readinto(buffer.data) != buffer.size:
                    raise OSError(f"{file.name} is truncated. Delete it, and resume.")
        return pixels

    def select(self, part: slice) -> "PixelFile":
        """Return a view of a slice of the images. No pixels are read."""
        indices = (self.indices or range(len(self)))[part]
        return PixelFile(self.name, (len(indices), *self.shape[1:]), indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelFile, (self.name, self.shape, self.indices)

    @cached_property
    def _handle(self) -> tuple[FileIO, threading.Lock, np.ndarray]:
        file = FileIO(get_cache_directory() / self.name)
        weakref.finalize(self, file.close)
        return file, threading.Lock(), np.array(self.indices or range(len(self)), int)


@dataclass(frozen=True)
class Images:
    """Letterboxed images of one size, with their labels."""

    pixels: PixelFile | np.ndarray  # uint8: images, height, width, and 3 channels (RGB) or 1 (grey)
    boxes: list[np.ndarray]  # for each image, xyxy in pixels
    classes: list[np.ndarray]
    ignored: Sequence[IgnoredBoxes] = ()  # for each image, in pixels; empty where no image has any
    content_sizes: Sequence[Size] = ()  # of each image without its padding; empty if unknown

    def __len__(self) -> int:
        return len(self.pixels)

    def select(self, part: slice) -> "Images":
        """Return a slice of the images, with their labels. No pixels are read."""
        pixels = self.pixels.select(part) if isinstance(self.pixels, PixelFile) else self.pixels[part]
        return Images(pixels, self.boxes[part], self.classes[part], self.ignored[part], self.content_sizes[part])


@dataclass(frozen=True)
class Splits:
    train: Images
    val: Images
    test: Images

    @property
    def files(self) -> tuple[str, ...]:
        """The cache entries that a worker's machine must have."""
        return tuple(images.pixels.name for images in vars(self).values() if isinstance(images.pixels, PixelFile))


def load_splits(
    dataset: Dataset, imgsz: int, stride: int, channels: int = 3, input_shape: InputShape | None = None
) -> Splits:
    """Letterbox all images onto one canvas, decoding those that are not cached.

    Args:
        dataset: The images and labels.
        imgsz: The length in pixels that each image's long side is scaled to.
        stride: The canvas's sides are multiples of this.
        channels: 3 for RGB, or 1 for greyscale.
        input_shape: The canvas, into which a larger image is scaled down. By default, the smallest that holds each.
    """
    image_sizes = ((sample.width, sample.height) for sample in dataset.samples)
    height, width = input_shape or compute_input_shape(image_sizes, imgsz, stride)
    canvas_size = (width, height)
    try:
        return Splits(*(_load_split(samples, imgsz, canvas_size, channels) for samples in dataset.splits.values()))
    except CacheFullError as error:
        raise InputError(
            f"{len(dataset.samples):,} images do not fit at {imgsz} px. {error} Or use a smaller imgsz."
        ) from None


def letterbox_image(pixels: np.ndarray, size: Size, canvas_size: Size, channels: int = 3) -> tuple[np.ndarray, Size]:
    """Resize an image and centre it on a padded canvas. Return the canvas, and the image's left and top offsets.

    Args:
        pixels: The RGB image.
        size: The size that it is resized to.
        canvas_size: The size of the result.
        channels: 3 for RGB, or 1 for greyscale.
    """
    left, top = _compute_offset(size, canvas_size)
    canvas = np.full((canvas_size[1], canvas_size[0], channels), PADDING, np.uint8)
    if channels == 1:
        pixels = convert_to_grey(pixels)
    canvas[top : top + size[1], left : left + size[0]] = np.atleast_3d(resize_pixels(pixels, size))
    return canvas, (left, top)


def _compute_offset(size: Size, canvas_size: Size) -> Size:
    return (canvas_size[0] - size[0]) // 2, (canvas_size[1] - size[1]) // 2


def _load_split(samples: Sequence[Sample], imgsz: int, canvas_size: Size, channels: int) -> Images:
    sizes = [fit_size((sample.width, sample.height), imgsz, canvas_size[::-1]) for sample in samples]
    shape = (len(samples), canvas_size[1], canvas_size[0], channels)
    # The content of an image with no digest is unknown, so a random key forces it to be decoded again.
    content_keys = [(sample.digest or uuid.uuid4().hex, sample.crop) for sample in samples]
    name = make_entry_name([_PIXELS_VERSION, canvas_size, channels, sizes, content_keys], ".pixels")

    def write_pixel_file(path: Path) -> None:
        lock = threading.Lock()

        def write_image(index: int) -> None:
            pixels, _ = letterbox_image(read_sample_pixels(samples[index]), sizes[index], canvas_size, channels)
            with lock:
                file.seek(index * pixels.size)
                file.write(pixels.data)

        pixel_count = max(estimate_max_pixels(samples), math.prod(canvas_size))
        with path.open("wb") as file:
            list(map_in_threads(write_image, range(len(samples)), pixel_count))

    ensure_entry(name, math.prod(shape), write_pixel_file)
    boxes = []
    ignored_boxes = []
    for sample, size in zip(samples, sizes, strict=True):
        boxes.append(_convert_to_canvas(sample.boxes, size, canvas_size))
        ignored = sample.ignored
        if ignored:
            ignored = replace(ignored, boxes=_convert_to_canvas(ignored.boxes, size, canvas_size))
        ignored_boxes.append(ignored)
    classes = [sample.classes for sample in samples]
    return Images(PixelFile(name, shape), boxes, classes, ignored_boxes if any(ignored_boxes) else (), sizes)


def _convert_to_canvas(boxes: np.ndarray, size: Size, canvas_size: Size) -> np.ndarray:
    """From fractions of an image of `size` to pixels of the canvas."""
    left, top = _compute_offset(size, canvas_size)
    return (boxes * (*size, *size) + (left, top, left, top)).astype(np.float32)
