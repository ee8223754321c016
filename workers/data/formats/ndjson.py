"""ultralytics NDJSON: a header record, then one record for each image. Only local images are read."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.formats.annotations import DatasetSource, Label, order_by_class_id, validate_class_list
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.path_names import SPLIT_BY_NAME, sort_unique_paths
from ghostgraft.workers.data.formats.yolo_labels import parse_row

_SUPPORTED_TASKS = ("detect", "segment", "obb")  # the rows of the last two are polygons


def read_ndjson(path: Path, context: ReadContext) -> DatasetSource:
    """Read the NDJSON data set at `path`: a header, then one record per image. `context` collects per-record errors."""
    diagnostics = context.diagnostics
    records = _parse_records(path, context)
    header_location, header = next(records, (SourceLocation(path), {}))
    classes = _read_classes(header, header_location)
    declared_base = context.resolve_path(str(header.get("path") or "."), [path.parent])
    bases = [declared_base, path.parent] if declared_base else [path.parent]
    splits: dict[str, list[Path]] = defaultdict(list)
    labels: dict[Path, list[Label]] = {}
    for location, record in records:
        name = record.get("file")
        split = str(record.get("split"))
        if not isinstance(name, str) or split.lower() not in SPLIT_BY_NAME:
            diagnostics.add_error(location, "an image record needs a 'file', and a 'split' of train, val or test.")
        elif image := context.resolve_image_path(f"images/{split}/{name}", bases):
            if image in labels:
                cause = f"describes {diagnostics.format_path(image)}, as does an earlier line. Remove one."
                diagnostics.add_error(location, cause)
            splits[SPLIT_BY_NAME[split.lower()]].append(image)
            labels[image] = _read_labels(record.get("annotations") or {}, location, classes, diagnostics)
        elif record.get("url"):
            raise DatasetError(
                location,
                f"the image {name[:200]} is only given by its 'url', and ghostgraft downloads nothing. Save each image "
                f"as images/SPLIT/FILE beside {path.name}, or convert it with ultralytics' convert_ndjson_to_yolo.",
            )
        else:
            diagnostics.add_error(location, f"there is no image images/{split}/{name[:200]}.")
    sorted_splits = {split: sort_unique_paths(images) for split, images in splits.items()}
    return DatasetSource("NDJSON", classes, sorted_splits, labels.get)


def _parse_records(path: Path, context: ReadContext) -> Iterator[tuple[SourceLocation, dict[str, Any]]]:
    for location, line in context.filesystem.read_lines(path):
        try:
            record = json.loads(line)
        except (RecursionError, ValueError) as error:
            cause = f"{error.msg} (column {error.colno})" if isinstance(error, json.JSONDecodeError) else error
            raise DatasetError(location, f"not valid JSON: {cause}. NDJSON has one whole object per line.") from error
        if not isinstance(record, dict):
            raise DatasetError(location, "not a JSON object. NDJSON has one whole object per line.")
        yield location, record


def _read_classes(header: dict[str, Any], location: SourceLocation) -> tuple[str, ...]:
    task = header.get("task", "detect")
    if task not in _SUPPORTED_TASKS:
        raise DatasetError(location, f"'task' is {str(task)[:40]}. Only boxes and polygons can be read.")
    names_by_id = header.get("class_names")
    if not isinstance(names_by_id, dict):
        raise DatasetError(location, """the first record needs 'class_names', such as {"0": "crack", "1": "chip"}.""")
    values = order_by_class_id(names_by_id, "class_names", location)
    names = [str(value).strip() if isinstance(value, str | int) else "" for value in values]
    return validate_class_list(names, location)


def _read_labels(
    annotations: Any, location: SourceLocation, classes: Sequence[str], diagnostics: Diagnostics
) -> list[Label]:
    """Like ultralytics, takes the rows under the first key, whatever its name."""
    rows: object = next(iter(annotations.values()), []) if isinstance(annotations, dict) else None
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        cause = """'annotations' must be of the form {"boxes": [[class, x, y, width, height]]}."""
        diagnostics.add_error(location, cause)
        return []
    labels = []
    for row in rows:
        with diagnostics.collect_errors():
            labels.append(parse_row(" ".join(map(str, row)), location, classes, diagnostics))
    return labels
