"""Uploads the bytes that the server lacks, in batches of chunks."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ghostgraft.client.connection import Connection, Disconnected
from ghostgraft.errors import InputError
from ghostgraft.orchestrator.progress import Progress, Watcher
from ghostgraft.workers.uploads.blob_store import CHUNK_HEADER, MAX_BATCH_BYTES, MAX_FILE_BYTES, MAX_QUERY_FILES

_MAX_RETRIES = 5  # in a row, with no batch delivered
_MAX_CHUNK_BYTES = MAX_BATCH_BYTES - CHUNK_HEADER.size
_MEGABYTE = 10**6


class _Batch(NamedTuple):
    body: bytes
    content_bytes: int  # excluding the chunk headers


def upload_files(connection: Connection, files: Mapping[str, Path], watcher: Watcher) -> None:
    """Upload the files that the server lacks. After a broken connection, resume from the offsets that it reports.

    Args:
        connection: To the server.
        files: The local paths, by SHA-256 digest.
        watcher: Receives progress, and a final message.
    """
    watcher.progress(Progress("Checking which files the server lacks", 0, 1, None))
    sizes = _get_file_sizes(files)
    total_bytes = sum(sizes.values())
    activity = f"Uploading {total_bytes / _MEGABYTE:,.0f} MB"
    sent_bytes = 0
    failure_count = 0
    has_connected = False
    while True:
        try:
            offsets = _query_missing_files(connection, sizes)
            has_connected = True
            stored_bytes = total_bytes - sum(sizes[digest] - offset for digest, offset in offsets.items())
            for batch_bytes in _send_batches(connection, _read_batches(files, sizes, offsets)):
                stored_bytes += batch_bytes
                sent_bytes += batch_bytes
                failure_count = 0
                watcher.progress(Progress(activity, stored_bytes // _MEGABYTE, total_bytes // _MEGABYTE + 1, None))
            break
        except Disconnected as error:
            if not has_connected:
                raise
            failure_count += 1
            if failure_count > _MAX_RETRIES:
                raise Disconnected(f"{error} Submit again to resume the upload.") from error
            time.sleep(failure_count)
    if sent_bytes:
        watcher.say(f"Uploaded {sent_bytes / _MEGABYTE:,.1f} of {total_bytes / _MEGABYTE:,.1f} MB.")
    else:
        watcher.say("There is nothing to upload.")


def _get_file_sizes(files: Mapping[str, Path]) -> dict[str, int]:
    sizes = {digest: os.stat(path).st_size for digest, path in files.items()}  # noqa: PTH116
    for digest, size in sizes.items():
        if size > MAX_FILE_BYTES:
            raise InputError(f"{files[digest]} is larger than the limit for one file, {MAX_FILE_BYTES:,} bytes.")
    return sizes


def _query_missing_files(connection: Connection, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the offset to upload from, by digest, for each file that the server lacks."""
    blobs = list(sizes.items())
    offsets: dict[str, int] = {}
    for start in range(0, len(blobs), MAX_QUERY_FILES):
        query = {"files": blobs[start : start + MAX_QUERY_FILES]}
        offsets |= json.loads(connection.send_request("POST", "uploads/lacking", json=query))
    return offsets


def _read_batches(files: Mapping[str, Path], sizes: Mapping[str, int], offsets: Mapping[str, int]) -> Iterator[_Batch]:
    """Pack the files in `offsets` into request bodies. Only a file that is larger than a batch is split."""
    parts: list[bytes] = []
    body_bytes = 0
    content_bytes = 0
    for digest, offset in offsets.items():
        for header, content in _read_chunks(files[digest], digest, sizes[digest], offset):
            chunk_bytes = len(header) + len(content)
            if body_bytes + chunk_bytes > MAX_BATCH_BYTES:
                yield _Batch(b"".join(parts), content_bytes)
                parts = []
                body_bytes = content_bytes = 0
            parts += (header, content)
            body_bytes += chunk_bytes
            content_bytes += len(content)
    if parts:
        yield _Batch(b"".join(parts), content_bytes)


def _read_chunks(path: Path, digest: str, size: int, start_offset: int) -> Iterator[tuple[bytes, bytes]]:
    """Yield (header, content) pairs. There is always at least one, even with no content, to complete the file."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        if start_offset:
            file.seek(start_offset)
        for offset in range(start_offset, max(size, start_offset + 1), _MAX_CHUNK_BYTES):
            length = min(size - offset, _MAX_CHUNK_BYTES)
            content = file.read(length)
            if len(content) < length:
                raise InputError(f"{path} changed during the upload.")
            yield CHUNK_HEADER.pack(bytes.fromhex(digest), size, offset, length), content


def _send_batches(connection: Connection, batches: Iterator[_Batch]) -> Iterator[int]:
    """Send the batches in order, while a thread reads the next one. Yield the content size of each once it is sent."""
    with ThreadPoolExecutor(1) as reader:
        next_batch = reader.submit(next, batches, None)
        while batch := next_batch.result():
            next_batch = reader.submit(next, batches, None)
            # The body is an iterator, because httpx's requests, and any bytes in them, live until a garbage collection.
            headers = {"content-length": str(len(batch.body))}
            connection.send_request("POST", "uploads", content=iter([batch.body]), headers=headers)
            yield batch.content_bytes
