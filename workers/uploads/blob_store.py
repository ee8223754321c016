"""A content-addressed file store, keyed by SHA-256, and the wire format of the chunks in which files are uploaded."""

import hashlib
import os
import struct
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from ghostgraft.errors import InputError

MAX_FILE_BYTES = 2**31
MAX_BATCH_BYTES = 2**23  # the body of one upload request
MAX_QUERY_FILES = 10_000
CHUNK_HEADER = struct.Struct("!32sQQI")  # digest, file size, chunk offset, chunk length

_DIGEST_LENGTH = 64

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$", max_length=_DIGEST_LENGTH)]


class Blob(NamedTuple):
    digest: Digest
    size: Annotated[int, Field(ge=0, le=MAX_FILE_BYTES)]


class BlobQuery(BaseModel, extra="forbid"):
    """The files that a client intends to upload."""

    files: list[Blob] = Field(max_length=MAX_QUERY_FILES)


class Chunk(NamedTuple):
    digest: str  # of the whole file
    file_size: int
    offset: int
    content: memoryview


def parse_chunks(batch: bytes | bytearray) -> Iterator[Chunk]:
    """Split an upload batch, a sequence of chunks that each follow a `CHUNK_HEADER`, without copying."""
    remainder = memoryview(batch)
    while remainder:
        if len(remainder) < CHUNK_HEADER.size:
            raise InputError("The upload ends inside a chunk header.")
        digest, file_size, offset, length = CHUNK_HEADER.unpack_from(remainder)
        end = CHUNK_HEADER.size + length
        content = remainder[CHUNK_HEADER.size : end]
        remainder = remainder[end:]
        if file_size > MAX_FILE_BYTES:
            raise InputError(f"A file has {file_size:,} bytes, and the limit is {MAX_FILE_BYTES:,}.")
        if len(content) < length or offset + length > file_size:
            raise InputError(
                f"A chunk does not match its header: length={length}, offset={offset}, file size={file_size}, "
                f"and {len(content)} bytes received."
            )
        yield Chunk(digest.hex(), file_size, offset, content)


class BlobStore:
    """A file appears under its digest only after its content has been verified.

    Paths are plain strings here, because for small files pathlib would take longer than the write.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._root = str(directory)
        self._partial_write_lock = threading.Lock()

    def get_path(self, digest: str) -> str:
        """Return the path for the blob whose hexadecimal SHA-256 is `digest`, whether or not it exists."""
        return f"{self._root}/{digest[:2]}/{digest}"

    def has_blob(self, digest: str) -> bool:
        """Whether the store has the blob whose hexadecimal SHA-256 is `digest`."""
        return _get_file_size(self.get_path(digest)) is not None

    def find_missing(self, blobs: Iterable[Blob]) -> dict[str, int]:
        """Map the digest of each of `blobs` that is not in the store to the number of bytes received so far."""
        return {
            digest: min(self._count_received_bytes(digest), size)
            for digest, size in blobs
            if _get_file_size(self.get_path(digest)) != size
        }

    def add_chunk(self, chunk: Chunk) -> None:
        """Store a chunk. Chunks may repeat or overlap, but one that would leave a gap raises InputError."""
        if len(chunk.content) == chunk.file_size:
            self._add_whole_file(chunk)
        else:
            with self._partial_write_lock:
                self._add_to_partial_file(chunk)

    def create_named_link(self, digest: str, suffix: str) -> Path:
        """Return a symlink to a blob, named `digest` + `suffix`, for readers that infer a format from the name."""
        link = self.directory / "named" / f"{digest}{suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        if not self.has_blob(digest):
            raise InputError(f"The file {digest} has not been uploaded.")
        with suppress(FileExistsError):
            link.symlink_to(Path("..", digest[:2], digest))
        return link

    def delete_unreferenced(self, referenced_digests: Collection[str], older_than: float) -> None:
        """Delete blobs, partial files and named links.

        Args:
            referenced_digests: The digests whose files are kept.
            older_than: A Unix time. Files modified since then are kept too.
        """
        for path in list(self.directory.glob("*/*")):
            if path.name[:_DIGEST_LENGTH] not in referenced_digests and path.lstat().st_mtime < older_than:
                path.unlink()

    def _add_whole_file(self, chunk: Chunk) -> None:
        _verify_digest(chunk.digest, hashlib.sha256(chunk.content).hexdigest())
        path = self.get_path(chunk.digest)
        temporary_path = f"{path}.{threading.get_ident()}"
        try:
            _write_chunk(temporary_path, chunk)
            os.replace(temporary_path, path)
        except OSError:
            Path(temporary_path).unlink(missing_ok=True)
            raise

    def _add_to_partial_file(self, chunk: Chunk) -> None:
        path = self.get_path(chunk.digest)
        if _get_file_size(path) == chunk.file_size:  # another client has completed it
            return
        received_bytes = self._count_received_bytes(chunk.digest)
        if chunk.offset > received_bytes:
            raise InputError(
                f"A chunk of {chunk.digest} has offset={chunk.offset}, but {received_bytes} bytes have arrived."
            )
        partial_path = self._get_partial_path(chunk.digest)
        _write_chunk(partial_path, chunk)
        if chunk.offset + len(chunk.content) == chunk.file_size:
            os.truncate(partial_path, chunk.file_size)
            try:
                _verify_digest(chunk.digest, compute_file_digest(Path(partial_path)))
                os.replace(partial_path, path)
            finally:
                Path(partial_path).unlink(missing_ok=True)

    def _get_partial_path(self, digest: str) -> str:
        return f"{self.get_path(digest)}.part"

    def _count_received_bytes(self, digest: str) -> int:
        return _get_file_size(self._get_partial_path(digest)) or 0


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _verify_digest(expected: str, actual: str) -> None:
    if actual != expected:
        raise InputError(f"A file does not match its digest, {expected}. Did it change during the upload?")


def _get_file_size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def _write_chunk(path: str, chunk: Chunk) -> None:
    """Never truncates, since two clients may be uploading the same file."""
    flags = os.O_WRONLY | os.O_CREAT
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, flags, 0o666)
    with open(descriptor, "wb") as file:
        file.seek(chunk.offset)
        file.write(chunk.content)
