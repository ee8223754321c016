"""The Tune trainable that hosts a worker, and runs one job per iteration."""

import gc
import os
import pickle
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import tune

from ghostgraft.errors import SearchError
from ghostgraft.workers.cache.file_cache import ensure_entry
from ghostgraft.workers.cluster.dispatcher import JobRequest, WorkerState
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.jobs import Job, JobResult

JobFunction = Callable[[Job, list[bytes]], JobResult]  # takes the contents of the job's weight files

COMPLETED_JOB_KEY = "completed_job"  # in a trial's result, the pair (job, JobResult)

_STATUS_INTERVAL_SECONDS = 0.5
_STACK_DEPTH = 8


class WorkerTrainable(tune.Trainable):
    """One trial lasts as long as its worker. With one trial per job, every step of Tune would scan all earlier ones.

    Its config has `dispatcher_name`, the name of the dispatcher actor, and `cache_files`, the (name, size) pairs of
    the cache entries that the worker needs.
    """

    def setup(self, config: dict[str, Any]) -> None:
        context = ray.get_runtime_context()
        self._dispatcher: Any = ray.get_actor(config["dispatcher_name"])
        actor = pickle.dumps(context.current_actor)
        worker_factory: Any = ray.get(self._dispatcher.register_worker.remote(self.trial_id, actor))
        for name, size in config["cache_files"]:
            ensure_entry(name, size, partial(self._download_cache_file, name))
        # Importing torch creates many long-lived objects, which are slow for the garbage collector to traverse.
        gc.disable()
        try:
            self._run_job: JobFunction = ray.get(worker_factory)()
        except SearchError as error:
            ray.get(self._dispatcher.record_fatal_error.remote(str(error)))
            raise
        gc.freeze()
        gc.enable()
        state = WorkerState(actor, f"{socket.gethostname()}:{os.getpid()}", context.get_node_id())
        ray.get(self._dispatcher.mark_ready.remote(self.trial_id, state))

    def step(self) -> dict[str, Any]:
        request: JobRequest = ray.get(self._dispatcher.wait_for_request.remote(self.trial_id))
        HEARTBEAT.reset_state()
        job_finished = threading.Event()
        reporter = threading.Thread(
            target=self._report_status, args=(request.job, threading.get_ident(), job_finished), daemon=True
        )
        reporter.start()
        try:
            weights = ray.get(request.weights)
            if request.checkpoint:
                weights.append(request.checkpoint)
            return {COMPLETED_JOB_KEY: (request.job, self._run_job(request.job, weights))}
        finally:
            job_finished.set()
            reporter.join()

    def _report_status(self, job: Job, job_thread_id: int, job_finished: threading.Event) -> None:
        while not job_finished.wait(_STATUS_INTERVAL_SECONDS):
            stack_trace = "".join(traceback.format_stack(sys._current_frames()[job_thread_id], _STACK_DEPTH))
            checkpoint = HEARTBEAT.pending_checkpoints.pop() if HEARTBEAT.pending_checkpoints else None
            heartbeat_age = time.monotonic() - HEARTBEAT.last_beat_time
            self._dispatcher.record_status.remote(self.trial_id, job.name, heartbeat_age, stack_trace, checkpoint)

    def _download_cache_file(self, name: str, temporary_path: Path) -> None:
        """Copy the entry `name` of the driver's cache to `temporary_path` on this machine."""
        with temporary_path.open("wb") as file:
            while chunk := ray.get(self._dispatcher.read_cache_chunk.remote(name, file.tell())):
                file.write(chunk)
