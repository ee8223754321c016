"""Atomic file replacement."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, so that a kill at any moment leaves either the old content or the new."""
    # pandas skips names that start with a dot. A resume deletes the `.draft` files that a killed process left.
    temporary_path = path.with_name(f".{path.name}.draft")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        error.filename = str(path)  # the error of a failed write() has no filename
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
