"""The entry point through which `search`, `submit`, `data check` and `data prepare` read a data set."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ghostgraft.errors import InputError
from ghostgraft.paths import make_absolute
from ghostgraft.search_spaces.model_names import MAX_CLASSES
from ghostgraft.workers.cache.file_cache import make_versioned_name, read_entry, write_entry
from ghostgraft.workers.data.core.archive import unpack_archive
from ghostgraft.workers.data.core.dataset import SPLITS, Dataset, Sample, compute_fingerprint
from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics
from ghostgraft.workers.data.core.filesystem import UNKNOWN_SIGNATURE, DatasetFileSystem
from ghostgraft.workers.data.core.image_io import (
    TYPICAL_PIXELS,
    ImageHeader,
    ignore_pillow_warnings,
    map_in_threads,
    read_header,
)
from ghostgraft.workers.data.core.report import format_errors
from ghostgraft.workers.data.core.rules import override_rules
from ghostgraft.workers.data.formats.annotations import DatasetSource, build_box_arrays, collect_ignored_boxes
from ghostgraft.workers.data.formats.autodetect import NoLabelsError, find_dataset_root, read_source
from ghostgraft.workers.data.formats.context import ReadContext
from ghostgraft.workers.data.formats.mixed_formats import create_foreign_label_finder
from ghostgraft.workers.data.formats.path_names import IMAGE_SUFFIXES, filter_by_suffix
from ghostgraft.workers.data.legacy import EARLIER_RULES
from ghostgraft.workers.data.splits import complete_splits

_MIN_THREADED_FILE_BYTES = 2**16  # for smaller images, threads contend for the GIL and take twice as long
_UNLABELLED_FORMAT = "images"


@dataclass
class DatasetScan:
    """As much of a data set as could be read. Its errors are in `context.diagnostics`."""

    path: Path
    context: ReadContext
    source: DatasetSource | None = None
    samples: list[Sample] = field(default_factory=list)
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    has_held_out_split: bool = True

    def raise_for_errors(self) -> None:
        if errors := self.context.diagnostics.errors:
            raise InputError(format_errors(self.path, errors))

    def build_dataset(self) -> Dataset:
        """Return the data set as it was read, whether or not there were errors."""
        classes = self.source.classes if self.source else ()
        splits = {split: self.splits.get(split, []) for split in SPLITS}
        return Dataset(
            classes=classes,
            train=tuple(splits["train"]),
            val=tuple(splits["val"]),
            test=tuple(splits["test"]),
            notes=self.context.diagnostics.format_notes(),
            fingerprint=compute_fingerprint(classes, splits),
            preprocess=self.source.preprocess if self.source else "none",
            has_held_out_split=self.has_held_out_split,
        )


def read_dataset(path: Path, allowed_directories: Sequence[Path] = (), fingerprint: str | None = None) -> Dataset:
    """Read a data set in any supported format. It is never written to, and nothing is downloaded.

    Args:
        path: The data set's directory, zip or main file.
        allowed_directories: If not empty, nothing that resolves outside these directories is read, listed or quoted.
        fingerprint: That of a run to be resumed. A data set with this fingerprint is returned even if it takes an
            earlier release's rules to read, or has errors that would stop a new search.

    Raises:
        InputError: If the data set has an error that stops a search.
    """
    scan = scan_dataset(path, allowed_directories)
    if fingerprint:
        dataset = scan.build_dataset()
        if dataset.fingerprint == fingerprint:
            return dataset
        for overrides in EARLIER_RULES:
            with override_rules(overrides):
                dataset = scan_dataset(path, allowed_directories).build_dataset()
            if dataset.fingerprint == fingerprint:
                return dataset
    scan.raise_for_errors()
    return scan.build_dataset()


def scan_dataset(
    path: Path, allowed_directories: Sequence[Path] = (), *, allow_unlabelled: bool = False
) -> DatasetScan:
    """Read a data set, and record its errors instead of raising them.

    Args:
        path: The data set's directory, zip or main file.
        allowed_directories: As for `read_dataset`.
        allow_unlabelled: Whether to read a directory of images with no labels as a training split.
    """
    path = make_absolute(path)
    filesystem = DatasetFileSystem(allowed_directories)
    root = path if filesystem.is_directory(path) else find_dataset_root(path, filesystem)
    scan = DatasetScan(path, ReadContext(root, filesystem, Diagnostics(root)))
    try:
        filesystem.check_allowed(path)
        if not filesystem.has_path(path):
            raise DatasetError(path, "no such file or directory.")
        if path != root and path.suffix.lower() == ".zip":
            path = unpack_archive(path, filesystem)
            scan.context = ReadContext(path, DatasetFileSystem([path], filesystem.dependencies), Diagnostics(path))
        with _suspend_full_collections(), ignore_pillow_warnings():
            _fill_scan(scan, path, allow_unlabelled)
    except DatasetError as error:
        scan.context.diagnostics.add_error(error.location, error.cause)
    return scan


def list_images(directory: Path, *extra_suffixes: str) -> list[Path]:
    """Return the images under `directory`, and its files with `extra_suffixes`, sorted, without hidden files."""
    return filter_by_suffix(DatasetFileSystem().walk_files(directory), *IMAGE_SUFFIXES, *extra_suffixes)


@contextmanager
def _suspend_full_collections() -> Iterator[None]:
    """Full garbage collections would repeatedly traverse everything that has been read, and free none of it."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _fill_scan(scan: DatasetScan, path: Path, allow_unlabelled: bool) -> None:
    context = scan.context
    try:
        source = read_source(path, context)
    except NoLabelsError:
        if not allow_unlabelled:
            raise
        images = context.select_images(context.filesystem.walk_files(path))
        source = DatasetSource(_UNLABELLED_FORMAT, (), {"train": images}, lambda image: [])
        context.diagnostics.add_note("There are no labels, so these images cannot be searched yet.")
    _check_classes(source.classes, path, context.diagnostics)
    samples = _read_samples(source, scan.path, context)
    scan.source = source
    scan.samples = list(samples.values())
    scan.splits = {
        split: [samples[image] for image in images if image in samples] for split, images in source.splits.items()
    }
    if source.format != _UNLABELLED_FORMAT:
        scan.splits, scan.has_held_out_split = complete_splits(scan.splits, source.classes, context)


