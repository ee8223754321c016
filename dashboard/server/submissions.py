"""Queues searches, resumes and selections. The queue is files in the run directories, so it survives a restart."""

import os
import shutil
import threading
import time
import zipfile
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from ghostgraft import yaml_io
from ghostgraft.dashboard.server.schemas import ClusterPath, ModelName, Submission, UploadedFile, UploadedModel
from ghostgraft.dashboard.server.upload_service import UploadService
from ghostgraft.errors import Conflict, InputError
from ghostgraft.orchestrator.config.loading import apply_resume_settings, load_config
from ghostgraft.orchestrator.config.schema import LOCAL_SETTINGS, Config, SearchConfig
from ghostgraft.orchestrator.config.selection import Selection
from ghostgraft.orchestrator.launch.selection_checks import prepare_selection
from ghostgraft.orchestrator.reporting.run_index import RunIndex
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_log import make_queued_progress, write_progress
from ghostgraft.orchestrator.storage.run_request import RunRequest, read_request, write_request
from ghostgraft.orchestrator.storage.selection_queue import (
    enqueue_selection,
    read_queued_selection,
    record_queued_failure,
)
from ghostgraft.search_spaces.model_names import validate_model_name
from ghostgraft.workers.uploads.blob_store import MAX_FILE_BYTES

MAX_QUEUED_RUNS = 100


