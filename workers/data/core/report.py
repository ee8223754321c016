"""The result of `data check` and `data prepare`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, Field

from ghostgraft.text import escape_unprintable
from ghostgraft.workers.data.core.box_sizes import BoxSizes


@dataclass(frozen=True, slots=True)
class Problem:
    file: str  # relative to the data set's root
    line: int | None
    item: str | None  # within the file, such as "annotation 17"
    cause: str
    stops: bool  # True for an error, which stops a search; False for a warning

    @property
    def location(self) -> str:
        file = None if self.file == "." and self.item else self.file
        line = f"line {self.line}" if self.line else None
        return ", ".join(filter(None, [file, line, self.item]))

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}"


class DataReport(BaseModel, frozen=True):
    path: Path
    usable: bool  # whether a search would start
    format: str | None
    images: int
    boxes: int
    classes: tuple[str, ...]
    splits: dict[str, int]  # the image count of each split, as a search would use it
    class_counts: dict[str, dict[str, int]]  # box counts, by class and split
    problems: tuple[Problem, ...]
    notes: tuple[str, ...]
    problem_notes: tuple[str, ...] = Field(default=(), exclude=True)  # the `notes` that only count some `problems`
    sheet: Path | None = None  # the contact sheet: some images with their boxes
    ignored_boxes: int = 0  # VOC `difficult` and COCO crowd boxes, which `boxes` does not count
    box_sizes: BoxSizes | None = None  # from `data check`, where there are boxes


def format_errors(path: Path, errors: Sequence[Problem]) -> str:
    """Return one message with the first of `errors` in the data set at `path`, and the count of the others."""
    first_error = errors[0]
    path_text = escape_unprintable(str(path))
    suffix = f" ({len(errors) - 1} more: `ghostgraft data check` lists them all.)" if len(errors) > 1 else ""
    if first_error.file in (".", path.name, path_text):
        return f"{replace(first_error, file=path_text)}{suffix}"
    return f"{path_text}: {first_error}{suffix}"
