"""Starts a Ray job for each queued run, and again for each interrupted one."""

import logging
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ghostgraft.atomic_write import write_atomically
from ghostgraft.dashboard.server.submissions import SubmissionService
from ghostgraft.dashboard.server.upload_service import UploadService
from ghostgraft.orchestrator.reporting.run_index import RunIndex
from ghostgraft.orchestrator.storage.run_directory import RunDirectory, read_optional_text
from ghostgraft.orchestrator.storage.run_log import make_queued_progress, write_progress
from ghostgraft.orchestrator.storage.run_request import read_request
from ghostgraft.orchestrator.storage.selection_queue import record_queued_failure
from ghostgraft.workers.cluster.jobs_client import ClusterUnreachable, RayJobsClient

_DRIVER_COMMAND = (sys.executable, "-P", "-m", "ghostgraft.driver")
_MAX_DRIVER_FAILURES = 3  # with no progress between them
_POLL_INTERVAL_SECONDS = 1
_RETRY_DELAY_SECONDS = 5
_GRACEFUL_STOP_TIMEOUT_SECONDS = 20

_logger = logging.getLogger(__name__)


class _ProgressSnapshot(NamedTuple):
    """Changes when a run is resumed, and with each checkpoint and each row. Some jobs add a row but no weights."""

    path: Path
    queued_at: float
    weights_mtime: float
    table_bytes: int

    @classmethod
    def from_directory(cls, directory: RunDirectory) -> "_ProgressSnapshot":
        path = directory.path
        return cls(
            path,
            read_request(directory).queued_at,
            max((file.stat().st_mtime for file in path.glob("weights/*.safetensors")), default=0),
            sum(file.stat().st_size for file in path.glob("*/*.parquet")),
        )


class Supervisor:
    """Reconciles the queue with Ray's jobs.

    Args:
        run_index: The server's runs.
        submissions: Provides the queue's lock and its change notifications.
        uploads: Its garbage collection runs after each pass over the queue.
        max_searches: The number of searches that run concurrently.
    """

    def __init__(
        self, run_index: RunIndex, submissions: SubmissionService, uploads: UploadService, max_searches: int
    ) -> None:
        self._run_index = run_index
        self._submissions = submissions
        self._uploads = uploads
        self._max_searches = max_searches
        self._driver_failures: Counter[_ProgressSnapshot] = Counter()
        self._earliest_start_times: dict[Path, float] = {}

    def run_until(self, should_stop: Callable[[], bool], jobs_client: RayJobsClient) -> None:
        """Call `process_queue` with `jobs_client` periodically and on each queue change, until `should_stop()`."""
        while not should_stop():
            self.process_queue(jobs_client)
            self._submissions.queue_changed.wait(_POLL_INTERVAL_SECONDS)
            self._submissions.queue_changed.clear()

    def process_queue(self, jobs_client: RayJobsClient) -> None:
        """Poll and start the queued runs' drivers through `jobs_client`. An error in one run blocks no other."""
        submitted = [directory for directory in self._run_index.list_directories() if directory.request_file.exists()]
        runs_ahead = 0
        for directory in sorted(submitted, key=_get_queue_order):
            try:
                if directory.ray_job_file.exists() and self._poll_driver(directory, jobs_client):
                    runs_ahead += 1
                elif directory.is_due and time.monotonic() >= self._earliest_start_times.get(directory.path, 0):
                    self._start_or_defer_run(directory, runs_ahead, jobs_client)
                    runs_ahead += 1
            except ClusterUnreachable as error:
                runs_ahead += 1
                _report_waiting(directory, str(error))
            except (OSError, ValueError) as error:
                _logger.warning("%s: %s", directory.path.name, error)
        try:
            self._uploads.collect_garbage()
        except OSError as error:
            _logger.warning("Cannot delete old uploads: %s", error)

    def _poll_driver(self, directory: RunDirectory, jobs_client: RayJobsClient) -> bool:
        """Return whether the run's driver is still active. Stop it if it must end, and record it if it has failed."""
        job_id = read_optional_text(directory.ray_job_file)
        if jobs_client.is_job_active(job_id):
            if _needs_forced_stop(directory):
                jobs_client.stop_job(job_id)
            return True
        if directory.has_writer():  # the head has died, and the driver has yet to exit
            return True
        if directory.is_due and (failure_message := jobs_client.get_failure_message(job_id)):
            self._record_driver_failure(directory, failure_message)
        directory.ray_job_file.unlink()
        return False

    def _record_driver_failure(self, directory: RunDirectory, failure_message: str) -> None:
        snapshot = _ProgressSnapshot.from_directory(directory)
        self._driver_failures[snapshot] += 1
        self._delay_start(directory)
        if self._driver_failures[snapshot] >= _MAX_DRIVER_FAILURES:
            message = f"Its driver died {_MAX_DRIVER_FAILURES} times without progress. {failure_message}"
            record_queued_failure(directory, message)
        else:
            directory.append_log(f"The driver died. {failure_message}")

    def _start_or_defer_run(self, directory: RunDirectory, runs_ahead: int, jobs_client: RayJobsClient) -> None:
        if runs_ahead >= self._max_searches:
            _report_waiting(
                directory, f"Waiting in the queue: {runs_ahead} ahead, and {self._max_searches} run at a time."
            )
            return
        jobs_client.check_connection()
        job_id = f"ghostgraft-{uuid.uuid4().hex[:12]}"
        with self._submissions.queue_lock:
            if not directory.is_due:
                return
            directory.progress_file.unlink(missing_ok=True)  # from here on, the driver reports the progress
            directory.queue_marker.touch()
            write_atomically(directory.ray_job_file, job_id.encode())  # before the submission, so no job is orphaned
        self._delay_start(directory)  # applies if Ray rejects the job
        directory.append_log(f"Starting as the Ray job {job_id}.")
        jobs_client.submit_job(job_id, [*_DRIVER_COMMAND, str(directory.path)])
        del self._earliest_start_times[directory.path]

    def _delay_start(self, directory: RunDirectory) -> None:
        self._earliest_start_times[directory.path] = time.monotonic() + _RETRY_DELAY_SECONDS


def _needs_forced_stop(directory: RunDirectory) -> bool:
    """Whether the run's active job must be stopped through Ray. A driver that holds the lock normally stops itself."""
    if directory.request_file.stat().st_mtime > directory.ray_job_file.stat().st_mtime:
        return True  # the run was stopped and resumed between two polls
    if not directory.stop_marker.exists():
        return False
    seconds_since_stop = time.time() - directory.stop_marker.stat().st_mtime
    return seconds_since_stop > _GRACEFUL_STOP_TIMEOUT_SECONDS or not directory.has_writer()


def _report_waiting(directory: RunDirectory, message: str) -> None:
    with suppress(OSError):  # the disk may be full
        if directory.is_due and write_progress(directory, make_queued_progress(message)):
            directory.append_log(message)


def _get_queue_order(directory: RunDirectory) -> tuple[bool, float]:
    """Runs that have a Ray job come first, and then the others in the order of submission."""
    try:
        return not directory.ray_job_file.exists(), directory.request_file.stat().st_mtime
    except OSError:  # the run has just been deleted
        return True, 0
