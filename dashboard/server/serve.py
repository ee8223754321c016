"""Runs the server: uvicorn in the calling thread, and the supervisor in a background thread."""

import logging
import os
import re
import secrets
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from filelock import FileLock, Timeout

from ghostgraft.dashboard.server.app import create_app
from ghostgraft.dashboard.server.supervisor import Supervisor
from ghostgraft.errors import InputError
from ghostgraft.workers.cluster.environment import get_ray_token, read_or_create_secret
from ghostgraft.workers.cluster.jobs_client import RayJobsClient
from ghostgraft.workers.cluster.node import LOOPBACK, NodeSettings, find_free_port, start_node

_JOBS_API_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-f:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII)
_RESTART_DELAY_SECONDS = 5

_logger = logging.getLogger(__name__)


def run_server(
    runs_directory: Path,
    host: str,
    port: int,
    ray_address: str | None,
    allowed_directories: Sequence[Path],
    max_searches: int,
    print_message: Callable[[str], None],
) -> None:
    """Serve the API and the dashboard, and run the queued searches, until the process is signalled.

    Args:
        runs_directory: Holds the runs, the uploads and the token file. Only one server may use it at a time.
        host: The address to listen on.
        port: The port to listen on. 0 picks a free one.
        ray_address: The URL of a Ray head's Jobs API. None starts a local Ray on loopback.
        allowed_directories: Where a submission may name data or a model by its path.
        max_searches: The number of searches that run concurrently.
        print_message: Receives the startup messages.
    """
    for directory in allowed_directories:
        if not directory.is_dir():
            raise InputError(f"--allow {directory} is not a directory.")
    if ray_address and not _JOBS_API_URL.fullmatch(ray_address):
        raise InputError(f"Give the URL of the head's Jobs API, such as http://127.0.0.1:8265, not {ray_address}.")
    cluster_client = RayJobsClient(ray_address.rstrip("/"), get_ray_token()) if ray_address else None

    with _lock_runs_directory(runs_directory), _create_listener(host, port) as listener:
        token, token_source = _load_token(runs_directory)
        app = create_app(runs_directory, token, allowed_directories)
        supervisor = Supervisor(app.state.run_index, app.state.submissions, app.state.uploads, max_searches)
        shutdown = threading.Event()
        threading.Thread(target=_run_supervisor, args=(supervisor, cluster_client, shutdown), daemon=True).start()
        url_host = f"[{host}]" if ":" in host else host
        print_message(f"Serving {runs_directory} at http://{url_host}:{listener.getsockname()[1]}")
        print_message(f"The token is in {token_source}.")  # never the token itself: server output ends up in logs
        try:
            config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=3)
            uvicorn.Server(config).run([listener])
        finally:
            shutdown.set()


def _run_supervisor(supervisor: Supervisor, cluster_client: RayJobsClient | None, shutdown: threading.Event) -> None:
    """Process the queue until `shutdown` is set, restarting after any error."""
    while not shutdown.is_set():
        try:
            if cluster_client:
                supervisor.run_until(shutdown.is_set, cluster_client)
            else:
                _supervise_on_local_ray(supervisor, shutdown)
        except Exception:
            _logger.exception("The supervisor failed, and restarts in %d s.", _RESTART_DELAY_SECONDS)
        shutdown.wait(_RESTART_DELAY_SECONDS)


def _supervise_on_local_ray(supervisor: Supervisor, shutdown: threading.Event) -> None:
    """Start a Ray head on loopback, with a token that only this server knows, and use it for as long as it runs."""
    settings = NodeSettings(secrets.token_hex(32), port=find_free_port(), jobs_port=find_free_port())
    with start_node(settings, subprocess.DEVNULL) as head:
        jobs_client = RayJobsClient(f"http://{LOOPBACK}:{settings.jobs_port}", settings.token)
        supervisor.run_until(lambda: shutdown.is_set() or head.poll() is not None, jobs_client)
        if head.poll() is not None:
            _logger.warning("The local Ray has exited, and is restarted. Run `ghostgraft node` to see its output.")


def _load_token(runs_directory: Path) -> tuple[str, str]:
    """Return the server's token, and the name of the variable or file that holds it."""
    source = "GHOSTGRAFT_TOKEN"
    token = os.environ.get(source, "").strip()
    if not token:
        token_file = runs_directory / ".token"
        token = read_or_create_secret(token_file)
        source = str(token_file)
    if not (token.isascii() and token.isprintable()):
        raise InputError(f"The token in {source} must be printable ASCII, to fit in an HTTP header.")
    return token, source


@contextmanager
def _lock_runs_directory(runs_directory: Path) -> Iterator[None]:
    try:
        lock = FileLock(runs_directory / ".server").acquire(timeout=1)
    except Timeout:
        raise InputError(f"Another server is already serving {runs_directory}.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {runs_directory}: {error.strerror}.") from error
    with lock:
        yield


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from error
    # asyncio does not set this for a socket from `create_server`.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
