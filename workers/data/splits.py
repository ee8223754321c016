"""From the splits that a data set came with, to training, validation and test splits with no leakage between them."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from ghostgraft.workers.data.core.dataset import SPLITS, Sample
from ghostgraft.workers.data.core.diagnostics import DatasetError, Diagnostics, SourceLocation
from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.context import ReadContext

SEED = b"ghostgraft splits 1"  # fixed, so that runs with different seeds are scored on the same images
SPLIT_RATIOS = (70, 15, 15)
MIN_RELIABLE_TEST_IMAGES = 100

_ROBOFLOW_COPY = re.compile(r"(.+?)\.rf\.[0-9A-Za-z]+.*")  # up to the first `.rf.`, since exports get exported again


def complete_splits(
    source_splits: Mapping[str, list[Sample]], classes: Sequence[str], context: ReadContext
) -> tuple[dict[str, list[Sample]], bool]:
    """Remove leaked images from the validation and test splits, and create those splits where they are missing.

    Args:
        source_splits: The samples of each split that the data set defines.
        classes: The class names, for stratification.
        context: Receives the notes and warnings.

    Returns:
        The three splits, and whether validation and test come from outside the source's training split.
    """
    diagnostics = context.diagnostics
    train, source_val, source_test = (source_splits.get(split, []) for split in SPLITS)
    if not train:
        raise DatasetError(context.root, "the training split has no images.")
    for split_name, samples in (("training", train), ("validation", source_val)):
        if samples and not _has_boxes(samples):
            raise DatasetError(
                context.root,
                f"the {split_name} split has no boxes. Labels are missing or empty for all its {len(samples)} images, "
                f"such as {samples[0].name}.",
            )
    val = _remove_leaked_samples(source_val, "validation", train, context)
    # A validation image that was removed can still link a test image to a training image.
    test = _remove_leaked_samples(source_test, "test", train + source_val, context)
    has_held_out_split = bool(val or test)
    if not has_held_out_split:
        train, val, test = _divide_samples(train, "training", SPLIT_RATIOS, classes, context)
        diagnostics.add_note(
            f"With no validation or test split, the training images were divided: {len(train)} to train, {len(val)} "
            f"to validate and {len(test)} to test. A model that was already trained on this data set has seen them all."
        )
    elif not val or not test:  # never taken from the training split, which a user's model has seen
        missing_name = "test" if val else "validation"
        present_name = "validation" if val else "test"
        val, test = _divide_samples(val or test, present_name, (1, 1), classes, context)
        diagnostics.add_note(
            f"With no {missing_name} split, the {present_name} split was halved: {len(val)} to validate and "
            f"{len(test)} to test."
        )
    # Digest order is independent of file names, which often group the images by class.
    splits = {
        split: sorted(samples, key=lambda sample: sample.digest)
        for split, samples in zip(SPLITS, (train, val, test), strict=True)
    }
    _add_split_notes(splits, classes, diagnostics)
    return splits, has_held_out_split


def _add_split_notes(splits: Mapping[str, list[Sample]], classes: Sequence[str], diagnostics: Diagnostics) -> None:
    for split, samples in splits.items():
        for name in sorted(set(classes) - _collect_class_names(samples, classes)):
            diagnostics.count_event(f"Classes with no box in the {split} split", name)
        for previous, sample in pairwise(samples):
            if sample.digest == previous.digest:
                diagnostics.count_event("Images that repeat another of their split, kept", sample.name)
    image_count = len(splits["test"])
    if image_count < MIN_RELIABLE_TEST_IMAGES:
        box_count = sum(len(sample.boxes) for sample in splits["test"])
        diagnostics.add_note(
            f"With so few test images ({image_count}), the confidence interval of the test mAP is about "
            f"{math.sqrt(1000 / image_count):.0f} times as wide as with 1,000 images, and one missed box costs "
            f"{100 / box_count:.2g} points of recall. An interval that includes 0 does not show that two models are "
            "equally good."
        )


def _has_boxes(samples: Iterable[Sample]) -> bool:
    return any(len(sample.boxes) for sample in samples)


def _collect_class_names(samples: Iterable[Sample], classes: Sequence[str]) -> set[str]:
    return {classes[index] for sample in samples for index in sample.classes.tolist()}


def _remove_leaked_samples(
    samples: list[Sample], split_name: str, earlier_samples: list[Sample], context: ReadContext
) -> list[Sample]:
    """`samples` without the duplicates and copies of `earlier_samples`; empty if no box remains to be scored."""
    if not samples:
        return []
    diagnostics = context.diagnostics
    earlier_digests = {sample.digest for sample in earlier_samples}
    copies = find_leaked_copies(samples, earlier_samples)
    remaining = []
    for sample in samples:
        if sample.digest in earlier_digests:
            event = f"Images of the {split_name} split that are also in an earlier split, left out"
            diagnostics.add_warning(event, context.root / sample.name)
        elif sample in copies:
            event = f"Images of the {split_name} split that are Roboflow copies of an earlier split's, left out"
            diagnostics.add_warning(event, context.root / sample.name)
        else:
            remaining.append(sample)
    if remaining and not _has_boxes(remaining):
        location = SourceLocation(context.root, item=f"{split_name}: {len(remaining)} images")
        diagnostics.add_warning("Splits with no boxes, left out", location)
        return []
    return remaining


@allow_override
def find_leaked_copies(samples: list[Sample], earlier_samples: list[Sample]) -> set[Sample]:
    """Group the copies among `samples` and `earlier_samples`. Return the members of groups with one of the latter."""
    earlier_digests = {sample.digest for sample in earlier_samples}
    groups = _group_copies(earlier_samples + samples)
    return {sample for group in groups if group[0].digest in earlier_digests for sample in group}


@allow_override
def parse_photo_names(file_names: Sequence[str]) -> list[str | None]:
    """Return Roboflow's source photo for each of `file_names`: `a_jpg` for a_jpg.rf.1f.jpg, and then also for a.jpg."""
    matches = (_ROBOFLOW_COPY.fullmatch(name.rpartition(".")[0]) for name in file_names)
    photos = [match[1] if match else None for match in matches]
    copied_photos = set(photos)
    for index, file_name in enumerate(file_names):
        photo = file_name.replace(".", "_")
        if not photos[index] and photo in copied_photos:
            photos[index] = photo
    return photos


