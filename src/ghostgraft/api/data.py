"""Checking and preparing data sets."""

from pathlib import Path

from ghostgraft.errors import InputError
from ghostgraft.extras import require_search_extra
from ghostgraft.paths import make_absolute
from ghostgraft.workers.data.core.report import DataReport, Problem

__all__ = ["DataReport", "Problem", "check_data", "prepare_data"]

_MAX_IMGSZ = 2**16


def check_data(path: str | Path, *, sheet: str | Path | None = None, imgsz: int = 640) -> DataReport:
    """Read a data set as a search would. Its errors are listed in the report's `problems`, and are not raised.

    Args:
        path: The data set's directory or zip, or the file that describes it.
        sheet: A .jpg or .png file for the contact sheet. By default it is written to the cache.
        imgsz: The report's `box_sizes` describes the boxes after each image's long side is resized to this.
    """
    from ghostgraft.workers.data.commands.check import check_dataset

    if sheet and Path(sheet).suffix.lower() not in (".jpg", ".jpeg", ".png"):
        raise InputError(f"The contact sheet {sheet} must end in .jpg or .png.")
    if not 1 <= imgsz <= _MAX_IMGSZ:
        raise InputError(f"imgsz must be from 1 to {_MAX_IMGSZ}, but is {imgsz}.")
    return check_dataset(make_absolute(path), make_absolute(sheet) if sheet else None, imgsz)


def prepare_data(path: str | Path, out: str | Path, *, preprocess: str = "none") -> DataReport:
    """Write a clean copy of a data set in YOLO format.

    Args:
        path: The data set's directory or zip, or the file that describes it.
        out: A new or empty directory for the copy.
        preprocess: "none" or "ring".
    """
    if preprocess not in ("none", "ring"):
        raise InputError(f"Unknown preprocessing {preprocess!r}. Use ring or none.")
    require_search_extra("data prepare")
    from ghostgraft.workers.data.commands.prepare import prepare_dataset

    return prepare_dataset(make_absolute(path), make_absolute(out), "ring" if preprocess == "ring" else "none")
