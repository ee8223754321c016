"""Stores progress and log messages in the run's directory, where other processes read them."""

import json
import time
from contextlib import suppress
from dataclasses import replace

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import Interrupted
from ghostgraft.orchestrator.progress import Progress, Watcher
from ghostgraft.orchestrator.storage.run_directory import RunDirectory, read_optional_text

_MIN_WRITE_INTERVAL_SECONDS = 0.5
_INITIAL_PROGRESS = Progress("Starting", 0, 1, None)


class RunLog(Watcher):
    """Writes log.txt and progress.json, and detects a stop request.

    Args:
        directory: The run's directory. Messages are buffered until it has a run.
        watcher: Receives every message and progress update too.
    """

    def __init__(self, directory: RunDirectory, watcher: Watcher) -> None:
        self._directory = directory
        self._watcher = watcher
        self._pending_lines: list[str] = []
        self._latest_progress = _INITIAL_PROGRESS
        self._last_write_time = 0.0

    def say(self, message: str) -> None:
        self._watcher.say(message)
        self._pending_lines.append(message)
        self._flush_pending()

    def progress(self, progress: Progress) -> None:
        self._watcher.progress(progress)
        if progress.activity != self._latest_progress.activity:
            self._pending_lines.append(progress.activity)
        self._latest_progress = progress
        self._flush_pending()

    def report_waiting(self, reason: str | None) -> None:
        """Called periodically while jobs are pending. `reason` says why none can start, and is None if they can.

        Raises:
            Interrupted: The user has stopped the run.
        """
        if reason and reason != self._latest_progress.waiting:
            self.say(reason)
        self._latest_progress = replace(self._latest_progress, waiting=reason)
        self._flush_pending()
        if self._directory.stop_marker.exists():
            self.say("Stopped on request.")
            raise Interrupted("The run was stopped. `ghostgraft resume` continues from its finished work.")

    def _flush_pending(self) -> None:
        if not self._directory.has_run:
            return
        if self._pending_lines or time.monotonic() - self._last_write_time >= _MIN_WRITE_INTERVAL_SECONDS:
            write_progress(self._directory, self._latest_progress)
            self._last_write_time = time.monotonic()
        while self._pending_lines:
            self._directory.append_log(self._pending_lines.pop(0))


def write_progress(directory: RunDirectory, progress: Progress) -> bool:
    """Store `progress` in `directory`, and return whether it differs from what was stored."""
    text = json.dumps(vars(progress))
    if text == read_optional_text(directory.progress_file):
        return False
    # Until a run starts, the server writes this file too, and may have renamed the shared temporary file.
    with suppress(FileNotFoundError):
        write_atomically(directory.progress_file, text.encode())
    return True


def read_progress(directory: RunDirectory) -> Progress:
    """Return the stored progress of a run that is running or queued."""
    text = read_optional_text(directory.progress_file)
    return Progress(**json.loads(text)) if text else _INITIAL_PROGRESS


def make_queued_progress(waiting: str) -> Progress:
    """Return the progress of a queued run. `waiting` says why it has not started."""
    return Progress("Queued", 0, 1, None, waiting)


def get_interruption_reason(directory: RunDirectory) -> str | None:
    """Return what is known about an interrupted run, or None if its local process was killed."""
    if directory.stop_marker.exists():
        return "stopped on request"
    if directory.request_file.exists():
        return f"its server resumes it by itself. {read_progress(directory).waiting or ''}".rstrip()
    return None
