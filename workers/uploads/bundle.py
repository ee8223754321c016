"""The upload format of a data set: one JSON Lines file of labels, which refers to its images by digest.

The user's annotation files are parsed on the client. A bundle contains no paths, so it cannot refer to anything
outside the blob store.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.model_names import MAX_CLASSES
from ghostgraft.text import replace_surrogates
from ghostgraft.workers.data import Dataset, Sample, read_dataset
from ghostgraft.workers.data.core.dataset import NO_IGNORED_BOXES, IgnoredBoxes
from ghostgraft.workers.data.legacy import infer_held_out_split
from ghostgraft.workers.jobs import Preprocess
from ghostgraft.workers.uploads.blob_store import BlobStore, Digest

BUNDLE_SUFFIX = ".bundle"
MAX_IMAGES = 200_000

_MAX_LINE_BYTES = 2**22

_Coordinate = Annotated[float, Field(ge=0, le=1)]
_Box = tuple[_Coordinate, _Coordinate, _Coordinate, _Coordinate]
_ClassIndex = Annotated[int, Field(ge=0)]
_SideLength = Annotated[int, Field(ge=1, le=2**16)]
_ImageCount = Annotated[int, Field(ge=1)]


class _IgnoredBox(NamedTuple):
    box: _Box
    class_index: _ClassIndex
    is_crowd: bool


class _ImageRecord(BaseModel):
    digest: Digest
    name: str = ""  # only for the run's splits.json; never opened
    width: _SideLength
    height: _SideLength
    boxes: list[_Box]
    classes: list[_ClassIndex]
    ignored: list[_IgnoredBox] = []

    @classmethod
    def from_sample(cls, sample: Sample) -> Self:
        ignored = sample.ignored
        return cls(
            digest=sample.digest,
            name=replace_surrogates(sample.name),
            width=sample.width,
            height=sample.height,
            boxes=sample.boxes.tolist(),
            classes=sample.classes.tolist(),
            ignored=list(map(_IgnoredBox, ignored.boxes.tolist(), ignored.classes.tolist(), ignored.is_crowd.tolist())),
        )

    def to_sample(self, store: BlobStore) -> Sample:
        return Sample(
            Path(store.get_path(self.digest)),
            self.width,
            self.height,
            np.array(self.boxes, np.float32).reshape(-1, 4),
            np.array(self.classes, np.int64),
            self.digest,
            name=self.name,
            ignored=_to_ignored_boxes(self.ignored),
        )


class _Header(BaseModel):
    classes: tuple[str, ...] = Field(min_length=1, max_length=MAX_CLASSES)
    notes: tuple[str, ...]
    fingerprint: Digest
    preprocess: Preprocess = "none"
    counts: tuple[_ImageCount, _ImageCount, _ImageCount]  # train, val, test
    has_held_out_split: bool | None = None  # None in a bundle of release 0.3.2 or earlier

    @model_validator(mode="after")
    def _check_unique_classes(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("a class name occurs twice")
        return self


def write_bundle(dataset: Dataset, path: Path) -> None:
    """Write `dataset` to `path`: a header line, then one line per image of the train, val and test splits."""
    counts = (len(dataset.train), len(dataset.val), len(dataset.test))
    _check_image_count(sum(counts))
    header = _Header(
        classes=dataset.classes,
        notes=dataset.notes,
        fingerprint=dataset.fingerprint,
        preprocess=dataset.preprocess,
        counts=counts,
        has_held_out_split=dataset.has_held_out_split,
    )
    records = chain([header], map(_ImageRecord.from_sample, dataset.samples))
    with path.open("wb") as file:
        file.writelines(f"{record.model_dump_json()}\n".encode() for record in records)


def open_dataset(path: Path, allowed_directories: Sequence[Path] = (), fingerprint: str | None = None) -> Dataset:
    """Read an uploaded bundle, or else a data set in any format that `read_dataset` accepts.

    Args:
        path: The bundle's named link in a blob store, or the data set.
        allowed_directories: If not empty, the only directories that may be read. A bundle's store must be one of them.
        fingerprint: That of the run being resumed, if any. It is passed to `read_dataset`.
    """
    if path.suffix == BUNDLE_SUFFIX and (not allowed_directories or _get_store(path).directory in allowed_directories):
        return _read_bundle(path)
    return read_dataset(path, allowed_directories, fingerprint)


def check_bundle(path: Path) -> None:
    """Raise InputError unless the bundle at `path` is valid and all its images have been uploaded."""
    store = _get_store(path)
    with _open_bundle(path) as (_, images):
        for image in images:
            if not store.has_blob(image.digest):
                raise ValueError(f"the image {image.digest} has not been uploaded")


def _get_store(bundle_path: Path) -> BlobStore:
    return BlobStore(bundle_path.parents[1])


def _read_bundle(path: Path) -> Dataset:
    store = _get_store(path)
    with _open_bundle(path) as (header, images):
        samples = (image.to_sample(store) for image in images)
        train, val, test = (tuple(islice(samples, count)) for count in header.counts)
    has_held_out_split = header.has_held_out_split
    if has_held_out_split is None:
        has_held_out_split = infer_held_out_split(header.notes)
    return Dataset(
        header.classes, train, val, test, header.notes, header.fingerprint, header.preprocess, has_held_out_split
    )


@contextmanager
def _open_bundle(path: Path) -> Iterator[tuple[_Header, Iterator[_ImageRecord]]]:
    """Yield the header and a lazy iterator over the images. A ValueError in the block becomes an InputError."""
    try:
        with path.open("rb") as file:
            header = _Header.model_validate_json(file.readline(_MAX_LINE_BYTES))
            image_count = sum(header.counts)
            _check_image_count(image_count)
            yield header, (_parse_image(file.readline(_MAX_LINE_BYTES), header) for _ in range(image_count))
    except FileNotFoundError:
        raise InputError(f"The uploaded data is not at {path}. Give the path of your own copy with --data.") from None
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise InputError(f"The uploaded data set is not valid: {cause}") from error


def _parse_image(line: bytes, header: _Header) -> _ImageRecord:
    image = _ImageRecord.model_validate_json(line)
    class_indices = [*image.classes, *(box.class_index for box in image.ignored)]
    if len(image.boxes) != len(image.classes) or max(class_indices, default=0) >= len(header.classes):
        raise ValueError(f"the labels of the image {image.digest} do not match its classes")
    return image


def _to_ignored_boxes(rows: Sequence[_IgnoredBox]) -> IgnoredBoxes:
    if not rows:
        return NO_IGNORED_BOXES
    boxes, classes, is_crowd = zip(*rows, strict=True)
    return IgnoredBoxes(np.array(boxes, np.float32), np.array(classes, np.int64), np.array(is_crowd, bool))


def _check_image_count(image_count: int) -> None:
    if image_count > MAX_IMAGES:
        raise InputError(f"An upload may hold {MAX_IMAGES:,} images at most, and this has {image_count:,}.")
