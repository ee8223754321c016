"""Data sets with one annotation file per image, such as Pascal VOC and LabelMe."""

from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath

from ghostgraft.workers.data.core.diagnostics import DatasetError
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import Annotation, DatasetSource
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.image_index import ImageIndex
from ghostgraft.workers.data.formats.orientation import create_label_getter
from ghostgraft.workers.data.formats.path_names import is_in_other_split, sort_unique_paths
from ghostgraft.workers.data.formats.split_detection import detect_splits, group_by_directory


def read_sidecars(
    format_name: str,
    annotations: Sequence[Annotation],
    files: Sequence[Path],
    context: ReadContext,
    extract_image: Callable[[Annotation, ReadContext], Path | None] | None = None,
) -> DatasetSource:
    """Match annotation files to their images.

    Args:
        format_name: The format's name in reports.
        annotations: The parsed annotation files.
        files: All files of the data set.
        context: The state of this read.
        extract_image: Provides the image of an annotation that has no image file, if the format embeds one.
    """
    diagnostics = context.diagnostics
    index = ImageIndex(context.select_images(files), context)
    matches: dict[Path, Annotation] = {}
    for annotation in annotations:
        location = annotation.location
        with diagnostics.collect_errors():
            image = _find_annotated_image(annotation, index)
            if not image and extract_image:
                image = extract_image(annotation, context)
            if not image:
                raise DatasetError(
                    location, "no image of this name in its split. Add the image, or remove the annotation."
                )
            if image in matches:
                other_name = diagnostics.format_path(matches[image].location.file)
                raise DatasetError(
                    location, f"describes {diagnostics.format_path(image)}, as does {other_name}. Remove one."
                )
            matches[image] = annotation

    images = _exclude_unlabelled_directories(sort_unique_paths([*index.images, *matches]), matches, context)
    index = ImageIndex(images, context)
    for image, annotation in matches.items():
        if annotation.location.file.stem != image.stem:  # a list file may use either name
            index.add_name(annotation.location.file.stem, image)
    splits = detect_splits(files, index, context)

    classes = {label.name for annotation in annotations for label in annotation.labels}
    return DatasetSource(format_name, tuple(sorted(classes)), splits, create_label_getter(matches, context))


@allow_override
def is_cross_split_match(image: Path, annotation: Annotation) -> bool:
    """Whether `image` is in another split than the file of `annotation`, which does not name the image's directory.

    Splits often number their images alike, so another split's image must not replace a missing one.
    """
    is_explicit = PureWindowsPath(annotation.image_path).parts[-2:] == image.parts[-2:]
    return is_in_other_split(image, annotation.location.file) and not is_explicit


@allow_override
def find_unlabelled_val_directories(
    images: Sequence[Path], matches: dict[Path, Annotation], context: ReadContext
) -> set[Path]:
    """Return the validation split's directories, if none of its `images` is in `matches`."""
    val_images = group_by_directory(images, context).get("val", [])
    return set() if any(image in matches for image in val_images) else {image.parent for image in val_images}


def _find_annotated_image(annotation: Annotation, index: ImageIndex) -> Path | None:
    # The annotation file's name comes first, since the name inside it becomes stale when files are renamed.
    names = (annotation.location.file.stem, PureWindowsPath(annotation.image_path).stem)
    image = index.find_image(names, annotation.location, annotation.image_path)
    return None if image and is_cross_split_match(image, annotation) else image


def _exclude_unlabelled_directories(
    images: Sequence[Path], matches: dict[Path, Annotation], context: ReadContext
) -> list[Path]:
    """A directory with no labelled image holds masks or previews, unless the whole validation split is unlabelled."""
    directories = {image.parent for image in matches} | find_unlabelled_val_directories(images, matches, context)
    for image in images:
        if image.parent not in directories:
            context.diagnostics.add_warning("Images in directories with no labelled image, left out", image)
    return [image for image in images if image.parent in directories]
