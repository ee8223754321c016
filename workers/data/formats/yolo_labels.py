"""Parsing YOLO label files."""

import re
from collections.abc import Sequence
from pathlib import Path

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.formats.annotations import Label, bound_points, parse_number
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.path_names import normalize_name

MAX_OVERHANG = 0.5  # a value further outside 0 to 1 than this is not a fraction of the image
ROW_PATTERN = re.compile(rb"^[^\w\n]*\d[\d.]*([ \t]+[-+\d.eE]+){4,}[ \t\r]*$", re.MULTILINE)


def is_label_file(path: Path, context: ReadContext) -> bool:
    """Whether the text file at `path` has label rows, unlike a README or an image list."""
    is_readme = normalize_name(path.name).startswith("readme")
    return not is_readme and bool(ROW_PATTERN.search(context.filesystem.read_bytes(path)))


def read_label_file(path: Path, classes: Sequence[str], context: ReadContext) -> list[Label]:
    """Return the labels of the valid rows of `path`, and record an error in `context` for each of the others.

    A row's class id is an index into `classes`.
    """
    labels = []
    for location, line in context.filesystem.read_lines(path):
        try:  # `collect_errors` would cost a generator per row
            labels.append(parse_row(line, location, classes, context.diagnostics))
        except DatasetError as error:
            context.diagnostics.add_error(error.location, error.cause)
    return labels


def parse_row(line: str, location: SourceLocation, classes: Sequence[str], diagnostics: Diagnostics) -> Label:
    """Parse one row of a YOLO label file, or raise DatasetError.

    Args:
        line: `class x y width height`, or a class and a polygon, in fractions of the image size.
        location: The source of `line`, for the label and for errors.
        classes: The class names, by id.
        diagnostics: Counts the polygons, which are read as their bounding boxes.
    """
    fields = line.split()
    if len(fields) != 5 and (len(fields) < 7 or len(fields) % 2 == 0):
        raise DatasetError(
            location,
            "expected 'class x y width height', or a class and three or more polygon points, with spaces between. "
            f"Found {line[:60]!r}.",
        )
    class_id, *values = [parse_number(field, location) for field in fields]
    if not (class_id.is_integer() and 0 <= class_id < len(classes)):
        raise DatasetError(
            location, f"class id {fields[0][:40]} is not one of the named classes, 0 to {len(classes) - 1}."
        )
    if min(values) < -MAX_OVERHANG or max(values) > 1 + MAX_OVERHANG:
        outlier = next(value for value in values if not -MAX_OVERHANG <= value <= 1 + MAX_OVERHANG)
        raise DatasetError(
            location, f"{outlier:g} is outside 0 to 1. YOLO coordinates are fractions of the image, not pixels."
        )
    if len(values) > 4:
        diagnostics.count_event("Polygons, read as their bounding boxes", location)
        return Label(location, classes[int(class_id)], bound_points(values[::2], values[1::2]))
    x, y, width, height = values
    if width < 0 or height < 0:
        raise DatasetError(location, "the box has a negative width or height.")
    return Label(location, classes[int(class_id)], (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
