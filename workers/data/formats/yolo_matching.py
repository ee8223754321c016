"""Finding each image's YOLO label file, and the label files that match no image."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ghostgraft.workers.data.core.diagnostics import DatasetError
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.path_names import IMAGE_SUFFIXES, infer_split, normalize_name
from ghostgraft.workers.data.formats.yolo_labels import is_label_file

_PREDICTION_DIRECTORY = re.compile("pred|result|output|detect", re.IGNORECASE)
_MAX_LABEL_DEPTH = 3  # how far above a label directory its `labels` root is looked for


def match_label_files(
    images: Iterable[Path], empty_directories: Iterable[Path], context: ReadContext
) -> dict[Path, Path]:
    """Return the label file of each image that has one. Record an error for each label file that has no image.

    Args:
        images: The images of all splits.
        empty_directories: Declared image directories with no images, whose labels are therefore all errors.
        context: The state of this read.
    """
    used_images = set(images)
    image_directories = defaultdict(list)  # by their label directory
    for directory in sorted({*empty_directories, *(image.parent for image in used_images)}):
        image_directories[find_label_directory(directory, context)].append(directory)
    label_files: dict[Path, Path] = {}
    for label_directory, directories in image_directories.items():
        label_files |= _match_directory(label_directory, directories, used_images, context)
    used_stems = {normalize_name(file.stem) for file in label_files.values()}
    for file in _find_stray_labels(image_directories, used_stems, context):
        cause = "is not in a directory whose labels are read, and matches no image. Move it, or remove it."
        context.diagnostics.add_error(file, cause)
    return label_files


@allow_override
def index_unmatched_labels(files_by_stem: Mapping[str, Path], images: Sequence[Path]) -> dict[str, Path]:
    """Return the label files in `files_by_stem` whose exact stem none of `images` has, by their normalized stem."""
    unmatched_stems = sorted(files_by_stem.keys() - {image.stem for image in images})
    return {normalize_name(stem): files_by_stem[stem] for stem in unmatched_stems}


def find_standard_label_directory(image_directory: Path, context: ReadContext) -> Path:
    """Return the first conventional label directory that has text files, or else `image_directory`."""
    candidates = _iterate_standard_directories(image_directory, context)
    return next((directory for directory in candidates if context.list_files(directory, ".txt")), image_directory)


@allow_override
def find_label_directory(image_directory: Path, context: ReadContext) -> Path:
    """Return the label directory for `image_directory`.

    It is the conventional one; or, if none of its files matches an image, a nearby one that does.
    """
    standard_directory = find_standard_label_directory(image_directory, context)
    image_stems = {normalize_name(image.stem) for image in context.list_files(image_directory, *IMAGE_SUFFIXES)}

    def has_matching_file(directory: Path) -> bool:
        return any(normalize_name(file.stem) in image_stems for file in context.list_files(directory, ".txt"))

    for directory in (standard_directory, image_directory):
        if has_matching_file(directory):
            return directory
    for directory in _iterate_standard_directories(image_directory, context, flattened=True):
        if has_matching_file(directory):
            return directory
    split = infer_split(image_directory.parts[-2:])
    for directory in _iterate_nearby_directories(image_directory, context):
        with suppress(DatasetError):  # an unrelated directory may be unreadable
            # If it has images, or another split's name, its labels are for other images with the same names.
            if context.list_files(directory, *IMAGE_SUFFIXES) or infer_split(directory.parts[-2:]) not in ("", split):
                continue
            distinct_parts = "/".join({*directory.parts} - {*image_directory.parts})
            if has_matching_file(directory) and not _PREDICTION_DIRECTORY.search(distinct_parts):
                context.diagnostics.count_event("Label directories in a non-standard location", directory)
                return directory
    return standard_directory


def _match_directory(
    label_directory: Path, image_directories: Sequence[Path], used_images: set[Path], context: ReadContext
) -> dict[Path, Path]:
    diagnostics = context.diagnostics
    files = context.list_files(label_directory, ".txt")
    # All images on disk count, since a list file may name only some of them.
    images = [image for directory in image_directories for image in context.list_files(directory, *IMAGE_SUFFIXES)]
    files_by_stem = {file.stem: file for file in files}
    unmatched_files = index_unmatched_labels(files_by_stem, images)
    label_files = {}
    first_images: dict[Path, Path] = {}  # by label file
    for image in images:
        file = (
            files_by_stem.get(image.stem)
            or unmatched_files.get(normalize_name(image.stem))
            or unmatched_files.get(normalize_name(image.name))
        )
        if not file:
            continue
        label_files[image] = file
        first_image = first_images.setdefault(file, image)
        if first_image is not image and {first_image, image} <= used_images:
            names = " and ".join(map(diagnostics.format_path, (first_image, image)))
            diagnostics.add_error(file, f"matches both {names}. Rename or remove one.")
    for file in files:
        if file not in first_images and is_label_file(file, context):
            directory_name = diagnostics.format_path(image_directories[0])
            diagnostics.add_error(file, f"no image of this name in {directory_name}. Add it, or remove the labels.")
    return label_files


def _find_stray_labels(
    image_directories: Mapping[Path, Sequence[Path]], used_stems: Collection[str], context: ReadContext
) -> Iterator[Path]:
    """Unread label files next to the images or under a split's `labels`. Those with one of `used_stems` are copies."""
    candidates = {directory for directories in image_directories.values() for directory in directories}
    roots = {_find_label_roots(directory) for directory in image_directories if directory not in candidates}
    for labels_root, split_root in filter(None, roots):
        if not context.root.is_relative_to(labels_root):
            candidates.update(_iterate_unmirrored_directories(labels_root, split_root, context))
    for directory in sorted(candidates - image_directories.keys()):
        for file in context.list_files(directory, ".txt"):
            if normalize_name(file.stem) not in used_stems and is_label_file(file, context):
                yield file


