"""Runs commands and whole searches in the test's process, which saves starting Ray and importing torch again."""

from contextlib import contextmanager, nullcontext

import psutil
import pytest
import torch
from typer.testing import CliRunner

from ghostgraft import driver
from ghostgraft.cli import app
from ghostgraft.orchestrator.launch import pools, resource_planner
from ghostgraft.workers.cluster.resources import Node


def invoke_cli(*arguments, exit_code=0):
    """Run a command, check its exit status, and return its result. An unexpected exception propagates."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


class InProcessPool:
    """Has the interface of TunePool, but runs the jobs one at a time on a real worker in this process."""

    def __init__(self, worker_factory, slots, on_poll, **options):
        self._worker_factory = worker_factory
        self._worker = None

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self._worker = None
        torch.set_num_threads(1)  # the worker sets its own thread count

    def wait_for_worker(self):
        self._worker = self._worker or self._worker_factory()

    def run_jobs(self, jobs):
        for job in jobs:
            self.wait_for_worker()
            yield job, self._worker(job, [path.read_bytes() for path in job.weights])


@contextmanager
def replace_ray():
    """Within the block, a run uses InProcessPool, and sees one node with one CPU and this machine's GPUs."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    node = Node(1, gpu_count, frozenset({"CPU"}), psutil.virtual_memory().total)
    with pytest.MonkeyPatch.context() as patch:
        for module in (pools, driver):
            patch.setattr(module, "connect_to_ray", lambda *_: nullcontext(False))
        patch.setattr(pools, "get_live_nodes", lambda: [node])
        patch.setattr(resource_planner, "get_min_gpu_memory", lambda: torch.cuda.mem_get_info()[0])
        patch.setattr(pools, "TunePool", InProcessPool)
        yield
