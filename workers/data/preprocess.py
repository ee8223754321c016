"""Ring preprocessing for a whole data set: each photo gets a crop, and its boxes are moved into that crop."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ghostgraft.workers import ring
from ghostgraft.workers.cache.file_cache import make_versioned_name, read_entry, write_entry
from ghostgraft.workers.data.core.dataset import Dataset, IgnoredBoxes, Sample
from ghostgraft.workers.data.core.diagnostics import Diagnostics
from ghostgraft.workers.data.core.image_io import estimate_max_pixels, map_in_threads, read_sample_pixels
from ghostgraft.workers.jobs import Preprocess


def apply_preprocessing(dataset: Dataset, preprocess: Preprocess) -> Dataset:
    """Return `dataset` with the step `preprocess` applied, unless it already has been. The fingerprint is kept."""
    if preprocess in ("none", dataset.preprocess):
        return dataset
    diagnostics = Diagnostics(Path())
    crops = dict(zip(dataset.samples, _find_rings(dataset.samples), strict=True))
    cropped = dataset.map_samples(lambda sample: _crop_sample(sample, crops[sample], diagnostics))
    return replace(cropped, notes=dataset.notes + diagnostics.format_notes(), preprocess=preprocess)


def _find_rings(samples: Sequence[Sample]) -> list[ring.Crop | None]:
    image_keys = [sample.digest or sample.path for sample in samples]
    entry_name = make_versioned_name("rings", Path(ring.__file__).read_bytes(), image_keys)
    if cached_crops := read_entry(entry_name):
        return [ring.Crop(*crop) if crop else None for crop in cached_crops]

    def find_sample_ring(sample: Sample) -> ring.Crop | None:
        return ring.find_ring(read_sample_pixels(sample))

    crops = list(map_in_threads(find_sample_ring, samples, estimate_max_pixels(samples)))
    write_entry(entry_name, crops)
    return crops


def _crop_sample(sample: Sample, ring_crop: ring.Crop | None, diagnostics: Diagnostics) -> Sample:
    size = (sample.width, sample.height)
    name = sample.name or sample.digest
    if not ring_crop:
        diagnostics.count_event("Photos in which no ring was found, kept whole", name)
        ring_crop = ring.Crop.from_size(*size)
    corners = _convert_to_pixels(sample.boxes, size)
    crop = ring.Crop.from_points(np.vstack([corners, np.reshape(ring_crop, (2, 2))]), *size)
    if crop != ring_crop:
        diagnostics.count_event("Crops that were widened to hold a box", name)
    ignored = sample.ignored
    if ignored:  # these are clipped, and do not widen the crop
        boxes = _convert_to_crop_fractions(_convert_to_pixels(ignored.boxes, size), crop)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        ignored = IgnoredBoxes(boxes[has_area], ignored.classes[has_area], ignored.is_crowd[has_area])
    return replace(
        sample,
        width=crop.right - crop.left,
        height=crop.bottom - crop.top,
        boxes=_convert_to_crop_fractions(corners, crop),
        crop=crop,
        ignored=ignored,
    )


def _convert_to_pixels(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Returns the corners as rows of x and y."""
    return (boxes.astype(float).reshape(-1, 2) * size).round(3)  # float32 fractions put an exact 10 px just over 10


def _convert_to_crop_fractions(corners: np.ndarray, crop: ring.Crop) -> np.ndarray:
    size = (crop.right - crop.left, crop.bottom - crop.top)
    return ((corners - crop[:2]) / size).reshape(-1, 4).clip(0, 1).astype(np.float32)
