"""Fitting classic YOLOv5's anchors to a data set: k-means on the box sizes, followed by random mutation."""

import warnings

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.tasks.anchor_loss import MAX_SIZE_RATIO, compute_size_ratios
from ghostgraft.workers.tasks.batches import BatchSampler

_MIN_RECALL = 0.98  # anchors with a higher recall are not refitted
_MAX_SAMPLED_BOXES = 4000
_MAX_SAMPLED_IMAGES = 1024
_GENERATION_COUNT = 1000
_MAX_MUTATION_STD = 0.1  # of a side's logarithm
_MIN_ANCHOR_SIDE = 2.0  # pixels


def sample_box_sizes(sampler: BatchSampler) -> Tensor:
    """Return the box widths and heights in augmented batches of `sampler`, in pixels, independent of seed and plan."""
    sizes: list[Tensor] = []
    while len(sizes) * sampler.batch_size < _MAX_SAMPLED_IMAGES and sum(map(len, sizes)) < _MAX_SAMPLED_BOXES:
        batch = sampler.draw_batch(seed=0, step=len(sizes), mosaic=False)
        height, width = batch.images.shape[2:]
        boxes = batch.boxes[batch.label_mask].cpu()
        sizes.append((boxes[:, 2:] - boxes[:, :2]) * torch.tensor([width, height]))
    return torch.cat(sizes)


def fit_anchors(anchors: Tensor, box_sizes: Tensor) -> Tensor:
    """Return anchors with a higher recall, the smallest on the finest level, or `anchors` if theirs is high enough.

    Args:
        anchors: Sizes in pixels, of the shape (levels, anchors, 2).
        box_sizes: Rows of width and height in pixels.
    """
    if not len(box_sizes):
        return anchors
    old_recall = _compute_recall(box_sizes, anchors)
    if old_recall > _MIN_RECALL:
        return anchors
    fitted = _search_anchors(box_sizes, anchors.numel() // 2)
    new_recall = _compute_recall(box_sizes, fitted)
    if new_recall <= old_recall:
        return anchors
    HEARTBEAT.log_lines.append(f"refitted the anchors: their recall rose from {old_recall:.1%} to {new_recall:.1%}")
    return fitted[fitted.prod(dim=1).argsort()].view_as(anchors)


def _search_anchors(box_sizes: Tensor, anchor_count: int) -> Tensor:
    random = np.random.default_rng(0)
    log_sizes = box_sizes.log().numpy()
    with warnings.catch_warnings(action="ignore"):  # with few distinct sizes, some clusters are empty and do not move
        centroids, _ = kmeans2(log_sizes, random.choice(log_sizes, anchor_count), iter=30, minit="matrix")
    best_anchors = torch.from_numpy(centroids).exp()
    best_fitness = _compute_fitness(box_sizes, best_anchors)
    for _ in range(_GENERATION_COUNT):
        factors = np.exp(random.normal(0, _MAX_MUTATION_STD * random.random(), best_anchors.shape))
        mutated = (best_anchors * torch.from_numpy(factors).float()).clamp(min=_MIN_ANCHOR_SIDE)
        fitness = _compute_fitness(box_sizes, mutated)
        if fitness > best_fitness:
            best_anchors = mutated
            best_fitness = fitness
    return best_anchors


def _compute_similarities(box_sizes: Tensor, anchors: Tensor) -> Tensor:
    """Return a value for each box, from 1 if an anchor has its size to 0 if none is within `MAX_SIZE_RATIO`."""
    min_ratios = compute_size_ratios(box_sizes, anchors.view(-1, 2)).amin(dim=1)
    return (min_ratios < MAX_SIZE_RATIO) / min_ratios


def _compute_recall(box_sizes: Tensor, anchors: Tensor) -> float:
    return (_compute_similarities(box_sizes, anchors) > 0).float().mean().item()


def _compute_fitness(box_sizes: Tensor, anchors: Tensor) -> float:
    return _compute_similarities(box_sizes, anchors).mean().item()
