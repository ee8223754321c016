"""The types that every format is read into, and the rules for boxes and class names that all formats share."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ghostgraft.workers.data.core.dataset import NO_IGNORED_BOXES, IgnoredBoxes
from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.formats.path_names import ImagesBySplit
from ghostgraft.workers.jobs import Preprocess

EDGE_TOLERANCE = 1e-3  # a box that exceeds its image by at most this fraction is clipped with no warning

Box = tuple[float, ...]  # x1, y1, x2, y2
IgnoreReason = Literal["difficult", "crowd"] | None


class Label(NamedTuple):
    location: SourceLocation
    name: str  # of the class
    box: Box
    ignore_reason: IgnoreReason = None


class Annotation(NamedTuple):
    """One image's labels, in pixels."""

    location: SourceLocation
    image_path: str  # as the file gives it
    size: tuple[float, float] | None  # None where the file gives none, or 0
    labels: list[Label]


class DatasetSource(NamedTuple):
    """A data set with the splits that its author gave it, before its images are read."""

    format: str
    classes: tuple[str, ...]
    splits: ImagesBySplit
    get_labels: Callable[[Path], list[Label] | None]  # of an image, as fractions of it; None without a label file
    preprocess: Preprocess = "none"


def parse_number(value: object, location: SourceLocation) -> float:
    """Convert `value` to a finite float, or raise DatasetError at `location`."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except (OverflowError, TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise DatasetError(location, f"{str(value)[:40]!r} is not a finite number.")
    return number


def parse_class_name(value: object, location: SourceLocation, *, compose: bool = True) -> str:
    """Return a class name without surrounding whitespace.

    Args:
        value: A string or an integer. Any other type, or a blank string, raises DatasetError.
        location: The source of `value`, for that error.
        compose: Whether to normalize to NFC, so that two encodings of an accent do not make two classes.
    """
    name = str(value).strip() if isinstance(value, str | int) else ""
    if not name:
        raise DatasetError(location, "the class has no name.")
    if compose:
        name = unicodedata.normalize("NFC", name)
    return name.encode(errors="backslashreplace").decode()  # JSON can contain an unpaired surrogate


def validate_class_list(names: list[str], location: SourceLocation) -> tuple[str, ...]:
    """Check the class `names`, ordered by id. Raise DatasetError at `location` for an empty or duplicate name.

    They are not normalized, so they match those of a model trained on the data set.
    """
    if not names:
        raise DatasetError(location, "names no classes.")
    if "" in names:
        raise DatasetError(location, f"class {names.index('')} has no name.")
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise DatasetError(location, f"more than one class is named {duplicates[0]!r}.")
    return tuple(parse_class_name(name, location, compose=False) for name in names)


def order_by_class_id[Value](values: Mapping[str, Value], key: str, location: SourceLocation) -> list[Value]:
    """Convert the mapping `values`, which a file has under `key`, to a list.

    Raise DatasetError at `location` unless its ids are 0, 1, 2 and so on.
    """
    class_ids = [str(index) for index in range(len(values))]
    if set(class_ids) != set(values):
        raise DatasetError(
            location, f"the ids in '{key}' must be 0 to {len(class_ids) - 1}, but are {', '.join(values)[:200]}."
        )
    return [values[class_id] for class_id in class_ids]


def parse_size(width: object, height: object, location: SourceLocation) -> tuple[float, float] | None:
    """Parse an image's `width` and `height` in pixels. Return None if either is missing or not positive.

    A value that is not a finite number raises DatasetError at `location`.
    """
    size = (parse_number(width or 0, location), parse_number(height or 0, location))
    return size if min(size) > 0 else None


def bound_points(xs: Sequence[float], ys: Sequence[float]) -> Box:
    """Return the xyxy bounding box of the points with the coordinates `xs` and `ys`."""
    return min(xs), min(ys), max(xs), max(ys)


def bound_ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float) -> Box:
    """Return the bounding box of an ellipse that is rotated by `angle` radians around its centre (`x`, `y`).

    `radius_x` and `radius_y` are its semi-axes before the rotation.
    """
    cos = math.cos(angle)
    sin = math.sin(angle)
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def bound_rotated_box(box: Box, degrees: object, location: SourceLocation, diagnostics: Diagnostics) -> Box:
    """Return the bounding box of a box that is rotated around its centre.

    Args:
        box: The unrotated box, as CVAT stores it.
        degrees: The unparsed angle. None or "" means 0.
        location: The source of the box, for errors and notes.
        diagnostics: Counts the boxes whose angle is not 0.
    """
    angle = math.radians(parse_number(degrees or 0, location))
    if not angle:
        return box
    diagnostics.count_event("Rotated boxes, read as their bounding boxes", location)
    x1, y1, x2, y2 = box
    cos = abs(math.cos(angle))
    sin = abs(math.sin(angle))
    width = (x2 - x1) * cos + (y2 - y1) * sin
    height = (x2 - x1) * sin + (y2 - y1) * cos
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2


def order_corners(corners: Sequence[float], location: SourceLocation, diagnostics: Diagnostics) -> Box:
    """Return the xyxy `corners` with x1 <= x2 and y1 <= y2. If swapped, warn in `diagnostics` at `location`."""
    if corners[2] < corners[0] or corners[3] < corners[1]:
        diagnostics.add_warning("Boxes with swapped corners, put in order", location)
    return bound_points(corners[::2], corners[1::2])


def build_box_arrays(
    labels: list[Label], class_ids: dict[str, int], diagnostics: Diagnostics
) -> tuple[np.ndarray, np.ndarray]:
    """Return a sample's `boxes` and `classes`: clipped to the image, and without empty and duplicate boxes.

    Args:
        labels: One image's labels, with xyxy boxes in fractions of the image size.
        class_ids: The id of each class, by name.
        diagnostics: Receives a warning for each box that is skipped.
    """
    rows = list(_clean_labels(labels, diagnostics))
    boxes = np.array([box for _, box in rows] or np.empty((0, 4)), np.float32)
    return boxes, np.array([class_ids[name] for name, _ in rows], np.int64)


def collect_ignored_boxes(labels: list[Label], class_ids: dict[str, int], diagnostics: Diagnostics) -> IgnoredBoxes:
    """Return those of `labels` that have an `ignore_reason`, cleaned as by `build_box_arrays`.

    `class_ids` and `diagnostics` are passed to that function.
    """
    if not any(label.ignore_reason for label in labels):
        return NO_IGNORED_BOXES
    difficult_labels = [label for label in labels if label.ignore_reason == "difficult"]
    crowd_labels = [label for label in labels if label.ignore_reason == "crowd"]
    difficult_boxes, difficult_classes = build_box_arrays(difficult_labels, class_ids, diagnostics)
    crowd_boxes, crowd_classes = build_box_arrays(crowd_labels, class_ids, diagnostics)
    return IgnoredBoxes(
        boxes=np.vstack([difficult_boxes, crowd_boxes]),
        classes=np.concatenate([difficult_classes, crowd_classes]),
        is_crowd=np.repeat([False, True], [len(difficult_boxes), len(crowd_boxes)]),
    )


def _clean_labels(labels: list[Label], diagnostics: Diagnostics) -> Iterator[tuple[str, list[float]]]:
    seen_rows = set()
    clipped_boxes = np.array([label.box for label in labels], float).clip(0, 1).astype(np.float32).tolist()
    for (location, name, box, _), clipped in zip(labels, clipped_boxes, strict=True):
        if clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            diagnostics.add_warning("Boxes with no area inside their image, skipped", location)
        elif (name, *clipped) in seen_rows:
            diagnostics.add_warning("Boxes that repeat another, skipped", location)
        else:
            seen_rows.add((name, *clipped))
            if min(box) < -EDGE_TOLERANCE or max(box) > 1 + EDGE_TOLERANCE:
                diagnostics.add_warning("Boxes over the edge of their image, clipped", location)
            yield name, clipped
