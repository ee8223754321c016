from dataclasses import replace

import numpy as np
import pytest
import torch

from ghostgraft.workers.data.core.dataset import NO_IGNORED_BOXES, IgnoredBoxes
from ghostgraft.workers.data.pixel_store import Images
from ghostgraft.workers.inference.evaluation import evaluate_network
from ghostgraft.workers.tasks.accuracy_comparison import AccuracyComparison, compare_accuracy
from ghostgraft.workers.tasks.detection import DetectionTask
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.tasks.operating_point import count_errors

BOX = np.array([[6, 6, 14, 14]], np.float32)


def evaluate_scores(scores, labels, ignored=()):
    """Each image has one prediction at `BOX` with a row of `scores`, and an object there unless its label is None."""
    outputs = iter(torch.tensor([10, 10, 8, 8, *row]).view(1, -1, 1) for row in scores)
    classes = [np.array([] if label is None else [label], int) for label in labels]
    boxes = [BOX[: len(image_classes)] for image_classes in classes]
    images = Images(np.zeros((len(labels), 32, 32, 3), np.uint8), boxes, classes, ignored)
    matches = evaluate_network(lambda _: next(outputs), DetectionTask(), images, len(scores[0]))
    return Matches.from_bytes(matches.to_bytes())


def test_errors_are_counted_with_one_class_per_box():
    matches = evaluate_scores([[0.9, 0.5], [0.5, 0.9], [0.2, 0], [0, 0.4], [0.1, 0]], [0, 0, 0, None, None])
    errors = count_errors(matches, 0.25)
    assert errors.misses.tolist() == [[0, 0], [1, 0], [1, 0], [0, 0], [0, 0]]
    assert errors.false_alarms.tolist() == [[0, 0], [0, 1], [0, 0], [0, 1], [0, 0]]
    assert (np.flatnonzero(errors.escapes).tolist(), np.flatnonzero(errors.false_rejects).tolist()) == ([2], [3])
    assert matches.compute_map() == (1, 1)


def test_stored_matches_serve_any_confidence():
    matches = evaluate_scores([[0.5], [0.2], [0.1]], [0, 0, None])
    errors = [count_errors(matches, confidence) for confidence in (0.05, 0.25, 0.5)]
    assert [(row.escapes.sum(), row.false_rejects.sum()) for row in errors] == [(0, 1), (1, 0), (2, 0)]


def test_detection_on_an_ignored_box_is_no_false_alarm():
    ignored = [NO_IGNORED_BOXES, IgnoredBoxes(BOX, np.array([0]), np.array([False]))]
    errors = count_errors(evaluate_scores([[0.9], [0.9]], [0, None], ignored), 0.25)
    assert (errors.false_alarms.sum(), errors.false_rejects.sum()) == (0, 0)


def test_comparison_has_paired_intervals_and_round_trips_through_json():
    labels = [0] * 80 + [None] * 20
    baseline = evaluate_scores([[0.9, 0]] * 70 + [[0.1, 0]] * 30, labels)
    candidate = evaluate_scores([[0.9, 0]] * 60 + [[0.1, 0]] * 35 + [[0, 0.6]] * 5, labels)
    comparison = compare_accuracy(baseline, candidate, 0.25, seed=0)
    point = comparison.operating_point
    assert (point.defective_image_count, point.clean_image_count) == (80, 20)
    assert (point.escapes.baseline, point.escapes.candidate, point.false_rejects.difference) == (10, 20, 5)
    assert point.misses.standard_error == pytest.approx(np.sqrt(100 * 0.1 * 0.9), rel=0.15)
    assert 0 < point.misses.interval[0] < 10 < point.misses.interval[1]
    assert (point.recall.drop, point.precision.candidate) == pytest.approx((12.5, 60 / 65))
    assert (comparison.classes[1].ap, comparison.classes[1].false_alarms.candidate) == (None, 5)
    assert (comparison.map50.candidate, comparison.map50_95.candidate) == pytest.approx(candidate.compute_map())
    assert AccuracyComparison.model_validate_json(comparison.model_dump_json()) == comparison


def test_weak_classes_are_those_that_the_baseline_hardly_finds():
    matches = evaluate_scores([[0.9, 0, 0, 0], [0, 0.1, 0, 0], [0, 0, 0, 0]], [0, 1, 2])
    assert compare_accuracy(matches, matches, 0.25, seed=0).find_weak_classes() == [1, 2]


def test_matches_without_confidences_have_no_operating_point():
    matches = evaluate_scores([[0.9]], [0])
    comparison = compare_accuracy(replace(matches, confidences=None, single_label=None), matches, 0.25, seed=0)
    assert (comparison.operating_point, comparison.map50_95.drop) == (None, 0)


def test_split_without_objects_compares_as_equal():
    matches = evaluate_scores([[0.9]], [None])
    assert compare_accuracy(matches, matches, 0.25, seed=0).map50_95.interval == (0, 0)


def test_matches_of_different_images_are_rejected():
    with pytest.raises(ValueError, match="same \\(images, classes\\)"):
        compare_accuracy(evaluate_scores([[0.9]], [0]), evaluate_scores([[0.9]] * 2, [0, 0]), 0.25, seed=0)
