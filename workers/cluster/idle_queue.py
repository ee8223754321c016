"""Selects the idle worker that gets the next job."""

import statistics
from collections.abc import Hashable


class IdleWorkerQueue[Worker: Hashable]:
    """A priority queue that yields the fastest worker first, since a batch takes as long as its slowest job.

    All single-job batches go to the same worker. They are mostly latency measurements, which then come from one
    machine, and each further worker would first spend seconds on exporting the teacher.
    """

    def __init__(self) -> None:
        self._idle_workers: dict[Worker, None] = {}  # an ordered set
        self._job_seconds: dict[Worker, float] = {}  # of each worker's latest job in the current batch
        self._slowdowns: dict[Worker, float] = {}  # moving average of its job time over the batch's median
        self._is_single_job_batch = False
        self._single_job_worker: Worker | None = None

    def __len__(self) -> int:
        return len(self._idle_workers)

    def start_batch(self, job_count: int) -> None:
        """Update the workers' priorities from the previous batch, and start one of `job_count` jobs."""
        self._update_slowdowns()
        self._job_seconds = {}
        self._is_single_job_batch = job_count == 1

    def add_worker(self, worker: Worker, job_seconds: float | None = None) -> None:
        """Mark `worker` as idle, after a job that took `job_seconds`. That is None for a new worker."""
        self._idle_workers[worker] = None
        if job_seconds is not None:
            self._job_seconds[worker] = job_seconds

    def remove_worker(self, worker: Worker) -> None:
        """Remove `worker` if it is idle."""
        self._idle_workers.pop(worker, None)

    def pop_worker(self) -> Worker:
        """Remove and return the worker for the next job. Ties go to the one that has been idle longest."""
        worker = min(self._idle_workers, key=self._get_slowdown)
        if self._is_single_job_batch:
            if self._single_job_worker in self._idle_workers:
                worker = self._single_job_worker
            self._single_job_worker = worker
        self.remove_worker(worker)
        return worker

    def _get_slowdown(self, worker: Worker) -> float:
        return self._slowdowns.get(worker, 1)

    def _update_slowdowns(self) -> None:
        if len(self._job_seconds) < 2:
            return
        median_seconds = statistics.median(self._job_seconds.values())
        if median_seconds > 0:
            for worker, seconds in self._job_seconds.items():
                self._slowdowns[worker] = (self._get_slowdown(worker) + seconds / median_seconds) / 2
