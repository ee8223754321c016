"""Box arithmetic of the label losses."""

import math

import torch
from torch import Tensor

_EPSILON = 1e-7


def scale_boxes(boxes: Tensor, width: float, height: float) -> Tensor:
    """Convert rows of xyxy `boxes` from fractions of an image to pixels, without copying its size to the device."""
    return torch.stack([boxes[:, 0::2] * width, boxes[:, 1::2] * height], dim=2).flatten(1)


def describe_boxes(corners: Tensor) -> Tensor:
    """Return the terms of CIoU that depend on one box: x1, y1, x2, y2, area, and angle of the diagonal over pi / 2.

    The first dimension of `corners` is xyxy, and that of the result is the terms.
    """
    width, height = corners[2:] - corners[:2]
    height = height + _EPSILON
    return torch.cat([corners, torch.stack([width * height, (width / height).atan() * (2 / math.pi)])])


def compute_ciou(first: Tensor, second: Tensor) -> Tensor:
    """Return the complete IoU of `first` and `second`, two results of `describe_boxes` that broadcast."""
    first_start, first_end, first_area, first_angle = first.split([2, 2, 1, 1])
    second_start, second_end, second_area, second_angle = second.split([2, 2, 1, 1])
    overlap_width, overlap_height = (first_end.minimum(second_end) - first_start.maximum(second_start)).clamp_(min=0)
    intersection = overlap_width * overlap_height
    iou = intersection / (first_area + (second_area + _EPSILON) - intersection)
    squared_diagonal = _compute_squared_norm(first_end.maximum(second_end) - first_start.minimum(second_start))
    squared_distance = _compute_squared_norm(first_start + first_end - (second_start + second_end))  # doubled centres
    aspect_penalty = (first_angle - second_angle).square()
    with torch.no_grad():
        aspect_weight = aspect_penalty / (aspect_penalty - iou).add_(1 + _EPSILON)
    distance_iou = iou.addcdiv(squared_distance, squared_diagonal + _EPSILON, value=-0.25)
    return distance_iou.addcmul(aspect_penalty, aspect_weight, value=-1).squeeze(0)


def _compute_squared_norm(vectors: Tensor) -> Tensor:
    x, y = vectors
    return x.square().addcmul(y, y)
