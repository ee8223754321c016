"""The actor that assigns jobs to Tune trials and monitors their heartbeats.

A trial is one worker for the whole search, and each of its iterations is one job. Between jobs it blocks in a call to
the dispatcher. Tune would otherwise drop its idle actor at the end of every rung, and a new one takes seconds to load
torch and the data.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import ray

from ghostgraft.workers.cluster.idle_queue import IdleWorkerQueue
from ghostgraft.workers.jobs import Checkpoint, Job

_CHUNK_BYTES = 2**24
_MIN_STARTUP_TIMEOUT_SECONDS = 600

# A pickled ActorHandle, which only the driver loads. Loading one imports Tune, pandas and pyarrow, which would more
# than double the dispatcher's startup time, while every worker waits for it.
PickledActor = bytes


class JobRequest(NamedTuple):
    job: Job
    weights: list[ray.ObjectRef]  # the contents of `job.weights`
    checkpoint: bytes | None = None  # the latest that any attempt at this job has sent


@dataclass
class WorkerState:
    """A worker that has finished starting, and its current job."""

    actor: PickledActor
    name: str  # host:pid
    node_id: str
    request: JobRequest | None = None
    job_start_time: float = 0.0  # Unix time
    last_heartbeat: float = field(default_factory=time.monotonic)
    stack_trace: str = ""  # at the latest status report
    timeout_message: str | None = None  # set once the worker has timed out


@dataclass
class _StartingWorker:
    actor: PickledActor
    last_progress: float = field(default_factory=time.monotonic)


class PollResult(NamedTuple):
    has_workers: bool  # running or starting
    checkpoints: dict[Job, Checkpoint]  # received since the previous poll
    timed_out_actors: list[PickledActor]  # for the driver to kill
    fatal_error: str | None  # why a worker cannot start, if a retry would not help


class Dispatcher:
    """An async actor. It runs on the driver's node, so that it outlives any worker.

    Args:
        worker_factory: A reference to the function that builds a worker. It is wrapped in a list, because Ray
            resolves top-level references, which would import torch in this process.
        cache_directory: The driver's file cache, from which workers copy the decoded images.
        timeout: Seconds without a heartbeat after which a busy worker has timed out.
    """

    def __init__(self, worker_factory: list[ray.ObjectRef], cache_directory: Path, timeout: float) -> None:
        self._worker_factory = worker_factory[0]
        self._cache_directory = cache_directory
        self._timeout = timeout
        self._pending_requests: deque[JobRequest] = deque()
        self._idle_trials: IdleWorkerQueue[str] = IdleWorkerQueue()
        self._new_checkpoints: dict[Job, Checkpoint] = {}
        self._fatal_error: str | None = None
        # By trial ID:
        self._starting_workers: dict[str, _StartingWorker] = {}
        self._workers: dict[str, WorkerState] = {}
        self._request_queues: dict[str, asyncio.Queue[JobRequest | None]] = {}

    # Called by workers

    async def register_worker(self, trial_id: str, actor: PickledActor) -> ray.ObjectRef:
        """Start the startup timeout of the Tune trial `trial_id`, and return the reference to the worker factory.

        `actor` is the pickled handle of the trial's actor.
        """
        self._starting_workers[trial_id] = _StartingWorker(actor)
        return self._worker_factory

    async def read_cache_chunk(self, name: str, offset: int) -> bytes:
        """Read from the driver's cache file `name` at `offset`. The result is empty at the end of the file."""
        # This counts as progress for every starting worker, since those on the same machine wait for this copy.
        for worker in self._starting_workers.values():
            worker.last_progress = time.monotonic()
        with (self._cache_directory / name).open("rb") as file:
            file.seek(offset)
            return file.read(_CHUNK_BYTES)

    async def record_fatal_error(self, message: str) -> None:
        """Make the driver's next poll fail the run with `message`."""
        self._fatal_error = message

    async def mark_ready(self, trial_id: str, worker: WorkerState) -> None:
        """Make the `worker` of the Tune trial `trial_id`, which has finished starting, available for jobs."""
        if self._starting_workers.pop(trial_id, None) is None:  # it has died since it made this call
            return
        self._workers[trial_id] = worker
        self._request_queues[trial_id] = asyncio.Queue()
        self._idle_trials.add_worker(trial_id)
        self._assign_jobs()

    async def wait_for_request(self, trial_id: str) -> JobRequest | None:
        """Block until the Tune trial `trial_id` is assigned a job. None means that the trial has been removed."""
        return await self._request_queues[trial_id].get()

    async def record_status(
        self, trial_id: str, job_name: str, heartbeat_age: float, stack_trace: str, checkpoint: bytes | None
    ) -> None:
        """Record a busy worker's periodic status report.

        Args:
            trial_id: The reporting trial.
            job_name: The job that the report is about. A job's last report may arrive after the trial has been
                assigned its next job, and is then ignored.
            heartbeat_age: Seconds since the job last finished a batch.
            stack_trace: Where the job is executing.
            checkpoint: A new checkpoint of the job, if there is one.
        """
        worker = self._workers.get(trial_id)
        if worker is None or worker.request is None or worker.request.job.name != job_name:
            return
        worker.last_heartbeat = time.monotonic() - heartbeat_age
        worker.stack_trace = stack_trace
        if checkpoint:
            worker.request = worker.request._replace(checkpoint=checkpoint)
            self._new_checkpoints[worker.request.job] = Checkpoint(checkpoint)

    # Called by the driver

    async def submit_batch(self, requests: list[JobRequest]) -> None:
        """Queue `requests`, and assign them to idle workers without waiting for their results."""
        self._idle_trials.start_batch(len(requests))
        self._pending_requests.extend(requests)
        self._assign_jobs()

    async def retry_request(self, request: JobRequest) -> None:
        """Queue the request of a lost attempt, ahead of all others."""
        self._pending_requests.appendleft(request)
        self._assign_jobs()

    async def mark_idle(self, trial_id: str) -> None:
        """Make the worker of the Tune trial `trial_id` available again, once the driver has received its result."""
        worker = self._workers[trial_id]
        worker.request = None
        if not worker.timeout_message:  # otherwise it is being killed
            self._idle_trials.add_worker(trial_id, time.time() - worker.job_start_time)
            self._assign_jobs()

    async def poll_workers(self) -> PollResult:
        checkpoints = self._new_checkpoints
        self._new_checkpoints = {}
        has_workers = bool(self._workers or self._starting_workers)
        return PollResult(has_workers, checkpoints, self._detect_timeouts(), self._fatal_error)

    async def remove_worker(self, trial_id: str) -> WorkerState | None:
        """Remove the dead Tune trial `trial_id`, and return its last state, or None if it died during startup."""
        self._starting_workers.pop(trial_id, None)
        self._idle_trials.remove_worker(trial_id)
        if request_queue := self._request_queues.pop(trial_id, None):
            request_queue.put_nowait(None)  # ends its pending call, which counts against max_concurrency
        return self._workers.pop(trial_id, None)

    async def list_actors(self) -> list[PickledActor]:
        starting_actors = [worker.actor for worker in self._starting_workers.values()]
        return starting_actors + [worker.actor for worker in self._workers.values()]

    def _detect_timeouts(self) -> list[PickledActor]:
        now = time.monotonic()
        actors = []
        for worker in self._workers.values():
            if worker.request and not worker.timeout_message and now - worker.last_heartbeat > self._timeout:
                worker.timeout_message = (
                    f"Timed out: no batch finished within {self._timeout:g} s. Last stack trace:\n{worker.stack_trace}"
                )
                actors.append(worker.actor)
        startup_timeout = max(self._timeout, _MIN_STARTUP_TIMEOUT_SECONDS)
        for starting_worker in self._starting_workers.values():
            if now - starting_worker.last_progress > startup_timeout:
                actors.append(starting_worker.actor)
        return actors

    def _assign_jobs(self) -> None:
        while self._pending_requests and self._idle_trials:
            trial_id = self._idle_trials.pop_worker()
            worker = self._workers[trial_id]
            worker.request = self._pending_requests.popleft()
            worker.job_start_time = time.time()
            worker.last_heartbeat = time.monotonic()
            self._request_queues[trial_id].put_nowait(worker.request)
