"""The paired comparison of two models on the same images, as plain data that can be stored. It needs no torch."""

from statistics import NormalDist

import numpy as np
from pydantic import BaseModel

from ghostgraft.workers.tasks.metrics import Matches, draw_resamples
from ghostgraft.workers.tasks.operating_point import ImageErrors, count_errors

DEFAULT_RESAMPLE_COUNT = 200  # estimates a standard error to within 5%
MIN_DETECTED_CLASS_AP = 0.05  # the AP50-95 from which the baseline counts as detecting a class
MIN_DETECTED_RECALL = 0.5  # likewise, at the operating point

_INTERVAL_Z = NormalDist().inv_cdf(0.975)


class PairedMetric(BaseModel, frozen=True):
    """A metric of both models. It is a fraction from 0 to 1, or a count.

    Attributes:
        baseline: The value of the baseline.
        candidate: The value of the other model.
        standard_error: Of their difference, from a paired bootstrap over images.
    """

    baseline: float
    candidate: float
    standard_error: float

    @property
    def difference(self) -> float:
        """The candidate's value minus the baseline's."""
        return self.candidate - self.baseline

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `difference`."""
        half_width = _INTERVAL_Z * self.standard_error
        return self.difference - half_width, self.difference + half_width

    @property
    def drop(self) -> float:
        """The percentage points that the candidate has less than the baseline."""
        return round(-100 * self.difference, 9) + 0.0  # the addition turns -0.0 into 0.0

    @property
    def drop_error(self) -> float:
        """The standard error of `drop`, in points."""
        return 100 * self.standard_error


class ClassComparison(BaseModel, frozen=True):
    """One class. `ap` is its AP50-95, or None if it has no objects. The counts are None with no operating point."""

    object_count: int
    ap: PairedMetric | None
    misses: PairedMetric | None = None
    false_alarms: PairedMetric | None = None


class OperatingPointComparison(BaseModel, frozen=True):
    """The errors at `confidence`, as `ImageErrors` defines them. Recall and precision are pooled over the classes."""

    confidence: float
    defective_image_count: int  # images with objects, which can be escapes
    clean_image_count: int  # images without objects, which can be false rejects
    recall: PairedMetric
    precision: PairedMetric
    misses: PairedMetric
    false_alarms: PairedMetric
    escapes: PairedMetric
    false_rejects: PairedMetric


class AccuracyComparison(BaseModel, frozen=True):
    """All that the accuracy rules read. It does not depend on `max_drop`."""

    image_count: int
    map50: PairedMetric
    map50_95: PairedMetric
    classes: tuple[ClassComparison, ...]  # by class index
    operating_point: OperatingPointComparison | None  # None if either model's matches lack `single_label`

    def find_weak_classes(self) -> list[int]:
        """Return the indices of the classes that have objects, but that the baseline itself hardly finds.

        Their AP50-95 is below 0.05, or the baseline misses more than half of their objects at the operating point.
        """
        return [
            class_index
            for class_index, row in enumerate(self.classes)
            if row.ap
            and (
                row.ap.baseline < MIN_DETECTED_CLASS_AP
                or (row.misses and row.misses.baseline > (1 - MIN_DETECTED_RECALL) * row.object_count)
            )
        ]


def compare_accuracy(
    baseline: Matches, candidate: Matches, confidence: float, seed: int, resample_count: int = DEFAULT_RESAMPLE_COUNT
) -> AccuracyComparison:
    """Compare two models with a paired bootstrap over images.

    Args:
        baseline: The matches of the teacher's fp32 file.
        candidate: The matches of another model on the same images.
        confidence: The threshold of the operating point.
        seed: Seeds the resampling.
        resample_count: The number of resamples.

    Raises:
        ValueError: If the matches are of different numbers of images or classes.
    """
    if baseline.objects.shape != candidate.objects.shape:
        shapes = f"{baseline.objects.shape} and {candidate.objects.shape}"
        raise ValueError(f"baseline and candidate must have the same (images, classes), but have {shapes}")
    # Row 0 is the split itself, so each array below holds the estimate and then its resamples. Axis 0 is the model.
    weights = np.vstack([np.ones(len(baseline.objects), int), draw_resamples(baseline, seed, resample_count)])
    ap = np.stack([matches.compute_average_precision(weights) for matches in (baseline, candidate)])
    classes = [
        ClassComparison(object_count=count, ap=_summarize_resamples(ap[:, :, index].mean(axis=2)) if count else None)
        for index, count in enumerate(baseline.objects.sum(axis=0).tolist())
    ]
    operating_point = None
    baseline_errors, candidate_errors = count_errors(baseline, confidence), count_errors(candidate, confidence)
    if baseline_errors and candidate_errors:
        counts = _resample_errors(baseline_errors, candidate_errors, weights)
        operating_point = _compare_operating_points(counts, baseline.objects.sum(axis=1), weights, confidence)
        for index, row in enumerate(classes):
            update = {name: _summarize_resamples(counts[name][..., index]) for name in ("misses", "false_alarms")}
            classes[index] = row.model_copy(update=update)
    class_counts = np.maximum((~np.isnan(ap[..., 0])).sum(axis=2), 1)
    map_by_threshold = np.nansum(ap, axis=2) / class_counts[..., None]  # 0 for a split without objects
    return AccuracyComparison(
        image_count=len(baseline.objects),
        map50=_summarize_resamples(map_by_threshold[..., 0]),
        map50_95=_summarize_resamples(map_by_threshold.mean(axis=2)),
        classes=tuple(classes),
        operating_point=operating_point,
    )


def _resample_errors(baseline: ImageErrors, candidate: ImageErrors, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the total of each field of `ImageErrors`, of the shape (models, rows of `weights`, classes or 1)."""
    return {
        name: weights @ np.stack([counts, getattr(candidate, name)]).reshape(2, len(counts), -1).astype(float)
        for name, counts in vars(baseline).items()
    }


def _compare_operating_points(
    counts: dict[str, np.ndarray], image_object_counts: np.ndarray, weights: np.ndarray, confidence: float
) -> OperatingPointComparison:
    totals = {name: values.sum(axis=2) for name, values in counts.items()}
    object_counts = weights @ image_object_counts
    detection_counts = object_counts - totals["misses"] + totals["false_alarms"]
    defective_image_count = int(np.count_nonzero(image_object_counts))
    return OperatingPointComparison(
        confidence=confidence,
        defective_image_count=defective_image_count,
        clean_image_count=len(image_object_counts) - defective_image_count,
        recall=_summarize_resamples(1 - totals["misses"] / np.maximum(object_counts, 1)),
        precision=_summarize_resamples(1 - totals["false_alarms"] / np.maximum(detection_counts, 1)),
        **{name: _summarize_resamples(values) for name, values in totals.items()},
    )


def _summarize_resamples(values: np.ndarray) -> PairedMetric:
    """`values` has a row for each model, with the estimate and then its resamples, which are NaN where undefined."""
    differences = (values[1] - values[0])[1:]
    differences = differences[~np.isnan(differences)]
    standard_error = differences.std() if len(differences) else 0.0
    return PairedMetric(baseline=values[0, 0], candidate=values[1, 0], standard_error=standard_error)
