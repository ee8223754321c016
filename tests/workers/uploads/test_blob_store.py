import hashlib
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from ghostgraft import InputError
from ghostgraft.workers.uploads.blob_store import CHUNK_HEADER, BlobStore, Chunk, parse_chunks


def compute_digest(content):
    return hashlib.sha256(content).hexdigest()


def create_chunk(content, offset, length):
    return Chunk(compute_digest(content), len(content), offset, memoryview(content[offset : offset + length]))


@given(st.binary(max_size=200))
def test_arbitrary_bytes_are_parsed_completely_or_rejected(batch):
    with suppress(InputError):
        assert sum(CHUNK_HEADER.size + len(chunk.content) for chunk in parse_chunks(batch)) == len(batch)


@given(st.binary(min_size=1, max_size=60), st.lists(st.tuples(st.integers(0, 60), st.integers(1, 60))))
def test_chunks_in_any_order_never_corrupt_a_file(tmp_path_factory, content, spans):
    store = BlobStore(tmp_path_factory.mktemp("blobs"))
    digest = compute_digest(content)
    for offset, length in spans:
        with suppress(InputError):
            store.add_chunk(create_chunk(content, offset, length))
    for received_bytes in store.find_missing([(digest, len(content))]).values():
        store.add_chunk(create_chunk(content, received_bytes, len(content)))
    assert Path(store.get_path(digest)).read_bytes() == content


def test_two_clients_can_upload_the_same_file_concurrently(tmp_path):
    store = BlobStore(tmp_path)
    content = b"abcdef"
    for offset in (0, 2, 0, 4, 2, 4):
        store.add_chunk(create_chunk(content, offset, 2))
    assert Path(store.get_path(compute_digest(content))).read_bytes() == content
