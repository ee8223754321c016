"""LabelMe annotation files."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ghostgraft.workers.cache.file_cache import store_bytes
from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import (
    Annotation,
    Box,
    Label,
    bound_points,
    parse_class_name,
    parse_number,
    parse_size,
)
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.json_stream import iterate_json_object

_NON_CLASS_LABELS = ("__ignore__", "_background_")


def parse_labelme_file(path: Path, text: str, diagnostics: Diagnostics) -> Annotation | None:
    """Parse `text`, the content of the file at `path`. Return None for JSON of another kind."""
    fields = {}
    shapes: list[tuple[object, Label]] = []
    for key, location, value in iterate_json_object(path, text):
        fields[key] = value
        if key == "shapes":
            with diagnostics.collect_errors():
                if label := _read_shape(value, location, diagnostics):
                    shapes.append((value.get("group_id"), label))
    if not fields.keys() & {"shapes", "imagePath"}:
        return None
    location = SourceLocation(path)
    size = parse_size(fields.get("imageWidth"), fields.get("imageHeight"), location)
    return Annotation(location, str(fields.get("imagePath") or ""), size, merge_groups(shapes, diagnostics))


@allow_override
def merge_groups(shapes: Sequence[tuple[object, Label]], diagnostics: Diagnostics) -> list[Label]:
    """`shapes` pairs each `group_id` with its label. Shapes with the same class and `group_id` are one object."""
    objects: dict[object, Label] = {}
    for index, (group_id, label) in enumerate(shapes):
        key = index if group_id in (None, "") else (label.name, str(group_id))
        first_label = objects.setdefault(key, label)
        if first_label is not label:
            diagnostics.count_event("Shapes merged into another with the same label and group_id", label.location)
            corners = (*first_label.box, *label.box)
            objects[key] = first_label._replace(box=bound_points(corners[::2], corners[1::2]))
    return list(objects.values())


def extract_embedded_image(annotation: Annotation, context: ReadContext) -> Path | None:
    """Cache the annotation file's `imageData`, and return that file's path as the image's; or None if it has none.

    LabelMe embeds a copy of the image, so people often share only the annotation files.
    """
    path = annotation.location.file
    for key, location, value in iterate_json_object(path, context.filesystem.read_text(path)):
        if key == "imageData" and value:
            try:
                data = base64.b64decode(value)
            except (TypeError, ValueError) as error:
                raise DatasetError(location, "no image of this name, and 'imageData' is not base64.") from error
            context.diagnostics.add_warning("Annotations with no image file, read with their embedded image", path)
            context.embedded_images[path] = store_bytes(data, ".image")
            return path
    return None


def _read_shape(shape: Any, location: SourceLocation, diagnostics: Diagnostics) -> Label | None:
    points = shape.get("points") if isinstance(shape, dict) else None
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise DatasetError(location, "a shape needs 'points', a list of [x, y].")
    name = parse_class_name(shape.get("label"), location)
    shape_type = shape.get("shape_type") or "polygon"
    if name in _NON_CLASS_LABELS:
        diagnostics.add_warning("Shapes labelled __ignore__ or _background_, skipped", location)
        return None
    if shape_type in ("point", "points") or len(points) < 2:
        diagnostics.add_warning("Points, which have no box, skipped", location)
        return None
    if shape_type != "rectangle":
        diagnostics.count_event("Polygons, circles and lines, read as their bounding boxes", location)
    xs = [parse_number(x, location) for x, _ in points]
    ys = [parse_number(y, location) for _, y in points]
    return Label(location, name, _bound_circle(xs, ys) if shape_type == "circle" else bound_points(xs, ys))


def _bound_circle(xs: list[float], ys: list[float]) -> Box:
    """The first point is the centre, and the second is on the circle."""
    radius = math.hypot(xs[1] - xs[0], ys[1] - ys[0])
    return xs[0] - radius, ys[0] - radius, xs[0] + radius, ys[0] + radius
