"""Timing one repetition, and the lock that keeps two measurements apart."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import wait_until

from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.inference import timers
from ghostgraft.workers.inference.latency import measure_latencies
from ghostgraft.workers.inference.workload import FRAME_COUNT


@pytest.mark.parametrize(("seconds", "calls_per_repetition"), [(0.003, 10), (0.03, 4), (5, 3)])
def test_slow_baseline_gets_shorter_repetitions_that_still_cover_every_frame(
    monkeypatch, seconds, calls_per_repetition
):
    calls = []  # of (name, frame index, seconds), whose total duration is the time on the clock
    monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter=lambda: sum(call[2] for call in calls)))

    def create_workload(name, frame_seconds):
        def run_frame(frame_index):
            is_cold = not calls or calls[-1][0] != name
            calls.append((name, frame_index, frame_seconds * (10 if is_cold else 1)))

        return run_frame

    workloads = [create_workload("baseline", seconds), create_workload("student", seconds / 2.5)]
    (baseline, student), _ = measure_latencies(timers.create_timers(workloads, is_single_threaded=False), [5])
    assert baseline.latency_ms == pytest.approx(1000 * seconds)
    assert (student.speedup_low, student.speedup, student.speedup_high) == pytest.approx((2.5, 2.5, 2.5))
    timed_calls = calls[2:]  # the first two set the length of a repetition
    student_frames = [frame_index for name, frame_index, _ in timed_calls if name == "student"]
    assert student_frames == [frame_index for name, frame_index, _ in timed_calls if name == "baseline"]
    assert set(student_frames) == set(range(FRAME_COUNT))
    assert len(student_frames) == 5 * calls_per_repetition


@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="needs Linux's scheduler statistics")
def test_busy_process_on_the_same_core_changes_neither_latency_nor_speedup():
    def create_workload(cpu_seconds):
        def run_frame(frame_index):
            end_time = time.thread_time() + cpu_seconds
            while time.thread_time() < end_time:
                pass

        return run_frame

    original_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(original_cores)})  # the child inherits it
    with subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) as busy_process:
        try:
            workloads = [create_workload(0.008), create_workload(0.0005)]
            timings, _ = measure_latencies(timers.create_timers(workloads, is_single_threaded=True), [8])
        finally:
            busy_process.kill()
            os.sched_setaffinity(0, original_cores)
    # The workloads use a fixed CPU time. A wall clock would double the first, and leave the second unchanged.
    assert timings[0].latency_ms == pytest.approx(8, rel=0.3)
    assert timings[1].speedup == pytest.approx(16, rel=0.3)


def test_second_measurement_waits_for_the_lock_and_keeps_its_heartbeat(monkeypatch, tmp_path):
    monkeypatch.setattr(timers, "_LOCK_POLL_SECONDS", 0.01)
    monkeypatch.setattr(timers, "_MACHINE_LOCK", tmp_path / "timing.lock")
    monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "first"))
    has_lock = threading.Event()

    def acquire_lock():
        with timers.hold_timing_lock():
            has_lock.set()

    waiter = threading.Thread(target=acquire_lock)
    with timers.hold_timing_lock():
        monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "second"))  # another user's
        waiter.start()
        for _ in range(3):
            beat_time = HEARTBEAT.last_beat_time
            wait_until(lambda beat_time=beat_time: HEARTBEAT.last_beat_time > beat_time)
        assert not has_lock.is_set()
    waiter.join()
    assert has_lock.is_set()
