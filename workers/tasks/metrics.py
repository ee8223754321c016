"""mAP as COCO defines it. Matches are kept per image, so that it can be bootstrapped."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.tasks.box_matching import IOU_THRESHOLDS, assign_objects, find_overlapping_pairs

_RECALL_POINTS = np.linspace(0, 1, 101)
_MAX_CUTOFF_COUNT = 1000  # confidence thresholds at which F1 is evaluated
_MAX_CHUNK_ELEMENTS = 1 << 20  # resamples times detections, which bounds the memory of a bootstrap
_SINGLE_LABEL_PREFIX = "single_label."


@dataclass(frozen=True)
class Matches:
    """All detections on a split, by descending confidence. The field names are the keys of a stored file.

    Attributes:
        images: The index of each detection's image.
        classes: The class of each detection.
        hits: Whether a detection is a true positive, of the shape (detections, IoU thresholds).
        objects: The number of labelled objects, of the shape (images, classes).
        ignored: Like `hits`, whether a detection is neither a true nor a false positive. None without ignored boxes.
        confidences: The confidence of each detection. None in the files of releases up to 0.3.2.
        single_label: The matches after NMS with one class per box, as in `YOLO.predict`, from which any operating
            point is counted. None unless the evaluation asked for them.
    """

    images: np.ndarray
    classes: np.ndarray
    hits: np.ndarray
    objects: np.ndarray
    ignored: np.ndarray | None = None
    confidences: np.ndarray | None = None
    single_label: "Matches | None" = None

    @classmethod
    def from_bytes(cls, content: bytes) -> "Matches":
        """Deserialize `content`, the safetensors result of `to_bytes`."""
        arrays: dict[str, Any] = safetensors.numpy.load(content)
        nested_names = [name for name in arrays if name.startswith(_SINGLE_LABEL_PREFIX)]
        nested_arrays = {name.removeprefix(_SINGLE_LABEL_PREFIX): arrays.pop(name) for name in nested_names}
        return cls(**arrays, single_label=cls(**nested_arrays) if nested_arrays else None)

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(self._collect_arrays())

    def _collect_arrays(self, prefix: str = "") -> dict[str, np.ndarray]:
        fields = vars(self).items()
        arrays = {prefix + name: np.ascontiguousarray(value) for name, value in fields if isinstance(value, np.ndarray)}
        return arrays | (self.single_label._collect_arrays(_SINGLE_LABEL_PREFIX) if self.single_label else {})

    def compute_average_precision(self, image_weights: np.ndarray | None = None) -> np.ndarray:
        """Return AP by class and IoU threshold, with NaN for a class that has no objects.

        Args:
            image_weights: How many times each image counts. The default is once. With one row per resample, the
                result has a leading axis of resamples.
        """
        if image_weights is None:
            image_weights = np.ones(len(self.objects))
        weights = np.atleast_2d(image_weights).astype(np.int32)
        object_counts = weights @ self.objects
        average_precision = np.zeros((*object_counts.shape, len(IOU_THRESHOLDS)))
        for class_index in np.flatnonzero(object_counts.any(axis=0)):
            rows = np.flatnonzero(self.classes == class_index)
            rows = rows[: len(np.trim_zeros(self.hits[rows].any(axis=1), "b"))]  # later false positives have no effect
            chunk_size = max(_MAX_CHUNK_ELEMENTS // max(len(rows), 1), 1)
            for start in range(0, len(weights), chunk_size):
                chunk = slice(start, start + chunk_size)
                average_precision[chunk, class_index] = self._integrate_precision(
                    rows, weights[chunk], object_counts[chunk, class_index]
                )
        average_precision[object_counts == 0] = np.nan
        return average_precision if image_weights.ndim > 1 else average_precision[0]

    def _integrate_precision(self, rows: np.ndarray, weights: np.ndarray, object_counts: np.ndarray) -> np.ndarray:
        """Return the AP of one class's `rows`, by row of `weights` and IoU threshold."""
        row_weights = weights[:, self.images[rows]]
        positives = row_weights.cumsum(axis=1, dtype=np.int32)
        average_precision = np.zeros((len(weights), len(IOU_THRESHOLDS)))
        for threshold_index, is_hit in enumerate(self.hits[rows].T):  # precision peaks only at true positives
            if self.ignored is not None:
                positives = (row_weights * ~self.ignored[rows, threshold_index]).cumsum(axis=1, dtype=np.int32)
            true_positives = row_weights[:, is_hit].cumsum(axis=1, dtype=np.int32)
            precision = true_positives / np.maximum(positives[:, is_hit], 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            recall = true_positives / np.maximum(object_counts, 1)[:, None]
            point_counts = np.diff(_RECALL_POINTS.searchsorted(recall, side="right"), prepend=0)
            average_precision[:, threshold_index] = (envelope * point_counts).sum(axis=1) / len(_RECALL_POINTS)
        return average_precision

    def compute_map(self, image_weights: np.ndarray | None = None) -> tuple[float, float]:
        """Return mAP50 and mAP50-95. `image_weights` are as in `compute_average_precision`."""
        by_threshold = np.nanmean(self.compute_average_precision(image_weights), axis=0)
        return float(by_threshold[0]), float(by_threshold.mean())

    def compute_precision_recall(self) -> tuple[np.ndarray, np.ndarray]:
        """Return precision and recall by class, with NaN for a class that has no objects.

        They are taken at IoU 0.5, and at the confidence threshold that maximizes the mean F1 over classes.
        """
        cutoffs = np.unique(np.geomspace(1, len(self.classes) + 1, _MAX_CUTOFF_COUNT).round())  # detection counts
        object_counts = self.objects.sum(axis=0)
        has_objects = object_counts > 0
        is_scored = True if self.ignored is None else ~self.ignored[:, 0]
        masks = [(self.classes == class_index) & is_scored for class_index in np.flatnonzero(has_objects)]
        positives = np.array([np.flatnonzero(mask).searchsorted(cutoffs) for mask in masks])
        true_positives = np.array([np.flatnonzero(mask & self.hits[:, 0]).searchsorted(cutoffs) for mask in masks])
        label_counts = object_counts[has_objects, None]
        best_index = (2 * true_positives / (positives + label_counts)).mean(axis=0).argmax()
        precision = np.full(len(object_counts), np.nan)
        recall = np.full(len(object_counts), np.nan)
        precision[has_objects] = (true_positives / positives.clip(min=1))[:, best_index]
        recall[has_objects] = (true_positives / label_counts)[:, best_index]
        return precision, recall


def match_detections(detections: Sequence[np.ndarray], truth: Images, class_count: int) -> Matches:
    """Match detected boxes to labelled ones.

    Args:
        detections: For each image, rows of xyxy, confidence and class, by descending confidence.
        truth: The same images, with their labels.
        class_count: The number of classes of the model.
    """
    rows = np.concatenate(detections)
    image_indices = _repeat_image_indices(detections)
    object_counts = np.array([np.bincount(classes, minlength=class_count) for classes in truth.classes])
    boxes, classes = np.concatenate(truth.boxes), np.concatenate(truth.classes)
    groups = image_indices * class_count + rows[:, 5].astype(int)
    object_groups = _repeat_image_indices(truth.classes) * class_count + classes
    hits = assign_objects(find_overlapping_pairs(rows[:, :4], groups, boxes, object_groups), len(rows), len(boxes))
    order = np.argsort(-rows[:, 4], kind="stable")
    ignored = None
    if truth.ignored:
        boxes, classes, is_crowd = (
            np.concatenate([getattr(image, name) for image in truth.ignored])
            for name in ("boxes", "classes", "is_crowd")
        )
        ignored_groups = _repeat_image_indices(truth.ignored) * class_count + classes
        pairs = find_overlapping_pairs(rows[:, :4], groups, boxes, ignored_groups, is_crowd)
        best_ious = np.zeros(len(rows))
        np.maximum.at(best_ious, pairs.detections, pairs.ious)  # an ignored box matches any number of detections
        ignored = ((best_ious[:, None] >= IOU_THRESHOLDS) & ~hits)[order]
    return Matches(
        image_indices[order], rows[order, 5].astype(int), hits[order], object_counts, ignored, rows[order, 4]
    )


def _repeat_image_indices(rows_by_image: Sequence[Sized]) -> np.ndarray:
    return np.repeat(np.arange(len(rows_by_image)), [len(rows) for rows in rows_by_image])


def draw_resamples(matches: Matches, seed: int, resample_count: int) -> np.ndarray:
    """Return the image weights of bootstrap resamples of the images of `matches`, omitting those without objects."""
    image_count = len(matches.objects)
    probabilities = np.full(image_count, 1 / image_count)
    resamples = np.random.default_rng(seed).multinomial(image_count, probabilities, size=resample_count)
    return resamples[resamples @ matches.objects.sum(axis=1) > 0]
