"""Commands that call a server."""

import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import RootModel

from ghostgraft.cli.common import (
    ConfigArgument,
    JsonOption,
    ServerOption,
    add_setting_flags,
    app,
    create_client,
    exit_on_error,
    run_command,
)
from ghostgraft.dashboard.server.schemas import SubmissionResponse
from ghostgraft.dashboard.terminal.run_list import render_run_list
from ghostgraft.dashboard.terminal.summary import render_summary
from ghostgraft.orchestrator.config.schema import LOCAL_SETTINGS, SETTING_FIELDS
from ghostgraft.orchestrator.reporting.run_index import RunEntry
from ghostgraft.orchestrator.storage.delivery import Deployment
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.run_directory import RunDirectory, read_optional_text
from ghostgraft.text import escape_unprintable_lines

RunNameArgument = Annotated[str, typer.Argument(help="The run's name on the server.", metavar="RUN")]

# A server accepts no local setting, but the client uploads `data` and `model`.
_SUBMIT_FLAG_NAMES = [name for name in SETTING_FIELDS if name in ("data", "model") or name not in LOCAL_SETTINGS]


class PullResult(SubmissionResponse):
    """The output of `pull --json`."""

    folder: Path
    deployment: Deployment | None  # the verified file in the copy, if the run has delivered one


@app.command("submit")
@add_setting_flags(_SUBMIT_FLAG_NAMES)
def submit_run(
    config: ConfigArgument = None,
    server: ServerOption = None,
    name: Annotated[str | None, typer.Option(help="The run's name. Default: run-1, run-2 and so on.")] = None,
    json: JsonOption = False,
    **settings: Any,
) -> None:
    """Upload a search to a server. For data or a model that is already on the cluster, write cluster:/its/path."""

    def send_submission() -> SubmissionResponse:
        return SubmissionResponse(run=create_client(server).submit(config, name=name, **settings))

    def format_response(response: SubmissionResponse) -> str:
        server_flag = f" --server {shlex.quote(server)}" if server else ""
        return f"Submitted {response.run}. Follow it with: ghostgraft logs {response.run} --follow{server_flag}"

    run_command(send_submission, format_response, json)


@app.command("list")
def list_runs(server: ServerOption = None, json: JsonOption = False) -> None:
    """List a server's runs."""
    run_command(
        lambda: RootModel[list[RunEntry]](create_client(server).list()),
        lambda entries: render_run_list(entries.root),
        json,
    )


@app.command("logs")
def print_logs(
    run: RunNameArgument,
    server: ServerOption = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
) -> None:
    """Print a run's log."""
    with exit_on_error(), suppress(KeyboardInterrupt):  # Ctrl-C is the usual way to end --follow
        for text in create_client(server).logs(run, follow=follow):
            typer.echo(escape_unprintable_lines(text), nl=False)


@app.command("stop")
def stop_run(run: RunNameArgument, server: ServerOption = None, json: JsonOption = False) -> None:
    """Stop a run. Its finished work is kept, and `resume` continues from it."""
    run_command(lambda: create_client(server).stop(run), partial(render_summary, server=server or ""), json)


@app.command("pull")
def pull_run(
    run: RunNameArgument,
    server: ServerOption = None,
    out: Annotated[Path | None, typer.Option(help="The directory to copy it to. Default: ./RUN.")] = None,
    json: JsonOption = False,
) -> None:
    """Copy a whole run, with its verified file, its .pt and its report, to this machine."""

    def download_run() -> PullResult:
        directory = create_client(server).pull(run, out)
        return PullResult(run=run, folder=directory, deployment=_read_deployment(directory))

    def format_result(result: PullResult) -> str:
        lines = [f"Wrote {result.folder}"]
        if deployment := result.deployment:
            height, width = deployment.input_shape
            conditions = f"{deployment.runtime}, {deployment.precision}, height {height}, width {width}"
            lines.append(f"The file to deploy ({conditions}): {deployment.path}")
        return escape_unprintable_lines("\n".join(lines))

    run_command(download_run, format_result, json)


def _read_deployment(directory: Path) -> Deployment | None:
    """Read only the result, since opening the run's tables would import pyarrow."""
    result_json = read_optional_text(RunDirectory(directory).result_file)
    delivery = RunResult.model_validate_json(result_json).delivery if result_json else None
    return delivery.deployment.model_copy(update={"path": directory / delivery.deployment.path}) if delivery else None
