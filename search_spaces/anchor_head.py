"""Classic YOLOv5's head, which predicts each box as an offset from an anchor.

Exported models import `AnchorDetect` from this module, so its path, name and attributes must not change.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.ultralytics_imports import Detect, xywh2xyxy


class AnchorDetect(Detect):
    """One 1x1 convolution per level predicts a box, an objectness and class scores for each anchor of each cell.

    Its output has the format of ultralytics' `Detect`, so that their predictor, validator and exporter can run it.
    Predictions are ordered by level, anchor, row and column.

    Args:
        class_count: The number of classes.
        anchors: For each level, the alternating widths and heights of its anchors, in pixels.
        input_channels: For each level, the channel count of its feature map.
        stride: For each level, its stride.
    """

    cv2 = ()  # ultralytics iterates over the box branches of `Detect`
    # With one class, training leaves its probability near the initial value. Classic YOLOv5 still multiplies by it.
    single_class_score = False

    def __init__(
        self, class_count: int, anchors: list[list[float]], input_channels: Sequence[int], stride: Tensor
    ) -> None:
        nn.Module.__init__(self)
        self.nc = class_count
        self.nl = len(input_channels)
        self.no = class_count + 5  # outputs per anchor
        self.stride = stride
        # Indexed by level, anchor, and then width or height.
        self.register_buffer("sizes", torch.tensor(anchors, dtype=torch.float32).view(self.nl, -1, 2))
        self.m = nn.ModuleList(nn.Conv2d(channels, self.sizes.shape[1] * self.no, 1) for channels in input_channels)

    @torch.no_grad()
    def bias_init(self) -> None:
        """Set the biases to a prior of about eight objects in an image of 640 px, with uniform class probabilities."""
        for conv, stride in zip(self.m, self.stride.tolist(), strict=True):
            bias = conv.get_parameter("bias").view(-1, self.no)
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)
            bias[:, 5:] += math.log(0.6 / (self.nc - 0.99999))

    def forward(self, features: list[Tensor]) -> Any:
        level_outputs = [
            conv(level).flatten(2).unflatten(1, (-1, self.no)) for conv, level in zip(self.m, features, strict=True)
        ]
        logits = torch.cat([output.transpose(1, 2).flatten(2) for output in level_outputs], dim=2)
        box_logits, object_logits, class_logits = logits.split([4, 1, self.nc], dim=1)
        raw_outputs = {"boxes": box_logits, "objects": object_logits, "scores": class_logits, "feats": features}
        if self.training:
            return raw_outputs
        confidence = object_logits.sigmoid()
        if self.nc > 1 or self.single_class_score:
            confidence = confidence * class_logits.sigmoid()
        boxes = decode_boxes(box_logits, self.compute_priors(features))
        if self.xyxy:
            boxes = xywh2xyxy(boxes.mT).mT
        predictions = torch.cat([boxes, confidence], dim=1)
        return predictions if self.export else (predictions, raw_outputs)

    def compute_priors(self, features: Sequence[Tensor]) -> Tensor:
        """One column per prediction: its cell's column and row, its anchor's width and height, and its stride.

        Args:
            features: The feature map of each level.
        """
        level_priors = []
        for level, sizes, stride in zip(features, self.sizes, self.stride, strict=True):
            rows, columns = (torch.arange(length, device=sizes.device).to(sizes.dtype) for length in level.shape[2:])
            fields = (columns, rows[:, None], sizes[:, 0, None, None], sizes[:, 1, None, None], stride.to(sizes))
            level_priors.append(torch.stack(torch.broadcast_tensors(*fields)).flatten(1))
        return torch.cat(level_priors, dim=1)


def decode_boxes(box_logits: Tensor, priors: Tensor) -> Tensor:
    """Convert logits to xywh in pixels.

    A centre can lie up to half a cell outside its cell, and a side can be up to four times as long as its anchor's.

    Args:
        box_logits: The head's raw box outputs, of shape (..., 4, predictions).
        priors: The matching columns of `AnchorDetect.compute_priors`.
    """
    offset, scale = (2 * box_logits.sigmoid()).split(2, dim=-2)
    cell, anchor_size, stride = priors.split(2)
    return torch.cat([(cell + offset - 0.5) * stride, scale.square() * anchor_size], dim=-2)
