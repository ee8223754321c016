"""Initializing the last box convolutions of a student whose head has fewer bins than its source's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ghostgraft.workers.distillation.channel_statistics import flatten_positions, solve_ridge_regression
from ghostgraft.workers.tasks.distillation_loss import convert_box_outputs
from ghostgraft.workers.tasks.head_outputs import HeadOutputs

_MIN_POSITION_WEIGHT = 1e-3  # keeps the regression determined at a level that detects nothing


def refit_box_conv(conv: Any, inputs: Tensor, source_outputs: HeadOutputs, level: int) -> None:
    """Fit a box branch's last convolution by least squares, with each position weighted by the source's confidence.

    Args:
        conv: The 1x1 convolution, which is modified in place.
        inputs: Its inputs for some images.
        source_outputs: The outputs of the source's head for the same images.
        level: The index of the convolution's level in the source's head.
    """
    position_counts = [features[0, 0].numel() for features in source_outputs["feats"]]
    boxes = source_outputs["boxes"].split(position_counts, dim=2)[level]
    scores = source_outputs["scores"].split(position_counts, dim=2)[level]
    targets = flatten_positions(convert_box_outputs(boxes, conv.out_channels // 4))
    weights = flatten_positions(scores).amax(dim=1, keepdim=True).sigmoid().clamp(min=_MIN_POSITION_WEIGHT).sqrt()
    rows = functional.pad(flatten_positions(inputs), (0, 1), value=1)
    mapping = solve_ridge_regression(rows * weights, targets * weights)
    with torch.no_grad():
        conv.weight.copy_(mapping[:-1].T[:, :, None, None])
        conv.bias.copy_(mapping[-1])
