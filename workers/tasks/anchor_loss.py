"""Classic YOLOv5's loss: CIoU on the assigned boxes, objectness with their IoU as its target, and class scores."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

from ghostgraft.search_spaces.anchor_head import AnchorDetect, decode_boxes
from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.box_geometry import compute_ciou, describe_boxes, scale_boxes
from ghostgraft.workers.tasks.head_outputs import HeadOutputs, gather_predictions

MAX_SIZE_RATIO = 4.0  # between the sides of a box and of its anchor; the head cannot predict a larger one
_DEFAULT_GAINS = {"box": 0.05, "cls": 0.5, "obj": 1.0}  # for three levels, 80 classes and 640 px


def compute_size_ratios(box_sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return, for each of `box_sizes` and each of `anchors`, the ratio (1 or more) of the sides that differ most."""
    ratios = box_sizes[:, None] / anchors
    return torch.maximum(ratios, 1 / ratios).amax(dim=2)


class AnchorLoss:
    """The loss of one head. It computes every pair of a label and a nearby prediction, and masks the unassigned ones.

    Args:
        head: Supplies the anchors.
        recipe: Supplies the gains.
    """

    def __init__(self, head: AnchorDetect, recipe: TrainingRecipe) -> None:
        self._head = head
        self._strides = head.stride.tolist()
        self._gains = _DEFAULT_GAINS | recipe.model_dump(include=set(_DEFAULT_GAINS), exclude_none=True)
        self._level_weights = (4.0, 1.0, 0.4) if head.nl == 3 else [4.0 / 4**level for level in range(head.nl)]

    def compute_total(self, outputs: HeadOutputs, batch: Batch) -> Tensor:
        """Return the mean loss per image of the head's raw `outputs` for `batch`."""
        head = self._head
        height, width = batch.images.shape[2:]
        corners = scale_boxes(batch.boxes, width, height)
        label_boxes = box_convert(corners, "xyxy", "cxcywh")
        label_geometry = describe_boxes(corners.T[..., None])
        # The objectness loss is a mean over cells, but a larger image does not have more objects.
        object_gain = self._gains["obj"] * height * width / 640**2
        class_gain = self._gains["cls"] * head.nc / 80

        loss = corners.new_zeros(())
        level_start = 0
        levels = zip(outputs["feats"], head.sizes, self._strides, self._level_weights, strict=True)
        for features, anchors, stride, level_weight in levels:
            row_count, column_count = features.shape[2:]
            prediction_count = len(anchors) * row_count * column_count
            indices, priors, is_assigned = assign_labels(label_boxes, anchors, stride, row_count, column_count)
            pair_weights = is_assigned / is_assigned.sum().clamp(min=1)
            image_indices = batch.image_indices[:, None]

            box_logits = gather_predictions(outputs["boxes"], image_indices, level_start + indices)
            centres, sizes = decode_boxes(box_logits.flatten(1), priors.flatten(1)).view_as(box_logits).chunk(2)
            ious = compute_ciou(describe_boxes(torch.cat([centres - sizes / 2, centres + sizes / 2])), label_geometry)
            loss = loss + self._gains["box"] * ((1 - ious) * pair_weights).sum()

            if head.nc > 1:
                class_logits = gather_predictions(outputs["scores"], image_indices, level_start + indices)
                is_label_class = torch.arange(head.nc, device=indices.device)[:, None] == batch.classes
                class_losses = functional.softplus(class_logits) - class_logits * is_label_class[..., None]
                loss = loss + class_gain * (class_losses.mean(dim=0) * pair_weights).sum()

            # If two labels are assigned to one prediction, the higher CIoU is its target. A negative CIoU counts as 0.
            object_logits = outputs["objects"][:, 0, level_start : level_start + prediction_count].flatten()
            object_targets = torch.zeros_like(object_logits).scatter_reduce_(
                0,
                (image_indices * prediction_count + indices).flatten(),
                (ious.detach() * is_assigned).flatten(),
                "amax",
            )
            object_loss = functional.binary_cross_entropy_with_logits(object_logits, object_targets)
            loss = loss + object_gain * level_weight * object_loss
            level_start += prediction_count
        return loss * 3 / head.nl


def assign_labels(
    label_boxes: Tensor, anchors: Tensor, stride: float, row_count: int, column_count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Assign labels to the predictions of one level.

    A label's candidates are the anchors in the cell of its centre and in the nearer neighbouring cell on each axis.
    It is assigned to those within `MAX_SIZE_RATIO` of its size, so a padding row is assigned to none.

    Args:
        label_boxes: Rows of xywh in pixels.
        anchors: The level's rows of width and height in pixels.
        stride: The side of a cell in pixels.
        row_count: The height of the level's grid.
        column_count: The width of the level's grid.

    Returns:
        For each label and candidate: the index of the prediction within the level, its priors for `decode_boxes`
        along a further first dimension, and whether the label is assigned to it.
    """

    def clamp_cells(cells: Tensor) -> Tensor:
        return torch.stack([cells[..., 0].clamp(0, column_count - 1), cells[..., 1].clamp(0, row_count - 1)], dim=-1)

    centres = label_boxes[:, :2] / stride
    centre_cells = clamp_cells(centres.floor())[:, None]
    directions = (centres - centre_cells[:, 0] - 0.5).sign()  # 0 in the middle of a cell, which has no nearer neighbour
    cells = torch.cat([centre_cells, clamp_cells(centre_cells + torch.diag_embed(directions))], dim=1)  # labels, 3, xy
    is_valid_cell = (cells != centre_cells).any(dim=2) | (torch.arange(3, device=cells.device) == 0)
    is_valid_anchor = compute_size_ratios(label_boxes[:, 2:], anchors) < MAX_SIZE_RATIO
    is_assigned = is_valid_anchor[..., None] & is_valid_cell[:, None]  # labels, anchors, cells

    x, y = cells[:, None].unbind(dim=3)
    anchor_indices = torch.arange(len(anchors), device=cells.device)[:, None]
    indices = (anchor_indices * row_count + y.long()) * column_count + x.long()
    priors = torch.stack(torch.broadcast_tensors(x, y, anchors[:, :1], anchors[:, 1:], torch.full_like(x, stride)))
    return indices.flatten(1), priors.flatten(2), is_assigned.flatten(1)
