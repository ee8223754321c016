"""Writes samples/: a few test images, with their labels and the boxes of the baseline and of the delivered model."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ghostgraft.atomic_write import write_atomically
from ghostgraft.orchestrator.inference.detectors import load_detector
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.workers.data.core.image_io import encode_jpeg
from ghostgraft.workers.data.pixel_store import Images, Splits
from ghostgraft.workers.tasks.base import MAX_PREDICTIONS

_MAX_SAMPLES = 6


def write_samples(
    run: SearchRun, best_trial: TrialRecord, splits_by_size: Mapping[int, Splits], directory: Path
) -> None:
    """Write the sample images and their boxes.json.

    Args:
        run: A search whose baseline is scored.
        best_trial: The delivered model.
        splits_by_size: The data set at the input size of each model.
        directory: Is created if necessary.
    """
    test_images = splits_by_size[run.manifest.imgsz].test
    image_indices = _select_images(test_images)
    pixels = test_images.pixels[image_indices]
    baseline_boxes = _detect_objects(run, run.baseline, splits_by_size, image_indices)
    best_boxes = _detect_objects(run, best_trial, splits_by_size, image_indices)
    directory.mkdir(exist_ok=True)
    samples = []
    for sample_index, image_index in enumerate(image_indices):
        write_atomically(directory / f"{sample_index}.jpg", encode_jpeg(pixels[sample_index]))
        label_boxes = test_images.boxes[image_index]
        labels = np.column_stack([label_boxes, np.ones(len(label_boxes)), test_images.classes[image_index]])
        boxes = {"baseline": baseline_boxes[sample_index], "best": best_boxes[sample_index], "labels": labels}
        size = {"width": pixels.shape[2], "height": pixels.shape[1]}
        samples.append(size | {name: rows.astype(float).round(3).tolist() for name, rows in boxes.items()})
    write_atomically(directory / "boxes.json", json.dumps(samples).encode())


def _select_images(images: Images) -> list[int]:
    """Return indices that are evenly spaced among the images with objects, so that the choice favours neither model."""
    labelled_indices = [index for index, boxes in enumerate(images.boxes) if len(boxes)]
    if not labelled_indices:
        return [0]
    sample_count = min(len(labelled_indices), _MAX_SAMPLES)
    return [labelled_indices[index * len(labelled_indices) // sample_count] for index in range(sample_count)]


def _detect_objects(
    run: SearchRun, trial: TrialRecord, splits_by_size: Mapping[int, Splits], image_indices: list[int]
) -> list[np.ndarray]:
    """Return each image's detections, in the coordinates of the full-size canvas.

    The plan may reduce the image size. Images are centred on their canvas, so boxes are scaled about its centre.
    """
    imgsz = run.get_imgsz(trial)
    images = splits_by_size[imgsz].test
    detector = load_detector(run, trial, use_gpu=False).detector
    max_detections = max(run.manifest.max_detections, MAX_PREDICTIONS)
    detections = detector.detect_objects(images.pixels[image_indices], run.delivery_config.confidence, max_detections)
    full_size_images = splits_by_size[run.manifest.imgsz].test
    for index, rows in zip(image_indices, detections, strict=True):
        scale = max(full_size_images.content_sizes[index]) / max(images.content_sizes[index])
        rows[:, :4] = (rows[:, :4] - _get_canvas_centre(images)) * scale + _get_canvas_centre(full_size_images)
    return detections


def _get_canvas_centre(images: Images) -> np.ndarray:
    """Return it as (x, y, x, y), to be subtracted from a box."""
    height, width = images.pixels.shape[1:3]
    return np.array([width, height, width, height]) / 2
