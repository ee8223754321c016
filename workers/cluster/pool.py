"""A pool that runs jobs on long-lived workers, which are the trials of one Tune experiment."""

import pickle
import queue
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import ray
from ray import tune

from ghostgraft.errors import Interrupted, SearchError
from ghostgraft.workers.cache.paths import get_cache_directory
from ghostgraft.workers.cluster.connection import get_live_nodes, is_node_reachable
from ghostgraft.workers.cluster.dispatcher import Dispatcher, JobRequest, PickledActor, WorkerState
from ghostgraft.workers.cluster.resources import Slots
from ghostgraft.workers.cluster.trainable import COMPLETED_JOB_KEY, JobFunction, WorkerTrainable
from ghostgraft.workers.jobs import Checkpoint, Job, JobEvent, JobResult, LossCause, LostAttempt

_MAX_ATTEMPTS = 2  # per job, since a worker can die for reasons unrelated to it
_POLL_INTERVAL_SECONDS = 0.5
_WAITING_MESSAGE_DELAY_SECONDS = 10
_SHUTDOWN_TIMEOUT_SECONDS = 15


class _FileVersion(NamedTuple):
    path: Path
    inode: int
    mtime_ns: int
    size: int

    @classmethod
    def from_path(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path, status.st_ino, status.st_mtime_ns, status.st_size)


class TunePool(tune.Callback):
    """A context manager. The experiment starts with the first job, in a background thread that also runs the callbacks.

    Args:
        worker_factory: Called once in each worker process. It returns the function that runs a job. If it raises
            SearchError, so does the pool, with no retry.
        slots: The number of workers, and the resources of each.
        on_poll: Called periodically while jobs are pending: with a status message if there has been no worker for a
            while, and otherwise with None. An exception from it aborts `run_jobs`.
        cache_files: The names of the entries to copy from the driver's file cache to each worker's.
        timeout: Seconds after which a worker is killed if its job has finished no batch.
        before_start: Called once, before the pool requests its first slot.
    """

    def __init__(
        self,
        worker_factory: Callable[[], JobFunction],
        slots: Slots,
        on_poll: Callable[[str | None], None] = lambda waiting_message: None,
        *,
        cache_files: Sequence[str] = (),
        timeout: float = 600,
        before_start: Callable[[], None] | None = None,
    ) -> None:
        self._worker_factory = worker_factory
        self._slots = slots
        self._on_poll = on_poll
        self._cache_files = [(name, (get_cache_directory() / name).stat().st_size) for name in cache_files]
        self._timeout = timeout
        self._before_start = before_start
        self._dispatcher_name = f"ghostgraft-{uuid.uuid4().hex[:8]}"
        self._experiment_thread = threading.Thread(target=self._run_experiment, daemon=True)
        self._searcher = _SlotSearcher()
        self._stopper = _ShutdownStopper()
        self._results: queue.SimpleQueue[tuple[Job, JobResult] | SearchError] = queue.SimpleQueue()
        self._weight_objects: dict[_FileVersion, ray.ObjectRef] = {}
        self._worker_deaths_by_job: Counter[str] = Counter()
        self._startup_failure_count = 0  # since the last result
        self._next_poll_time = 0.0
        self._has_workers = False  # at the latest poll
        self._last_time_with_workers = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._experiment_thread.is_alive():
            self._stopper.is_shutting_down = True
            # Without this, Tune waits for each trial's iteration to end.
            with suppress(ray.exceptions.RayError):  # the cluster may have been lost
                _kill_actors(ray.get(self._dispatcher.list_actors.remote(), timeout=_SHUTDOWN_TIMEOUT_SECONDS))
            self._experiment_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
            ray.kill(self._dispatcher)

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobEvent]]:
        """Implements `Pool.run_jobs`. The jobs start with this call, and run whether or not the result is iterated.

        Raises:
            Interrupted: The connection to the cluster was lost.
            SearchError: Workers fail to start.
        """
        if jobs:
            with _translate_ray_errors():
                self._submit_jobs(jobs)
        return self._receive_events(jobs)

    def wait_for_worker(self) -> None:
        """Block until a worker holds a slot. No job may be pending. It raises what `run_jobs` does."""
        with _translate_ray_errors():
            self._start_experiment()
            self._poll_cluster()
            while not self._has_workers:
                self._receive_result()
                self._poll_cluster()

    def _submit_jobs(self, jobs: Sequence[Job]) -> None:
        self._start_experiment()
        objects = self._put_weights({path for job in jobs for path in job.weights})
        requests = [JobRequest(job, [objects[path] for path in job.weights]) for job in jobs]
        ray.get(self._dispatcher.submit_batch.remote(requests))

    def _receive_events(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobEvent]]:
        pending_jobs = set(jobs)
        while pending_jobs:
            if attempt := self._receive_result():
                job, result = attempt
                if not isinstance(result, LostAttempt):
                    pending_jobs.remove(job)
                yield job, result
            if self._results.empty() and time.monotonic() >= self._next_poll_time:
                with _translate_ray_errors():
                    checkpoints = self._poll_cluster()
                for job, checkpoint in checkpoints.items():
                    if job in pending_jobs:
                        yield job, checkpoint

    def _receive_result(self) -> tuple[Job, JobResult] | None:
        try:
            item = self._results.get(timeout=_POLL_INTERVAL_SECONDS)
        except queue.Empty:
            return None
        if isinstance(item, SearchError):
            raise item
        return item

    def _put_weights(self, paths: set[Path]) -> dict[Path, ray.ObjectRef]:
        """Put the files in the object store.

        A file that is unchanged since the previous batch, such as the teacher, keeps its object, which the nodes
        already hold.
        """
        self._weight_objects = {
            version: self._weight_objects.get(version) or ray.put(version.path.read_bytes())
            for version in map(_FileVersion.from_path, paths)
        }
        return {version.path: reference for version, reference in self._weight_objects.items()}

    def _poll_cluster(self) -> dict[Job, Checkpoint]:
        """Follow changes in the cluster's size, enforce timeouts, and return the new checkpoints."""
        self._update_capacity()
        self._has_workers, checkpoints, timed_out_actors, fatal_error = ray.get(self._dispatcher.poll_workers.remote())
        if fatal_error:
            raise SearchError(fatal_error)
        _kill_actors(timed_out_actors)
        now = time.monotonic()
        self._next_poll_time = now + _POLL_INTERVAL_SECONDS
        if self._has_workers:
            self._last_time_with_workers = now
        is_waiting = now - self._last_time_with_workers > _WAITING_MESSAGE_DELAY_SECONDS
        self._on_poll(self._slots.waiting_message if is_waiting else None)
        return checkpoints

    def _update_capacity(self) -> None:
        """A trial beyond the nodes' capacity stays pending, which Ray's autoscaler reads as demand."""
        demand = min(self._slots.demand, self._slots.limit)
        self._searcher.capacity = max(self._slots.get_capacity(get_live_nodes()), demand)

    def _start_experiment(self) -> None:
        if self._experiment_thread.ident is not None:
            return
        if self._before_start:
            self._before_start()
        actor_class = ray.remote(Dispatcher).options(
            name=self._dispatcher_name,
            num_cpus=0,
            max_concurrency=4 * self._slots.limit + 100,
            label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        )
        self._dispatcher: Any = actor_class.remote(
            [ray.put(self._worker_factory)], get_cache_directory(), self._timeout
        )
        self._update_capacity()
        self._last_time_with_workers = time.monotonic()
        self._experiment_thread.start()

    def _run_experiment(self) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=ray.get_runtime_context().get_temp_dir()) as storage_directory:
                tune.run(
                    WorkerTrainable,
                    config={"dispatcher_name": self._dispatcher_name, "cache_files": self._cache_files},
                    search_alg=self._searcher,
                    num_samples=-1,
                    max_concurrent_trials=self._slots.limit,
                    resources_per_trial=tune.PlacementGroupFactory([self._slots.resources]),
                    callbacks=[self],
                    stop=self._stopper,
                    storage_path=storage_directory,
                    raise_on_failed_trial=False,
                    verbose=0,
                )
        except Exception as error:
            self._results.put(Interrupted(f"Ray Tune stopped: {error}"))

    def on_trial_result(self, iteration: int, trials: list[Any], trial: Any, result: dict[str, Any], **_: Any) -> None:
        self._startup_failure_count = 0
        # The worker must be idle before the driver sees the result, and submits the next batch.
        ray.get(self._dispatcher.mark_idle.remote(trial.trial_id))
        self._results.put(result.pop(COMPLETED_JOB_KEY))  # removed, or Tune would keep the artifact in memory

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **_: Any) -> None:
        if self._stopper.is_shutting_down:
            return
        ray_error = Path(trial.error_file).read_text().partition("\n")[2]  # the first line is a timestamp
        worker: Any = ray.get(self._dispatcher.remove_worker.remote(trial.trial_id))
        if worker is None:
            self._startup_failure_count += 1
            if self._startup_failure_count > _MAX_ATTEMPTS * self._searcher.capacity:
                self._results.put(SearchError(f"Workers die during startup: {ray_error}"))
        elif worker.request:
            self._retry_or_fail_job(worker, worker.request, ray_error)

    def _retry_or_fail_job(self, worker: WorkerState, request: JobRequest, ray_error: str) -> None:
        job = request.job
        loss_cause, message = _diagnose_loss(worker, ray_error)
        if loss_cause != "node_died":  # a node's death is not caused by the job
            self._worker_deaths_by_job[job.name] += 1
        fields: dict[str, Any] = {
            "error": message,
            "started": worker.job_start_time,
            "seconds": time.time() - worker.job_start_time,
            "worker": worker.name,
        }
        if self._worker_deaths_by_job[job.name] < _MAX_ATTEMPTS:
            self._results.put((job, LostAttempt(loss_cause=loss_cause, **fields)))
            self._dispatcher.retry_request.remote(request)
        else:
            self._results.put((job, JobResult(**fields)))


