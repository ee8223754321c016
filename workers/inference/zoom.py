"""Showing images at another magnification on the same canvas, about its centre."""

from dataclasses import replace

import cv2
import numpy as np

from ghostgraft.workers.data.core.dataset import NO_IGNORED_BOXES, IgnoredBoxes
from ghostgraft.workers.data.pixel_store import PADDING, Images

_MIN_VISIBLE_SHARE = 0.5  # of its area, for a cut object to be scored


def zoom_pixels(pixels: np.ndarray, zoom: float) -> np.ndarray:
    """Scale a batch of uint8 NHWC `pixels` by `zoom`. Above 1 the border is cropped, and below 1 it is padded."""
    if zoom == 1:
        return pixels
    height, width = pixels.shape[1:3]
    # OpenCV's coordinates are those of pixel centres.
    matrix = np.array([[zoom, 0, (1 - zoom) * (width - 1) / 2], [0, zoom, (1 - zoom) * (height - 1) / 2]])
    zoomed = [cv2.warpAffine(image, matrix, (width, height), borderValue=(PADDING,) * 3) for image in pixels]
    return np.stack(zoomed).reshape(pixels.shape)


def zoom_labels(images: Images, zoom: float) -> Images:
    """Return `images` with the labels that match `zoom_pixels` at `zoom`. Its `pixels` are unchanged.

    A cut object is clipped to the canvas. With less than half of it in view, it becomes a crowd box, so that a model
    is charged neither for missing it nor for detecting it.
    """
    if zoom == 1:
        return images
    height, width = images.pixels.shape[1:3]
    limits = np.array([width, height, width, height], np.float32)
    boxes, classes, ignored = [], [], []
    all_ignored = images.ignored or [NO_IGNORED_BOXES] * len(images)
    for image_boxes, image_classes, image_ignored in zip(images.boxes, images.classes, all_ignored, strict=True):
        scaled, scaled_ignored = (
            (rows - limits / 2) * zoom + limits / 2 for rows in (image_boxes, image_ignored.boxes)
        )
        visible = scaled.clip(0, limits)
        is_scored = _compute_area(visible) >= _MIN_VISIBLE_SHARE * _compute_area(scaled)
        is_fragment = ~is_scored & (_compute_area(visible) > 0)
        boxes.append(visible[is_scored])
        classes.append(image_classes[is_scored])
        ignored.append(
            IgnoredBoxes(
                np.concatenate([scaled_ignored.clip(0, limits), visible[is_fragment]]),
                np.concatenate([image_ignored.classes, image_classes[is_fragment]]),
                np.concatenate([image_ignored.is_crowd, np.ones(is_fragment.sum(), bool)]),
            )
        )
    return replace(images, boxes=boxes, classes=classes, ignored=ignored if any(ignored) else ())


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
