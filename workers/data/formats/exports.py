"""Assigning the entries of a CVAT or Label Studio export to image files and splits."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ghostgraft.workers.data.core.diagnostics import DatasetError
from ghostgraft.workers.data.formats.annotations import Annotation
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.image_index import ImageIndex
from ghostgraft.workers.data.formats.path_names import ImagesBySplit, infer_split, sort_unique_paths
from ghostgraft.workers.data.formats.split_detection import detect_splits


class ExportEntry(NamedTuple):
    annotation: Annotation
    file_names: Sequence[str]  # that its image may have, the likeliest first
    subset: str = ""


def match_entries(
    entries: Sequence[ExportEntry], files: Sequence[Path], context: ReadContext
) -> tuple[dict[Path, Annotation], ImagesBySplit]:
    """Match `entries` to the images among `files`. Return each image's annotation, and the splits.

    The splits come from the subsets or the export files' names, or else from list files or directories.
    """
    diagnostics = context.diagnostics
    index = ImageIndex(context.select_images(files), context)
    for image in index.images:
        index.add_name(image.name.replace(" ", "_"), image)  # as Label Studio renames an upload
    annotations: dict[Path, Annotation] = {}
    splits: ImagesBySplit = {}
    for annotation, file_names, subset in entries:
        location = annotation.location
        with diagnostics.collect_errors():
            image_file = index.find_image(file_names, location, annotation.image_path)
            if not image_file:
                raise DatasetError(
                    location, f"there is no image {annotation.image_path[:200]}. Put the images beside this file."
                )
            if image_file in annotations:
                other = annotations[image_file].location
                raise DatasetError(
                    location,
                    f"describes {diagnostics.format_path(image_file)}, as does line {other.line} of "
                    f"{diagnostics.format_path(other.file)}. Remove one, or give the path of one file.",
                )
            annotations[image_file] = annotation
            split = infer_split([diagnostics.format_path(location.file), subset]) or "train"
            splits.setdefault(split, []).append(image_file)
    for image in index.images:
        if image not in annotations:
            diagnostics.add_warning("Images with no annotation in the export, left out", image)
    if len(splits) > 1:
        return annotations, {split: sort_unique_paths(images) for split, images in splits.items()}
    return annotations, detect_splits(files, ImageIndex(sort_unique_paths(annotations), context), context)
