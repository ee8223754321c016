"""Measuring the score offsets that move a student to its teacher's operating point."""

import numpy as np

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.inference.detector import Detector
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.tasks.score_offsets import compute_min_confidence

_MAX_IMAGE_COUNT = 500


def detect_calibration_objects(
    model: DetectionModel, images: Images, runtime: TorchRuntime, batch_size: int, confidence: float
) -> list[np.ndarray]:
    """Return the detections that `calibrate_scores` compares. The teacher's can be reused for all its students.

    Args:
        model: The teacher or a student.
        images: The validation images that rank trials, at the input size of `model`. At most 500 are used.
        runtime: Runs the model.
        batch_size: The number of images in a forward pass.
        confidence: The threshold of the operating point.
    """
    pixels = images.select(slice(None, None, -(-len(images) // _MAX_IMAGE_COUNT))).pixels
    detector = Detector(model, runtime)
    min_confidence = compute_min_confidence(confidence)
    batches = (pixels[start : start + batch_size] for start in range(0, len(pixels), batch_size))
    return [rows for batch in batches for rows in detector.detect_objects(batch, min_confidence)]


def calibrate_scores(
    model: DetectionModel,
    teacher_detections: list[np.ndarray],
    images: Images,
    runtime: TorchRuntime,
    batch_size: int,
    confidence: float,
) -> tuple[float, ...]:
    """Calibrate the student `model` in place, and return the logit offset of each class.

    `teacher_detections` are the result of `detect_calibration_objects`, which takes the other arguments too.
    """
    task = get_task(model)
    detections = detect_calibration_objects(model, images, runtime, batch_size, confidence)
    offsets = task.compute_score_offsets(model, detections, teacher_detections, confidence)
    task.apply_score_offsets(model, offsets)
    return offsets
