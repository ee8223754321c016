"""Reads a run's log and files for remote clients."""

import io
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from fastapi.responses import Response, StreamingResponse

from ghostgraft.dashboard.server.schemas import LogPage, RunFile
from ghostgraft.errors import NotFound
from ghostgraft.orchestrator.storage.run_directory import RunDirectory

_LOG_PAGE_BYTES = 2**18
_DOWNLOAD_CHUNK_BYTES = 2**20


def read_log_page(directory: RunDirectory, offset: int) -> LogPage:
    """Read about `_LOG_PAGE_BYTES` of the log in `directory` from the byte `offset`, up to the end of a line."""
    # Checked before the read, so that a client which stops following has received the last lines.
    is_active = directory.state == "running" or directory.is_due or directory.has_writer()
    content = b""
    with suppress(FileNotFoundError), directory.log_file.open("rb") as log:
        log.seek(offset)
        content = log.read(_LOG_PAGE_BYTES) + log.readline()
    return LogPage(text=content.decode(errors="replace"), offset=offset + len(content), going=is_active)


def list_files(directory: RunDirectory) -> list[RunFile]:
    """List the files under `directory` that `stream_file` serves."""
    files = []
    for parent, _, names in os.walk(directory.path):
        for name in names:
            relative_path = Path(parent, name).relative_to(directory.path).as_posix()
            with suppress(NotFound, FileNotFoundError):  # a running search deletes files
                status = _resolve_public_file(directory, relative_path).stat()
                files.append(RunFile(path=relative_path, size=status.st_size, changed=status.st_mtime_ns))
    return files


def stream_file(directory: RunDirectory, relative_path: str) -> StreamingResponse:
    """Stream the file at the untrusted `relative_path` under `directory`. Raise NotFound unless it is a public file.

    The file is opened before this returns, so it arrives intact even if a running search replaces it.
    """
    try:
        file = _resolve_public_file(directory, relative_path).open("rb")
    except FileNotFoundError:
        raise NotFound(f"The run has no file {relative_path!r}.") from None

    def read_chunks() -> Iterator[bytes]:
        with file:
            while chunk := file.read(_DOWNLOAD_CHUNK_BYTES):
                yield chunk

    return StreamingResponse(read_chunks(), media_type="application/octet-stream")


def create_attachment(directory: RunDirectory, relative_path: str) -> Response:
    """Return the public file at `relative_path` under `directory`, or a ZIP archive of the subdirectory there."""
    path = PurePosixPath(relative_path)
    members = [file.path for file in list_files(directory) if path in PurePosixPath(file.path).parents]
    response: Response
    if members:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as archive:
            for member in members:
                archive.write(directory.path / member, PurePosixPath(member).relative_to(path.parent))
        response = Response(buffer.getvalue(), media_type="application/zip")
    else:
        response = stream_file(directory, relative_path)
    response.headers["content-disposition"] = f'attachment; filename="{quote(path.name)}{".zip" if members else ""}"'
    return response


def _resolve_public_file(directory: RunDirectory, relative_path: str) -> Path:
    """Raise NotFound for a path that is hidden, passes through a symlink, or leads outside the run directory."""
    # This also rejects `..` and absolute paths.
    if all(part and not part.startswith(".") for part in relative_path.split("/")):
        with suppress(OSError, ValueError):
            path = directory.path.resolve() / relative_path
            if path.resolve() == path and path.is_file():
                return path
    raise NotFound(f"The run has no file {relative_path!r}.")
