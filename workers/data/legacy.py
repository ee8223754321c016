"""The reading rules of earlier releases, with which a stored run resumes on its original labels and splits.

The readers hold only the current rules. To change how an already accepted data set is read, mark the function that
decides it `@allow_override`, add its previous behaviour here, and pin the previous fingerprint in a test. A change that
only adds a note, or an error that leaves the samples as they were, needs no entry: a resumed run ignores both.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ghostgraft.workers.data import splits
from ghostgraft.workers.data.core.diagnostics import SourceLocation
from ghostgraft.workers.data.core.rules import Overrides
from ghostgraft.workers.data.formats import (
    autodetect,
    coco,
    darknet,
    labelme,
    orientation,
    run_directories,
    sidecars,
    split_detection,
    voc,
    yolo,
    yolo_config,
    yolo_matching,
)
from ghostgraft.workers.data.formats.annotations import parse_class_name
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.image_index import ImageIndex, measure_proximity
from ghostgraft.workers.data.formats.path_names import has_annotation_name
from ghostgraft.yaml_io import YamlDocument, read_yaml

_NO_HELD_OUT_SPLIT_NOTE = "A model that was already trained on this folder has seen them all."
_ROBOFLOW_COPY_0_1 = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+")


def infer_held_out_split(notes: Sequence[str]) -> bool:
    """Infer `has_held_out_split` from the `notes` of an upload bundle of release 0.3.2 or earlier, which lacks it."""
    return not any(_NO_HELD_OUT_SPLIT_NOTE in note for note in notes)


def _find_runs_with_weights(files: Sequence[Path], context: ReadContext) -> set[Path]:
    with_settings = {file.parent for file in files if file.name in ("run.json", "args.yaml")} - {context.root}
    return {directory for directory in with_settings if context.filesystem.is_directory(directory / "weights")}


_RELEASES_0_2_0_TO_0_3_2: Overrides = {
    voc.is_difficult: lambda element: False,  # an ordinary object
    coco.read_crowd_box: lambda entry, location, diagnostics: None,  # skipped
    labelme.merge_groups: lambda shapes, diagnostics: [label for _, label in shapes],
    darknet.find_darknet_config: lambda files, context: None,
    autodetect.is_annotation_directory: lambda directory, filesystem: has_annotation_name(directory),
    run_directories.find_run_directories: _find_runs_with_weights,
    yolo_config.parse_config: partial(yolo_config.parse_data_yaml, normalize_spaces=False),
}


def _parse_plain_yaml(text: str) -> YamlDocument:
    """Keys were case-sensitive and could all repeat, and a backslash in a quoted path started an escape."""
    return read_yaml(text.encode(), can_repeat=lambda key: True, normalize_spaces=False, **yolo_config.YAML_LIMITS)


def _parse_photo_names(file_names: Sequence[str]) -> list[str | None]:
    """Up to the last `.rf.`. An original photo was not grouped with its copies."""
    matches = (_ROBOFLOW_COPY_0_1.fullmatch(name.rpartition(".")[0]) for name in file_names)
    return [match[1] if match else None for match in matches]


def _choose_nearest_image(
    index: ImageIndex, candidates: Sequence[Path], name: str, location: SourceLocation, path_text: str
) -> Path:
    return max(candidates, key=lambda image: measure_proximity(image, location.file))


_RELEASE_0_1_0: Overrides = {
    **_RELEASES_0_2_0_TO_0_3_2,
    run_directories.find_run_directories: lambda files, context: set(),
    # Paths and splits
    ReadContext.find_other_spelling: lambda context, base, path: None,
    split_detection.find_loosely_named_splits: lambda images, context: None,
    split_detection.find_lists_outside_image_sets: lambda candidates, index, context: [],
    split_detection.count_shared_parts: lambda images, context: len(context.root.parts),
    ImageIndex.choose_image: _choose_nearest_image,
    # YOLO
    yolo_config.parse_config: _parse_plain_yaml,
    yolo.has_spurious_parent_prefix: lambda path_text, base, context: False,
    yolo.find_splits: lambda images, files, context: split_detection.split_by_directory(images, context),
    yolo_matching.index_unmatched_labels: lambda files_by_stem, images: {},
    yolo_matching.find_label_directory: yolo_matching.find_standard_label_directory,
    # Pascal VOC
    voc.read_class_name: partial(parse_class_name, compose=False),
    voc.read_rotation: lambda element: "",
    sidecars.is_cross_split_match: lambda image, annotation: False,
    sidecars.find_unlabelled_val_directories: lambda images, matches, context: set(),
    orientation.find_images_labelled_raw: lambda annotations, headers: set(),
    orientation.has_transposed_size: lambda annotation, header: False,
    orientation.check_pixel_units: lambda annotation: None,
    # Leaks between splits
    splits.find_leaked_copies: lambda samples, earlier_samples: set(),
    splits.parse_photo_names: _parse_photo_names,
}

EARLIER_RULES = (_RELEASES_0_2_0_TO_0_3_2, _RELEASE_0_1_0)  # the newest first
