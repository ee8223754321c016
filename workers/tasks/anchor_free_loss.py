"""The label loss of anchor-free heads. It equals ultralytics' loss, but has static shapes and does not synchronize."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.assignment import assign_predictions, compute_regions
from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.box_geometry import compute_ciou, describe_boxes, scale_boxes
from ghostgraft.workers.tasks.head_outputs import HeadOutputs, gather_predictions

# These are ultralytics' defaults.
_DEFAULT_GAINS = {"box": 7.5, "cls": 0.5, "dfl": 1.5}
_ONE_TO_MANY_CANDIDATES = 10
_ONE_TO_ONE_CANDIDATES = 7
_ONE_TO_ONE_WEIGHT = 0.2


class AnchorFreeLoss:
    """CIoU and the distribution focal loss (L1 with one bin) on the positives, and cross-entropy on all class scores.

    Args:
        strides: The stride of each level.
        recipe: Supplies the gains.
    """

    def __init__(self, strides: list[float], recipe: TrainingRecipe) -> None:
        self._strides = strides
        self._gains = _DEFAULT_GAINS | recipe.model_dump(include=set(_DEFAULT_GAINS), exclude_none=True)
        self._grids: dict[torch.Size, Tensor] = {}  # by the size of the finest feature map

    def compute_total(self, heads: list[HeadOutputs], batch: Batch) -> Tensor:
        """Return the mean loss per image of `heads`, the result of `compute_head_outputs` for `batch`."""
        loss = self._compute_head_loss(heads[0], batch, is_one_to_one=False)
        if len(heads) == 1:
            return loss
        return loss.lerp(self._compute_head_loss(heads[1], batch, is_one_to_one=True), _ONE_TO_ONE_WEIGHT)

    def _compute_head_loss(self, outputs: HeadOutputs, batch: Batch, *, is_one_to_one: bool) -> Tensor:
        height, width = batch.images.shape[2:]
        logits = outputs["scores"]
        side_logits = outputs["boxes"].unflatten(1, (4, -1))  # images, sides, bins, predictions
        bin_count = side_logits.shape[2]
        grid = self._get_grid(outputs["feats"])
        corners = scale_boxes(batch.boxes, width, height)
        label_indices, prediction_indices, target_scores = assign_predictions(
            _convert_to_corners(_decode_distances(side_logits.detach()).transpose(0, 1), grid[:, None]),
            logits,
            grid,
            batch,
            corners,
            compute_regions(corners, batch.label_mask, self._strides, bin_count),
            candidate_count=_ONE_TO_ONE_CANDIDATES if is_one_to_one else _ONE_TO_MANY_CANDIDATES,
            is_one_to_one=is_one_to_one,
        )
        image_indices = batch.image_indices[label_indices]

        # Cross-entropy is softplus(logit) - logit * target, so no dense tensor of targets is needed.
        class_rows = image_indices * logits.shape[1] + batch.classes[label_indices]
        positive_logits = logits.flatten().gather(0, class_rows * logits.shape[2] + prediction_indices)
        class_loss = functional.softplus(logits).sum() - (positive_logits * target_scores).sum()

        slot_grid = grid[:, prediction_indices]
        slot_logits = gather_predictions(outputs["boxes"], image_indices, prediction_indices).unflatten(0, (4, -1))
        distances = _decode_distances(slot_logits)
        targets = corners.T[:, label_indices]
        box_losses = 1 - compute_ciou(
            describe_boxes(_convert_to_corners(distances, slot_grid)), describe_boxes(targets)
        )

        points, strides = slot_grid.split(2)
        target_distances = torch.cat([points - targets[:2], targets[2:] - points]) / strides
        if bin_count > 1:
            side_losses = _compute_distribution_losses(slot_logits, target_distances).mean(dim=0)
        else:
            errors = (distances - target_distances).abs() * strides
            side_losses = scale_boxes(errors.T, 1 / width, 1 / height).mean(dim=1)

        slot_losses = self._gains["box"] * box_losses + self._gains["dfl"] * side_losses
        total = self._gains["cls"] * class_loss + (slot_losses * target_scores).sum()
        return total / target_scores.sum().clamp(min=1)

    def _get_grid(self, features: Sequence[Tensor]) -> Tensor:
        """Return the x, y and stride of each prediction in pixels, of the shape (3, predictions)."""
        key = features[0].shape[2:]
        if key not in self._grids:
            level_grids = []
            for level, stride in zip(features, self._strides, strict=True):
                rows, columns = (torch.arange(length, device=level.device) + 0.5 for length in level.shape[2:])
                y, x = torch.meshgrid(rows, columns, indexing="ij")
                level_grids.append(torch.stack([x, y, torch.ones_like(x)]).flatten(1) * stride)
            self._grids[key] = torch.cat(level_grids, dim=1)
        return self._grids[key]


def _decode_distances(side_logits: Tensor) -> Tensor:
    """Convert `side_logits` of the shape (..., bins, predictions) to distances in cells."""
    bin_count = side_logits.shape[-2]
    if bin_count == 1:
        return side_logits.squeeze(-2)
    bins = torch.arange(bin_count, device=side_logits.device, dtype=side_logits.dtype)
    return (side_logits.softmax(dim=-2) * bins[:, None]).sum(dim=-2)


def _convert_to_corners(distances: Tensor, grid: Tensor) -> Tensor:
    """Convert the left, top, right and bottom `distances` from the points of `grid` to xyxy in pixels."""
    points, strides = grid.split(2)
    start_offsets, end_offsets = (distances * strides).chunk(2)
    return torch.cat([points - start_offsets, points + end_offsets])


def _compute_distribution_losses(side_logits: Tensor, distances: Tensor) -> Tensor:
    """Return the cross-entropy of `side_logits` (sides, bins, slots) with the two bins around each of `distances`."""
    bin_count = side_logits.shape[1]
    bins = torch.arange(bin_count, device=side_logits.device, dtype=side_logits.dtype)
    offsets = distances.clamp(0, bin_count - 1.01)[:, None] - bins[:, None]
    negative_targets = offsets.abs_().sub_(1).clamp_(max=0)
    return (side_logits.log_softmax(dim=1) * negative_targets).sum(dim=1)
