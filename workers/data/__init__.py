"""Detection data sets: reading the common formats, checking and copying them, and generating a synthetic one.

Names are imported on first use, so that a cached `data check` imports neither Pillow nor OpenCV.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ghostgraft.workers.data.core.dataset import Dataset, Sample, check_output_path
    from ghostgraft.workers.data.core.image_io import read_pixels
    from ghostgraft.workers.data.preprocess import apply_preprocessing
    from ghostgraft.workers.data.reader import list_images, read_dataset
    from ghostgraft.workers.data.synthetic import write_rings

__all__ = [
    "Dataset",
    "Sample",
    "apply_preprocessing",
    "check_output_path",
    "list_images",
    "read_dataset",
    "read_pixels",
    "write_rings",
]
_MODULE_BY_NAME = {
    "Dataset": "core.dataset",
    "Sample": "core.dataset",
    "apply_preprocessing": "preprocess",
    "check_output_path": "core.dataset",
    "list_images": "reader",
    "read_dataset": "reader",
    "read_pixels": "core.image_io",
    "write_rings": "synthetic",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
