"""The environment of every Ray instance that ghostgraft starts: it contacts no outside address, and needs a token."""

import os
import secrets
import site
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ghostgraft.errors import InputError
from ghostgraft.workers.cache.paths import get_cache_directory
from ghostgraft.workers.cluster.reaper import MARKER_VARIABLE, start_reaper

OFFLINE_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # a head sends one report even when usage stats are disabled
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory
}
# Ray's default is 30% of the memory, which workers then cannot reserve. Only weights pass through the store, and Ray
# spills any excess to disk. docker-compose.yml's `shm_size` must exceed this.
MAX_OBJECT_STORE_BYTES = 2 * 10**9


@contextmanager
def create_ray_environment(*, networked: bool) -> Iterator[dict[str, str]]:
    """Yield the environment variables to start Ray with. Every process that inherits them is killed on exit.

    A new head queries the cloud providers' metadata addresses unless its home directory contains
    ray_bootstrap_config.yaml. So it gets a temporary home directory, but keeps the user's Python packages and cache.

    Args:
        networked: Whether Ray may listen on a network address. Otherwise it uses only loopback.
    """
    with start_reaper() as directory:
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        yield OFFLINE_VARIABLES | {
            MARKER_VARIABLE: str(directory),
            "SPT_NOENV": "1",  # otherwise setproctitle overwrites the environment, and with it the marker
            "RAY_worker_niceness": "0",  # at Ray's default of 15, other programs starve workers and distort timings
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(MAX_OBJECT_STORE_BYTES),
            "HOME": str(directory),
            "TMPDIR": str(directory),  # Ray and torch leave sockets and directories there
            "PYTHONUSERBASE": site.getuserbase(),
            "GHOSTGRAFT_CACHE": str(get_cache_directory()),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(networked)),
        }


def get_ray_token(*, create: bool = False) -> str:
    """Return Ray's authentication token, from the same variables and file as Ray itself.

    Args:
        create: Whether to generate the token file if it is missing. Otherwise that raises InputError.
    """
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")
    if not create and not path.exists():
        raise InputError(f"The cluster's token is needed. Set RAY_AUTH_TOKEN, or copy the head's token to {path}.")
    return read_or_create_secret(path)


def read_or_create_secret(path: Path) -> str:
    """Return the secret in `path`, generating one if the file is empty or missing. A new file has mode 0600."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
    secret = path.read_text(encoding="utf-8-sig").strip()
    if not secret:
        secret = secrets.token_hex(32)
        path.write_text(secret)
    return secret
