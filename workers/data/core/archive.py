"""Unpacking a zipped data set into the cache."""

import errno
import hashlib
import shutil
import stat
import zlib
from pathlib import Path, PureWindowsPath
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from ghostgraft.workers.cache.file_cache import ensure_entry, make_entry_name
from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation
from ghostgraft.workers.data.core.filesystem import DatasetFileSystem

MAX_ARCHIVE_BYTES = 2**38
MAX_ENTRIES = 1_000_000
MAX_COMPRESSION_RATIO = 100

_ALWAYS_ALLOWED_BYTES = 2**28  # an unpacked size that is exempt from MAX_COMPRESSION_RATIO
_MAX_DEPTH = 64
_ENCRYPTED_FLAG = 1
_INVALID_NAME_ERRNOS = (errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ)
_CORRUPTION_ERRORS = (BadZipFile, EOFError, NotImplementedError, UnicodeDecodeError, zlib.error)


def unpack_archive(path: Path, filesystem: DatasetFileSystem) -> Path:
    """Return the cache directory that holds the contents of the zip at `path`, unpacking it if necessary.

    `filesystem` checks that `path` may be read, and records it as a dependency.
    """
    filesystem.check_file(path, MAX_ARCHIVE_BYTES)
    try:
        with _open_archive(path) as archive:
            members = _list_members(archive, path)
            size = sum(member.file_size for member in members)
            if size > max(MAX_COMPRESSION_RATIO * path.stat().st_size, _ALWAYS_ALLOWED_BYTES):
                raise DatasetError(
                    path,
                    f"would unpack to {size / 1e9:,.1f} GB, over {MAX_COMPRESSION_RATIO} times its size. If you trust "
                    "it, unpack it yourself.",
                )
            with path.open("rb") as file:
                name = make_entry_name(hashlib.file_digest(file, "sha256").hexdigest(), f".{size}.unpacked")
            return ensure_entry(name, size, lambda directory: _extract_members(archive, members, directory, path))
    except _CORRUPTION_ERRORS as error:
        raise DatasetError(path, f"not a readable zip: {error}.") from error


def _open_archive(path: Path) -> ZipFile:
    """A zip may not declare the encoding of its names: macOS then writes UTF-8, and Windows a legacy code page."""
    try:
        return ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return ZipFile(path)
    except OSError as error:
        raise DatasetError(path, f"cannot be read: {error.strerror}.") from error


def _list_members(archive: ZipFile, path: Path) -> list[ZipInfo]:
    """The archive's files. Raises DatasetError unless all are safe to extract."""
    entries = archive.infolist()
    if len(entries) > MAX_ENTRIES:
        raise DatasetError(path, f"has {len(entries):,} entries, and the limit is {MAX_ENTRIES:,}.")
    members = [member for member in entries if not member.filename.endswith(("/", "\\"))]
    for member in members:
        name = PureWindowsPath(member.filename)
        location = SourceLocation(path, item=member.filename[:200])
        has_drive = any(PureWindowsPath(part).drive for part in name.parts)
        if name.anchor or has_drive or ".." in name.parts or not name.parts:
            raise DatasetError(location, "this entry would be unpacked outside the data set.")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise DatasetError(location, "this entry is a link. Pack the file itself.")
        if len(name.parts) > _MAX_DEPTH:
            raise DatasetError(location, f"this entry is more than {_MAX_DEPTH} directories deep.")
        # zipfile does not limit the memory that bzip2 and LZMA use.
        if member.flag_bits & _ENCRYPTED_FLAG or member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise DatasetError(path, "has a password, or a compression other than Deflate. Unpack it yourself.")
    return members


def _extract_members(archive: ZipFile, members: list[ZipInfo], directory: Path, archive_path: Path) -> None:
    directory.mkdir()
    for member in members:
        target_path = directory.joinpath(*PureWindowsPath(member.filename).parts)
        location = SourceLocation(archive_path, item=member.filename[:200])
        try:
            target_path.parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, target_path.open("xb") as target:  # reads at most `file_size` bytes
                shutil.copyfileobj(source, target)
        except (FileExistsError, NotADirectoryError) as error:
            raise DatasetError(location, "another entry has the same name.") from error
        except OSError as error:
            if error.errno in _INVALID_NAME_ERRNOS:
                raise DatasetError(location, f"cannot be unpacked: {error.strerror}.") from error
            raise
