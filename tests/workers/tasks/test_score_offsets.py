from copy import deepcopy

import numpy as np
import pytest
import torch

from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.score_calibration import calibrate_scores, detect_calibration_objects
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.tasks.score_offsets import MAX_SCORE_OFFSET, apply_score_offsets, compute_score_offsets


def generate_detections(counts, shifts):
    """Return one image's detections, whose logits are evenly spaced about that of 0.25, and shifted by class."""
    logits = np.concatenate([np.linspace(-3, 3, count) + shift for count, shift in zip(counts, shifts, strict=True)])
    confidences = 1 / (1 + 3 * np.exp(-logits))
    return [np.column_stack([np.zeros((len(logits), 4)), confidences, np.repeat(np.arange(len(counts)), counts)])]


def estimate_offsets(model, counts, shifts):
    teacher_detections = generate_detections(counts, [0] * len(counts))
    return compute_score_offsets(model, generate_detections(counts, shifts), teacher_detections, 0.25)


def test_offsets_undo_the_shift_of_frequent_classes_and_shrink_for_rare_ones(tiny):
    offsets = estimate_offsets(tiny.model, [1000, 1000, 4, 0], [-0.8, 0.4, 1.4, 0])
    assert offsets[:2] == pytest.approx((0.8, -0.4), abs=0.03)
    assert offsets[2:] == pytest.approx((0.1, 0.2), abs=0.11)


def test_offsets_are_bounded_and_zero_without_a_shift(tiny):
    assert estimate_offsets(tiny.model, [500, 50, 4, 0], [0] * 4) == (0,) * 4
    assert estimate_offsets(tiny.model, [0] * 4, [0] * 4) == (0,) * 4
    assert all(1.4 < offset <= MAX_SCORE_OFFSET for offset in estimate_offsets(tiny.model, [500] * 4, [-2.9] * 4))


@pytest.mark.parametrize(("family", "head_count"), [("yolov8n", 1), ("yolo26n", 2)])
@torch.no_grad()
def test_offsets_shift_the_class_logits_of_every_head(family, head_count):
    model = load_model(family).with_classes(("a", "b")).model.eval()
    images = torch.rand(1, 3, 64, 64)
    original_heads = compute_head_outputs(model, images)
    get_task(model).apply_score_offsets(model, (0.5, -1))
    assert len(original_heads) == head_count
    for original, shifted in zip(original_heads, compute_head_outputs(model, images), strict=True):
        torch.testing.assert_close(shifted["scores"], original["scores"] + torch.tensor([[0.5], [-1]]))
        torch.testing.assert_close(shifted["boxes"], original["boxes"])


@torch.no_grad()
def test_anchor_head_shifts_its_objectness_by_one_offset(tiny):
    yaml = deepcopy(tiny.spec.yaml) | {"anchors": [[10, 10, 20, 20]]}
    yaml["head"][-1][3] = ["nc", "anchors"]
    model = ModelSpec(yaml=yaml, classes=("a", "b")).build_model().eval()
    offsets = estimate_offsets(model, [1000, 1000], [-0.8, -0.4])
    assert offsets[0] == offsets[1] == pytest.approx(0.6, abs=0.03)
    images = torch.rand(1, 3, 64, 64)
    [original] = compute_head_outputs(model, images)
    apply_score_offsets(model, offsets)
    [shifted] = compute_head_outputs(model, images)
    torch.testing.assert_close(shifted["objects"], original["objects"] + offsets[0])
    torch.testing.assert_close(shifted["scores"], original["scores"])


def test_offset_count_must_equal_the_class_count(tiny):
    with pytest.raises(ValueError, match="offsets has 1 values, but the model has 4 classes"):
        apply_score_offsets(tiny.model, (0.5,))


def test_calibration_restores_the_detection_count_of_a_shifted_model(teacher, splits):
    arguments = (splits.val, TorchRuntime(detect_device(use_gpu=False)), 16, 0.25)

    def count_detections(model):
        return (np.concatenate(detect_calibration_objects(model, *arguments))[:, 4] > 0.25).sum()

    student = deepcopy(teacher)
    apply_score_offsets(student, (-1.2,) * 4)
    expected_count, shifted_count = count_detections(teacher), count_detections(student)
    calibrate_scores(student, detect_calibration_objects(teacher, *arguments), *arguments)
    assert abs(count_detections(student) - expected_count) < (expected_count - shifted_count) / 2
