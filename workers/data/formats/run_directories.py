"""Output directories of ghostgraft, ultralytics and YOLOv5 inside a data set, whose plots would be read as images."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ghostgraft.workers.data.core.rules import allow_override
from ghostgraft.workers.data.formats.context import ReadContext

_SETTINGS_FILES = ("run.json", "args.yaml", "opt.yaml")
_TRAINING_SETTING = re.compile(rb"^epochs:", re.MULTILINE)
# Validation and prediction write no settings file, so only their default paths identify them.
_DEFAULT_PATH = re.compile(r"(.*/)?runs/((detect|segment|pose|obb|classify)/[^/]+|(train|val|test)/exp\d*)")


def exclude_runs(files: Sequence[Path], context: ReadContext) -> list[Path]:
    """Return the `files` that are in no run's output directory."""
    directories = sorted(find_run_directories(files, context))
    for directory in directories:
        context.diagnostics.count_event("Directories that hold a run, ignored", directory)
    prefixes = tuple(f"{directory}{os.sep}" for directory in directories)
    return [file for file in files if not str(file).startswith(prefixes)]


@allow_override
def find_run_directories(files: Sequence[Path], context: ReadContext) -> set[Path]:
    """Return the ancestors of `files` under `context.root` that have a run's settings file or default path."""
    with_settings = {
        file.parent
        for file in files
        if file.name in _SETTINGS_FILES
        and file.parent != context.root
        and (context.filesystem.is_directory(file.parent / "weights") or _has_training_settings(file, context))
    }
    parents = {file.parent for file in files}
    ancestors = {ancestor for parent in parents for ancestor in (parent, *parent.parents)}
    with_default_path = {
        directory
        for directory in ancestors
        if directory.is_relative_to(context.root)
        and _DEFAULT_PATH.fullmatch(context.diagnostics.format_path(directory))
    }
    return with_settings | with_default_path


def _has_training_settings(file: Path, context: ReadContext) -> bool:
    """False for a settings file that was copied next to a data set's `images` or `labels` directory."""
    has_data = any(context.filesystem.is_directory(file.parent / name) for name in ("images", "labels"))
    return not has_data and bool(_TRAINING_SETTING.search(context.filesystem.read_bytes(file)))
