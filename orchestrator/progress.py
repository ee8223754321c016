"""Progress reporting: the callback that a run reports to, and the estimate of its remaining time."""

import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    activity: str
    done: int  # finished jobs of this activity
    total: int
    seconds_left: float | None  # for the whole run, if it uses all of its budget
    waiting: str | None = None  # why no job can start


class Watcher:
    """A progress callback. Both methods do nothing, so a subclass overrides only those that it needs."""

    def progress(self, progress: Progress) -> None:
        """Called when an activity starts, and whenever one of its jobs ends."""

    def say(self, message: str) -> None:
        """Called with each log message, such as a note on the data set, a round's winner or a failure."""


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


class EtaEstimator:
    """Estimates the remaining time from the throughput so far. The unit of work is one training step."""

    def __init__(self) -> None:
        self.remaining_work = 0.0
        self._timed_work = 0.0
        self._start_time: float | None = None

    def skip_work(self, work: float) -> None:
        """Subtract `work` that need not be done, because it was recorded before a resume."""
        self.remaining_work -= work

    def record_work(self, work: float, seconds: float) -> None:
        """Account for a finished job.

        Args:
            work: The job's cost in training steps.
            seconds: Its duration. Timing begins at the start of the first job, since start-up does not repeat.
        """
        if self._start_time is None:
            self._start_time = time.monotonic() - seconds
        self._timed_work += work
        self.skip_work(work)

    def exclude_work(self, work: float, seconds: float) -> None:
        """Account for a job that ran alone, and whose duration does not reflect the training throughput.

        Args:
            work: The job's cost in training steps.
            seconds: Its duration, which is left out of the throughput.
        """
        if self._start_time is not None:
            self._start_time += seconds
        self.skip_work(work)

    @property
    def seconds_left(self) -> float | None:
        if self._start_time is None:
            return None
        return max(self.remaining_work, 0) * (time.monotonic() - self._start_time) / self._timed_work
