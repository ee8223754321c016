"""COCO JSON: one file for many images, and often one file per split."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ghostgraft.workers.data.core.dataset import SPLITS
from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import (
    Annotation,
    Box,
    DatasetSource,
    IgnoreReason,
    Label,
    bound_points,
    bound_rotated_box,
    order_corners,
    parse_class_name,
    parse_number,
    parse_size,
)
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.image_index import ImageIndex
from ghostgraft.workers.data.formats.json_stream import iterate_json_object
from ghostgraft.workers.data.formats.orientation import create_label_getter
from ghostgraft.workers.data.formats.path_names import infer_split, sort_unique_paths
from ghostgraft.workers.data.formats.split_detection import split_by_directory

_ITEM_NAMES = {"images": "image", "annotations": "annotation", "categories": "category"}
_BACKGROUND_NAMES = ("background", "_background_", "__background__")


class Category(NamedTuple):
    name: str
    supercategory: str


class CocoFile(NamedTuple):
    path: Path
    categories: dict[str, Category]  # by id
    used_category_ids: set[str]
    annotations: list[Annotation]  # one per image


def parse_coco_file(path: Path, text: str, diagnostics: Diagnostics) -> CocoFile | None:
    """Parse `text`, the content of the file at `path`. Return None for JSON of another kind."""
    if '"images"' not in text or ('"categories"' not in text and '"category_id"' not in text):
        return None
    images: dict[str, Annotation] = {}
    categories: dict[str, Category] = {}
    objects: list[tuple[SourceLocation, str, str, Box | None, IgnoreReason]] = []
    for key, location, entry in iterate_json_object(path, text):
        if key not in _ITEM_NAMES or not isinstance(entry, dict):
            continue
        location = location._replace(item=f"{_ITEM_NAMES[key]} {str(entry.get('id', 'with no id'))[:40]}")
        with diagnostics.collect_errors():
            if key == "annotations":
                ids = (_read_id(entry, "image_id", location), _read_id(entry, "category_id", location))
                if entry.get("iscrowd") in (1, "1"):
                    objects.append((location, *ids, read_crowd_box(entry, location, diagnostics), "crowd"))
                else:
                    objects.append((location, *ids, _read_box(entry, location, diagnostics), None))
                continue
            entry_id = _read_id(entry, "id", location)
            if entry_id in (images if key == "images" else categories):
                raise DatasetError(location, f"another {_ITEM_NAMES[key]} has this id.")
            if key == "images":
                size = parse_size(entry.get("width"), entry.get("height"), location)
                images[entry_id] = Annotation(location, _read_id(entry, "file_name", location), size, [])
            else:
                name = parse_class_name(entry.get("name"), location)
                categories[entry_id] = Category(name, str(entry.get("supercategory") or "none"))
    if not images and not objects:
        return None
    for location, image_id, category_id, box, ignore_reason in objects:
        if image_id not in images:
            diagnostics.add_error(location, f"image_id {image_id[:40]} is not among the file's images.")
        elif category_id not in categories:
            diagnostics.add_error(location, f"category_id {category_id[:40]} is not among the file's categories.")
        elif box:
            images[image_id].labels.append(Label(location, categories[category_id].name, box, ignore_reason))
    used_category_ids = {category_id for _, _, category_id, _, _ in objects}
    return CocoFile(path, categories, used_category_ids, list(images.values()))


def read_coco(coco_files: Sequence[CocoFile], files: Sequence[Path], context: ReadContext) -> DatasetSource:
    """Match the annotations of `coco_files` to the images among `files`."""
    diagnostics = context.diagnostics
    index = ImageIndex(context.select_images(files), context)
    files_by_split = _group_by_split(coco_files, context)
    matches = {split: _match_images(split_files, index, diagnostics) for split, split_files in files_by_split.items()}
    _remove_cross_split_matches(matches, context)
    annotations: dict[Path, Annotation] = {}
    for split_matches in reversed(matches.values()):  # for an image in two splits, the earlier split's labels win
        annotations |= split_matches
    if len(matches) == 1:
        splits = split_by_directory(sort_unique_paths(annotations), context)
    else:
        splits = {split: sort_unique_paths(split_matches) for split, split_matches in matches.items()}
    for image in index.images:
        if image not in annotations:
            diagnostics.add_warning("Images that no COCO file lists, left out", image)
    classes = _merge_classes([file for split_files in files_by_split.values() for file in split_files], diagnostics)
    return DatasetSource("COCO", classes, splits, create_label_getter(annotations, context))


@allow_override
def read_crowd_box(entry: dict[str, Any], location: SourceLocation, diagnostics: Diagnostics) -> Box | None:
    """Return the box of `entry`, an `iscrowd` annotation, or None if it has no `bbox`.

    Either case is recorded in `diagnostics`, at `location`.
    """
    if not entry.get("bbox"):  # its 'segmentation' is a run-length mask
        diagnostics.add_warning("Crowd regions with no 'bbox', skipped", location)
        return None
    diagnostics.count_event("Crowd boxes, ignored in training and scoring", location)
    return _read_box(entry, location, diagnostics)


def _read_id(entry: dict[str, Any], key: str, location: SourceLocation) -> str:
    """As text, since one id may be written as 7, "7" and 7.0."""
    value = entry.get(key)
    if not isinstance(value, str | int | float):
        raise DatasetError(location, f"has no '{key}'.")
    return str(value).removesuffix(".0")


def _read_box(entry: dict[str, Any], location: SourceLocation, diagnostics: Diagnostics) -> Box:
    bbox = entry.get("bbox")
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = (parse_number(value, location) for value in bbox)
        box = order_corners((x, y, x + width, y + height), location, diagnostics)
        attributes = entry.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else 0
        return bound_rotated_box(box, degrees, location, diagnostics)
    polygons = entry.get("segmentation")
    if not bbox and isinstance(polygons, list) and all(isinstance(polygon, list) for polygon in polygons):
        values = [parse_number(value, location) for polygon in polygons for value in polygon]
        if values and len(values) % 2 == 0:
            diagnostics.count_event("Polygons, read as their bounding boxes", location)
            return bound_points(values[::2], values[1::2])
    raise DatasetError(location, "needs a 'bbox' of [x, y, width, height], or polygons under 'segmentation'.")


def _group_by_split(coco_files: Sequence[CocoFile], context: ReadContext) -> dict[str, list[CocoFile]]:
    """The files to use, by the split in their name or directory, in the order of SPLITS."""
    # Keypoint files repeat the boxes of the instance files.
    instance_files = [file for file in coco_files if "keypoints" not in file.path.name] or coco_files
    groups = defaultdict(list)
    for file in instance_files:
        groups[infer_split(file.path.relative_to(context.root).with_suffix("").parts)].append(file)
    if "train" not in groups:
        groups["train"] = groups.pop("", [])
    files_by_split = {split: groups[split] for split in SPLITS if groups[split]}
    used_paths = {file.path for split_files in files_by_split.values() for file in split_files}
    for file in coco_files:
        if file.path not in used_paths:
            context.diagnostics.add_warning("COCO files of keypoints, or of no split, left out", file.path)
    return files_by_split


def _match_images(
    coco_files: Sequence[CocoFile], index: ImageIndex, diagnostics: Diagnostics
) -> dict[Path, Annotation]:
    matches: dict[Path, Annotation] = {}
    for annotation in (annotation for file in coco_files for annotation in file.annotations):
        with diagnostics.collect_errors():
            reference = PureWindowsPath(annotation.image_path)
            image = index.find_image([reference.name, reference.stem], annotation.location, annotation.image_path)
            if not image:
                _report_missing_image(annotation, diagnostics)
            elif image in matches:
                other = matches[image].location
                raise DatasetError(
                    annotation.location,
                    f"describes {annotation.image_path[:200]}, as does {other.item} of "
                    f"{diagnostics.format_path(other.file)}. Remove one, or give the path of one JSON file.",
                )
            else:
                matches[image] = annotation
                if image.suffix.lower() != reference.suffix.lower():
                    diagnostics.add_warning("Images found under another extension than the one listed", image)
    return matches


def _remove_cross_split_matches(matches: dict[str, dict[Path, Annotation]], context: ReadContext) -> None:
    """An image that is in another split's directory, and has other boxes there, only shares a missing image's name."""
    for split_matches in matches.values():
        for image, annotation in list(split_matches.items()):
            if any(image in others for others in matches.values() if others is not split_matches):
                image_split = infer_split(image.parts[len(context.root.parts) : -1])
                true_annotation = matches.get(image_split, {}).get(image, annotation)
                if _collect_label_values(true_annotation) != _collect_label_values(annotation):
                    _report_missing_image(split_matches.pop(image), context.diagnostics)


def _collect_label_values(annotation: Annotation) -> set[tuple[str, Box, IgnoreReason]]:
    return {(label.name, label.box, label.ignore_reason) for label in annotation.labels}


def _report_missing_image(annotation: Annotation, diagnostics: Diagnostics) -> None:
    if any(not label.ignore_reason for label in annotation.labels):
        cause = f"there is no image {annotation.image_path[:200]}, and it has boxes."
        diagnostics.add_error(annotation.location, cause)
    else:
        diagnostics.add_warning("Images with no boxes and no file, left out", annotation.location)


def _merge_classes(coco_files: Sequence[CocoFile], diagnostics: Diagnostics) -> tuple[str, ...]:
    """In the order of their ids, and merged by name, since two files can number them differently."""
    used_names = {
        category.name
        for file in coco_files
        for category_id, category in file.categories.items()
        if category_id in file.used_category_ids
    }
    names = []
    dummy_names = []
    for file in coco_files:
        supercategories = {category.supercategory for category in file.categories.values()}
        for category_id in sorted(file.categories, key=lambda text: (len(text), text)):
            name, supercategory = file.categories[category_id]
            is_root = category_id == "0" and (supercategory == "none" or name in supercategories)
            # Roboflow may give the root category and a real one the same name.
            has_boxes = category_id in file.used_category_ids or (name in used_names and name not in supercategories)
            if not has_boxes and (is_root or name.lower() in _BACKGROUND_NAMES):
                dummy_names.append(name)
            else:
                names.append(name)
    for name in dict.fromkeys(dummy_names):
        diagnostics.count_event("Dummy categories with no boxes, dropped", name)
    return tuple(dict.fromkeys(names))
