"""COCO's greedy matching of detections to labelled boxes, vectorized over all images of a split."""

from typing import NamedTuple

import numpy as np

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)

_MAX_CHUNK_PAIRS = 1 << 15  # small enough for the CPU's cache


class Pairs(NamedTuple):
    """The indices of detections and of labelled boxes that overlap, and their IoUs."""

    detections: np.ndarray
    labels: np.ndarray
    ious: np.ndarray


def find_overlapping_pairs(
    boxes: np.ndarray,
    groups: np.ndarray,
    label_boxes: np.ndarray,
    label_groups: np.ndarray,
    is_crowd: np.ndarray | None = None,
) -> Pairs:
    """Return the pairs of one group whose IoU reaches the lowest threshold.

    Args:
        boxes: The xyxy box of each detection.
        groups: An integer for each detection, which identifies its image and class.
        label_boxes: The labelled xyxy boxes.
        label_groups: Their groups.
        is_crowd: The labelled boxes whose overlap is divided by the detection's area, and not by the union.
    """
    label_order = np.argsort(label_groups, kind="stable")
    starts, stops = (label_groups[label_order].searchsorted(groups, side) for side in ("left", "right"))
    pair_counts = stops - starts
    chunk_starts = np.flatnonzero(np.diff(pair_counts.cumsum() // _MAX_CHUNK_PAIRS)) + 1
    columns, label_columns = (np.ascontiguousarray(rows.reshape(-1, 4).T, float) for rows in (boxes, label_boxes))
    areas, label_areas = ((corners[2:] - corners[:2]).prod(axis=0) for corners in (columns, label_columns))
    chunks = []
    for chunk in np.split(np.arange(len(boxes)), chunk_starts):
        counts = pair_counts[chunk]
        detections = chunk.repeat(counts)
        labels = label_order[np.arange(len(detections)) + (stops[chunk] - counts.cumsum()).repeat(counts)]
        first, second = columns.take(detections, axis=1), label_columns.take(labels, axis=1)
        width, height = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(min=0)
        intersections = width * height
        divisors = areas[detections] + label_areas[labels] - intersections
        if is_crowd is not None:
            divisors = np.where(is_crowd[labels], areas[detections], divisors)
        ious = intersections / np.where(divisors > 0, divisors, 1)
        overlaps = ious >= IOU_THRESHOLDS[0]
        chunks.append((detections[overlaps], labels[overlaps], ious[overlaps]))
    return Pairs(*map(np.concatenate, zip(*chunks, strict=True)))


def assign_objects(pairs: Pairs, detection_count: int, object_count: int) -> np.ndarray:
    """Return whether each detection gets an object, of the shape (`detection_count`, IoU thresholds).

    In the order of their indices, detections take the unmatched object with the highest IoU among their `pairs`.
    Deferred acceptance gives the same result in a few rounds: all detections propose at once, each of the
    `object_count` objects keeps its earliest proposer, and later detections lose their pairs with that object.
    """
    order = np.lexsort([-pairs.ious, pairs.detections])
    hits = np.zeros((detection_count, len(IOU_THRESHOLDS)), bool)
    for threshold_index, threshold in enumerate(IOU_THRESHOLDS):
        order = order[pairs.ious[order] >= threshold]
        detections, objects = pairs.detections[order], pairs.labels[order]
        owners = np.full(object_count, detection_count)
        while True:
            is_proposal = np.diff(detections, prepend=-1) > 0  # the best remaining pair of each detection
            np.minimum.at(owners, objects[is_proposal], detections[is_proposal])
            is_available = owners[objects] >= detections
            if is_available[is_proposal].all():
                break
            detections, objects = detections[is_available], objects[is_available]
        hits[detections, threshold_index] = True
    return hits
