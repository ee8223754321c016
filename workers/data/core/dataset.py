"""The format-independent representation of a data set."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from ghostgraft.errors import InputError
from ghostgraft.workers.jobs import Preprocess

SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False, slots=True)
class IgnoredBoxes:
    """One image's VOC `difficult` and COCO crowd boxes. A detection on one is neither a true nor a false positive."""

    boxes: np.ndarray  # (n, 4) float32, in the coordinates of the image's other boxes
    classes: np.ndarray  # (n,) int64
    is_crowd: np.ndarray  # (n,) bool: overlap is measured over the detection's area, not over the union

    def __len__(self) -> int:
        return len(self.boxes)


NO_IGNORED_BOXES = IgnoredBoxes(np.empty((0, 4), np.float32), np.empty(0, np.int64), np.empty(0, bool))


@dataclass(frozen=True, eq=False, slots=True)  # compared by identity, since arrays have no single truth value
class Sample:
    """One image and its boxes. An image with no boxes is background."""

    path: Path
    width: int  # after EXIF rotation, as is the height
    height: int
    boxes: np.ndarray  # (n, 4) float32: x1, y1, x2, y2 as fractions of the image
    classes: np.ndarray  # (n,) int64: indices into Dataset.classes
    digest: str = ""  # SHA-256 of the image file
    crop: tuple[int, int, int, int] | None = None  # from ring preprocessing; the size and boxes then describe the crop
    name: str = ""  # the image's path relative to the data set's root
    ignored: IgnoredBoxes = NO_IGNORED_BOXES  # not among `boxes`, so never a training target


@dataclass(frozen=True)
class Dataset:
    """Three disjoint splits, each with at least one box."""

    classes: tuple[str, ...]
    train: tuple[Sample, ...]
    val: tuple[Sample, ...]
    test: tuple[Sample, ...]
    notes: tuple[str, ...]  # everything that was skipped, corrected or split
    fingerprint: str
    preprocess: Preprocess = "none"  # the preprocessing that its samples already have
    has_held_out_split: bool = True  # False where the validation and test splits were taken from the training images

    @property
    def splits(self) -> dict[str, tuple[Sample, ...]]:
        return dict(zip(SPLITS, (self.train, self.val, self.test), strict=True))

    @property
    def samples(self) -> tuple[Sample, ...]:
        return self.train + self.val + self.test

    def dump_membership(self) -> bytes:
        """Return JSON that maps each split to its images' digests, by image name."""
        membership = {
            split: {sample.name or sample.digest: sample.digest for sample in samples}
            for split, samples in self.splits.items()
        }
        return json.dumps(membership, indent=1).encode()

    def map_samples(self, function: Callable[[Sample], Sample]) -> "Dataset":
        """Return a copy with `function` applied to each sample, in the order of `samples`."""
        train, val, test = (tuple(map(function, samples)) for samples in self.splits.values())
        return replace(self, train=train, val=val, test=test)

    def map_classes(self, names: Sequence[str], mapping: Mapping[str, int | None]) -> "Dataset":
        """Return a copy with other classes and the same fingerprint.

        Args:
            names: The new class names.
            mapping: For each current class name, its index in `names`, or None to drop its boxes.
        """
        new_indices = np.array([-1 if mapping[name] is None else mapping[name] for name in self.classes], np.int64)
        mapped = self.map_samples(lambda sample: _map_sample_classes(sample, new_indices))
        for split, samples in mapped.splits.items():
            if not any(len(sample.boxes) for sample in samples):
                mapped_names = ", ".join(name for name in self.classes if mapping[name] is not None) or "none"
                raise InputError(f"The {split} split has no box of the classes that the model detects: {mapped_names}.")
        return replace(mapped, classes=tuple(names))


def _map_sample_classes(sample: Sample, new_indices: np.ndarray) -> Sample:
    """`new_indices` holds each class's new index, or -1 to drop its boxes."""
    ignored = sample.ignored
    if ignored:
        mask = new_indices[ignored.classes] >= 0
        ignored = IgnoredBoxes(ignored.boxes[mask], new_indices[ignored.classes[mask]], ignored.is_crowd[mask])
    classes = new_indices[sample.classes]
    return replace(sample, boxes=sample.boxes[classes >= 0], classes=classes[classes >= 0], ignored=ignored)


def compute_fingerprint(classes: Sequence[str], splits: Mapping[str, Sequence[Sample]]) -> str:
    """Return a digest of the content, which is independent of file names, label order and class numbering.

    Args:
        classes: The names that the samples' class indices refer to.
        splits: The samples of each of SPLITS.
    """

    def sort_rows(class_indices: np.ndarray, *columns: np.ndarray) -> list[tuple[Any, ...]]:
        names = (classes[index] for index in class_indices)
        return sorted(zip(names, *(column.tolist() for column in columns), strict=True))

    def build_entry(sample: Sample) -> tuple[Any, ...]:
        entry = (sample.digest, sort_rows(sample.classes, sample.boxes))
        ignored = sample.ignored
        return (*entry, sort_rows(ignored.classes, ignored.boxes, ignored.is_crowd)) if ignored else entry

    def iterate_sorted_entries(samples: Sequence[Sample]) -> Iterator[tuple[Any, ...]]:
        get_digest = attrgetter("digest")
        for _, duplicates in groupby(sorted(samples, key=get_digest), get_digest):
            yield from sorted(map(build_entry, duplicates))

    # Hashes the JSON of [classes, train, val, test] incrementally: the whole text would take 1 kB per image.
    digest = hashlib.sha256(f"[{json.dumps(sorted(classes))}".encode())
    for split in SPLITS:
        digest.update(b", [")
        for index, entry in enumerate(iterate_sorted_entries(splits[split])):
            digest.update(f"{', ' if index else ''}{json.dumps(entry)}".encode())
        digest.update(b"]")
    digest.update(b"]")
    return digest.hexdigest()


def check_output_path(
    output_path: Path, data_path: Path, dataset: Dataset | None = None, *, strict: bool = False
) -> None:
    """Raise InputError if `output_path` is inside the data set's directory.

    The working directory is exempt, because a project directory may hold both data.yaml and results.

    Args:
        output_path: The file or directory to be written.
        data_path: The data set's directory, archive or main file.
        dataset: If given, the directories of its images are protected too.
        strict: Protect the directory `data_path` even if it is the working directory. This is for images and copies,
            which the next read of that directory would treat as part of the data set.
    """
    directories = {sample.path.parent for sample in dataset.samples} if dataset else set()
    if strict and data_path.is_dir():
        directories.add(data_path)
    elif data_path.is_dir() or data_path.suffix.lower() != ".zip":
        root = data_path if data_path.is_dir() else data_path.parent
        directories |= {root.resolve()} - {Path.cwd().resolve()}
    for directory in directories:
        if output_path.resolve().is_relative_to(directory.resolve()):
            raise InputError(
                f"{output_path} is inside the data set's directory {directory}, which is never written to."
            )
