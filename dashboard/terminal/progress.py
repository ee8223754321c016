"""Progress on standard error: a live bar in a terminal, and plain lines in a log."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from ghostgraft.orchestrator.progress import Progress, Watcher, format_duration
from ghostgraft.text import escape_unprintable_lines

_MIN_LINE_INTERVAL_SECONDS = 10
_MAX_BAR_FRACTION = 0.999  # a full bar would stop rich's spinner and timer permanently


@contextmanager
def open_watcher(watcher: Watcher | None) -> Iterator[Watcher]:
    """Yield `watcher`, or if it is None, a watcher that writes to standard error."""
    if watcher:
        yield watcher
        return
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_interactive:
        yield _LineWatcher(console)
        return
    columns = [
        rich.progress.SpinnerColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(16),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.fields[time_left]}", markup=False),
    ]
    with rich.progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as display:
        yield _BarWatcher(display)


class _LineWatcher(Watcher):
    def __init__(self, console: Console) -> None:
        self._console = console
        self._last_line_time = -math.inf

    def say(self, message: str) -> None:
        self._console.print(escape_unprintable_lines(message))

    def progress(self, progress: Progress) -> None:
        if progress.done >= progress.total or time.monotonic() - self._last_line_time < _MIN_LINE_INTERVAL_SECONDS:
            return
        self._last_line_time = time.monotonic()
        job_count = f"{progress.done} of {progress.total} done" if progress.total > 1 else ""
        self.say(", ".join(filter(None, [progress.activity, job_count, _format_time_left(progress)])))


class _BarWatcher(_LineWatcher):
    def __init__(self, display: rich.progress.Progress) -> None:
        super().__init__(display.console)
        self._display = display
        self._task_id = display.add_task("Starting", time_left="", total=None)

    def progress(self, progress: Progress) -> None:
        self._display.update(
            self._task_id,
            description=progress.activity,
            completed=min(progress.done / progress.total, _MAX_BAR_FRACTION),
            total=1,
            time_left=_format_time_left(progress),
        )


def _format_time_left(progress: Progress) -> str:
    return "" if progress.seconds_left is None else f"up to about {format_duration(progress.seconds_left)} left"
