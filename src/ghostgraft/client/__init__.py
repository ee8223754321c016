"""The HTTP client of a ghostgraft server. It imports neither torch nor Ray."""

import re
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import TypeAdapter

from ghostgraft.client.connection import Connection, build_run_url
from ghostgraft.client.download import pull_run
from ghostgraft.client.submission import prepare_submission
from ghostgraft.client.upload import upload_files
from ghostgraft.dashboard.server.schemas import RUN_NAME_PATTERN, LogPage, SubmissionResponse
from ghostgraft.dashboard.terminal.progress import open_watcher
from ghostgraft.errors import InputError, SearchError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.config.selection import parse_select_settings
from ghostgraft.orchestrator.progress import Progress, Watcher
from ghostgraft.orchestrator.reporting.run_index import RunEntry
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.paths import expand_user

_POLL_INTERVAL_SECONDS = 0.5
_STOP_TIMEOUT_SECONDS = 60

_RunEntries = list[RunEntry]  # within `Client`, the name `list` is the method


class Client:
    """Submits and manages runs on a server.

    Args:
        server: The server's URL. Default: GHOSTGRAFT_SERVER.
        token: The server's token. Default: GHOSTGRAFT_TOKEN.
    """

    def __init__(self, server: str | None = None, token: str | None = None) -> None:
        self._connection = Connection(server, token)
        self.server = self._connection.url

    def submit(
        self,
        config: str | Path | None = None,
        *,
        name: str | None = None,
        watcher: Watcher | None = None,
        **settings: Any,
    ) -> str:
        """Validate a search locally, upload the files that the server lacks, and queue it.

        Args:
            config: A YAML file of settings.
            name: The run's name on the server. Default: run-1, run-2 and so on.
            watcher: Receives progress and messages. Default: the terminal.
            **settings: As for `search`, except `out`. `data` and `model` may be `cluster:/a/path` on the server.

        Returns:
            The run's name.
        """
        if name is not None and not re.fullmatch(RUN_NAME_PATTERN, name):
            raise InputError(f"The name {name!r} must be letters, digits, '-', '_' and '.', and 100 of them at most.")
        if settings.get("out"):
            raise InputError("A submitted run has a name, and no out. `pull` copies it to this machine.")
        run_config = load_config(settings | {"out": "unused"}, expand_user(config) if config else None, local=True)
        with open_watcher(watcher) as active_watcher:
            active_watcher.progress(Progress("Reading the data", 0, 1, None))
            with prepare_submission(run_config, name, active_watcher) as (submission, files):
                upload_files(self._connection, files, active_watcher)
        body = self._connection.send_request("POST", "runs", json=submission.model_dump(mode="json"))
        return SubmissionResponse.model_validate_json(body).run

    def list(self) -> _RunEntries:
        """List every run, the most recently changed first."""
        return TypeAdapter(_RunEntries).validate_json(self._connection.send_request("GET", "runs"))

    def show(self, run: str) -> Summary:
        """Return the summary of the run named `run`."""
        return _parse_summary(run, self._connection.send_request("GET", build_run_url(run)))

    def logs(self, run: str, *, follow: bool = False) -> Iterator[str]:
        """Yield the run's log, in chunks of whole lines.

        Args:
            run: The run's name.
            follow: Whether to keep polling until the run ends. This survives a restart of the server.
        """
        url = build_run_url(run, "log")
        offset = 0
        while True:
            body = self._connection.send_request("GET", url, params={"offset": offset}, retry=offset > 0)
            page = LogPage.model_validate_json(body)
            offset = page.offset
            if page.text:
                yield page.text
            elif follow and page.going:
                time.sleep(_POLL_INTERVAL_SECONDS)
            else:
                return

    def stop(self, run: str) -> Summary:
        """Stop the run named `run`, and wait up to a minute for it to end. The server does not resume it by itself."""
        summary = _parse_summary(run, self._connection.send_request("POST", build_run_url(run, "stop")))
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while summary.state == "running" and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            summary = self.show(run)
        return summary

    def resume(self, run: str, **settings: Any) -> Summary:
        """Queue a run again, and return without waiting for it.

        Args:
            run: The run's name.
            **settings: The settings to change, such as a larger `rounds` or `trials`.
        """
        # Sent as text, which the server parses as it would a flag's value.
        changes = {key: str(value) for key, value in settings.items() if value is not None}
        return _parse_summary(run, self._connection.send_request("POST", build_run_url(run, "resume"), json=changes))

    def select(self, run: str, *, wait: bool = True, watcher: Watcher | None = None, **settings: Any) -> Summary:
        """Queue another delivery of a finished search.

        Args:
            run: The run's name.
            wait: Whether to wait for the new model. The wait survives a restart of the server.
            watcher: Receives progress. Default: the terminal.
            **settings: `max_drop`, `max_latency`, `max_params`, `confidence` or `point`.

        Raises:
            SearchError: The selection has failed on the server, and the run keeps its model.
        """
        selection, execution_settings = parse_select_settings(settings)
        if execution_settings:
            raise InputError(f"A selection on a server does not take the setting {next(iter(execution_settings))}.")
        body = self._connection.send_request("POST", build_run_url(run, "select"), json=selection.model_dump())
        summary = _parse_summary(run, body)
        with open_watcher(watcher) as active_watcher:
            while wait and summary.state == "running":
                if summary.progress:
                    active_watcher.progress(summary.progress)
                time.sleep(_POLL_INTERVAL_SECONDS)
                summary = _parse_summary(run, self._connection.send_request("GET", build_run_url(run), retry=True))
        if summary.selection_failure:
            raise SearchError(f"The selection failed, and {run} keeps its model: {summary.selection_failure}")
        return summary

    def pull(self, run: str, out: str | Path | None = None, *, watcher: Watcher | None = None) -> Path:
        """Download a whole run, and return its local directory.

        Args:
            run: The run's name.
            out: The local directory. Default: ./RUN. An earlier copy there is replaced, unless it has been modified.
            watcher: Receives progress. Default: the terminal.
        """
        with open_watcher(watcher) as active_watcher:
            return pull_run(self._connection, run, expand_user(out or run).resolve(), active_watcher)


def _parse_summary(run_name: str, body: bytes) -> Summary:
    """Replace the server's paths with those that the run has after `pull`."""
    summary = Summary.model_validate_json(body)
    model_path = Path(run_name, PurePosixPath(summary.model).name) if summary.model else None
    deployment = summary.deployment
    if deployment:
        deployment = deployment.model_copy(update={"path": Path(run_name, *deployment.path.parts[-2:])})
    return summary.model_copy(update={"run": Path(run_name), "model": model_path, "deployment": deployment})
