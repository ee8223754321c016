"""The accuracy rules that accept a file on the validation split, and the verdict of the test split."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from ghostgraft.orchestrator.objectives.acceptance import UNLIMITED_DROP, Rejection, RejectionCode, format_class_names
from ghostgraft.orchestrator.storage.delivery import Verdict
from ghostgraft.workers.tasks.accuracy_comparison import (
    MIN_DETECTED_CLASS_AP,
    MIN_DETECTED_RECALL,
    AccuracyComparison,
    OperatingPointComparison,
    PairedMetric,
)

_NORMAL = NormalDist()
_FALSE_ACCEPT_RATE = 0.09  # at twice max_drop; below the bound of 0.1, since the normal model is approximate
_RANKING_OPTIMISM = 0.5  # about the standard errors by which the best of three students understates its drop
_FAMILY_ERROR_RATE = 0.025  # of rejecting a model whose classes, recall and precision are all exactly at their margins
_MARGIN_RATIO = 2  # the margin of a class's AP, of recall and of precision, as a multiple of max_drop
_MIN_OBJECT_DEVIATION = 15  # the least standard error, in points, of the drop in AP of a class with one object


class Judgement(NamedTuple):
    """What the test split shows. A `fail` vetoes a model, unless the user chose it, and has a `violation`."""

    verdict: Verdict
    violation: Rejection | None = None


def find_accuracy_violation(
    comparison: AccuracyComparison,
    max_drop: float,
    class_names: Sequence[str],
    *,
    test_image_count: int,
    is_ranked: bool,
) -> Rejection | None:
    """Return the first accuracy rule that a model violates on the validation split, or None.

    Args:
        comparison: The model against the teacher's fp32 file, on the validation images that accept models.
        max_drop: The budget, in points of mAP50-95.
        class_names: The names by class index.
        test_image_count: The size of the test split. The more its veto filters, the less this rule has to.
        is_ranked: Whether these images select the model among others, as they do a search's students.
    """
    if max_drop >= UNLIMITED_DROP:
        return None
    violation = _find_budget_violation(comparison, max_drop, class_names)
    metric = comparison.map50_95
    limit = compute_drop_limit(comparison, max_drop, test_image_count=test_image_count, is_ranked=is_ranked)
    if violation or metric.drop <= limit:
        return violation
    reason = f"loses {metric.drop:.2f} points of mAP50-95, standard error {metric.drop_error:.2f}"
    return Rejection("within_noise", f"{reason}: within noise of max_drop={max_drop}, which allows {limit:.2f}")


def compute_drop_limit(
    comparison: AccuracyComparison, max_drop: float, *, test_image_count: int, is_ranked: bool
) -> float:
    """Return the largest validation drop that is accepted. The arguments are those of `find_accuracy_violation`.

    It is `max_drop`, or less where a model that loses twice as much would too often pass both splits.
    """
    error = comparison.map50_95.drop_error
    if not error:
        return max_drop
    test_error = error * math.sqrt(comparison.image_count / max(test_image_count, 1))
    test_pass_rate = _NORMAL.cdf(-max_drop / test_error)
    if test_pass_rate <= _FALSE_ACCEPT_RATE:
        return max_drop
    quantile = _NORMAL.inv_cdf(_FALSE_ACCEPT_RATE / test_pass_rate) - _RANKING_OPTIMISM * is_ranked
    return min(max_drop, 2 * max_drop + quantile * error)


def judge_test_accuracy(comparison: AccuracyComparison, max_drop: float, class_names: Sequence[str]) -> Judgement:
    """Return the verdict of the test split.

    Args:
        comparison: The model against the teacher's fp32 file, on the test split.
        max_drop: The budget, in points of mAP50-95.
        class_names: The names by class index.
    """
    if max_drop >= UNLIMITED_DROP:
        return Judgement("pass")
    if violation := _find_budget_violation(comparison, max_drop, class_names):
        return Judgement("fail", violation)
    largest_drop = round(-100 * comparison.map50_95.interval[0], 9)
    return Judgement("pass" if largest_drop <= max_drop else "inconclusive")


def _find_budget_violation(
    comparison: AccuracyComparison, max_drop: float, class_names: Sequence[str]
) -> Rejection | None:
    """The drop in mAP is held to its point estimate. Any other metric must be significantly beyond its margin."""
    drop = comparison.map50_95.drop
    if drop > max_drop:
        return Rejection("max_drop", f"loses {drop:.2f} points of mAP50-95, more than max_drop={max_drop}")
    margin = _MARGIN_RATIO * max_drop
    metric_count = sum(row.ap is not None for row in comparison.classes) + 2  # with recall and precision
    critical_value = _NORMAL.inv_cdf(1 - _FAMILY_ERROR_RATE / metric_count)
    lost_aps = {
        class_index: row.ap
        for class_index, row in enumerate(comparison.classes)
        if row.ap and _is_class_lost(row.ap, row.object_count, margin, critical_value)
    }
    if lost_aps:
        worst_ap = max(lost_aps.values(), key=lambda ap: ap.drop)
        subject = f"AP50-95 of {format_class_names(class_names, lost_aps)}"
        return Rejection("lost_class", _describe_excess(subject, worst_ap, margin))
    if point := comparison.operating_point:
        metrics: dict[RejectionCode, PairedMetric] = {"recall": point.recall}
        if not _is_precision_inflated(point):
            metrics["precision"] = point.precision
        for code, metric in metrics.items():
            if metric.drop > margin + critical_value * metric.drop_error:
                return Rejection(code, _describe_excess(f"{code} at confidence={point.confidence}", metric, margin))
    return None


def _is_precision_inflated(point: OperatingPointComparison) -> bool:
    """Whether the baseline owes its precision to missing most objects, and the candidate gains more in recall.

    A model that detects nothing has a precision of 1. Fine-tuning on changed images often starts near that.
    """
    return point.recall.baseline < MIN_DETECTED_RECALL and -point.recall.drop > point.precision.drop


def _is_class_lost(ap: PairedMetric, object_count: int, margin: float, critical_value: float) -> bool:
    """Noise never excuses the loss of half a class's AP, unless the baseline hardly detects the class."""
    if ap.baseline >= MIN_DETECTED_CLASS_AP and ap.candidate < ap.baseline / 2:
        return ap.drop > margin
    # A bootstrap underestimates the error of a class that occurs in few images, and gives 0 for a single one.
    error = max(ap.drop_error, _MIN_OBJECT_DEVIATION / math.sqrt(object_count))
    return ap.drop > margin + critical_value * error


def _describe_excess(subject: str, metric: PairedMetric, margin: float) -> str:
    loss = f"{metric.drop:.2f} points, standard error {metric.drop_error:.2f}"
    return f"{subject} falls by {loss}: more than the margin of {margin:g}"
