"""Reading image headers and pixels."""

import hashlib
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ghostgraft.workers.data.core.dataset import Sample
from ghostgraft.workers.data.core.diagnostics import DatasetError
from ghostgraft.workers.data.core.filesystem import DatasetFileSystem

MAX_PIXELS = 178_956_970  # Pillow's default, which the calling program may have raised
TYPICAL_PIXELS = 4096 * 3072  # a phone's photo
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "JPEG2000", "GIF", "PPM")  # EPS would start Ghostscript
_PNG_TRAILER = b"IEND\xaeB`\x82"
_JPEG_TRAILER = b"\xff\xd9"
_MAX_CONCURRENT_PIXELS = 100_000_000
_MAX_THREADS = 16
_MAX_CHUNK_SIZE = 64
_LARGE_DECODE_LOCK = threading.Lock()  # the thread count for headers is chosen before the image sizes are known


class ImageHeader(NamedTuple):
    width: int  # after EXIF rotation, as is the height
    height: int
    orientation: int  # the EXIF tag
    digest: str


def read_header(path: Path, data: bytes) -> ImageHeader:
    """Return an image's size and digest. It is decoded only where no cheaper test shows that it is complete.

    Args:
        path: The file's path, for error messages.
        data: The file's content.
    """
    with open_image(path, data) as image:
        width, height = image.size
        # Pillow would decode a whole PNG just to look for its EXIF chunk.
        is_png_without_exif = image.format == "PNG" and b"eXIf" not in data
        orientation = 1 if is_png_without_exif else _get_orientation(image)
        if orientation in TRANSPOSING_ORIENTATIONS and image.format != "TIFF":  # Pillow transposes a TIFF itself
            height, width = image.size
        if is_png_without_exif and data.endswith(_PNG_TRAILER):
            image.verify()
        elif image.format not in ("JPEG", "MPO") or not data.endswith(_JPEG_TRAILER):
            image.draft(None, (1, 1))
            with _LARGE_DECODE_LOCK if width * height > TYPICAL_PIXELS else nullcontext():
                image.load()
                image.close()
    return ImageHeader(width, height, orientation, hashlib.sha256(data).hexdigest())


def read_pixels(path: Path, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return the upright image as uint8 RGB: the pixels that ultralytics predicts on.

    Args:
        path: The image file.
        size: The width and height to resize it to, if any.
    """
    pixels = _decode_image(path, DatasetFileSystem().read_bytes(path))
    return resize_pixels(pixels, size) if size else pixels


def read_sample_bytes(sample: Sample) -> bytes:
    """Return the content of the sample's image file, after checking it against the sample's digest."""
    data = DatasetFileSystem().read_bytes(sample.path)
    if sample.digest and hashlib.sha256(data).hexdigest() != sample.digest:
        raise DatasetError(sample.path, "has changed since the data set was read. Start again.")
    return data


def read_sample_pixels(sample: Sample) -> np.ndarray:
    """Return the pixels that the sample's size and boxes describe, with ring preprocessing if it has a crop."""
    pixels = _decode_image(sample.path, read_sample_bytes(sample))
    if not sample.crop:
        return pixels
    from ghostgraft.workers import ring

    return ring.crop_and_invert(pixels, ring.Crop(*sample.crop))


def scale_size(width: int, height: int, long_side: int) -> tuple[int, int]:
    """Return the width and height that have the same aspect ratio, and `long_side` as the larger of the two."""
    scale = long_side / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def estimate_max_pixels(samples: Sequence[Sample]) -> int:
    """Return the pixel count of the largest image to decode. A photo is taken to have four times its crop's area."""
    return max((sample.width * sample.height * (4 if sample.crop else 1) for sample in samples), default=1)


def resize_pixels(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize the image `pixels` bilinearly to `size` (width, height), as ultralytics does."""
    import cv2  # `data check` and an uploading client need no OpenCV

    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def convert_to_grey(pixels: np.ndarray) -> np.ndarray:
    """Convert RGB `pixels` to (height, width), with the BT.601 weights of IMREAD_GRAYSCALE, which ultralytics uses."""
    import cv2

    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def encode_jpeg(pixels: np.ndarray) -> bytes:
    """Encode `pixels` of shape (height, width, 3 or 1)."""
    buffer = io.BytesIO()
    Image.fromarray(pixels.squeeze()).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def convert_to_upright_rgb(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, which modifies `image`, and return an 8-bit RGB copy."""
    if _get_orientation(image) > 1:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P":  # Pillow warns when a palette with transparency is converted directly to RGB
        image = image.convert("RGBA")
    return image.convert("RGB")


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], pixel_count: int
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, computed in a thread pool.

    Args:
        function: Decodes at most one image per call.
        items: The arguments.
        pixel_count: The size of the largest image, which limits the thread count to bound memory use.
    """
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_count = max(min(core_count, _MAX_THREADS, _MAX_CONCURRENT_PIXELS // max(pixel_count, 1)), 1)
    chunk_size = max(min(len(items) // (4 * thread_count), _MAX_CHUNK_SIZE), 1)

    def map_chunk(start: int) -> list[Result]:
        return list(map(function, items[start : start + chunk_size]))

    with ignore_pillow_warnings(), ThreadPoolExecutor(thread_count) as pool:
        for results in pool.map(map_chunk, range(0, len(items), chunk_size)):
            yield from results


@contextmanager
def ignore_pillow_warnings() -> Iterator[None]:
    """Pillow warns about large images, and about malformed EXIF tags that are not used here."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        yield


@contextmanager
def open_image(path: Path, data: bytes) -> Iterator[Image.Image]:
    """Open the image file content `data`. Any exception in the block becomes a DatasetError at `path`."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise ValueError("its pixels are floating point, not 8 or 16 bits")
            yield image
    except Exception as error:  # decoders raise many types, and ultralytics' patch of Image.open adds ImportError
        if Image.DecompressionBombError in (type(error), type(error.__context__)):
            cause = f"has more pixels than the limit, {MAX_PIXELS:,}. Scale it down, or tile it."
        elif isinstance(error, Image.UnidentifiedImageError | ImportError):
            cause = "not a readable image: corrupt, or an unknown format."
        else:
            cause = f"not a readable image: {error}."
        raise DatasetError(path, cause) from error


def _get_orientation(image: Image.Image) -> int:
    """Ignores an orientation in a PNG's text chunks, which Pillow reads but OpenCV and browsers do not apply."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    is_from_text_chunk = image.format == "PNG" and "exif" not in image.info
    return int(orientation) if orientation in range(1, 9) and not is_from_text_chunk else 1


def _decode_image(path: Path, data: bytes) -> np.ndarray:
    with open_image(path, data) as image:
        return np.asarray(convert_to_upright_rgb(image))
