"""Darknet's obj.data, which names a class file and the image list of each split."""

import re
from collections.abc import Sequence
from pathlib import Path

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import DatasetSource
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.path_names import SPLIT_BY_NAME, filter_by_suffix
from ghostgraft.workers.data.formats.yolo import read_yolo_directory

_MAX_CONFIG_BYTES = 2**16  # ONNX weights also end in .data
_TRAIN_KEY = re.compile(rb"^\W*train\W*=", re.MULTILINE | re.IGNORECASE)


@allow_override
def find_darknet_config(files: Sequence[Path], context: ReadContext) -> Path | None:
    """Return the .data file among `files` whose training list exists. Tutorials often create that list later."""
    filesystem = context.filesystem
    configs = []
    for path in filter_by_suffix(files, ".data"):
        if filesystem.get_size(path) <= _MAX_CONFIG_BYTES and _TRAIN_KEY.search(filesystem.read_bytes(path)):
            location, path_text = _parse_options(path, context).get("train", (SourceLocation(path), ""))
            if _resolve_file(path_text, path, context):
                configs.append(path)
            else:
                event = "Darknet .data files whose training list does not exist, ignored"
                context.diagnostics.add_warning(event, location)
    return context.select_single_config(configs)


def read_darknet(path: Path, class_files: Sequence[Path], files: Sequence[Path], context: ReadContext) -> DatasetSource:
    """Read the data set that a .data file describes.

    Args:
        path: The .data file.
        class_files: Used where its `names` key leads to no file.
        files: All files of the data set.
        context: The state of this read.
    """
    options = _parse_options(path, context)
    if "train" not in options:
        raise DatasetError(path, "has no 'train' key that names the list of training images.")
    list_files = {}
    for key, (location, path_text) in options.items():
        if split := SPLIT_BY_NAME.get(key):
            if file := _resolve_file(path_text, path, context):
                list_files[split] = file
            elif split == "train":
                raise DatasetError(location, f"'{key}' names {path_text[:200]}, which does not exist.")
            else:
                event = "Splits that are named but have no images, ignored"
                context.diagnostics.add_warning(event, location._replace(item=key))
    test_list = context.find_child(list_files["train"].parent, "test.txt")  # Darknet has no key for a test split
    if test_list and test_list not in list_files.values():
        list_files.setdefault("test", test_list)
    location, path_text = options.get("names", (SourceLocation(path), ""))
    if names_file := _resolve_file(path_text, path, context):
        class_files = [names_file]
    elif not class_files:
        raise DatasetError(location, "'names' must name an existing file with one class name per line.")
    source = read_yolo_directory(class_files, files, context, list(list_files.items()))
    if "classes" in options:
        location, count_text = options["classes"]
        if count_text != str(len(source.classes)):
            context.diagnostics.add_warning("Class counts that differ from the class file's, ignored", location)
    return source


def _parse_options(path: Path, context: ReadContext) -> dict[str, tuple[SourceLocation, str]]:
    """The `key = value` lines. Like Darknet, skips comments and lines with no `=`."""
    options = {}
    for location, line in context.filesystem.read_lines(path):
        key, separator, value = line.partition("=")
        if separator and not line.startswith(("#", ";")):
            options[key.strip().lower()] = (location, re.sub(r"\s#.*", "", value).strip().strip("\"'"))
    return options


def _resolve_file(path_text: str, config_path: Path, context: ReadContext) -> Path | None:
    path = context.resolve_path(path_text, [config_path.parent, context.root])
    return path if path and not context.filesystem.is_directory(path) else None