def _find_label_roots(label_directory: Path) -> tuple[Path, Path] | None:
    """The `labels` directory that contains `label_directory`, and the subtree of it that has the same split."""
    for ancestor in (label_directory, *label_directory.parents[:_MAX_LABEL_DEPTH]):
        if normalize_name(ancestor.name) == "labels":
            first_part = label_directory.relative_to(ancestor).parts[:1]
            return ancestor, ancestor.joinpath(*first_part) if infer_split(first_part) else ancestor
    return None


def _iterate_unmirrored_directories(labels_root: Path, split_root: Path, context: ReadContext) -> Iterator[Path]:
    """The directories under `split_root` that are no other split's, and whose mirror under `images` has no images."""
    filesystem = context.filesystem
    children = filesystem.list_directory(split_root).directories
    for directory in {file.parent for child in children for file in filesystem.walk_files(child)}:
        mirror = context.find_descendant(labels_root.parent, ["images", *directory.relative_to(labels_root).parts])
        has_images = mirror and filesystem.is_directory(mirror) and context.list_files(mirror, *IMAGE_SUFFIXES)
        if not has_images and not infer_split(directory.relative_to(split_root).parts):
            yield directory


def _iterate_standard_directories(
    image_directory: Path, context: ReadContext, *, flattened: bool = False
) -> Iterator[Path]:
    """The mirror of `images/...` under `labels`, then `labels` inside and next to `image_directory`.

    With `flattened`, the mirror's ancestors up to `labels` instead.
    """
    ancestors = (image_directory, *image_directory.parents)
    images_root = next((ancestor for ancestor in ancestors if ancestor.name.lower() == "images"), None)
    candidates: list[tuple[Path, tuple[str, ...]]] = []  # the parent of `labels`, and the path under `labels`
    if images_root:
        parts = image_directory.relative_to(images_root).parts
        lengths = reversed(range(len(parts))) if flattened else [len(parts)]
        candidates += [(images_root.parent, parts[:length]) for length in lengths]
    if not flattened:
        candidates += [(image_directory, ()), (image_directory.parent, ())]
    for parent, parts in candidates:
        for name in ("labels", "Labels", "LABELS"):
            if context.filesystem.is_directory(parent / name):
                directory = context.find_descendant(parent / name, parts)
                if directory and context.filesystem.is_directory(directory):
                    yield directory


def _iterate_nearby_directories(image_directory: Path, context: ReadContext) -> Iterator[Path]:
    """Its children; then, for it and its parent, the siblings, their mirrors and the parent. None is above the root."""
    filesystem = context.filesystem
    yield from filesystem.list_directory(image_directory).directories
    for directory in (image_directory, image_directory.parent):
        if directory == context.root or not filesystem.is_directory(directory.parent):
            return
        for sibling in filesystem.list_directory(directory.parent).directories:
            mirror = context.find_descendant(sibling, image_directory.relative_to(directory).parts)
            yield from filter(filesystem.is_directory, [mirror, sibling] if mirror else [sibling])
        yield directory.parent
