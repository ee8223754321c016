"""Runs a long-lived Ray node, head or worker, as a child process."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

from ghostgraft.errors import InputError
from ghostgraft.workers.cluster.environment import create_ray_environment

LOOPBACK = "127.0.0.1"

_EXCLUDED_VARIABLES = ("GHOSTGRAFT_TOKEN", "RAY_ADDRESS")


@dataclass(frozen=True)
class NodeSettings:
    token: str
    host: str = LOOPBACK  # the address at which other nodes reach this one
    head_address: str | None = None  # host:port; None makes this node the head
    port: int = 6379
    jobs_port: int = 8265
    cpus: int | None = None  # None offers all
    label: str | None = None  # a search with this --target measures latency here


@contextmanager
def start_node(settings: NodeSettings, output: int | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Run `ray start` for the duration of the block, and yield its process without waiting for it to be ready.

    Args:
        settings: The node's role, addresses and resources.
        output: Its stdout and stderr, as for `subprocess.Popen`. None inherits this process's.
    """
    try:
        ip_address = socket.gethostbyname(settings.host)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot find the address of {settings.host}: {error}") from error
    with create_ray_environment(networked=bool(settings.head_address) or ip_address != LOOPBACK) as variables:
        inherited = {name: value for name, value in os.environ.items() if name not in _EXCLUDED_VARIABLES}
        process = subprocess.Popen(
            _build_start_command(settings, ip_address, variables["HOME"]),
            env=inherited | variables | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": settings.token},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            process.kill()  # the reaper kills its descendants
            process.wait()


def find_free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def get_local_address(head_address: str) -> str:
    """Return this machine's IP address on the route to `head_address`. Ray would use the route to a public address."""
    head = urlsplit(f"//{head_address}")
    with socket.create_connection((head.hostname, head.port or 0), timeout=10) as probe:
        return probe.getsockname()[0]


def _build_start_command(settings: NodeSettings, ip_address: str, temporary_directory: str) -> list[str]:
    command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
    options: dict[str, object] = {
        "include-log-monitor": "false",
        "temp-dir": temporary_directory,
        "node-ip-address": ip_address,
        "num-cpus": settings.cpus,
        "resources": json.dumps({settings.label: 1}) if settings.label else None,
        # No fixed ports, so that several nodes can run on one machine.
        "dashboard-agent-listen-port": find_free_port(),
        "min-worker-port": 0,
        "max-worker-port": 0,
    }
    if settings.head_address:
        options["address"] = settings.head_address
    else:
        command.append("--head")
        options |= {"port": settings.port, "dashboard-host": ip_address, "dashboard-port": settings.jobs_port}
    return command + [f"--{name}={value}" for name, value in options.items() if value is not None]
