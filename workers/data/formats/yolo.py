"""YOLO data sets: the class names and the images of each split, from a data.yaml or a class file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ghostgraft.workers.data.core.dataset import SPLITS
from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import DatasetSource, Label, validate_class_list
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.image_index import ImageIndex
from ghostgraft.workers.data.formats.path_names import (
    IMAGE_SUFFIXES,
    SPLIT_BY_NAME,
    ImagesBySplit,
    filter_by_suffix,
    sort_unique_paths,
)
from ghostgraft.workers.data.formats.run_directories import exclude_runs
from ghostgraft.workers.data.formats.split_detection import detect_splits, read_split_lists
from ghostgraft.workers.data.formats.yolo_config import YoloConfig
from ghostgraft.workers.data.formats.yolo_labels import is_label_file, read_label_file
from ghostgraft.workers.data.formats.yolo_matching import match_label_files


def read_yolo(path: Path, context: ReadContext) -> DatasetSource:
    """Read the data set that the data.yaml at `path` describes."""
    config = YoloConfig(path, context)
    classes = config.read_class_names()
    if "kpt_shape" in config.values:  # its rows would be misread as polygons
        raise DatasetError(
            config.locate_key("kpt_shape"), "'kpt_shape' marks a pose data set. Only boxes and polygons can be read."
        )
    declared_bases = [context.resolve_path(path_text, [path.parent]) for path_text in config.get_paths("path")]
    bases = [*filter(None, declared_bases), path.parent]
    train_keys = [key for key in config.split_keys if SPLIT_BY_NAME[key] == "train"]
    train_paths = [path_text for key in train_keys for path_text in config.get_paths(key)]
    if train_paths:
        strip_parent = has_spurious_parent_prefix(train_paths[0], bases[0], context)
        splits, empty_directories = _read_declared_splits(config, bases, context, strip_parent=strip_parent)
        _report_unused_images(splits, context)
        source = _build_source(classes, splits, context, empty_directories)
    else:
        source = _build_source(classes, _find_undeclared_splits(config, bases[0], context), context)
    return source._replace(preprocess="ring" if config.values.get("preprocess") == "ring" else "none")


def read_yolo_directory(
    class_files: Sequence[Path],
    files: Sequence[Path],
    context: ReadContext,
    list_files: Sequence[tuple[str, Path]] = (),
) -> DatasetSource:
    """Read a data set that has no data.yaml.

    Args:
        class_files: Files with one class name per line, which must all agree.
        files: All files of the data set.
        context: The state of this read.
        list_files: Pairs of a split and its image list. Without any, the splits are detected.
    """
    class_file, *other_files = class_files
    lines = _read_class_file(class_file, context)
    names = list(filter(None, lines))
    for other_file in other_files:
        if list(filter(None, _read_class_file(other_file, context))) != names:
            raise DatasetError(other_file, f"names other classes than {context.diagnostics.format_path(class_file)}.")
    classes = validate_class_list(names, SourceLocation(class_file))
    images = context.select_images(files)
    if list_files:
        splits = read_split_lists(list_files, ImageIndex(images, context), context)
    else:
        splits = find_splits(images, files, context)
    if "" in lines:
        blank_index = lines.index("")
        if not _is_class_used(classes[blank_index], classes, splits, context):
            raise DatasetError(
                class_file,
                f"class {blank_index} has no name, or a blank line comes before {classes[blank_index]!r}. No box has "
                "that id, so either could be meant. Name the class, or remove the line.",
            )
    return _build_source(classes, splits, context)


@allow_override
def has_spurious_parent_prefix(path_text: str, base: Path, context: ReadContext) -> bool:
    """Whether `path_text` starts with `../`, and exists under `base` without that prefix.

    Roboflow's `../train` means `train`. The parent directory may hold another export, which must not be read.
    """
    return path_text.startswith("../") and bool(context.find_descendant(base, [path_text.removeprefix("../")]))


@allow_override
def find_splits(images: Sequence[Path], files: Sequence[Path], context: ReadContext) -> ImagesBySplit:
    """Split `images` by the list files among `files`, or else by their directories."""
    return detect_splits(files, ImageIndex(images, context), context)


def _read_class_file(path: Path, context: ReadContext) -> list[str]:
    return [line.strip() for line in context.filesystem.read_text(path).strip().splitlines()]


def _read_declared_splits(
    config: YoloConfig, bases: Sequence[Path], context: ReadContext, *, strip_parent: bool
) -> tuple[ImagesBySplit, list[Path]]:
    """Returns the images of each split, and the declared directories that have no images."""
    diagnostics = context.diagnostics
    splits: ImagesBySplit = {}
    empty_directories = []
    for key in config.split_keys:
        split = SPLIT_BY_NAME[key]
        location = config.locate_key(key)
        for path_text in config.get_paths(key):
            effective_text = path_text.removeprefix("../") if strip_parent else path_text
            path = context.resolve_path(effective_text, bases)
            images = list(_iterate_images(path, bases, context)) if path else []
            splits.setdefault(split, []).extend(images)
            if not path or not images:
                if split == "train":
                    reason = "holds no images" if path else "does not exist"
                    raise DatasetError(location, f"'{key}' names {path_text}, which {reason}.")
                if path and context.filesystem.is_directory(path):
                    empty_directories.append(path)
                diagnostics.add_warning(
                    "Splits that are named but have no images, ignored", location._replace(item=f"{key}: {path_text}")
                )
            elif not any(context.filesystem.has_path(base / effective_text) for base in bases):
                example = f"{path_text} is {diagnostics.format_path(path)}"
                diagnostics.count_event("Paths that do not exist as written", example)
            elif _is_absolute(path_text, config) and _has_local_copy(path, images, config.path.parent, context):
                diagnostics.add_error(
                    location,
                    f"'{key}' leads to {path}, but images with those names are next to this file. If this is a copy, "
                    "make its paths relative. If not, give the data.yaml in that directory.",
                )
    return splits, empty_directories


def _find_undeclared_splits(config: YoloConfig, base: Path, context: ReadContext) -> ImagesBySplit:
    """For a data.yaml that names classes and no split: the images under `base`, as with a classes.txt."""
    has_split = any(config.get_paths(key) for key in config.split_keys)
    if "names" in config.values and not has_split and context.filesystem.is_directory(base):
        files = exclude_runs(context.filesystem.walk_files(base), context)
        if images := context.select_images(files):
            context.diagnostics.add_note(
                f"{config.path.name} has no 'train' key, so all images in its directory were read."
            )
            return find_splits(images, files, context)
    raise DatasetError(config.path, "has no 'train' key with the path of the training images.")


def _iterate_images(path: Path, bases: Sequence[Path], context: ReadContext) -> Iterator[Path]:
    """The images that a directory holds, or that a list file names."""
    if context.filesystem.is_directory(path):
        yield from context.select_images(context.filesystem.walk_files(path))
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        yield path
    else:
        for location, path_text in context.filesystem.read_lines(path):
            image = context.resolve_image_path(path_text, [path.parent, *bases])
            if image and image.suffix.lower() in IMAGE_SUFFIXES:
                yield image
            else:
                context.diagnostics.add_error(location, f"there is no image {path_text[:200]}.")


def _is_absolute(path_text: str, config: YoloConfig) -> bool:
    """Whether a split's path is absolute, by itself or through the `path` key."""
    return any(Path(text).is_absolute() for text in (path_text, *config.get_paths("path")))


