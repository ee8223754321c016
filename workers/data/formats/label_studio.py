"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with coordinates in percent of the upright image."""

import math
import re
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import unquote

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.formats.annotations import (
    Annotation,
    Box,
    DatasetSource,
    Label,
    bound_ellipse,
    bound_points,
    parse_class_name,
    parse_number,
    parse_size,
)
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.exports import ExportEntry, match_entries
from ghostgraft.workers.data.formats.json_stream import MAX_JSON_BYTES, iterate_json_list
from ghostgraft.workers.data.formats.path_names import IMAGE_SUFFIXES

_LABEL_KEYS = ("rectanglelabels", "polygonlabels", "ellipselabels", "keypointlabels", "brushlabels", "labels")
_REGION_MARKER = re.compile(r'"(original_width|(rectangle|polygon|ellipse)labels)"')
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def read_label_studio_file(path: Path, context: ReadContext) -> list[ExportEntry] | None:
    """Read the export at `path`, or return None for JSON of another kind. `context` collects per-task errors."""
    text = context.filesystem.read_text(path, MAX_JSON_BYTES)
    if not re.match(r"\s*\[", text) or not _REGION_MARKER.search(text):
        return None
    entries = []
    for location, task in iterate_json_list(path, text):
        with context.diagnostics.collect_errors():
            if not isinstance(task, dict):
                raise DatasetError(location, "a task must be a JSON object.")
            task_location = location._replace(item=f"task {str(task.get('id', 'with no id'))[:40]}")
            if entry := _read_task(task, task_location, context.diagnostics):
                entries.append(entry)
    return entries


def read_label_studio(entries: Sequence[ExportEntry], files: Sequence[Path], context: ReadContext) -> DatasetSource:
    """Match `entries` to the images among `files`."""
    annotations, splits = match_entries(entries, files, context)
    labels = {image: annotation.labels for image, annotation in annotations.items()}
    classes = {label.name for image_labels in labels.values() for label in image_labels}
    return DatasetSource("Label Studio", tuple(sorted(classes)), splits, labels.get)


def _read_task(task: dict[str, Any], location: SourceLocation, diagnostics: Diagnostics) -> ExportEntry | None:
    if isinstance(task.get("data"), dict):
        data = task["data"]
        regions = _select_regions(task, location, diagnostics)
    else:  # JSON-MIN has the data's fields and each tool's regions at the top level
        data = task
        regions = [region for value in task.values() for region in _filter_objects(value)]
        if not regions and not task.get("annotation_id"):
            regions = None
    if regions is None:
        diagnostics.add_warning("Tasks that were skipped or never annotated, left out", location)
        return None
    labels: list[Label] = []
    for region in regions:
        with diagnostics.collect_errors():
            labels += _read_region(region, location, diagnostics)
    path = _find_image_path(data, location)
    file_names = [path.name, _UPLOAD_PREFIX.sub("", path.name)]
    return ExportEntry(Annotation(location, path.as_posix(), None, labels), file_names)


def _select_regions(
    task: dict[str, Any], location: SourceLocation, diagnostics: Diagnostics
) -> list[dict[str, Any]] | None:
    """The regions of the task's ground truth annotation, or else of its latest. None if it has no annotation."""
    annotations = [item for item in _filter_objects(task.get("annotations")) if not item.get("was_cancelled")]
    if not annotations:
        return None
    if len(annotations) > 1:
        event = "Tasks with several annotations, read from the ground truth or else the latest"
        diagnostics.add_warning(event, location)
    latest = max(reversed(annotations), key=lambda item: (bool(item.get("ground_truth")), str(item.get("updated_at"))))
    results = _filter_objects(latest.get("result"))
    return [result | result["value"] for result in results if isinstance(result.get("value"), dict)]


def _filter_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _find_image_path(data: dict[str, Any], location: SourceLocation) -> PureWindowsPath:
    """From an upload's path, a local storage URL (`?d=PATH`) or a bucket's URL, under any key."""
    for value in (data.get("image"), *data.values()):
        if isinstance(value, str):
            path = unquote(value.rpartition("?d=")[2].partition("?")[0])
            if path.lower().endswith(IMAGE_SUFFIXES):
                return PureWindowsPath(path)
    raise DatasetError(location, "the task's 'data' names no image file.")


def _read_region(region: dict[str, Any], location: SourceLocation, diagnostics: Diagnostics) -> list[Label]:
    """One label for each of the region's classes. Choices, relations and text have none."""
    names = next((region[key] for key in _LABEL_KEYS if key in region), None)
    if names is None:
        return []
    if not isinstance(names, list) or not names:
        diagnostics.add_warning("Regions with no class, skipped", location)
        return []
    if "keypointlabels" in region or not region.keys() & {"points", "radiusX", "height", "rectanglelabels"}:
        diagnostics.add_warning("Keypoints and brush masks, which have no box, skipped", location)
        return []
    box = _read_box(region, location, diagnostics)
    return [Label(location, parse_class_name(name, location), box) for name in names]


def _read_box(region: dict[str, Any], location: SourceLocation, diagnostics: Diagnostics) -> Box:
    """In fractions of the image. A rotation is clockwise in pixel space, around `x` and `y`."""

    def parse_percent(value: object) -> float:
        number = parse_number(value, location)
        if not -50 <= number <= 150:
            raise DatasetError(location, f"{number:g} is outside 0 to 100. Label Studio's coordinates are percentages.")
        return number / 100

    def parse_fields(*keys: str) -> list[float]:
        if missing_keys := [key for key in keys if key not in region]:
            raise DatasetError(location, f"a region has no '{missing_keys[0]}'.")
        return [parse_percent(region[key]) for key in keys]

    if "points" in region:
        points = region["points"]
        if not (points and isinstance(points, list) and all(isinstance(xy, list) and len(xy) == 2 for xy in points)):
            raise DatasetError(location, "a polygon needs 'points', a list of [x, y].")
        diagnostics.count_event("Polygons and ellipses, read as their bounding boxes", location)
        return bound_points([parse_percent(x) for x, _ in points], [parse_percent(y) for _, y in points])
    angle = math.radians(parse_number(region.get("rotation") or 0, location))
    aspect_ratio = _read_aspect_ratio(region, location) if angle else 1.0
    if "radiusX" in region:
        diagnostics.count_event("Polygons and ellipses, read as their bounding boxes", location)
        x, y, radius_x, radius_y = parse_fields("x", "y", "radiusX", "radiusY")
        left, top, right, bottom = bound_ellipse(0, y, radius_x * aspect_ratio, radius_y, angle)
        return x + left / aspect_ratio, top, x + right / aspect_ratio, bottom
    if angle:
        diagnostics.count_event("Rotated boxes, read as their bounding boxes", location)
    x, y, width, height = parse_fields("x", "y", "width", "height")
    cos = math.cos(angle)
    sin = math.sin(angle)
    offsets = [(dx, dy) for dx in (0, width) for dy in (0, height)]
    return bound_points(
        [x + dx * cos - dy * sin / aspect_ratio for dx, dy in offsets],
        [y + dx * sin * aspect_ratio + dy * cos for dx, dy in offsets],
    )


def _read_aspect_ratio(region: dict[str, Any], location: SourceLocation) -> float:
    size = parse_size(region.get("original_width"), region.get("original_height"), location)
    if not size:
        raise DatasetError(location, "a rotated region needs 'original_width' and 'original_height'.")
    return size[0] / size[1]