def _group_copies(samples: list[Sample]) -> list[list[Sample]]:
    """Union-find over the samples that must share a split: identical files, and copies of one photo."""
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)  # path splitting
            key = parent
        return key

    file_names = [sample.name.rpartition("/")[2] for sample in samples]
    for sample, photo in zip(samples, parse_photo_names(file_names), strict=True):
        if photo:
            parents[find_root(sample.digest)] = find_root(f"photo {photo}")
    groups = defaultdict(list)
    for sample in samples:
        groups[find_root(sample.digest)].append(sample)
    return list(groups.values())


def _divide_samples(
    samples: list[Sample], split_name: str, ratios: Sequence[int], classes: Sequence[str], context: ReadContext
) -> list[list[Sample]]:
    """Stratify: sort the groups by their rarest class, and add each to the part that is furthest below its ratio."""
    groups = _group_copies(samples)
    labelled_count = sum(map(_has_boxes, groups))
    if labelled_count < len(ratios):
        raise DatasetError(
            context.root,
            f"too few images to make the missing splits. That takes {len(ratios)} different images with boxes in the "
            f"{split_name} split, which has {labelled_count}. Copies of one photo count as one.",
        )
    frequencies = Counter(name for group in groups for name in _collect_class_names(group, classes))
    background_rank = (len(groups) + 1, "")  # last, so that the first group of each part has boxes

    def compute_sort_key(group: list[Sample]) -> tuple[tuple[int, str], bytes]:
        class_ranks = ((frequencies[name], name) for name in _collect_class_names(group, classes))
        min_digest = min(sample.digest for sample in group)
        return min(class_ranks, default=background_rank), hashlib.sha256(SEED + min_digest.encode()).digest()

    parts: list[list[Sample]] = [[] for _ in ratios]
    for group in sorted(groups, key=compute_sort_key):
        emptiest_index = min(range(len(ratios)), key=lambda index: len(parts[index]) / ratios[index])
        parts[emptiest_index].extend(group)
    return parts
