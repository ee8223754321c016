"""The errors of a model at one confidence threshold, counted on what `YOLO.predict` would return."""

from dataclasses import dataclass

import numpy as np

from ghostgraft.workers.tasks.metrics import Matches


@dataclass(frozen=True)
class ImageErrors:
    """The errors in each image. A detection is correct if it has its object's class and an IoU of at least 0.5.

    Attributes:
        misses: The objects without a correct detection, of the shape (images, classes).
        false_alarms: The incorrect detections, of the shape (images, classes).
        escapes: Whether an image has objects, and no detection at all.
        false_rejects: Whether an image has no objects, and a false alarm.
    """

    misses: np.ndarray
    false_alarms: np.ndarray
    escapes: np.ndarray
    false_rejects: np.ndarray


def count_errors(matches: Matches, confidence: float) -> ImageErrors | None:
    """Count the errors of the detections above `confidence`. Return None if `matches` have no `single_label`."""
    predictions = matches.single_label
    if predictions is None or predictions.confidences is None:
        return None

    def count_detections(mask: np.ndarray) -> np.ndarray:
        counts = np.zeros_like(predictions.objects)
        np.add.at(counts, (predictions.images[mask], predictions.classes[mask]), 1)
        return counts

    is_detected = predictions.confidences > confidence
    is_hit = predictions.hits[:, 0]
    is_excused = is_hit if predictions.ignored is None else is_hit | predictions.ignored[:, 0]
    false_alarms = count_detections(is_detected & ~is_excused)
    has_objects = predictions.objects.any(axis=1)
    return ImageErrors(
        misses=predictions.objects - count_detections(is_detected & is_hit),
        false_alarms=false_alarms,
        escapes=has_objects & ~count_detections(is_detected).any(axis=1),
        false_rejects=~has_objects & false_alarms.any(axis=1),
    )