def _has_local_copy(split_path: Path, images: Sequence[Path], config_directory: Path, context: ReadContext) -> bool:
    """Whether a split outside `config_directory` has a counterpart inside it, with some of the same image names."""
    if split_path.is_relative_to(config_directory):
        return False
    local_path = context.resolve_path("/".join(split_path.parts[1:]), [config_directory])
    if not local_path or local_path.resolve() == split_path.resolve():
        return False
    local_names = (image.name for image in _iterate_images(local_path, [config_directory], context))
    return not {image.name for image in images}.isdisjoint(local_names)


def _is_class_used(name: str, classes: tuple[str, ...], splits: ImagesBySplit, context: ReadContext) -> bool:
    """Whether any box has the class `name`. Errors are discarded, since the labels are read again afterwards."""
    source = _build_source(classes, splits, replace(context, diagnostics=Diagnostics(context.root)))
    images = (image for split_images in splits.values() for image in split_images)
    return any(label.name == name for image in images for label in source.get_labels(image) or ())


def _report_unused_images(splits: ImagesBySplit, context: ReadContext) -> None:
    """Warn about unlisted images next to the listed ones, and about the directories of undeclared splits."""
    used_images = {image for images in splits.values() for image in images}
    used_directories = sort_unique_paths({image.parent for image in used_images})
    for directory in used_directories:
        for image in context.list_files(directory, *IMAGE_SUFFIXES):
            if image not in used_images:
                context.diagnostics.add_warning("Images that are in no list of a split, left out", image)
    for split in SPLITS:
        if split in splits:
            continue
        counterpart = context.find_split_counterpart(splits["train"][0].parent, split)
        if counterpart and not any(directory.is_relative_to(counterpart) for directory in used_directories):
            event = "Directories of a split that the data.yaml does not name, left out"
            context.diagnostics.add_warning(event, counterpart)


def _report_splits_without_images(
    splits: ImagesBySplit, label_files: Mapping[Path, Path], context: ReadContext
) -> None:
    """A split with labels and no images is an incomplete copy. Generating that split would give other scores."""
    train_image = next((image for image in splits.get("train", ()) if image in label_files), None)
    if not train_image:
        return
    for split in SPLITS:
        if splits.get(split) or context.find_split_counterpart(train_image.parent, split):
            continue
        label_directory = context.find_split_counterpart(label_files[train_image].parent, split)
        if not label_directory:
            continue
        text_files = filter_by_suffix(context.filesystem.walk_files(label_directory), ".txt")
        if any(is_label_file(file, context) for file in text_files):
            cause = "holds the labels of a split with no images. Add them, or remove it."
            context.diagnostics.add_error(label_directory, cause)


def _build_source(
    classes: tuple[str, ...], splits: ImagesBySplit, context: ReadContext, empty_directories: Sequence[Path] = ()
) -> DatasetSource:
    splits = {split: sort_unique_paths(images) for split, images in splits.items()}
    all_images = [image for images in splits.values() for image in images]
    label_files = match_label_files(all_images, empty_directories, context)
    _report_splits_without_images(splits, label_files, context)

    def get_labels(image: Path) -> list[Label] | None:
        return read_label_file(label_files[image], classes, context) if image in label_files else None

    return DatasetSource("YOLO", classes, splits, get_labels)
