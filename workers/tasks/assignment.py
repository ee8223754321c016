"""Task-aligned assignment with static shapes. It selects the same positives as ultralytics' `TaskAlignedAssigner`.

The labels of a whole batch are one list, so the work grows with their total and not with the densest image.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.box_geometry import compute_ciou, describe_boxes

# Pairs of a label and a prediction in one chunk. This bounds the memory, and on a CPU keeps a chunk in the cache.
_CPU_CHUNK_PAIRS = 2**17
_GPU_CHUNK_PAIRS = 2**22
_OVERLAP_RESOLUTION = 2**30
_EPSILON = 1e-9


class Assignment(NamedTuple):
    """A fixed number of slots for each row of labels. A prediction is a positive in at most one slot."""

    label_indices: Tensor
    prediction_indices: Tensor  # within the label's image
    target_scores: Tensor  # 0 in an unused slot


def compute_regions(corners: Tensor, label_mask: Tensor, strides: list[float], bin_count: int) -> Tensor:
    """Return the region in which each label's candidates lie: x1, y1, x2, y2 and the finest stride, for each label.

    A thin box is widened to one cell of the finest level that can predict its length.

    Args:
        corners: The labels, as rows of xyxy in pixels.
        label_mask: The rows that are not padding. The others get an empty region.
        strides: The stride of each level.
        bin_count: The head's `reg_max`.
    """
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    sizes = corners[:, 2:] - corners[:, :2]
    short_sides, long_sides = sizes.aminmax(dim=1, keepdim=True)
    max_cell_count = 2 * (bin_count - 1) or 30
    min_strides = torch.full_like(short_sides, strides[0])
    for fine, coarse in pairwise(strides):
        min_strides.masked_fill_((long_sides > max_cell_count * fine) & (short_sides > coarse / 3), coarse)
    min_sides = (min_strides * 1.001).clamp(min=strides[:2][-1]) * label_mask[:, None]
    radii = sizes.maximum(min_sides) / 2
    return torch.cat([centres - radii, centres + radii, min_strides * (short_sides < min_sides)], dim=1)


@torch.no_grad()
def assign_predictions(
    boxes: Tensor,
    logits: Tensor,
    grid: Tensor,
    batch: Batch,
    corners: Tensor,
    regions: Tensor,
    *,
    candidate_count: int,
    is_one_to_one: bool,
) -> Assignment:
    """Select the positives of each label, and their target scores.

    Args:
        boxes: The predicted boxes in pixels, of the shape (xyxy, images, predictions).
        logits: The class logits, of the shape (images, classes, predictions).
        grid: The x, y and stride of each prediction in pixels, of the shape (3, predictions).
        batch: Supplies the image and the class of each label.
        corners: The labels, as rows of xyxy in pixels.
        regions: The result of `compute_regions`.
        candidate_count: The number of predictions that a label claims.
        is_one_to_one: Whether a label keeps only its best positive.
    """
    image_count, class_count, prediction_count = logits.shape
    row_count = len(corners)
    candidate_count = min(candidate_count, prediction_count)
    predicted_geometry = describe_boxes(boxes)
    label_geometry = describe_boxes(corners.T)
    class_logits = logits.flatten(0, 1)
    logit_rows = batch.image_indices * class_count + batch.classes
    rows = torch.arange(row_count, device=logits.device)

    # For each prediction, the label that it overlaps most. The overlap and the label's row share one integer key.
    best_keys = rows.new_zeros(image_count, prediction_count)
    claimed_chunks = []
    validity_chunks = []
    chunk_size = max((_CPU_CHUNK_PAIRS if logits.is_cpu else _GPU_CHUNK_PAIRS) // prediction_count, 1)
    for start in range(0, row_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        image_indices = batch.image_indices[chunk]
        in_region = _mask_regions(regions[chunk], grid)
        overlaps = compute_ciou(predicted_geometry.index_select(1, image_indices), label_geometry[:, chunk, None])
        overlaps = overlaps.clamp_(min=0).mul_(in_region)
        alignments = _compute_alignments(class_logits.index_select(0, logit_rows[chunk]), overlaps)
        claimed_chunks.append(alignments.topk(candidate_count, sorted=False).indices)
        validity_chunks.append(in_region.gather(1, claimed_chunks[-1]))
        keys = torch.add(row_count - 1 - rows[chunk, None], overlaps.mul_(_OVERLAP_RESOLUTION).long(), alpha=row_count)
        best_keys.scatter_reduce_(0, image_indices[:, None].expand_as(keys), keys, "amax")

    # Each claim is a slot. A prediction with several claims keeps one slot, for the label that it overlaps most.
    prediction_indices = torch.cat(claimed_chunks).flatten()
    is_valid = torch.cat(validity_chunks).flatten() > 0
    slots = torch.arange(len(is_valid), device=logits.device)
    claimants = slots // candidate_count
    positions = batch.image_indices[claimants] * prediction_count + prediction_indices
    claim_counts = _reduce_groups(is_valid.long(), positions, best_keys.numel(), "sum")
    best_keys = best_keys.flatten()[positions]
    is_contested = (claim_counts > 1) & (best_keys >= row_count)
    label_indices = torch.where(is_contested, row_count - 1 - best_keys % row_count, claimants)
    is_positive = _select_one_per_group(is_valid, positions, image_count * prediction_count)

    overlaps = compute_ciou(predicted_geometry.flatten(1)[:, positions], label_geometry[:, label_indices])
    overlaps = overlaps.clamp_(min=0).mul_(is_positive)
    alignments = _compute_alignments(class_logits[logit_rows[label_indices], prediction_indices], overlaps)
    max_alignments = _reduce_groups(alignments, label_indices, row_count, "amax")
    if is_one_to_one:
        is_positive = _select_one_per_group(alignments == max_alignments, label_indices, row_count)
        overlaps *= is_positive
        alignments *= is_positive
    max_overlaps = _reduce_groups(overlaps, label_indices, row_count, "amax")
    return Assignment(label_indices, prediction_indices, alignments * max_overlaps / (max_alignments + _EPSILON))


def _mask_regions(regions: Tensor, grid: Tensor) -> Tensor:
    """Return 1 for each pair of a region and a prediction inside it, and else 0. A CPU is slower with booleans."""
    x1, y1, x2, y2, min_strides = regions.T[..., None]
    x, y, strides = grid
    margins = (x - x1).minimum(x2 - x).minimum(y - y1).minimum(y2 - y).minimum(strides + 1 - min_strides)
    return margins.gt_(_EPSILON)


def _compute_alignments(logits: Tensor, overlaps: Tensor) -> Tensor:
    """Return score^0.5 * overlap^6."""
    return logits.sigmoid().sqrt_().mul_(overlaps.square().pow_(3))


def _reduce_groups(values: Tensor, groups: Tensor, group_count: int, reduction: str) -> Tensor:
    """Return, for each of the non-negative `values`, the `reduction` over all values with its index in `groups`."""
    return values.new_zeros(group_count).scatter_reduce_(0, groups, values, reduction)[groups]


def _select_one_per_group(mask: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return `mask` with only the last true element for each index in `groups`."""
    numbers = torch.arange(1, len(mask) + 1, device=mask.device)
    return _reduce_groups(numbers * mask, groups, group_count, "amax") == numbers
