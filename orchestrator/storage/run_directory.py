"""The files in a run's directory that determine its state: the writer's lock, the markers and the outcome."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import InputError
from ghostgraft.paths import is_missing_or_empty

RunState = Literal["running", "finished", "interrupted", "failed"]

_RESERVED_BYTES = 65_536
_PROBE_LOCK = threading.Lock()  # without it, one thread would mistake another's probe for a writer


class RunDirectory:
    """A run's directory, which exists before the manifest if the run was submitted. Nothing here is cached."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "run.json"
        self.result_file = path / "result.json"
        self.previous_result_file = path / "previous_result.json"  # the result of a run that has been resumed since
        self.selection_failure_file = path / "selection_failure.txt"  # why the last `select` changed nothing
        self.failure_file = path / "failure.txt"
        self.progress_file = path / "progress.json"
        self.log_file = path / "log.txt"
        self.stop_marker = path / "stopped"
        # Hidden files are specific to this machine, and `pull` does not copy them.
        self.lock_file = path / ".lock"
        self.request_file = path / ".request.json"
        self.queue_marker = path / ".queued"  # exists until the run starts
        self.ray_job_file = path / ".job"  # names the Ray job that was last started for the run
        self._reserved_space_file = path / ".spare"

    @property
    def has_run(self) -> bool:
        return self.manifest_file.is_file() or self.request_file.is_file()

    @property
    def state(self) -> RunState:
        # A writer takes the lock before it removes the queue marker, and records the outcome before it unlocks.
        if self.queue_marker.exists():
            return "running"
        if self.result_file.exists() and not self.failure_file.exists():  # a resume can fail before removing the result
            return "finished"
        if self.has_writer():
            return "running"
        if self.failure_file.exists():
            return "failed"
        return "finished" if self.result_file.exists() else "interrupted"

    @property
    def is_due(self) -> bool:
        """Whether a server should start the run: it is queued, or it was interrupted without a stop request."""
        if not self.request_file.exists() or self.stop_marker.exists():
            return False
        return (self.queue_marker.exists() and not self.has_writer()) or self.state == "interrupted"

    def has_writer(self) -> bool:
        try:
            with _PROBE_LOCK, FileLock(self.lock_file).acquire(timeout=0.001, poll_interval=0.0005):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        """Hold the writer's lock. The operating system releases it however the process ends, so it is never stale."""
        lock = FileLock(self.lock_file)
        try:
            lock.acquire(timeout=1)  # `has_writer` holds it briefly
        except Timeout:
            raise InputError(f"{self.path} is being written by a search that is still running.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def check_available(self) -> None:
        """Raise InputError unless the directory is new, empty, or reserved for a run that has not been created."""
        if self.manifest_file.exists():
            raise InputError(
                f"{self.path} already holds a run. Choose another --out, or continue it with `ghostgraft resume`."
            )
        if not is_missing_or_empty(self.path) and not self.lock_file.exists():
            raise InputError(f"{self.path} exists and is not an empty directory. Choose another --out.")

    def reserve_path(self) -> None:
        """Create the directory so that it stays available for a run, even if other files are written to it first."""
        self.check_available()
        with self.lock_for_writing():
            (self.path / "weights").mkdir(exist_ok=True)

    def append_log(self, message: str) -> None:
        """Append `message` to the log, with a UTC timestamp before it and a newline after it."""
        with self.log_file.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%SZ} {message}\n")

    def record_start(self) -> None:
        """Supersede the previous outcome, and reserve disk space in which even a full disk can be reported."""
        (self.path / "weights").mkdir(exist_ok=True)  # a copy of a run may lack empty directories
        self._reserved_space_file.write_bytes(bytes(_RESERVED_BYTES))
        temporary_files = self.path.glob("*/.*.draft")  # left by a process that was killed in `write_atomically`
        if self.result_file.exists():
            self.result_file.replace(self.previous_result_file)
        for path in (self.failure_file, self.selection_failure_file, self.queue_marker, *temporary_files):
            path.unlink(missing_ok=True)

    def record_end(self, failure: str | None = None) -> None:
        """Log the outcome and leave the queue. `failure` is the error message, if the run has failed."""
        self._reserved_space_file.unlink(missing_ok=True)
        if failure:
            self.append_log(f"Failed: {failure}")
            write_atomically(self.failure_file, failure.encode(errors="replace"))
        elif self.result_file.exists():
            self.append_log("Finished.")
        self.queue_marker.unlink(missing_ok=True)


def read_optional_text(path: Path) -> str:
    """Return the content of a file that another process may delete at any time, or "" if it does not exist."""
    try:
        return path.read_text(encoding="utf-8")
    except FileNotFoundError:
        return ""
