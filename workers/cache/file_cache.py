"""The data set cache: content-addressed entries that are shared between processes, with a limit on their total size.

A process holds a claim on each entry that it uses, until it exits. When the limit is exceeded, unclaimed entries are
evicted, least recently used first.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ghostgraft.errors import InputError
from ghostgraft.workers.cache.paths import get_cache_directory

if TYPE_CHECKING:
    from filelock import BaseFileLock

DEFAULT_LIMIT_GB = 20

# Processes of different releases can share a cache, so these three names must not change.
_SUBDIRECTORY = "data"
_TEMPORARY_SUFFIX = ".draft"
_GLOBAL_LOCK_NAME = "shelf"

_RESERVED_BYTES = 2**28  # left free on the disk for the run directory
_DISK_FULL_ADVICE = "Free some space, or set GHOSTGRAFT_CACHE to a directory on a larger disk."
_DATA_PACKAGE = Path(__file__).parents[1] / "data"


class CacheFullError(InputError):
    """An entry would not fit on the disk even if all unclaimed entries were evicted."""


def make_entry_name(key: object, suffix: str) -> str:
    """Return the entry's path relative to the cache directory.

    Args:
        key: Anything JSON-serializable that determines the entry's content.
        suffix: The file name's extension, with its dot.
    """
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
    return f"{_SUBDIRECTORY}/{digest[:40]}{suffix}"


def make_versioned_name(*key: object) -> str:
    """Return the name of a JSON entry that is invalidated by any change to the data set readers' source files."""
    yaml_spec = find_spec("ghostgraft.yaml_io")  # not imported, since a cached `data check` needs no PyYAML
    assert yaml_spec and yaml_spec.origin
    source_files = sorted([*_DATA_PACKAGE.rglob("*.py"), Path(yaml_spec.origin)], key=str)
    code_version = [(file.name, file.stat().st_mtime_ns) for file in source_files]
    return make_entry_name([code_version, *map(str, key)], ".json")


def ensure_entry(name: str, size_bytes: int, build: Callable[[Path], object], *, rebuild: bool = False) -> Path:
    """Claim an entry and return its path. If it is missing, one process builds it while the others wait.

    Args:
        name: The result of `make_entry_name`.
        size_bytes: The entry's approximate size, which is freed before it is built.
        build: Writes the file or directory to the temporary path that it is given.
        rebuild: Whether to replace an existing entry.
    """
    path = get_cache_directory() / name
    directory = path.parent
    try:
        with _create_global_lock(directory):
            claim_directory, _ = _acquire_claim_directory(directory, os.getpid())
            claim_directory.mkdir(parents=True, exist_ok=True)
            (claim_directory / path.name).touch()
        with _create_lock(directory / "locks" / path.name):
            if rebuild or not path.exists():
                _build_entry(path, size_bytes, build)
            os.utime(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(f"The disk of the cache, {directory}, is full. {_DISK_FULL_ADVICE}") from error
        if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            raise OSError(
                f"The cache, {directory}, cannot be written. Set GHOSTGRAFT_CACHE to another directory."
            ) from error
        raise
    return path


def store_bytes(content: bytes, suffix: str) -> Path:
    """Return the path of a cached file that holds `content` and has the extension `suffix`."""
    name = make_entry_name(hashlib.sha256(content).hexdigest(), suffix)
    return ensure_entry(name, len(content), lambda path: path.write_bytes(content))


def read_entry(name: str) -> Any:
    """Return the value that `write_entry` stored under `name`, or None if the entry is missing or corrupt."""
    with suppress(OSError, ValueError):
        return json.loads((get_cache_directory() / name).read_bytes())


def write_entry(name: str, value: object) -> None:
    """Store `value` as JSON under `name`, a result of `make_entry_name`.

    Such entries only save time, so a full or read-only cache is not an error.
    """
    content = json.dumps(value).encode()
    with suppress(OSError, CacheFullError):
        ensure_entry(name, len(content), lambda path: path.write_bytes(content), rebuild=True)


def _build_entry(path: Path, size_bytes: int, build: Callable[[Path], object]) -> None:
    temporary_path = path.with_name(path.name + _TEMPORARY_SUFFIX)
    _remove_path(temporary_path)  # left by a process that was killed
    _evict_entries(path.parent, size_bytes)
    try:
        build(temporary_path)
        if temporary_path.is_file():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


def _create_lock(path: Path) -> "BaseFileLock":
    from filelock import FileLock  # the import would take a tenth of a cached `data check`, which needs no lock

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path, thread_local=False)


