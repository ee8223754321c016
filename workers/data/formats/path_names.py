"""What file and directory names indicate. Nothing here accesses the file system."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

IMAGE_SUFFIXES = (".avif", ".bmp", ".jfif", ".jp2", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp")
SPLIT_BY_NAME = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}

_ANNOTATION_NAME = re.compile("anno|label|json", re.IGNORECASE)

ImagesBySplit = dict[str, list[Path]]


def normalize_name(name: str) -> str:
    """Return one spelling for names that differ only in case, Unicode composition, or a synonym of a split."""
    name = unicodedata.normalize("NFC", name).casefold()
    return SPLIT_BY_NAME.get(name, name)


def infer_split(names: Sequence[str]) -> str:
    """Return the split of the last word in `names` that denotes one, as in `instances_val2017`; or ""."""
    words = re.findall(r"[a-z]+", "/".join(names).lower())
    return next((SPLIT_BY_NAME[word] for word in reversed(words) if word in SPLIT_BY_NAME), "")


def is_in_other_split(path: Path, other_path: Path) -> bool:
    """Whether the directories that the files `path` and `other_path` do not share denote different splits."""
    prefix_length = count_common_prefix([path.parts, other_path.parts])
    splits = {infer_split(file.parts[prefix_length:-1]) for file in (path, other_path)}
    return len(splits - {""}) > 1


def has_annotation_name(directory: Path) -> bool:
    """Whether the directory's name starts like `annotations`, `labels` or `json`."""
    return bool(_ANNOTATION_NAME.match(directory.name))


def count_common_prefix(sequences: Iterable[Sequence[str]]) -> int:
    """Return the number of leading items that all `sequences` share."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))))


def filter_by_suffix(paths: Iterable[Path], *suffixes: str) -> list[Path]:
    """Return the `paths` whose names end, in any case, with one of the lower-case `suffixes`."""
    return [path for path in paths if path.name.lower().endswith(suffixes)]


def sort_unique_paths(paths: Iterable[Path]) -> list[Path]:
    return sorted(set(paths), key=lambda path: path.parts)
