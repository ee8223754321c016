from dataclasses import replace

import numpy as np
import pytest
from acceptance_simulation import compare_on_splits, compute_delivery_rates, create_population, select_rows

from ghostgraft.orchestrator.objectives.accuracy_rules import (
    compute_drop_limit,
    find_accuracy_violation,
    judge_test_accuracy,
)
from ghostgraft.workers.tasks.accuracy_comparison import (
    AccuracyComparison,
    ClassComparison,
    OperatingPointComparison,
    PairedMetric,
    compare_accuracy,
)
from ghostgraft.workers.tasks.metrics import IOU_THRESHOLDS, Matches

CLASS_NAMES = ("dent", "scratch")


def create_metric(drop=0.0, error=0.0, baseline=0.6):
    return PairedMetric(baseline=baseline, candidate=baseline - drop / 100, standard_error=error / 100)


def create_comparison(drop=0.0, error=0.0, scratch_ap=None, object_count=500, **operating_metrics):
    names = ("recall", "precision", "misses", "false_alarms", "escapes", "false_rejects")
    metrics = dict.fromkeys(names, create_metric()) | operating_metrics
    return AccuracyComparison(
        image_count=100,
        map50=create_metric(),
        map50_95=create_metric(drop, error),
        classes=[ClassComparison(object_count=object_count, ap=ap or create_metric()) for ap in (None, scratch_ap)],
        operating_point=OperatingPointComparison(
            confidence=0.25, defective_image_count=100, clean_image_count=0, **metrics
        ),
    )


def find_violation(comparison, max_drop=1):
    return find_accuracy_violation(comparison, max_drop, CLASS_NAMES, test_image_count=100, is_ranked=True)


def generate_matches(model_seed, image_count=60):
    """Return the matches of one of many equally good models, with three objects and a false positive per image."""
    shape = (2, 4 * image_count)
    qualities = np.random.default_rng(0).normal(size=shape) + 0.5 * np.random.default_rng(model_seed).normal(size=shape)
    images, slots = np.divmod(np.arange(shape[1]), 4)
    ious = np.where(slots < 3, 0.78 + 0.1 * qualities[0], 0)
    confidences = 1 / (1 + np.exp(np.where(slots < 3, -1, 1) - qualities[1]))
    objects = np.tile([2, 1], (image_count, 1))
    matches = Matches(images, slots % 2, ious[:, None] >= IOU_THRESHOLDS, objects, confidences=confidences)
    matches = select_rows(matches, np.argsort(-confidences))
    return replace(matches, single_label=matches)


@pytest.mark.parametrize(
    ("comparison", "expected_code", "expected_verdict"),
    [
        (create_comparison(0.2, 0.3), None, "pass"),
        (create_comparison(1.0, 0.5), None, "inconclusive"),
        (create_comparison(0.9, 2.5), "within_noise", "inconclusive"),
        (create_comparison(1.1, 2.5), "max_drop", "fail"),
        (create_comparison(scratch_ap=create_metric(5, 1)), "lost_class", "fail"),
        (create_comparison(scratch_ap=create_metric(5, 3)), None, "pass"),
        (create_comparison(scratch_ap=create_metric(35, 20)), "lost_class", "fail"),
        (create_comparison(scratch_ap=create_metric(3, 2, baseline=0.04)), None, "pass"),
        (create_comparison(scratch_ap=create_metric(10, 0), object_count=1), None, "pass"),
        (create_comparison(recall=create_metric(5, 1)), "recall", "fail"),
        (create_comparison(recall=create_metric(5, 3)), None, "pass"),
        (create_comparison(precision=create_metric(5, 1)), "precision", "fail"),
        (create_comparison(recall=create_metric(-20, 1), precision=create_metric(9, 1)), "precision", "fail"),
        (create_comparison(recall=create_metric(-80, 1, 0), precision=create_metric(20, 1, 1)), None, "pass"),
        (create_comparison(recall=create_metric(-5, 1, 0.3), precision=create_metric(20, 1)), "precision", "fail"),
    ],
)
def test_validation_rule_and_test_verdict(comparison, expected_code, expected_verdict):
    violation = find_violation(comparison)
    judgement = judge_test_accuracy(comparison, 1, CLASS_NAMES)
    assert (violation and violation.code, judgement.verdict) == (expected_code, expected_verdict)
    assert judgement.violation == (violation if expected_verdict == "fail" else None)


def test_margins_follow_max_drop():
    comparison = create_comparison(scratch_ap=create_metric(5, 1), recall=create_metric(5, 1))
    assert find_violation(comparison).reason.startswith("AP50-95 of class scratch falls by 5.00 points")
    assert find_violation(comparison, max_drop=2) is None


def test_max_drop_100_disables_every_rule():
    comparison = create_comparison(60, 90, scratch_ap=create_metric(60), recall=create_metric(60))
    assert find_violation(comparison, max_drop=100) is None
    assert judge_test_accuracy(comparison, 100, CLASS_NAMES).verdict == "pass"


@pytest.mark.parametrize("image_count", [1, 60])
def test_identical_model_passes_at_max_drop_0(image_count):
    matches = generate_matches(1, image_count)
    comparison = compare_accuracy(matches, matches, 0.25, seed=0)
    assert find_violation(comparison, max_drop=0) is None
    assert judge_test_accuracy(comparison, 0, CLASS_NAMES).verdict == "pass"


def test_drop_limit_is_lower_after_ranking_and_with_a_small_test_split():
    limits = [
        compute_drop_limit(create_comparison(error=2), 1, test_image_count=image_count, is_ranked=is_ranked)
        for image_count, is_ranked in [(1000, True), (50, False), (50, True), (10, True)]
    ]
    assert 1 == limits[0] > limits[1] > limits[2] > limits[3]


@pytest.mark.parametrize("error", [1, 1.25, 1.5, 2, 3])
def test_fallback_chain_of_three_students_at_twice_the_budget(error):
    noise = np.random.default_rng(0).normal(scale=error / np.sqrt(2), size=(2, 100_000, 4))  # splits, searches, models
    validation_drops, test_drops = 2 + noise[..., :1] - noise[..., 1:]
    limit = compute_drop_limit(create_comparison(error=error), 1, test_image_count=100, is_ranked=True)
    is_delivered = (validation_drops <= limit) & (test_drops <= 1)
    assert is_delivered.mean() < 0.06
    assert is_delivered.any(axis=1).mean() < 0.125


def test_simulation_delivers_few_models_at_twice_the_budget_and_most_lossless_ones():
    teacher, *students = map(generate_matches, range(1, 5))

    def simulate_drop(true_drop):
        populations = [create_population(teacher, student, true_drop, seed) for seed, student in enumerate(students)]
        return compute_delivery_rates(compare_on_splits(populations, 60, split_count=80, resample_count=40), max_drop=1)

    lossy_rates, lossless_rates = simulate_drop(2), simulate_drop(0)
    assert max(lossy_rates.single, lossy_rates.ranked) <= 0.1
    assert lossless_rates.single > 0.5
