"""Commands that run a cluster's server and nodes."""

import re
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ghostgraft.cli.common import app, exit_on_error
from ghostgraft.dashboard.server import DEFAULT_PORT
from ghostgraft.errors import InputError, SearchError
from ghostgraft.extras import require_search_extra
from ghostgraft.paths import expand_user
from ghostgraft.workers.cluster.resources import BUILTIN_RESOURCES

PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]


@app.command("serve")
def serve_dashboard(
    runs: Annotated[Path, typer.Option(help="The directory that holds the runs.")] = Path("runs"),
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 is every interface.")] = "127.0.0.1",
    port: PortOption = DEFAULT_PORT,
    address: Annotated[
        str | None, typer.Option(help="The URL of a Ray head's Jobs API. Default: start a local Ray.")
    ] = None,
    allow: Annotated[
        list[Path] | None, typer.Option(help="A directory that submissions may read as cluster:/path. Repeatable.")
    ] = None,
    searches: Annotated[int, typer.Option(min=1, help="Maximum concurrent searches. Others are queued.")] = 2,
) -> None:
    """Serve the dashboard and the API, and run submitted searches. The access token is GHOSTGRAFT_TOKEN."""
    with exit_on_error():
        require_search_extra("serve")
    from ghostgraft.dashboard.server.serve import run_server

    _exit_cleanly_on_signals()
    with exit_on_error():
        runs_directory = expand_user(runs).resolve()
        allowed_directories = [expand_user(directory) for directory in allow or []]
        run_server(runs_directory, host, port, address, allowed_directories, searches, partial(typer.echo, err=True))


@app.command("node")
def run_node(
    join: Annotated[str | None, typer.Option(help="The head's host:port. Default: start as the head.")] = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="The address at which other nodes reach this one. Default: loopback, or as the head sees it."
        ),
    ] = None,
    port: PortOption = 6379,
    jobs_port: Annotated[int, typer.Option(min=1, max=65535, help="The port of the head's Jobs API.")] = 8265,
    cpus: Annotated[int | None, typer.Option(min=0, help="CPUs to offer. Default: all.")] = None,
    label: Annotated[str | None, typer.Option(help="A name for this machine, for a search's --target.")] = None,
) -> None:
    """Run a Ray head or worker node that contacts no outside address. The cluster's token is RAY_AUTH_TOKEN."""
    with exit_on_error():
        require_search_extra("node")
    from ghostgraft.workers.cluster.environment import get_ray_token
    from ghostgraft.workers.cluster.node import LOOPBACK, NodeSettings, get_local_address, start_node

    _exit_cleanly_on_signals()
    with exit_on_error():
        if label is not None and (label in BUILTIN_RESOURCES or not re.fullmatch(r"[\w.-]{1,63}", label)):
            reserved_names = ", ".join(BUILTIN_RESOURCES)
            raise InputError(f"A label is up to 63 letters, digits, '_', '.' or '-', and not {reserved_names}.")
        token = get_ray_token(create=not join)
        try:
            node_address = host or (get_local_address(join) if join else LOOPBACK)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Ray head at {join}: {error}") from error
        with start_node(NodeSettings(token, node_address, join, port, jobs_port, cpus, label)) as process:
            raise SearchError(f"Ray has ended, with status {process.wait()}.")


def _exit_cleanly_on_signals() -> None:
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: sys.exit(0))
