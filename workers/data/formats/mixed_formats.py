"""Finding labels in another format than the data set's. In labelImg, one click switches the output format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PureWindowsPath

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics
from ghostgraft.workers.data.formats.annotations import DatasetSource
from ghostgraft.workers.data.formats.coco import CocoFile, parse_coco_file
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.json_stream import MAX_JSON_BYTES
from ghostgraft.workers.data.formats.path_names import filter_by_suffix, has_annotation_name, infer_split
from ghostgraft.workers.data.formats.yolo_labels import ROW_PATTERN

_SIDECAR_FORMATS = {  # each one's suffix, and a pattern that matches a file with boxes
    "YOLO": (".txt", ROW_PATTERN),
    "Pascal VOC": (".xml", re.compile(rb"<bndbox>")),
    "LabelMe": (".json", re.compile(rb'"shapes"\s*:\s*\[\s*\{')),
}


def create_foreign_label_finder(source: DatasetSource, context: ReadContext) -> Callable[[Path], Path | None]:
    """Return a function from an image to a file that labels it in another format than `source.format`.

    Its indexes, by image stem and split, are built on first use.
    """
    patterns = {suffix: pattern for name, (suffix, pattern) in _SIDECAR_FORMATS.items() if name != source.format}

    @cache
    def index_sidecars() -> dict[tuple[str, str], list[Path]]:
        files = defaultdict(list)
        for file in filter_by_suffix(context.filesystem.iterate_listed_files(), *patterns):
            files[file.stem, infer_split(file.parts[-3:-1])].append(file)
        return files

    @cache
    def index_coco_files() -> dict[tuple[str, str], Path]:
        if source.format not in ("YOLO", "Pascal VOC"):
            return {}
        files = {}
        for coco_file in _read_nearby_coco_files(context):
            split = infer_split([context.diagnostics.format_path(coco_file.path)])
            for annotation in coco_file.annotations:
                # A conversion from COCO may have dropped some classes on purpose.
                if any(label.name in source.classes for label in annotation.labels):
                    files[PureWindowsPath(annotation.image_path).stem, split] = coco_file.path
        return files

    def find_label_file(image: Path) -> Path | None:
        key = (image.stem, infer_split(image.parts[-3:-1]))
        for file in index_sidecars().get(key, []):
            if patterns[file.suffix.lower()].search(context.filesystem.read_bytes(file)):
                return file
        return index_coco_files().get(key) or index_coco_files().get((image.stem, ""))

    return find_label_file


def _read_nearby_coco_files(context: ReadContext) -> Iterator[CocoFile]:
    """These are not the data set's labels, so their errors are discarded."""
    filesystem = context.filesystem
    with suppress(DatasetError):
        for directory in filesystem.list_directory(context.root).directories:
            if has_annotation_name(directory):
                filesystem.list_directory(directory)  # adds its files to `iterate_listed_files`
    for path in filter_by_suffix(filesystem.iterate_listed_files(), ".json"):
        with suppress(DatasetError):
            text = filesystem.read_text(path, MAX_JSON_BYTES)
            if coco_file := parse_coco_file(path, text, Diagnostics(context.root)):
                yield coco_file
