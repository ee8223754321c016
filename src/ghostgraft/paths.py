"""Normalization of paths that users type."""

import os
from pathlib import Path


def expand_user(path: str | Path) -> Path:
    """Expand a leading `~`. An unknown `~user` is left unchanged, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def make_absolute(path: str | Path) -> Path:
    """Return an absolute path without resolving symlinks: a symlinked data.yaml refers to images beside the link."""
    return Path(os.path.normpath(expand_user(path).absolute()))


def is_missing_or_empty(path: Path) -> bool:
    """Whether `path` does not exist, or is an empty directory."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))
