"""The training images that calibrate an INT8 export. A run holds a few, so that it exports without its data set."""

from pathlib import Path

import numpy as np

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import InputError
from ghostgraft.orchestrator.storage.run import Run
from ghostgraft.workers.data import apply_preprocessing, read_pixels
from ghostgraft.workers.data.core.image_io import encode_jpeg, read_sample_pixels
from ghostgraft.workers.data.core.input_shapes import fit_size
from ghostgraft.workers.data.pixel_store import Images, letterbox_image
from ghostgraft.workers.inference.file_builder import CALIBRATION_IMAGE_COUNT
from ghostgraft.workers.inference.frames import sample_images
from ghostgraft.workers.jobs import InputShape
from ghostgraft.workers.uploads.bundle import open_dataset

CALIBRATION_DIRECTORY = "calibration"


def write_calibration_images(training_images: Images, run_directory: Path) -> None:
    """Write the `training_images` that calibrate a search's own files to calibration/ in `run_directory`."""
    directory = run_directory / CALIBRATION_DIRECTORY
    directory.mkdir(exist_ok=True)
    for index, pixels in enumerate(sample_images(training_images, CALIBRATION_IMAGE_COUNT).pixels[:]):
        write_atomically(directory / f"{index:03}.jpg", encode_jpeg(pixels))


def load_calibration_pixels(run: Run, input_shape: InputShape, channel_count: int, data: Path | None) -> np.ndarray:
    """Return training images as uint8 NHWC.

    Args:
        run: Supplies its stored calibration images or, if it has none, its data set.
        input_shape: The images are letterboxed into it.
        channel_count: 3 for RGB, or 1 for greyscale.
        data: If set, the data set that supplies the images.

    Raises:
        InputError: The images would have to come from a data set that is missing.
    """
    stored_paths = [] if data else sorted((run.path / CALIBRATION_DIRECTORY).glob("*.jpg"))
    if stored_paths:
        images = map(read_pixels, stored_paths)
    else:
        if not data and not run.manifest.config.data.exists():
            raise InputError(
                f"--precision int8 needs calibration images. {run.path} holds none, and its data set is not at "
                f"{run.manifest.config.data}. Give the data set as --data."
            )
        samples = apply_preprocessing(open_dataset(data or run.manifest.config.data), run.manifest.preprocess).train
        step = max(len(samples) // CALIBRATION_IMAGE_COUNT, 1)
        images = map(read_sample_pixels, samples[::step][:CALIBRATION_IMAGE_COUNT])

    def letterbox(pixels: np.ndarray) -> np.ndarray:
        size = fit_size((pixels.shape[1], pixels.shape[0]), max(input_shape), input_shape)
        return letterbox_image(pixels, size, input_shape[::-1], channel_count)[0]

    return np.stack([letterbox(pixels) for pixels in images])