def _create_global_lock(directory: Path) -> "BaseFileLock":
    return _create_lock(directory / "locks" / _GLOBAL_LOCK_NAME)


@cache
def _acquire_claim_directory(directory: Path, _process_id: int) -> tuple[Path, "BaseFileLock"]:
    """Once per process. The operating system releases the lock however the process exits, which voids its claims."""
    claim_directory = directory / "claims" / uuid.uuid4().hex
    lock = _create_lock(claim_directory.with_suffix(".lock"))
    lock.acquire()
    return claim_directory, lock


def _list_unclaimed_entries(directory: Path) -> list[Path]:
    """Least recently used first. The caller must hold the global lock. Deletes the claims of exited processes."""
    claimed_names = set()
    for claim_directory in directory.glob("claims/*/"):
        lock_path = claim_directory.with_suffix(".lock")
        try:
            with _create_lock(lock_path).acquire(blocking=False):
                _remove_path(claim_directory)
            _remove_path(lock_path)
        except TimeoutError:
            claimed_names |= {claim.name for claim in claim_directory.iterdir()}
    entries = [
        entry for entry in directory.glob("*.*") if entry.name.removesuffix(_TEMPORARY_SUFFIX) not in claimed_names
    ]
    return sorted(entries, key=lambda entry: entry.stat().st_mtime)


def _evict_entries(directory: Path, required_bytes: int) -> None:
    """Evict unclaimed entries until `required_bytes` more fit both on the disk and within the size limit."""
    with _create_global_lock(directory):
        free_bytes = shutil.disk_usage(directory).free - _RESERVED_BYTES
        used_bytes = sum(map(_get_entry_size, directory.glob("*.*")))
        excess_bytes = required_bytes + max(used_bytes - _get_limit_bytes(), -free_bytes)
        unclaimed_entries = _list_unclaimed_entries(directory)
        available_bytes = free_bytes + sum(map(_get_entry_size, unclaimed_entries))
        if required_bytes > available_bytes:
            raise CacheFullError(
                f"The cache, {directory}, needs {required_bytes / 1e9:,.1f} GB and has "
                f"{max(available_bytes, 0) / 1e9:,.1f} GB available. {_DISK_FULL_ADVICE}"
            )
        for entry in unclaimed_entries:
            if excess_bytes > 0 or entry.suffix == _TEMPORARY_SUFFIX:
                excess_bytes -= _get_entry_size(entry)
                # Renamed first, so that a kill cannot leave a partly deleted directory under a valid name.
                _remove_path(entry.replace(directory / f"{uuid.uuid4().hex}{_TEMPORARY_SUFFIX}"))
                _remove_path(directory / "locks" / entry.name)


def _get_limit_bytes() -> float:
    text = os.environ.get("GHOSTGRAFT_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise InputError(f"GHOSTGRAFT_CACHE_GB is {text!r}, and must be a number of gigabytes.")


def _get_entry_size(entry: Path) -> int:
    """An unpacked archive is named DIGEST.SIZE.unpacked, because summing its files' sizes would take seconds."""
    with suppress(FileNotFoundError):  # a temporary file that has just been renamed
        return int(entry.name.split(".")[1]) if entry.suffix == ".unpacked" else entry.stat().st_size
    return 0


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
