"""`data prepare`: a clean copy in YOLO format, which stock ultralytics reads as ghostgraft does."""

import io
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import yaml
from PIL import Image

from ghostgraft.errors import InputError
from ghostgraft.paths import is_missing_or_empty
from ghostgraft.workers.data.commands.report_builder import build_report
from ghostgraft.workers.data.core.dataset import Dataset, Sample, check_output_path
from ghostgraft.workers.data.core.image_io import (
    estimate_max_pixels,
    map_in_threads,
    open_image,
    read_header,
    read_sample_bytes,
    read_sample_pixels,
)
from ghostgraft.workers.data.core.report import DataReport
from ghostgraft.workers.data.formats.path_names import normalize_name
from ghostgraft.workers.data.preprocess import apply_preprocessing
from ghostgraft.workers.data.reader import scan_dataset
from ghostgraft.workers.jobs import Preprocess

_NON_PORTABLE_CHARACTER = re.compile(r'[<>:"\\|?*]')


def prepare_dataset(path: Path, output_directory: Path, preprocess: Preprocess) -> DataReport:
    """Write a complete copy or nothing. Return the report on the original, with the copy as its path.

    Args:
        path: The data set's directory, zip or main file.
        output_directory: A new or empty directory outside the data set.
        preprocess: The preprocessing to apply to the copy. With any but "none", the images need no labels.
    """
    if not is_missing_or_empty(output_directory):
        raise InputError(f"{output_directory} exists already. Give --out a new or empty directory.")
    check_output_path(output_directory, path, strict=True)
    scan = scan_dataset(path, allow_unlabelled=preprocess != "none")
    scan.raise_for_errors()
    dataset = scan.build_dataset()
    check_output_path(output_directory, path, dataset)
    dataset = apply_preprocessing(dataset, preprocess)
    _write_atomically(dataset, output_directory)
    report = build_report(scan, None)
    notes = dataset.notes
    if report.ignored_boxes:
        notes += (
            f"Difficult and crowd boxes, which YOLO format cannot mark, left out of the copy: {report.ignored_boxes}. "
            "In a search on the copy, a detection on one counts as a false positive.",
        )
    return report.model_copy(update={"path": output_directory, "notes": notes})


def _write_atomically(dataset: Dataset, output_directory: Path) -> None:
    # An existing directory is filled, not replaced, since it may be a mount point or a working directory.
    directory_exists = output_directory.exists()
    parent = output_directory if directory_exists else output_directory.parent
    temporary_directory = parent / f".preparing-{uuid.uuid4().hex[:8]}"
    try:
        _write_dataset(dataset, temporary_directory)
        if directory_exists:
            for entry in sorted(temporary_directory.iterdir(), reverse=True):  # data.yaml last
                entry.rename(output_directory / entry.name)
        else:
            temporary_directory.rename(output_directory)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _write_dataset(dataset: Dataset, directory: Path) -> None:
    splits = {split: samples for split, samples in dataset.splits.items() if samples}
    directory.mkdir(parents=True)
    for split, samples in splits.items():
        label_directory = directory / "labels" / split if dataset.classes else None
        _write_split(samples, directory / "images" / split, label_directory)
    if dataset.classes:
        config: dict[str, object] = {split: f"images/{split}" for split in splits}
        config["names"] = dict(enumerate(dataset.classes))
        if dataset.preprocess != "none":
            config["preprocess"] = dataset.preprocess
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        (directory / "data.yaml").write_text(text, encoding="utf-8")


def _write_split(samples: Sequence[Sample], image_directory: Path, label_directory: Path | None) -> None:
    stems = dict(zip(samples, _generate_unique_stems(samples), strict=True))

    def write_sample(sample: Sample) -> None:
        data, suffix = _encode_portable_image(sample)
        (image_directory / f"{stems[sample]}{suffix}").write_bytes(data)
        if label_directory:
            text = "".join(_format_rows(sample))
            (label_directory / f"{stems[sample]}.txt").write_text(text, encoding="utf-8", newline="\n")

    image_directory.mkdir(parents=True)
    if label_directory:
        label_directory.mkdir(parents=True)
    list(map_in_threads(write_sample, samples, estimate_max_pixels(samples)))


def _generate_unique_stems(samples: Sequence[Sample]) -> Iterator[str]:
    """The images' original stems, with a number appended where several directories used the same one."""
    use_counts: dict[str, int] = {}
    for sample in samples:
        original_stem = _NON_PORTABLE_CHARACTER.sub("_", PurePosixPath(sample.name).stem)
        original_key = normalize_name(original_stem)
        stem = original_stem
        while normalize_name(stem) in use_counts:
            use_counts[original_key] += 1
            stem = f"{original_stem}-{use_counts[original_key]}"
        use_counts[normalize_name(stem)] = 1
        yield stem


def _encode_portable_image(sample: Sample) -> tuple[bytes, str]:
    """Returns the content and suffix of the copy.

    That is the original file if all tools decode it alike. Otherwise it is upright 8-bit RGB, which is lossless unless
    the original is an uncropped JPEG.
    """
    data = read_sample_bytes(sample)
    with open_image(sample.path, data) as image:
        is_jpeg = image.format in ("JPEG", "MPO")
        is_portable = image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L")
    if is_portable and not sample.crop and read_header(sample.path, data).orientation <= 1:
        return data, ".jpg" if is_jpeg else ".png"
    image = Image.fromarray(read_sample_pixels(sample))
    buffer = io.BytesIO()
    if is_jpeg and not sample.crop:
        image.save(buffer, "JPEG", quality=95, subsampling=0)
        return buffer.getvalue(), ".jpg"
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue(), ".png"


def _format_rows(sample: Sample) -> Iterator[str]:
    for class_id, (x1, y1, x2, y2) in zip(sample.classes.tolist(), sample.boxes.tolist(), strict=True):
        yield f"{class_id} {(x1 + x2) / 2:.8f} {(y1 + y2) / 2:.8f} {x2 - x1:.8f} {y2 - y1:.8f}\n"
