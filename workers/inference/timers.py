"""Timing one repetition of one model, and excluding other measurements from the machine meanwhile."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from ghostgraft.workers.cache.paths import get_cache_directory
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.inference.workload import FRAME_COUNT

Timer = Callable[[int], float]  # returns the seconds per frame in the repetition with a given index

_MIN_FRAMES_PER_REPETITION = 2
_TARGET_REPETITION_SECONDS = 0.1
_LOCK_POLL_SECONDS = 1.0
_MACHINE_LOCK = Path("/tmp/ghostgraft-timing.lock")  # not in TMPDIR, which differs for each Ray that is started
_SCHEDULER_STATISTICS = "/proc/thread-self/schedstat"


def create_timers(workloads: Sequence[Callable[[int], object]], *, is_single_threaded: bool) -> list[Timer]:
    """Return a timer for each workload. In each repetition they all run the same frames.

    Args:
        workloads: Each runs the frame with a given index. If the first is slow, a repetition has fewer frames.
        is_single_threaded: Whether all their work is on the calling thread. The time for which that thread waited for a
            core is then not counted, since other processes interrupt each frame of a slow model but few of a fast one.
    """
    baseline_seconds = _time_frames(workloads[0], range(1), is_single_threaded)
    frame_count = int(np.clip(_TARGET_REPETITION_SECONDS / baseline_seconds, _MIN_FRAMES_PER_REPETITION, FRAME_COUNT))

    def create_timer(workload: Callable[[int], object]) -> Timer:
        return lambda index: _time_frames(
            workload, range(index * frame_count, (index + 1) * frame_count), is_single_threaded
        )

    return [create_timer(workload) for workload in workloads]


@contextmanager
def hold_timing_lock() -> Iterator[None]:
    """Wait until no other process on this machine is measuring latency, and keep them waiting during the context."""
    # All users share the first path. Containers share only the second, if the cache is a volume.
    paths = [_MACHINE_LOCK, get_cache_directory() / "locks" / "timing.lock"]
    with ExitStack() as stack:
        for path in paths:
            lock = FileLock(path, mode=0o666)
            while not lock.is_locked:
                HEARTBEAT.record_beat()
                with suppress(Timeout):
                    stack.enter_context(lock.acquire(timeout=_LOCK_POLL_SECONDS))
        yield


def _time_frames(workload: Callable[[int], object], frame_indices: range, is_single_threaded: bool) -> float:
    """Return the median seconds per frame, after a warm-up, since the previous workload has evicted the caches."""
    HEARTBEAT.record_beat()
    warmup_count = math.ceil(len(frame_indices) / 4)
    end_times = []
    with _open_clock(is_single_threaded) as read_clock:
        for frame_index in range(frame_indices.start - warmup_count, frame_indices.stop):
            workload(frame_index % FRAME_COUNT)
            end_times.append(read_clock())
    return float(np.median(np.diff(end_times[warmup_count - 1 :])))


@contextmanager
def _open_clock(excludes_waiting: bool) -> Iterator[Callable[[], float]]:
    """Yield a clock in seconds. If `excludes_waiting`, on Linux it stops while this thread is in the run queue."""
    if not excludes_waiting or not os.access(_SCHEDULER_STATISTICS, os.R_OK):
        yield time.perf_counter
        return
    with Path(_SCHEDULER_STATISTICS).open("rb", buffering=0) as file:

        def read_waiting_nanoseconds() -> int:
            return int(os.pread(file.fileno(), 128, 0).split()[1])

        def read_clock() -> float:
            while True:
                waiting_nanoseconds = read_waiting_nanoseconds()
                seconds = time.perf_counter()
                if read_waiting_nanoseconds() == waiting_nanoseconds:  # not preempted between the readings
                    return seconds - waiting_nanoseconds / 1e9

        yield read_clock
