"""Uploads from the client to the server."""

import hashlib
import math
import random
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from ghostgraft import InputError, SearchError, Watcher
from ghostgraft.client.connection import Connection
from ghostgraft.client.upload import upload_files
from ghostgraft.dashboard.server import upload_service
from ghostgraft.workers.uploads.blob_store import CHUNK_HEADER, MAX_BATCH_BYTES, BlobStore


@contextmanager
def start_proxy(server_port, disconnect_after_bytes):
    """A TCP proxy that counts the client's bytes, and drops the connection once, after `disconnect_after_bytes`."""
    proxy = SimpleNamespace(sent_bytes=0, byte_limit=disconnect_after_bytes)

    def forward_bytes(source, destination, is_from_client):
        with suppress(OSError):
            while chunk := source.recv(2**16):
                if is_from_client:
                    proxy.sent_bytes += len(chunk)
                    if proxy.sent_bytes > proxy.byte_limit:
                        proxy.byte_limit = math.inf
                        break
                destination.sendall(chunk)
        for endpoint in (source, destination):
            with suppress(OSError):
                endpoint.shutdown(socket.SHUT_RDWR)
        source.close()

    def accept_connections():
        with suppress(OSError):
            while True:
                client_socket, _ = listener.accept()
                server_socket = socket.create_connection(("127.0.0.1", server_port))
                for arguments in ((client_socket, server_socket, True), (server_socket, client_socket, False)):
                    threading.Thread(target=forward_bytes, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        proxy.connection = Connection(f"127.0.0.1:{listener.getsockname()[1]}", None)
        yield proxy


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By digest: a file of several batches, an empty one, one that fills a batch exactly, and many small ones."""
    directory = tmp_path_factory.mktemp("files")
    generator = random.Random(0)
    paths = {}
    for size in [5 * MAX_BATCH_BYTES, 0, MAX_BATCH_BYTES - CHUNK_HEADER.size, *generator.sample(range(1, 90_000), 100)]:
        content = generator.randbytes(size)
        path = directory / str(size)
        path.write_bytes(content)
        paths[hashlib.sha256(content).hexdigest()] = path
    return paths


@pytest.mark.parametrize("fraction", [0.5, 0.95])
def test_an_interrupted_upload_resumes_and_a_repeated_one_sends_no_content(api, files, fraction):
    total_bytes = sum(path.stat().st_size for path in files.values())
    with start_proxy(api.http.base_url.port, disconnect_after_bytes=fraction * total_bytes) as proxy:
        upload_files(proxy.connection, files, Watcher())
        assert total_bytes < proxy.sent_bytes < total_bytes + MAX_BATCH_BYTES
        proxy.sent_bytes = 0
        upload_files(proxy.connection, files, Watcher())
        assert proxy.sent_bytes < 100 * len(files)  # only the digests
    store = BlobStore(api.runs_directory / ".uploads")
    assert all(Path(store.get_path(digest)).read_bytes() == path.read_bytes() for digest, path in files.items())


@pytest.mark.parametrize("size", [10, MAX_BATCH_BYTES + 10])
def test_content_that_does_not_match_its_digest_is_discarded(api, tmp_path, size):
    (tmp_path / "file").write_bytes(bytes(size))
    wrong_digest = hashlib.sha256(b"other").hexdigest()
    with pytest.raises(InputError, match="does not match its digest"):
        upload_files(Connection(api.url, None), {wrong_digest: tmp_path / "file"}, Watcher())
    assert not [path for path in api.runs_directory.rglob("*") if path.is_file()]


def test_an_upload_that_would_fill_the_disk_is_rejected_before_it_starts(api, files, monkeypatch):
    monkeypatch.setattr(upload_service, "_MIN_FREE_BYTES", 2**60)
    with pytest.raises(SearchError, match="disk is full"):
        upload_files(Connection(api.url, None), files, Watcher())
    assert not list(api.runs_directory.iterdir())
