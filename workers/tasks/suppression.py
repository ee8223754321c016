"""Non-maximum suppression (NMS): one image at a time on the host, or a whole batch at once on an accelerator.

Both take outputs of the shape (xywh + class scores, predictions) for each image, and return rows of xyxy, confidence
and class by descending confidence. ultralytics' own NMS drops the rest of a batch after a timeout, which would make
mAP depend on the machine's load.
"""

from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import batched_nms

# These three are as in `YOLO.val`.
MIN_CONFIDENCE = 0.001
_NMS_IOU = 0.7
_MAX_CANDIDATES = 30_000

_MAX_OPENCV_CANDIDATES = 256  # its NMS costs less per call than that of torchvision, and more per pair of boxes
_BLOCK_SIZE = 512  # candidates whose pairwise IoUs are computed at once
_ITERATIONS_PER_CHECK = 4  # of the fixed-point iteration; each check synchronizes with the host
_NOT_FINITE_MESSAGE = "the model's outputs are not finite"


def suppress_image(outputs: np.ndarray, confidence: float | None, max_detections: int) -> np.ndarray:
    """Return one image's detections. This is part of every latency, so it avoids the overhead of torch calls.

    The arguments and errors are those of `Task.decode_outputs`.
    """
    scores = outputs[4:]
    best_scores = scores.max(axis=0, initial=0)
    if not (np.isfinite(best_scores).all() and np.isfinite(outputs[:4]).all()):
        raise FloatingPointError(_NOT_FINITE_MESSAGE)
    [indices] = (best_scores > (MIN_CONFIDENCE if confidence is None else confidence)).nonzero()
    if not len(indices):
        return np.empty((0, 6), np.float32)
    candidates = outputs.T[indices]
    if confidence is None:
        candidate_indices, classes = (candidates[:, 4:] > MIN_CONFIDENCE).nonzero()
        boxes, confidences = candidates[candidate_indices, :4], candidates[candidate_indices, 4 + classes]
    else:
        boxes, confidences, classes = candidates[:, :4], best_scores[indices], candidates[:, 4:].argmax(axis=1)
    columns = np.empty((6, len(boxes)), np.float32)
    centres, half_sizes = boxes.T[:2], boxes.T[2:] / 2
    columns[:2], columns[2:4], columns[4], columns[5] = centres - half_sizes, centres + half_sizes, confidences, classes
    if len(boxes) > _MAX_CANDIDATES:
        columns = columns[:, np.argsort(-confidences, kind="stable")[:_MAX_CANDIDATES]]
    return columns.T[_find_kept_indices(columns)[:max_detections]]


def _find_kept_indices(columns: np.ndarray) -> np.ndarray:
    confidences, classes = columns[4], columns[5]
    if len(classes) > _MAX_OPENCV_CANDIDATES:
        return batched_nms(*map(torch.from_numpy, (columns[:4].T, confidences, classes)), _NMS_IOU).numpy()
    boxes = columns[:4].astype(float)
    boxes[2:] -= boxes[:2]
    nms: Any = cv2.dnn.NMSBoxesBatched  # its stubs do not admit arrays
    return nms(boxes.T, confidences, classes.astype(np.int32), 0, _NMS_IOU)


def copy_candidates_to_host(outputs: Tensor, confidence: float) -> np.ndarray:
    """Return the predictions in one image's `outputs` that can affect `suppress_image` at `confidence`."""
    is_relevant = (outputs[4:].amax(dim=0) > confidence) | ~outputs.isfinite().all(dim=0)
    return outputs[:, is_relevant].cpu().numpy()


def suppress_batch(outputs: Tensor, confidence: float | None, max_detections: int) -> list[np.ndarray]:
    """Return what `suppress_image` does for each image, with no operator or host synchronization per image.

    Candidates are processed in blocks by descending confidence, until each image has `max_detections` or no more.
    """
    candidates = _sort_candidates(outputs, confidence)
    kept = candidates[:, :0]  # like `candidates`, it is padded with rows whose confidence is 0
    for block in candidates.split(_BLOCK_SIZE, dim=1):
        is_eligible = (block[..., 4] > 0) & ~_find_overlaps(kept, block).any(dim=1)
        is_kept = _resolve_suppression(is_eligible, _find_overlaps(block, block).triu(diagonal=1))
        rows = torch.cat([kept, block * is_kept[..., None]], dim=1)
        order = rows[..., 4].argsort(dim=1, descending=True, stable=True)[:, :max_detections]
        kept = rows.take_along_dim(order[..., None], dim=1)
        if ((kept[:, max_detections - 1 :, 4] > 0).any(dim=1) | (block[:, -1:, 4] == 0).all(dim=1)).all():
            break
    return [rows[rows[:, 4] > 0] for rows in kept.cpu().numpy()]


def _sort_candidates(outputs: Tensor, confidence: float | None) -> Tensor:
    """Return the inputs to NMS, of the shape (images, candidates, xyxy + confidence + class)."""
    predictions = outputs.mT
    if confidence is None:
        scores = predictions[..., 4:].flatten(1)
    else:
        scores, best_classes = predictions[..., 4:].max(dim=2)
    is_candidate = scores > (MIN_CONFIDENCE if confidence is None else confidence)
    candidate_count = int(is_candidate.sum(dim=1).max().where(outputs.isfinite().all(), -1))
    if candidate_count < 0:
        raise FloatingPointError(_NOT_FINITE_MESSAGE)
    # `topk` orders ties arbitrarily, so they are put in the order of the predictions, as on the host.
    scores = scores * is_candidate
    indices = scores.topk(min(candidate_count, _MAX_CANDIDATES), dim=1, sorted=False).indices.sort(dim=1).values
    confidences, order = scores.gather(1, indices).sort(dim=1, descending=True, stable=True)
    indices = indices.gather(1, order)
    if confidence is None:
        class_count = predictions.shape[2] - 4
        indices, classes = indices // class_count, indices % class_count
    else:
        classes = best_classes.gather(1, indices)
    centres, sizes = predictions[..., :4].take_along_dim(indices[..., None], dim=1).split(2, dim=2)
    return torch.cat([centres - sizes / 2, centres + sizes / 2, confidences[..., None], classes[..., None]], dim=2)


def _find_overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Return whether two rows have one class and an IoU above the threshold, of the shape (images, first, second)."""
    first_areas, second_areas = ((rows[..., 2:4] - rows[..., :2]).prod(dim=2) for rows in (first, second))
    first, second = first[:, :, None], second[:, None]
    sides = torch.minimum(first[..., 2:4], second[..., 2:4]) - torch.maximum(first[..., :2], second[..., :2])
    intersections = sides.clamp_(min=0).prod(dim=3)
    ious = intersections / (first_areas[:, :, None] + second_areas[:, None] - intersections)
    return (ious > _NMS_IOU) & (first[..., 5] == second[..., 5])


def _resolve_suppression(is_eligible: Tensor, suppresses: Tensor) -> Tensor:
    """Return the eligible rows that no kept row `suppresses`. Greedy NMS is the only fixed point of this iteration."""
    is_kept = is_eligible
    while True:
        for _ in range(_ITERATIONS_PER_CHECK):
            previous, is_kept = is_kept, is_eligible & ~(suppresses & is_kept[..., None]).any(dim=1)
        if torch.equal(previous, is_kept):
            return is_kept