def _check_classes(classes: Sequence[str], path: Path, diagnostics: Diagnostics) -> None:
    if len(classes) > MAX_CLASSES:
        raise DatasetError(path, f"names {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
    first_spellings: dict[str, str] = {}
    for name in classes:
        if first_spellings.setdefault(name.casefold(), name) != name:
            diagnostics.count_event("Classes that differ from another only in case, kept apart", name)


def _read_samples(source: DatasetSource, dataset_path: Path, context: ReadContext) -> dict[Path, Sample]:
    """The sample of each image that could be read. The others are recorded as errors."""
    diagnostics = context.diagnostics
    class_ids = {name: index for index, name in enumerate(source.classes)}
    find_foreign_labels = create_foreign_label_finder(source, context)
    images = list(dict.fromkeys(image for split_images in source.splits.values() for image in split_images))
    headers = dict(zip(images, _read_headers(images, dataset_path, context), strict=True))
    context.headers = {image: header for image, header in headers.items() if isinstance(header, ImageHeader)}
    samples = {}
    for image, header in headers.items():
        try:  # `collect_errors` would cost a generator per image
            if isinstance(header, DatasetError):
                raise header
            if header.orientation > 1:
                diagnostics.count_event("Images that are rotated by their EXIF orientation", image)
            labels = source.get_labels(image)
            if labels is None:
                _report_missing_labels(image, source.format, find_foreign_labels, diagnostics)
                labels = []
            targets = [label for label in labels if not label.ignore_reason]
            boxes, classes = build_box_arrays(targets, class_ids, diagnostics)
            samples[image] = Sample(
                path=context.embedded_images.get(image, image),
                width=header.width,
                height=header.height,
                boxes=boxes,
                classes=classes,
                digest=header.digest,
                name=diagnostics.format_path(image),
                ignored=collect_ignored_boxes(labels, class_ids, diagnostics),
            )
        except DatasetError as error:
            diagnostics.add_error(error.location, error.cause)
    return samples


def _report_missing_labels(
    image: Path, format_name: str, find_foreign_labels: Callable[[Path], Path | None], diagnostics: Diagnostics
) -> None:
    label_file = find_foreign_labels(image)
    if not label_file:
        diagnostics.add_warning("Images with no label file, taken as background", image)
        return
    advice = " If all labels are like it, remove the data.yaml or classes.txt." if format_name == "YOLO" else ""
    diagnostics.add_error(
        label_file,
        f"labels {diagnostics.format_path(image)}, but the data set is {format_name}, so the image would be read as "
        f"background. Convert this file, or remove it.{advice}",
    )


def _read_headers(images: Sequence[Path], dataset_path: Path, context: ReadContext) -> list[ImageHeader | DatasetError]:
    """Headers are cached with their files' signatures, so an unchanged image is not opened again."""
    filesystem = context.filesystem
    entry_name = make_versioned_name("headers", dataset_path)
    old_cache = read_entry(entry_name) or {}
    new_cache = {}

    def load_header(image: Path) -> ImageHeader | DatasetError:
        key = str(image)
        try:
            if key in old_cache:
                signature, fields = old_cache[key]
                if signature == filesystem.check_file(image) != UNKNOWN_SIGNATURE:
                    new_cache[key] = old_cache[key]
                    return ImageHeader(*fields)
            embedded_image = context.embedded_images.get(image)
            header = read_header(image, embedded_image.read_bytes() if embedded_image else filesystem.read_bytes(image))
        except DatasetError as error:
            return DatasetError(error.location, error.cause)  # the traceback would keep the file's bytes in memory
        new_cache[key] = (filesystem.dependencies.file_signatures[key], header)
        return header

    sampled_sizes = [filesystem.get_size(image) for image in images[:: len(images) // 32 + 1]]
    use_threads = sum(sampled_sizes) > _MIN_THREADED_FILE_BYTES * len(sampled_sizes)
    headers = list(map_in_threads(load_header, images, TYPICAL_PIXELS) if use_threads else map(load_header, images))
    if new_cache != old_cache:
        write_entry(entry_name, new_cache)
    return headers
