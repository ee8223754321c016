"""A worker runs one job after another, and keeps the data and the teacher loaded between them."""

import os
import socket
import time
import traceback

import torch

from ghostgraft.errors import SearchError
from ghostgraft.workers.cluster.cuda_check import describe_unusable_gpu, find_cuda_problem
from ghostgraft.workers.context import JobContext, WorkerCache, WorkerSetup
from ghostgraft.workers.device import Device, detect_device
from ghostgraft.workers.handlers import HANDLERS
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.jobs import Job, JobResult
from ghostgraft.workers.training.memory import reuse_freed_memory


class Worker:
    """Runs the jobs of one run. It configures the threads and the allocator of its process.

    Args:
        setup: What all jobs of the run have in common.
        device: Overrides the detected device.
    """

    def __init__(self, setup: WorkerSetup, device: Device | None = None) -> None:
        torch.set_num_threads(setup.thread_count)
        reuse_freed_memory()
        self._setup = setup
        self._device = device or detect_device(setup.use_gpu)
        self._cache = WorkerCache(setup, self._device)
        self._cache.get_editor(0, setup.seed)  # so that building it does not count in the first job's duration

    def __call__(self, job: Job, weight_files: list[bytes]) -> JobResult:
        """Run a job. An exception becomes the result's `error`, and leaves the worker usable.

        Args:
            job: The job to run.
            weight_files: The contents of `job.weights`, followed by the job's checkpoint if it has one.
        """
        start_time = time.time()
        start_counter = time.perf_counter()
        HEARTBEAT.reset_state()
        try:
            context = JobContext(job, weight_files, self._setup, self._device, self._cache)
            torch.manual_seed(job.seed)  # after the context, whose draws depend on what is cached
            result = HANDLERS[type(job)](job, context)
        except Exception as error:
            result = JobResult(error=f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
        if result.error and self._device.is_cuda:
            torch.cuda.synchronize()  # raises if the CUDA error is sticky; this worker then dies and is replaced
            torch.cuda.empty_cache()  # other workers may share this GPU
        return result.model_copy(
            update={
                "log": "\n".join(HEARTBEAT.log_lines),
                "started": start_time,
                "seconds": time.perf_counter() - start_counter,
                "worker": f"{socket.gethostname()}:{os.getpid()}",
                "device": str(self._device),
            }
        )


def create_slot_worker(setup: WorkerSetup) -> Worker:
    """Return the worker of a slot, which has a GPU if `setup.use_gpu` is set.

    Raises:
        SearchError: torch cannot use that GPU. The worker would otherwise train on one CPU thread.
    """
    if setup.use_gpu and (problem := find_cuda_problem()):
        raise SearchError(describe_unusable_gpu(socket.gethostname(), problem))
    return Worker(setup)
