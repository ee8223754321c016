"""The splits of a data set that does not declare them: from list files such as train.txt, or from directory names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.image_index import ImageIndex
from ghostgraft.workers.data.formats.path_names import (
    SPLIT_BY_NAME,
    ImagesBySplit,
    count_common_prefix,
    filter_by_suffix,
    infer_split,
    sort_unique_paths,
)

_SPLIT_BY_LIST_STEM = SPLIT_BY_NAME | {"trainval": "trainval"}
_OTHER_VOC_TASKS = ("segmentation", "layout", "action")  # the directories next to ImageSets/Main
_ANNOTATION_COLUMN = re.compile(r"(?<=\S)\s+\S+\.xml$", re.IGNORECASE)  # PaddleDetection lists both files


def detect_splits(files: Sequence[Path], index: ImageIndex, context: ReadContext) -> ImagesBySplit:
    """Split the images of `index` by the list files among `files`, or else by their directories."""
    candidates = [path for path in filter_by_suffix(files, ".txt") if path.stem.lower() in _SPLIT_BY_LIST_STEM]
    list_files = [path for path in candidates if "/".join(path.parts[-3:-1]).lower() == "imagesets/main"]
    list_files = list_files or find_lists_outside_image_sets(candidates, index, context)
    if not list_files:
        return split_by_directory(index.images, context)
    return read_split_lists([(_SPLIT_BY_LIST_STEM[path.stem.lower()], path) for path in list_files], index, context)


@allow_override
def find_lists_outside_image_sets(candidates: Sequence[Path], index: ImageIndex, context: ReadContext) -> list[Path]:
    """Return the `candidates` that name an image of `index`. The others are notes or label files."""
    return [
        path
        for path in candidates
        if path.parent.name.lower() not in _OTHER_VOC_TASKS
        and any(index.get_candidates(PureWindowsPath(entry).name) for _, entry in _read_entries(path, context))
    ]


def read_split_lists(list_files: Iterable[tuple[str, Path]], index: ImageIndex, context: ReadContext) -> ImagesBySplit:
    """Split the images of `index` by `list_files`, which pairs each split's name, or "trainval", with a file."""
    listed: dict[str, set[Path]] = defaultdict(set)
    for split, path in list_files:
        for location, entry in _read_entries(path, context):
            with context.diagnostics.collect_errors():
                image = index.find_image([PureWindowsPath(entry).name], location, entry)
                if not image:
                    raise DatasetError(location, f"there is no image {entry[:200]}.")
                listed[split].add(image)
    images = set(index.images)
    test = listed["test"]
    trainval = listed["trainval"] or images - test
    train = listed["train"] or trainval - listed["val"]
    val = listed["val"] or listed["trainval"] - train
    for image in sort_unique_paths(images - train - val - test):
        context.diagnostics.add_warning("Images that are in no list of a split, left out", image)
    return {"train": sort_unique_paths(train), "val": sort_unique_paths(val), "test": sort_unique_paths(test)}


def split_by_directory(images: Sequence[Path], context: ReadContext) -> ImagesBySplit:
    """Split `images` by their train, val or test directory. With no train directory, the rest are for training."""
    splits = group_by_directory(images, context)
    if "train" not in splits:
        splits = find_loosely_named_splits(images, context) or splits
    unassigned_images = splits.pop("", [])
    if "train" not in splits:
        return splits | {"train": unassigned_images}
    for image in unassigned_images:
        context.diagnostics.add_warning("Images outside the train, val and test directories, left out", image)
    return splits


@allow_override
def find_loosely_named_splits(images: Sequence[Path], context: ReadContext) -> ImagesBySplit | None:
    """Split `images` by directory names such as `train2017`, if those give a training split and another."""
    splits = group_by_directory(images, context, match_words=True)
    return splits if "train" in splits and len(splits.keys() - {""}) > 1 else None


def group_by_directory(images: Sequence[Path], context: ReadContext, *, match_words: bool = False) -> ImagesBySplit:
    """Group `images` by split, with the key "" for those in no split's directory.

    With `match_words`, a split's name may be part of a directory's name, as in `train2017`.
    """
    prefix_length = count_shared_parts(images, context)
    splits = defaultdict(list)
    for image in images:
        names = image.parts[prefix_length:-1]
        if match_words:
            split = infer_split(names)
        else:
            split = next((SPLIT_BY_NAME[name.lower()] for name in names if name.lower() in SPLIT_BY_NAME), "")
        splits[split].append(image)
    return dict(splits)


@allow_override
def count_shared_parts(images: Sequence[Path], context: ReadContext) -> int:
    """Return the number of leading path components that cannot name a split, because all `images` share them.

    Only the override in legacy.py uses `context`.
    """
    return count_common_prefix({image.parts[:-1] for image in images})


def _read_entries(path: Path, context: ReadContext) -> Iterator[tuple[SourceLocation, str]]:
    return ((location, _ANNOTATION_COLUMN.sub("", line)) for location, line in context.filesystem.read_lines(path))