@contextmanager
def _translate_ray_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise Interrupted(f"The cluster was lost: {error}") from error


def _kill_actors(actors: Sequence[PickledActor]) -> None:
    for actor in actors:
        ray.kill(pickle.loads(actor))


def _diagnose_loss(worker: WorkerState, ray_error: str) -> tuple[LossCause, str]:
    """Return why a busy worker was lost, and the error message for the user."""
    if not is_node_reachable(worker.node_id):
        return "node_died", f"Its node died.\n{ray_error}"
    if worker.timeout_message:
        return "timeout", worker.timeout_message
    return "worker_died", f"Its worker died: it crashed or ran out of memory.\n{ray_error}"


class _SlotSearcher(tune.search.Searcher):
    """Suggests one trial per available slot. A trial has no parameters: it gets its jobs from the dispatcher."""

    def __init__(self) -> None:
        super().__init__()
        self.capacity = 1  # never 0: with no live trial, Tune would end the experiment
        self._live_trial_ids: set[str] = set()

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if len(self._live_trial_ids) >= self.capacity:
            return None
        self._live_trial_ids.add(trial_id)
        return {}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._live_trial_ids.discard(trial_id)


class _ShutdownStopper(tune.Stopper):
    """Stops the experiment when the pool is closed, and never an individual trial."""

    is_shutting_down = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_shutting_down
