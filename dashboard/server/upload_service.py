"""Stores uploaded files, and deletes those that no run references."""

import errno
import re
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ghostgraft.orchestrator.reporting.run_index import RunIndex
from ghostgraft.workers.uploads.blob_store import Blob, BlobStore, parse_chunks

_MIN_FREE_BYTES = 2**28  # uploads leave this much disk space for the runs
_MIN_IDLE_SECONDS = 600  # between a client's request and a garbage collection
_COLLECTION_INTERVAL_SECONDS = 3600
_MIN_RETENTION_SECONDS = 86_400


class UploadService:
    """Manages the blob store in the runs directory of `run_index`. It is thread-safe."""

    def __init__(self, run_index: RunIndex) -> None:
        self.store = BlobStore(run_index.root / ".uploads")
        self._run_index = run_index
        self._collection_lock = threading.Lock()
        self._next_collection_time = time.monotonic() + _MIN_IDLE_SECONDS

    def find_missing(self, blobs: Sequence[Blob]) -> dict[str, int]:
        """As `BlobStore.find_missing`, but raise ENOSPC if the missing bytes would not fit on the disk."""
        self.postpone_collection()
        received_bytes = self.store.find_missing(blobs)
        self._check_free_space(
            sum(size - received_bytes[digest] for digest, size in set(blobs) if digest in received_bytes)
        )
        return received_bytes

    def store_batch(self, batch: bytes) -> None:
        """Store the chunks of `batch`, which has the format that `parse_chunks` reads."""
        self.postpone_collection()
        self._check_free_space(len(batch))
        for chunk in parse_chunks(batch):
            self.store.add_chunk(chunk)

    def postpone_collection(self) -> None:
        """Keep all blobs for a while, since a client may be about to submit a run that references them."""
        with self._collection_lock:
            self._next_collection_time = max(self._next_collection_time, time.monotonic() + _MIN_IDLE_SECONDS)

    def collect_garbage(self) -> None:
        """Delete the old blobs that no run references, if a collection is due."""
        with self._collection_lock:
            if time.monotonic() < self._next_collection_time:
                return
            self._next_collection_time = time.monotonic() + _COLLECTION_INTERVAL_SECONDS
            self.store.delete_unreferenced(self._find_referenced_digests(), time.time() - _MIN_RETENTION_SECONDS)

    def _find_referenced_digests(self) -> set[str]:
        """Scan each run's request and manifest, and the bundles that they name.

        The files are searched as text, not parsed, so that a damaged run keeps its uploads too.
        """
        digests: set[str] = set()
        for directory in self._run_index.list_directories():
            digests |= _scan_for_digests(directory.request_file)
            digests |= _scan_for_digests(directory.manifest_file)
        bundles = [path for path in self.store.directory.glob("named/*.bundle") if path.stem in digests]
        return digests.union(*map(_scan_for_digests, bundles))

    def _check_free_space(self, required_bytes: int) -> None:
        if required_bytes and required_bytes + _MIN_FREE_BYTES > shutil.disk_usage(self._run_index.root).free:
            raise OSError(errno.ENOSPC, f"no disk space for {required_bytes} bytes")


def _scan_for_digests(path: Path) -> set[str]:
    try:
        with path.open("rb") as lines:
            return {digest.decode() for line in lines for digest in re.findall(rb"[0-9a-f]{64}", line)}
    except FileNotFoundError:
        return set()
