"""All access to a data set's files: restricted to the allowed directories, and recorded for cache invalidation."""

# pathlib would triple the time of a cached `data check`.
# ruff: noqa: PTH116, PTH118, PTH208

import os
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation

MAX_FILE_BYTES = 2**28
UNKNOWN_SIGNATURE = 0  # matches no file

_SECOND_NS = 10**9
_IGNORED_NAMES = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")


class DirectoryListing(NamedTuple):
    files: list[Path]
    directories: list[Path]


class FileDependencies(NamedTuple):
    """The file system state that the result of reading a data set depends on, by path."""

    file_signatures: dict[str, int]
    directory_signatures: dict[str, int]
    file_types: dict[str, int]  # stat.S_IFMT, or 0 for a path that does not exist

    def record_file_type(self, path: Path) -> None:
        self.file_types[str(path)] = _get_file_type(str(path))

    def is_unchanged(self) -> bool:
        try:
            return (
                all(_get_file_type(path) == file_type for path, file_type in self.file_types.items())
                and all(
                    _compute_directory_signature(os.listdir(path)) == signature
                    for path, signature in self.directory_signatures.items()
                )
                and all(
                    _compute_file_signature(os.stat(path)) == signature
                    for path, signature in self.file_signatures.items()
                )
            )
        except OSError:
            return False


class DatasetFileSystem:
    """Reads files and directories, and reports failures as DatasetError.

    Args:
        allowed_directories: If not empty, a path that resolves outside these directories is treated as missing, and
            listing a link to such a path is an error.
        dependencies: An existing record to add to.
    """

    def __init__(self, allowed_directories: Sequence[Path] = (), dependencies: FileDependencies | None = None) -> None:
        self.dependencies = dependencies or FileDependencies({}, {}, {})
        self._allowed_prefixes = tuple(os.path.join(os.path.realpath(path), "") for path in allowed_directories)
        self._listings: dict[Path, DirectoryListing] = {}

    def check_allowed(self, path: Path) -> None:
        """Raise DatasetError if `path` contains a null byte, or resolves outside `allowed_directories`."""
        if not self._is_allowed(path):
            raise DatasetError(path, "is outside the directories that may be read.")

    def is_directory(self, path: Path) -> bool:
        return self._probe_file_type(path) == stat.S_IFDIR

    def has_path(self, path: Path) -> bool:
        return bool(self._probe_file_type(path))

    def list_directory(self, directory: Path) -> DirectoryListing:
        """Return the entries sorted by name, without hidden files and the metadata of archivers and file systems."""
        if directory not in self._listings:
            self._listings[directory] = self._scan_directory(directory)
        return self._listings[directory]

    def walk_files(self, directory: Path) -> list[Path]:
        """Return all files under `directory`, sorted. Links are followed unless they form a cycle."""
        return sorted(self._walk_files(directory, ()), key=lambda path: path.parts)

    def iterate_listed_files(self) -> Iterator[Path]:
        """Yield the files of all directories that have been listed so far."""
        return (file for listing in self._listings.values() for file in listing.files)

    def get_size(self, path: Path) -> int:
        """Return the size of `path` in bytes, or 0 if it cannot be read."""
        with suppress(OSError):
            return os.stat(path).st_size if self._is_allowed(path) else 0
        return 0

    def check_file(self, path: Path, max_bytes: int = MAX_FILE_BYTES) -> int:
        """Check that `path` is a regular file of at most `max_bytes`. Return a signature that changes with it."""
        self.check_allowed(path)
        with self._convert_os_errors(path, "read"):
            status = os.stat(path)
        signature = _compute_file_signature(status) if _is_timestamp_stable(status) else UNKNOWN_SIGNATURE
        self.dependencies.file_signatures[str(path)] = signature
        if not stat.S_ISREG(status.st_mode):  # reading a pipe could block forever
            raise DatasetError(path, "is not a regular file.")
        if status.st_size > max_bytes:
            raise DatasetError(
                path, f"has {status.st_size / 2**20:,.0f} MiB, and the limit is {max_bytes // 2**20:,} MiB."
            )
        return signature

    def read_bytes(self, path: Path, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        """Return the content of `path`. Raise DatasetError if it is unreadable or larger than `max_bytes`."""
        self.check_file(path, max_bytes)
        with self._convert_os_errors(path, "read"), path.open("rb", buffering=0) as file:
            return file.read()

    def read_text(self, path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
        """Decode `path` as UTF-8, with or without a byte order mark. `max_bytes` is as in `read_bytes`."""
        try:
            return self.read_bytes(path, max_bytes).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line_number = error.object.count(b"\n", 0, error.start) + 1
            raise DatasetError(SourceLocation(path, line_number), "not UTF-8 text. Save the file as UTF-8.") from error

    def read_lines(self, path: Path) -> Iterator[tuple[SourceLocation, str]]:
        """Yield each line of `path` that is not blank, stripped, with its location."""
        for line_number, line in enumerate(self.read_text(path).splitlines(), 1):
            if line := line.strip():
                yield SourceLocation(path, line_number), line

    def _is_allowed(self, path: Path) -> bool:
        if "\0" in str(path):
            return False
        return not self._allowed_prefixes or os.path.join(os.path.realpath(path), "").startswith(self._allowed_prefixes)

    def _probe_file_type(self, path: Path) -> int:
        file_type = _get_file_type(str(path)) if self._is_allowed(path) else 0
        self.dependencies.file_types[str(path)] = file_type
        return file_type

    def _scan_directory(self, directory: Path) -> DirectoryListing:
        self.check_allowed(directory)
        with self._convert_os_errors(directory, "listed"), os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: entry.name)
        signature = _compute_directory_signature([entry.name for entry in entries])
        self.dependencies.directory_signatures[str(directory)] = signature
        listing = DirectoryListing([], [])
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
                continue
            path = directory / entry.name
            if entry.is_symlink():
                self.check_allowed(path)
                is_directory = self.is_directory(path)
            else:
                is_directory = entry.is_dir()
            (listing.directories if is_directory else listing.files).append(path)
        return listing

    def _walk_files(self, directory: Path, real_ancestors: tuple[str, ...]) -> Iterator[Path]:
        real_path = os.path.realpath(directory)
        if real_path in real_ancestors:
            return
        files, subdirectories = self.list_directory(directory)
        yield from files
        for subdirectory in subdirectories:
            yield from self._walk_files(subdirectory, (*real_ancestors, real_path))

    @contextmanager
    def _convert_os_errors(self, path: Path, participle: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.dependencies.file_signatures[str(path)] = UNKNOWN_SIGNATURE  # the failure may be transient
            raise DatasetError(path, f"cannot be {participle}: {error.strerror}.") from error


def _get_file_type(path: str) -> int:
    try:
        return stat.S_IFMT(os.stat(path).st_mode)
    except (OSError, ValueError):
        return 0


def _compute_file_signature(status: os.stat_result) -> int:
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def _compute_directory_signature(names: list[str]) -> int:
    """From the entries' names, since not every file system updates a directory's modification time."""
    return zlib.crc32(os.fsencode("/".join(sorted(names))))


def _is_timestamp_stable(status: os.stat_result) -> bool:
    """A file written within the current tick of the file system's clock could change again and keep its signature."""
    change_time = status.st_ctime_ns if os.name == "posix" else status.st_mtime_ns
    has_fine_resolution = change_time % (_SECOND_NS // 100) != 0
    tick = _SECOND_NS // 50 if has_fine_resolution else 2 * _SECOND_NS
    return abs(time.time_ns() - change_time) > tick
