"""CVAT for images 1.1: one XML file for many images."""

import math
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from xml.etree.ElementTree import Element

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.formats.annotations import (
    Annotation,
    Box,
    DatasetSource,
    Label,
    bound_ellipse,
    bound_points,
    bound_rotated_box,
    order_corners,
    parse_class_name,
    parse_number,
    parse_size,
)
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.exports import ExportEntry, match_entries
from ghostgraft.workers.data.formats.orientation import create_label_getter
from ghostgraft.workers.data.formats.xml_tree import ElementLocations, read_xml


class CvatFile(NamedTuple):
    classes: list[str]  # as declared under <meta>
    entries: list[ExportEntry]


def read_cvat_file(path: Path, context: ReadContext) -> CvatFile | None:
    """Read the CVAT export at `path`, or return None for XML of another kind. `context` collects per-image errors."""
    root, locations = read_xml(path, context)
    if root.tag != "annotations":
        return None
    track = root.find("track")
    if track is not None:
        raise DatasetError(
            locations[track], "<track> belongs to 'CVAT for video'. Export the task as 'CVAT for images 1.1'."
        )
    entries = []
    for image in root.findall("image"):
        with context.diagnostics.collect_errors():
            entries.append(_read_image(image, locations, context.diagnostics))
    classes = [
        parse_class_name(label.findtext("name"), locations[label])
        for label in root.findall("meta//labels/label")
        if label.findtext("type") not in ("tag", "points", "skeleton", "cuboid")
    ]
    return CvatFile(classes, entries) if root.find("image") is not None else None


def read_cvat(cvat_files: Sequence[CvatFile], files: Sequence[Path], context: ReadContext) -> DatasetSource:
    """Match the entries of `cvat_files` to the images among `files`."""
    annotations, splits = match_entries([entry for file in cvat_files for entry in file.entries], files, context)
    declared_names = [name for file in cvat_files for name in file.classes]
    used_names = sorted({label.name for annotation in annotations.values() for label in annotation.labels})
    classes = tuple(dict.fromkeys(declared_names + used_names))
    return DatasetSource("CVAT", classes, splits, create_label_getter(annotations, context))


def _read_image(image: Element, locations: ElementLocations, diagnostics: Diagnostics) -> ExportEntry:
    name = image.get("name")
    if not name:
        raise DatasetError(locations[image], "<image> has no 'name'.")
    labels = []
    for shape in image:
        location = locations[shape]
        with diagnostics.collect_errors():
            if shape.tag != "tag" and (box := _read_box(shape, location, diagnostics)):
                labels.append(Label(location, parse_class_name(shape.get("label"), location), box))
    size = parse_size(image.get("width"), image.get("height"), locations[image])
    subset = image.get("subset", "")
    path = PureWindowsPath(subset, name)  # a project's export has a directory for each subset
    return ExportEntry(Annotation(locations[image], path.as_posix(), size, labels), [path.name, path.stem], subset)


def _read_box(shape: Element, location: SourceLocation, diagnostics: Diagnostics) -> Box | None:
    def parse_attributes(*names: str) -> list[float]:
        if missing_names := [name for name in names if name not in shape.attrib]:
            raise DatasetError(location, f"<{shape.tag}> has no '{missing_names[0]}'.")
        return [parse_number(shape.attrib[name], location) for name in names]

    match shape.tag:
        case "box":
            box = order_corners(parse_attributes("xtl", "ytl", "xbr", "ybr"), location, diagnostics)
            return bound_rotated_box(box, shape.get("rotation"), location, diagnostics)
        case "polygon" | "polyline":
            points = [point.partition(",") for point in shape.get("points", "").split(";")]
            xs = [parse_number(x, location) for x, _, _ in points]
            ys = [parse_number(y, location) for _, _, y in points]
            box = bound_points(xs, ys)
        case "ellipse":
            x, y, radius_x, radius_y = parse_attributes("cx", "cy", "rx", "ry")
            angle = math.radians(parse_number(shape.get("rotation", 0), location))
            box = bound_ellipse(x, y, radius_x, radius_y, angle)
        case "mask":
            left, top, width, height = parse_attributes("left", "top", "width", "height")
            box = (left, top, left + width, top + height)
        case _:
            diagnostics.add_warning("Points, skeletons and cuboids, which have no box, skipped", location)
            return None
    diagnostics.count_event("Polygons, ellipses, lines and masks, read as their bounding boxes", location)
    return box
