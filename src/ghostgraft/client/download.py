"""Downloads a run from a server."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter

from ghostgraft.client.connection import Connection, build_run_url
from ghostgraft.dashboard.server.schemas import RunFile
from ghostgraft.errors import InputError, NotFound, SearchError
from ghostgraft.orchestrator.progress import Progress, Watcher
from ghostgraft.orchestrator.storage.run_directory import read_optional_text
from ghostgraft.paths import is_missing_or_empty

_SNAPSHOT_FILE = ".pulled"  # the copy's origin, and the modification time of each file
_MAX_PASSES = 5
# Each of these references only what comes after it, so the copy of a running search has no dangling references.
_DOWNLOAD_ORDER = ("result.json", "previous_result.json", "rounds", "trials", "stages")


def pull_run(connection: Connection, run_name: str, output_directory: Path, watcher: Watcher) -> Path:
    """Download a run into a temporary directory, and rename that to `output_directory` once it is complete.

    Args:
        connection: To the run's server.
        run_name: The run's name there.
        output_directory: An absolute path that is missing, empty, or an unmodified copy of the same run.
        watcher: Receives progress.
    """
    origin = f"{connection.url}/{build_run_url(run_name)}"
    _check_replaceable(output_directory, origin)
    remote_files = _list_remote_files(connection, run_name)
    if not any(file.path == "run.json" for file in remote_files):
        raise InputError(f"{run_name} has not started, so there is nothing to pull. `ghostgraft show` says why.")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".pulling-", dir=output_directory.parent) as temporary_directory:
        new_copy = Path(temporary_directory, "run")
        _download_files(connection, run_name, remote_files, new_copy, watcher)
        (new_copy / _SNAPSHOT_FILE).write_text(json.dumps(_take_snapshot(new_copy, origin)))
        _check_replaceable(output_directory, origin)
        # A run's log is append-only, so an earlier copy's log must be a prefix of the new one.
        if not read_optional_text(new_copy / "log.txt").startswith(read_optional_text(output_directory / "log.txt")):
            raise InputError(
                f"{output_directory} is a copy of an earlier run of that name. Move it, or give another --out."
            )
        if output_directory.exists():
            output_directory.rename(Path(temporary_directory, "old"))
        new_copy.rename(output_directory)
    return output_directory


def _download_files(
    connection: Connection, run_name: str, remote_files: list[RunFile], directory: Path, watcher: Watcher
) -> None:
    """Download `remote_files`, and then, in further passes, those that a running search has changed meanwhile."""
    downloaded_files: set[RunFile] = set()
    for _ in range(_MAX_PASSES):
        pending_files = [file for file in remote_files if file not in downloaded_files]
        for index, file in enumerate(pending_files):
            watcher.progress(Progress(f"Pulling {run_name}", index, len(pending_files), None))
            with suppress(NotFound):
                _download_file(connection, run_name, file.path, directory)
        downloaded_files.update(pending_files)
        remote_files = _list_remote_files(connection, run_name)
        if downloaded_files.issuperset(remote_files):
            break
    deleted_paths = {file.path for file in downloaded_files} - {file.path for file in remote_files}
    for path in deleted_paths:
        if not path.startswith(("weights/", "deployment/")):  # the downloaded rows and result may still reference those
            (directory / path).unlink(missing_ok=True)


def _list_remote_files(connection: Connection, run_name: str) -> list[RunFile]:
    body = connection.send_request("GET", build_run_url(run_name, "files"))
    return sorted(TypeAdapter(list[RunFile]).validate_json(body), key=_get_download_order)


def _get_download_order(file: RunFile) -> tuple[int, str]:
    top_level_name = file.path.split("/")[0]
    if top_level_name in _DOWNLOAD_ORDER:
        return _DOWNLOAD_ORDER.index(top_level_name), file.path
    return len(_DOWNLOAD_ORDER), file.path


def _download_file(connection: Connection, run_name: str, relative_path: str, directory: Path) -> None:
    path = (directory / relative_path).resolve()
    if not path.is_relative_to(directory):
        raise SearchError(f"The server names a file outside the run: {relative_path!r}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    url = build_run_url(run_name, "files", relative_path)
    with connection.open_stream("GET", url) as response, path.open("wb") as file:
        file.writelines(response.iter_bytes())


def _take_snapshot(directory: Path, origin: str) -> dict[str, object]:
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {"origin": origin} | {str(path.relative_to(directory)): path.stat().st_mtime_ns for path in paths}


def _check_replaceable(directory: Path, origin: str) -> None:
    if is_missing_or_empty(directory):
        return
    snapshot_file = directory / _SNAPSHOT_FILE
    if not snapshot_file.is_file() or json.loads(snapshot_file.read_bytes()) != _take_snapshot(directory, origin):
        raise InputError(
            f"{directory} exists, and is not an unchanged copy of this run. Move it, or give another --out."
        )
