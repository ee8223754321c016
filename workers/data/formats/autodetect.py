"""Detecting a data set's format from its file or directory."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ghostgraft.workers.data.core.diagnostics import DatasetError
from ghostgraft.workers.data.core.filesystem import DatasetFileSystem
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.annotations import Annotation, DatasetSource
from ghostgraft.workers.data.formats.coco import CocoFile, parse_coco_file, read_coco
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.cvat import read_cvat, read_cvat_file
from ghostgraft.workers.data.formats.darknet import find_darknet_config, read_darknet
from ghostgraft.workers.data.formats.json_stream import MAX_JSON_BYTES
from ghostgraft.workers.data.formats.label_studio import read_label_studio, read_label_studio_file
from ghostgraft.workers.data.formats.labelme import extract_embedded_image, parse_labelme_file
from ghostgraft.workers.data.formats.ndjson import read_ndjson
from ghostgraft.workers.data.formats.path_names import IMAGE_SUFFIXES, filter_by_suffix, has_annotation_name
from ghostgraft.workers.data.formats.run_directories import exclude_runs
from ghostgraft.workers.data.formats.sidecars import read_sidecars
from ghostgraft.workers.data.formats.voc import read_voc_file
from ghostgraft.workers.data.formats.yolo import read_yolo, read_yolo_directory
from ghostgraft.workers.data.formats.yolo_labels import is_label_file

_YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_KEY = re.compile(rb"\bnames['\"]?\s*:")
_FORMAT_ADVICE = (
    "Give the directory or zip of a YOLO, COCO, Pascal VOC, LabelMe, CVAT or Label Studio data set, or the one file "
    "that describes it: data.yaml, obj.data, NDJSON, COCO or Label Studio JSON, or CVAT XML."
)


class NoLabelsError(DatasetError):
    """A directory has images, and no file that could hold labels."""


@allow_override
def is_annotation_directory(directory: Path, filesystem: DatasetFileSystem) -> bool:
    """Whether `directory` holds only the labels of a data set, and is not a whole export such as `label-studio/`."""
    is_export = "studio" in directory.name.lower() or filesystem.is_directory(directory / "images")
    return has_annotation_name(directory) and not is_export


def find_dataset_root(file: Path, filesystem: DatasetFileSystem) -> Path:
    """Return the root directory of a data set that was specified by its main `file`."""
    suffix = file.suffix.lower()
    is_in_annotations = suffix in (".json", ".xml") and is_annotation_directory(file.parent, filesystem)
    is_in_darknet_cfg = suffix == ".data" and file.parent.name == "cfg"
    return file.parent.parent if is_in_annotations or is_in_darknet_cfg else file.parent


def read_source(path: Path, context: ReadContext) -> DatasetSource:
    """Read the classes, splits and labels of the data set whose directory or main file is `path`."""
    suffix = path.suffix.lower()
    if context.filesystem.is_directory(path):
        return _read_directory(path, context)
    if suffix in _YAML_SUFFIXES:
        return read_yolo(path, context)
    if _find_class_files([path]):
        files = _list_dataset_files(context)
        if config := find_darknet_config(files, context):
            return read_darknet(config, [path], files, context)
        return read_yolo_directory([path], files, context)
    if suffix == ".data":
        files = _list_dataset_files(context)
        return read_darknet(path, _find_class_files(files), files, context)
    if suffix == ".ndjson":
        return read_ndjson(path, context)
    if suffix == ".xml" and (cvat_file := read_cvat_file(path, context)):
        return read_cvat([cvat_file], _list_dataset_files(context), context)
    if suffix == ".json":
        entries = read_label_studio_file(path, context)
        if entries is not None:
            return read_label_studio(entries, _list_dataset_files(context), context)
        json_file = _read_json_file(path, context)
        if isinstance(json_file, CocoFile):
            return read_coco([json_file], _list_dataset_files(context), context)
    raise DatasetError(path, f"not a data set. {_FORMAT_ADVICE}")


def _read_directory(root: Path, context: ReadContext) -> DatasetSource:
    """The order of the tests is the documented precedence of the formats."""
    if config := _find_yolo_config(context.filesystem.list_directory(root).files, context):
        return read_yolo(config, context)
    files = _list_dataset_files(context)
    if config := _find_yolo_config(files, context):
        config_name = context.diagnostics.format_path(config)
        context.diagnostics.add_note(f"The data set is the one that {config_name} describes.")
        return read_yolo(config, context)
    parse_errors: list[DatasetError] = []
    if annotations := _parse_files(filter_by_suffix(files, ".xml"), read_voc_file, context, parse_errors):
        return read_sidecars("Pascal VOC", annotations, files, context)
    label_file = next((file for file in filter_by_suffix(files, ".txt") if is_label_file(file, context)), None)
    class_files = _find_class_files(files)
    if label_file and (config := find_darknet_config(files, context)):
        return read_darknet(config, class_files, files, context)
    if label_file and class_files:
        return read_yolo_directory(class_files, files, context)
    if source := _read_coco_or_labelme(files, context, parse_errors) or _read_export(files, context, parse_errors):
        return source
    if class_files and not parse_errors:  # its rows may all be malformed
        return read_yolo_directory(class_files, files, context)
    if label_file:
        raise DatasetError(
            label_file, "holds YOLO labels, but nothing names the classes. Add a classes.txt, with one name per line."
        )
    raise parse_errors[0] if parse_errors else _explain_unknown_format(root, files, context)


def _read_coco_or_labelme(
    files: Sequence[Path], context: ReadContext, parse_errors: list[DatasetError]
) -> DatasetSource | None:
    json_files = _parse_files(filter_by_suffix(files, ".json"), _read_json_file, context, parse_errors)
    annotations = [file for file in json_files if isinstance(file, Annotation)]
    if coco_files := [file for file in json_files if isinstance(file, CocoFile)]:
        for annotation in annotations:
            context.diagnostics.add_warning("LabelMe files beside COCO files, ignored", annotation.location)
        return read_coco(coco_files, files, context)
    if annotations:
        return read_sidecars("LabelMe", annotations, files, context, extract_embedded_image)
    return None


def _read_export(files: Sequence[Path], context: ReadContext, parse_errors: list[DatasetError]) -> DatasetSource | None:
    """Reads `files` as the first of NDJSON, CVAT and Label Studio that they hold."""
    if ndjson_file := context.select_single_config(filter_by_suffix(files, ".ndjson")):
        return read_ndjson(ndjson_file, context)
    if cvat_files := _parse_files(filter_by_suffix(files, ".xml"), read_cvat_file, context, parse_errors):
        return read_cvat(cvat_files, files, context)
    if exports := _parse_files(filter_by_suffix(files, ".json"), read_label_studio_file, context, parse_errors):
        return read_label_studio([entry for entries in exports for entry in entries], files, context)
    return None


def _explain_unknown_format(root: Path, files: Sequence[Path], context: ReadContext) -> DatasetError:
    if not filter_by_suffix(files, *IMAGE_SUFFIXES):
        advice = _FORMAT_ADVICE
        if archives := filter_by_suffix(files, ".zip"):
            advice = f"To read {context.diagnostics.format_path(archives[0])}, give its path."
        return DatasetError(root, f"not a data set: it holds no images. {advice}")
    if candidates := filter_by_suffix(files, ".xml", ".json", ".csv"):
        return DatasetError(
            candidates[0], f"not a supported label format, and there are no other labels. {_FORMAT_ADVICE}"
        )
    return NoLabelsError(root, f"it holds images, but no labels. {_FORMAT_ADVICE}")


def _list_dataset_files(context: ReadContext) -> list[Path]:
    return exclude_runs(context.filesystem.walk_files(context.root), context)


def _parse_files[Result](
    files: Sequence[Path],
    parse: Callable[[Path, ReadContext], Result | None],
    context: ReadContext,
    parse_errors: list[DatasetError],
) -> list[Result]:
    """The results of the files that `parse` recognizes. The errors of the others are appended to `parse_errors`.

    They stop a search only if some file was recognized: otherwise those files may be unrelated to the data set.
    """
    results = []
    errors = []
    for file in files:
        try:
            if result := parse(file, context):
                results.append(result)
        except DatasetError as error:
            errors.append(error)
    parse_errors += errors
    if results:
        for parse_error in errors:
            context.diagnostics.add_error(parse_error.location, parse_error.cause)
    return results


def _read_json_file(path: Path, context: ReadContext) -> CocoFile | Annotation | None:
    text = context.filesystem.read_text(path, MAX_JSON_BYTES)
    return parse_coco_file(path, text, context.diagnostics) or parse_labelme_file(path, text, context.diagnostics)


def _find_yolo_config(files: Sequence[Path], context: ReadContext) -> Path | None:
    """The data.yaml among `files`. With another file name, it is recognized by its `names` key."""
    candidates = filter_by_suffix(files, *_YAML_SUFFIXES)
    configs = [file for file in candidates if file.stem.lower() == "data"]
    if not configs:
        configs = [file for file in candidates if _NAMES_KEY.search(context.filesystem.read_bytes(file))]
    return context.select_single_config(configs)


def _find_class_files(files: Sequence[Path]) -> list[Path]:
    """labelImg's classes.txt, or else Darknet's class files."""
    labelimg_files = [file for file in files if file.name.lower() == "classes.txt"]
    return labelimg_files or filter_by_suffix(files, ".names", "_darknet.labels")
