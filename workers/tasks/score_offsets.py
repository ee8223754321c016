"""Score calibration: logit offsets that move a student to its teacher's operating point. It reads no labels."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ghostgraft.search_spaces.anchor_head import AnchorDetect
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.head import get_branches

MAX_SCORE_OFFSET = 1.5  # in logits, which moves a threshold of 0.25 to between 0.07 and 0.60

_OFFSET_GRID = np.arange(-150, 151) * (MAX_SCORE_OFFSET / 150)
_PRIOR_DETECTION_COUNT = 10  # an offset that is estimated from this many detections is shrunk halfway
_EPSILON = 1e-6


def compute_min_confidence(confidence: float) -> float:
    """Return the lowest score that an offset can raise to `confidence`. Detections must be decoded down to it."""
    return 1 / (1 + math.exp(MAX_SCORE_OFFSET - float(_compute_logit(confidence))))


def compute_score_offsets(
    model: DetectionModel, detections: Sequence[np.ndarray], teacher_detections: Sequence[np.ndarray], confidence: float
) -> tuple[float, ...]:
    """Return a logit offset for each class, with which `model` has about as many detections as its teacher.

    A rare class is shrunk towards the offset of all classes together. The anchor head gets that offset for every
    class, since its confidence is its objectness, which the classes share.

    Args:
        model: The student.
        detections: Its rows of xyxy, confidence and class for each image, down to `compute_min_confidence`.
        teacher_detections: The teacher's on the same images.
        confidence: The threshold of the operating point.
    """
    head = model.model[-1]
    rows, teacher_rows = np.concatenate(detections), np.concatenate(teacher_detections)
    margins = _compute_logit(rows[:, 4]) - _compute_logit(confidence)
    teacher_classes = teacher_rows[teacher_rows[:, 4] > confidence, 5].astype(int)
    pooled_offset = _estimate_offset(margins, len(teacher_classes), prior=0.0)
    if isinstance(head, AnchorDetect):
        return (pooled_offset,) * head.nc
    teacher_counts = np.bincount(teacher_classes, minlength=head.nc).tolist()
    return tuple(
        _estimate_offset(margins[rows[:, 5] == class_index], teacher_count, prior=pooled_offset)
        for class_index, teacher_count in enumerate(teacher_counts)
    )


@torch.no_grad()
def apply_score_offsets(model: DetectionModel, offsets: Sequence[float]) -> None:
    """Add the `offsets` of `compute_score_offsets` to the biases of the last convolutions of `model`, in place."""
    head = model.model[-1]
    if len(offsets) != head.nc:
        raise ValueError(f"offsets has {len(offsets)} values, but the model has {head.nc} classes")
    if isinstance(head, AnchorDetect):
        for convolution in head.m:
            convolution.get_parameter("bias").view(-1, head.no)[:, 4] += float(np.mean(offsets))
        return
    for name, branch in get_branches(head).items():
        if name.endswith("cv3"):
            for level in branch:
                *_, convolution = level.children()
                bias = convolution.get_parameter("bias")
                bias.add_(bias.new_tensor(offsets))


def _estimate_offset(margins: np.ndarray, teacher_count: int, prior: float) -> float:
    """Return the offset nearest `prior` that makes `teacher_count` of the logit `margins` positive, then shrink it."""
    counts = np.sort(-margins).searchsorted(_OFFSET_GRID)
    offset = _OFFSET_GRID[np.lexsort([abs(_OFFSET_GRID - prior), abs(counts - teacher_count)])[0]]
    evidence_count = max(teacher_count, int((margins > 0).sum()))
    weight = evidence_count / (evidence_count + _PRIOR_DETECTION_COUNT)
    return round(float(prior + weight * (offset - prior)), 3)


def _compute_logit(probability: np.ndarray | float) -> np.ndarray:
    clipped = np.clip(np.asarray(probability, float), _EPSILON, 1 - _EPSILON)
    return np.log(clipped / (1 - clipped))
