"""The masked loss of the anchor head, against a direct computation of classic YOLOv5's on the assigned pairs."""

from itertools import product

import pytest
import torch
from torch.nn import functional
from torchvision.ops import box_convert, complete_box_iou_loss

from ghostgraft.search_spaces.anchor_head import AnchorDetect, decode_boxes
from ghostgraft.workers.recipe import DEFAULT_RECIPE
from ghostgraft.workers.tasks.anchor_loss import AnchorLoss
from ghostgraft.workers.tasks.batches import Batch

HEIGHT = 64
WIDTH = 96
STRIDES = [8, 16, 32]
ANCHORS = [[4, 6, 10, 8], [16, 30, 30, 16], [50, 50, 90, 60]]


def list_assigned_pairs(boxes, anchors, stride):
    """Return the indices of labels and predictions, by the rules of YOLOv5's `build_targets`."""
    row_count, column_count = HEIGHT // stride, WIDTH // stride
    pairs = []
    for (label_index, box), (anchor_index, anchor) in product(enumerate(boxes), enumerate(anchors)):
        if max(*(box[2:] / anchor), *(anchor / box[2:])) >= 4:
            continue
        x, y = (box[:2] / stride).tolist()
        for dx, dy in [(0, 0), (0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)]:
            if 0 <= x + dx < column_count and 0 <= y + dy < row_count:
                pairs.append((label_index, (anchor_index * row_count + int(y + dy)) * column_count + int(x + dx)))
    return torch.tensor(sorted(set(pairs))).T


def compute_reference_loss(head, outputs, image_indices, corners, classes):
    predicted_boxes = decode_boxes(outputs["boxes"], head.compute_priors(outputs["feats"])).mT
    loss = 0
    start = 0
    for anchors, stride, level_weight in zip(head.sizes, STRIDES, (4.0, 1.0, 0.4), strict=True):
        labels, indices = list_assigned_pairs(box_convert(corners, "xyxy", "cxcywh"), anchors, stride)
        images = image_indices[labels]
        boxes = box_convert(predicted_boxes[images, start + indices], "cxcywh", "xyxy")
        box_losses = complete_box_iou_loss(boxes, corners[labels])
        object_logits = outputs["objects"][:, 0, start : start + len(anchors) * HEIGHT * WIDTH // stride**2]
        object_targets = torch.zeros_like(object_logits)
        for image, index, iou in zip(images, indices, 1 - box_losses.detach(), strict=True):
            object_targets[image, index] = max(object_targets[image, index], iou)
        object_loss = functional.binary_cross_entropy_with_logits(object_logits, object_targets)
        class_loss = functional.binary_cross_entropy_with_logits(
            outputs["scores"][images, :, start + indices], functional.one_hot(classes[labels], head.nc).float()
        )
        loss += 0.05 * box_losses.mean() + level_weight * HEIGHT * WIDTH / 640**2 * object_loss
        loss += (head.nc > 1) * 0.5 * head.nc / 80 * class_loss
        start += object_logits.shape[1]
    return loss


@pytest.mark.parametrize("class_count", [1, 3])
def test_loss_and_gradients_equal_the_reference(class_count):
    head = AnchorDetect(class_count, ANCHORS, [4, 4, 4], torch.tensor(STRIDES).float())
    outputs = head([torch.randn(3, 4, HEIGHT // stride, WIDTH // stride) for stride in STRIDES])
    sizes = 0.05 ** torch.rand(40, 2)
    starts = torch.rand(40, 2) * (1 - sizes)
    image_indices, classes = torch.randint(2, (40,)), torch.randint(class_count, (40,))
    boxes = torch.cat([starts, starts + sizes], dim=1)
    padded = [torch.cat([column, torch.zeros_like(column[:8])]) for column in (image_indices, boxes, classes)]

    actual = AnchorLoss(head, DEFAULT_RECIPE).compute_total(outputs, Batch(torch.empty(3, 0, HEIGHT, WIDTH), *padded))
    expected = compute_reference_loss(head, outputs, image_indices, boxes * torch.tensor([WIDTH, HEIGHT] * 2), classes)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(loss, [*head.parameters()], retain_graph=True) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-7)