class SubmissionService:
    """Validates requests and updates the queue. The `Supervisor` starts the queued runs.

    Args:
        run_index: The server's runs.
        uploads: Holds the files that submissions reference by digest.
        allowed_directories: Where a submission may name data or a model by its path.

    Attributes:
        queue_lock: Held for every change to the queue.
        queue_changed: Set after a change, to wake the supervisor.
    """

    def __init__(self, run_index: RunIndex, uploads: UploadService, allowed_directories: Sequence[Path]) -> None:
        self.queue_lock = threading.Lock()
        self.queue_changed = threading.Event()
        self._run_index = run_index
        self._uploads = uploads
        self._allowed_directories = tuple(directory.resolve() for directory in allowed_directories)
        self._data_directories = (uploads.store.directory, *self._allowed_directories)

    def submit_run(self, submission: Submission) -> str:
        """Create and queue a run, and return its name."""
        _reject_local_settings(submission.settings)
        self._uploads.postpone_collection()
        inputs = {"data": self._resolve_data(submission.data), "model": self._resolve_model(submission.model)}
        with self.queue_lock:
            name = submission.name or self._generate_run_name()
            directory = RunDirectory(self._run_index.root / name)
            if directory.path.exists():
                raise Conflict(f"The server already has a run named {name}. Choose another --name.")
            config = load_config({**submission.settings, **inputs, "out": directory.path})
            self._check_queue_capacity()
            try:
                directory.reserve_path()
                self._enqueue_run(directory, config, self._data_directories)
            except BaseException:
                shutil.rmtree(directory.path, ignore_errors=True)  # releases the name
                raise
        return name

    def resume_run(self, name: str, settings: Mapping[str, Any]) -> None:
        """Queue the run `name` again, with changed `settings`. A finished run with no changes is left as it is."""
        _reject_local_settings(settings)
        with self.queue_lock:
            directory = self._run_index.get_directory(name)
            if directory.state == "running":
                raise Conflict(f"{name} is still running. Stop it first.")
            run = self._run_index.open_run(name) if directory.manifest_file.exists() else None
            previous_config = run.manifest.config if run else read_request(directory).config
            has_candidates = run is not None and len(run.trials.rows) > 1
            config = apply_resume_settings(previous_config, settings, has_candidates=has_candidates)
            if directory.state == "finished" and config == previous_config:
                return
            self._enqueue_stored_run(directory, config)

    def select_model(self, name: str, selection: Selection) -> None:
        """Queue `selection` for the finished search `name`. If it fails, the run is finished again with its model."""
        with self.queue_lock:
            directory = self._run_index.get_directory(name)
            if directory.state == "running" or directory.has_writer():
                raise Conflict(f"{name} is still running. Wait for it to finish.")
            if not directory.manifest_file.exists():
                raise Conflict(f"{name} has not started. `ghostgraft show` says why.")
            run = prepare_selection(self._run_index.open_run(name), selection)
            self._enqueue_stored_run(directory, run.manifest.config, selection)

    def stop_run(self, name: str) -> None:
        """Remove the run called `name` from the queue and create its stop marker, which its driver polls."""
        with self.queue_lock:
            directory = self._run_index.get_directory(name)
            if directory.state in ("running", "interrupted"):
                directory.stop_marker.touch()
                if read_queued_selection(directory):
                    record_queued_failure(directory, "It was stopped on request.")
                directory.queue_marker.unlink(missing_ok=True)
        self.queue_changed.set()

    def _generate_run_name(self) -> str:
        names = (f"run-{number}" for number in count(1))
        return next(name for name in names if not (self._run_index.root / name).exists())

    def _enqueue_stored_run(self, directory: RunDirectory, config: Config, selection: Selection | None = None) -> None:
        reject_command_runtime(config)
        self._check_queue_capacity()
        # A run that was not submitted was placed here by the operator, so its data may be anywhere.
        is_submitted = directory.request_file.exists() and read_request(directory).allowed_directories
        config = config.model_copy(update={"out": directory.path, "address": None})
        self._enqueue_run(directory, config, self._data_directories if is_submitted else (), selection)

    def _enqueue_run(
        self,
        directory: RunDirectory,
        config: Config,
        data_directories: tuple[Path, ...],
        selection: Selection | None = None,
    ) -> None:
        write_progress(directory, make_queued_progress("Waiting to start."))
        write_request(directory, RunRequest(config=config, allowed_directories=data_directories, queued_at=time.time()))
        directory.append_log("Queued.")
        directory.stop_marker.unlink(missing_ok=True)
        if selection:
            enqueue_selection(directory, selection)
        else:
            directory.queue_marker.touch()
        self.queue_changed.set()

    def _check_queue_capacity(self) -> None:
        queued_count = sum(directory.queue_marker.exists() for directory in self._run_index.list_directories())
        if queued_count >= MAX_QUEUED_RUNS:
            raise Conflict(f"{MAX_QUEUED_RUNS} searches are already waiting, which is the limit.")

    def _resolve_data(self, data: UploadedFile | ClusterPath) -> Path:
        # This imports NumPy and the data readers, which a server that only shows runs does not need.
        from ghostgraft.workers.uploads.bundle import BUNDLE_SUFFIX, check_bundle

        if isinstance(data, ClusterPath):
            return self._validate_cluster_path(data.path)
        path = self._uploads.store.create_named_link(data.digest, BUNDLE_SUFFIX)
        check_bundle(path)
        return path

    def _resolve_model(self, model: UploadedModel | ClusterPath | ModelName) -> str:
        if isinstance(model, ModelName):
            return validate_model_name(model.name)
        if isinstance(model, ClusterPath):
            return str(self._validate_cluster_path(model.path))
        scale_suffix = f"-yolo11{model.scale}" if model.scale else ""  # ultralytics reads the scale from the name
        path = self._uploads.store.create_named_link(model.digest, f"{scale_suffix}.{model.kind}")
        size = _get_unpacked_size(path)
        max_size = yaml_io.MAX_BYTES if model.kind == "yaml" else MAX_FILE_BYTES
        if size > max_size:
            raise InputError(f"The model takes {size:,} bytes unpacked, and the limit is {max_size:,}.")
        return str(path)

    def _validate_cluster_path(self, requested_path: str) -> Path:
        """The error for a path outside the allowed directories does not reveal whether it exists."""
        path = Path(os.path.normpath(requested_path))  # symlinks are kept, as in a local search
        if not self._is_allowed_path(path):
            allowed = ", ".join(map(str, self._allowed_directories))
            allowed = allowed or "none; its operator can name some with `serve --allow`"
            raise InputError(f"{requested_path} is not in a directory that the server allows. Those are: {allowed}.")
        if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on over-long names)
            raise InputError(f"{requested_path} does not exist on the server.")
        return path

    def _is_allowed_path(self, path: Path) -> bool:
        try:
            return path.is_absolute() and any(map(path.resolve().is_relative_to, self._allowed_directories))
        except (OSError, ValueError):
            return False


def _get_unpacked_size(path: Path) -> int:
    """Return the total size of the members of a ZIP archive, such as a .pt, or else the size of the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile:
        return path.stat().st_size


def reject_command_runtime(config: Config) -> None:
    """Raise InputError if `config` has a `benchmark_command`. A server runs none, even one that its user trusts."""
    if isinstance(config, SearchConfig):
        _reject_local_settings(config.model_dump(include={"runtime", "benchmark_command"}))


def _reject_local_settings(settings: Mapping[str, Any]) -> None:
    if str(settings.get("runtime")).lower() == "command":
        raise InputError("A server does not take runtime=command, since it runs no benchmark_command. Run it locally.")
    for name in LOCAL_SETTINGS:
        if settings.get(name) is not None:
            raise InputError(f"A server does not take the setting {name}.")
