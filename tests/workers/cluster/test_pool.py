"""TunePool on a real Ray instance, with fake workers.

Job functions are closures, because Ray's workers cannot import this module.
"""

import os
import re
import signal
import sys
import time
from collections import Counter, defaultdict
from functools import partial

import psutil
import pytest
import ray
import torch

from ghostgraft import InputError, SearchError
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers import heartbeat
from ghostgraft.workers.cluster import pool as pool_module
from ghostgraft.workers.cluster.connection import connect_to_ray, get_live_nodes
from ghostgraft.workers.cluster.environment import MAX_OBJECT_STORE_BYTES
from ghostgraft.workers.cluster.gpu_memory import get_min_gpu_memory
from ghostgraft.workers.cluster.pool import TunePool
from ghostgraft.workers.cluster.resources import Slots
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.jobs import Checkpoint, Job, JobResult, LostAttempt
from ghostgraft.workers.worker import create_slot_worker


@pytest.fixture(scope="module", autouse=True)
def _local_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)  # Ray rejects more GPUs than this variable lists
        with connect_to_ray(None, gpu_count=2):
            yield


def create_jobs(*names, **fields):
    return [Job(name=name, plan=Plan(), **fields) for name in names]


def collect_events(pool, *job_names):
    events_by_name = defaultdict(list)
    for job, event in pool.run_jobs(create_jobs(*job_names)):
        events_by_name[job.name].append(event)
    return events_by_name


def create_barrier_factory(directory, party_count):
    """Each job blocks until `party_count` jobs with its initial letter have started, which proves concurrency."""

    def run_job(job, weights):
        (directory / job.name).touch()
        while len(list(directory.glob(f"{job.name[0]}*"))) < party_count:
            time.sleep(0.01)
        device = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        return JobResult(worker=str(os.getpid()), device=device, artifact=b"".join(weights))

    return lambda: run_job


def count_jobs_per_gpu(pool, job_count):
    jobs = create_jobs(*(f"a{index}" for index in range(job_count)))
    return list(Counter(result.device for _, result in pool.run_jobs(jobs)).values())


def test_a_local_instance_has_a_small_object_store_and_starts_no_unused_service():
    commands = [" ".join(process.cmdline()) for process in psutil.Process().children() if process.status() != "zombie"]
    assert ray.cluster_resources()["object_store_memory"] <= MAX_OBJECT_STORE_BYTES
    assert any("raylet" in command for command in commands)
    assert not [command for command in commands if re.search(r"/(monitor|log_monitor|dashboard)\.py", command)]


def test_workers_up_to_the_limit_run_concurrently_and_persist_across_batches(tmp_path):
    weights_path = tmp_path / "weights"
    weights_path.write_bytes(b"1234")
    [node] = get_live_nodes()
    results = []
    with TunePool(create_barrier_factory(tmp_path, 2), Slots(2, 0.25, 0)) as pool:
        for batch in "abcd":
            jobs = create_jobs(*(f"{batch}{index}" for index in range(3)), weights=(weights_path,))
            results += [result for _, result in pool.run_jobs(jobs)]
            time.sleep(0.3)  # several steps of Tune, which would drop an idle actor
        assert ray.available_resources()["CPU"] == pytest.approx(node.cpus - 2 * 0.25)
        assert not ray.get(pool._dispatcher.__ray_call__.remote(lambda _: "ray.tune" in sys.modules))
    assert [result.artifact for result in results] == [b"1234"] * 12
    assert len({result.worker for result in results}) == 2


def test_memory_reservations_limit_the_worker_count(tmp_path):
    [node] = get_live_nodes()
    with TunePool(create_barrier_factory(tmp_path, 2), Slots(4, 0.25, 0, memory=int(0.4 * node.memory))) as pool:
        assert len({result.worker for _, result in pool.run_jobs(create_jobs("a1", "a2", "a3", "a4"))}) == 2
        assert ray.available_resources()["memory"] == pytest.approx(0.2 * node.memory)


def test_a_pool_reports_that_it_waits_for_busy_gpus_and_then_uses_each(tmp_path, monkeypatch):
    monkeypatch.setattr(pool_module, "_WAITING_MESSAGE_DELAY_SECONDS", 0.5)
    competing_group = ray.util.placement_group([{"GPU": 2}])
    assert competing_group.wait(30)
    messages = []

    def release_gpus(message):
        if message:
            messages.append(message)
            ray.util.remove_placement_group(competing_group)

    with TunePool(create_barrier_factory(tmp_path, 2), Slots(2, 0.25, 1), release_gpus) as pool:
        assert count_jobs_per_gpu(pool, 2) == [1, 1]
    assert messages[0] == "Waiting for a node with 0.25 CPUs and 1 GPUs free."


def test_workers_with_half_a_gpu_spread_over_the_gpus(tmp_path):
    with TunePool(create_barrier_factory(tmp_path, 4), Slots(4, 0.25, 0.5)) as pool:
        assert count_jobs_per_gpu(pool, 4) == [2, 2]


def test_gpu_memory_is_the_free_part_of_the_device_and_a_logical_gpu_is_refused():
    if torch.cuda.is_available():
        assert 0 < get_min_gpu_memory() < torch.cuda.get_device_properties(0).total_memory
    else:
        with pytest.raises(InputError, match=r"The GPU on .+ cannot be used: torch .+ CUDA.*--gpus-per-trial 0"):
            get_min_gpu_memory()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a logical GPU")
def test_a_gpu_slot_without_cuda_fails_the_run_with_the_cause(tiny, splits):
    setup = WorkerSetup(tiny.spec, splits, batch_size=16, seed=0, thread_count=1, use_gpu=True)
    with (
        TunePool(partial(create_slot_worker, setup), Slots(1, 1, 1)) as pool,
        pytest.raises(SearchError, match=r"^The GPU on .+ cannot be used: torch .+ CUDA"),
    ):
        collect_events(pool, "a")


def test_a_started_batch_runs_while_another_pool_is_collected_and_takes_its_slot_second(tmp_path):
    worker_factory = create_barrier_factory(tmp_path, 2)
    reserved_gpus = []

    def wait_for_gpu_worker():
        gpu_pool.wait_for_worker()
        reserved_gpus.append(2 - ray.available_resources().get("GPU", 0))

    with (
        TunePool(worker_factory, Slots(1, 1, 1)) as gpu_pool,
        TunePool(worker_factory, Slots(1, 1, 0), before_start=wait_for_gpu_worker) as cpu_pool,
    ):
        cpu_events = cpu_pool.run_jobs(create_jobs("a-cpu", "b-cpu"))
        gpu_results = [result for _, result in gpu_pool.run_jobs(create_jobs("a-gpu", "b-gpu"))]
        cpu_results = [result for _, result in cpu_events]
    assert reserved_gpus == [1]
    assert [bool(result.device) for result in gpu_results + cpu_results] == [True, True, False, False]


class TestWorkerDeath:
    @pytest.fixture(scope="class")
    @classmethod
    def pool(cls, tmp_path_factory):
        """The job `always` kills each worker that runs it, and a job named `once...` only the first."""
        directory = tmp_path_factory.mktemp("attempts")

        def run_job(job, weights):
            is_retry = (directory / job.name).exists()
            (directory / job.name).touch()
            if job.name == "always" or (job.name.startswith("once") and not is_retry):
                os.kill(os.getpid(), signal.SIGKILL)
            return JobResult(map50=1.0)

        with TunePool(lambda: run_job, Slots(2, 1, 0)) as pool:
            yield pool

    def test_a_job_is_retried_once_and_the_others_complete(self, pool):
        events = collect_events(pool, "always", "once", "a", "b")
        assert {name: events[name][-1].map50 for name in events} == {"always": None, "once": 1, "a": 1, "b": 1}
        assert [event.loss_cause for event in events["always"]] == ["worker_died", None]
        assert "worker died" in events["always"][-1].error

    def test_a_kill_by_the_memory_monitor_costs_one_attempt(self, pool, monkeypatch):
        original_get = ray.get

        def get_with_memory_error(*arguments, **options):
            try:
                return original_get(*arguments, **options)
            except ray.exceptions.ActorDiedError:
                raise ray.exceptions.OutOfMemoryError("The node is low on memory.") from None

        monkeypatch.setattr(ray, "get", get_with_memory_error)
        lost_attempt, result = collect_events(pool, "once-for-memory")["once-for-memory"]
        assert "low on memory" in lost_attempt.error
        assert (lost_attempt.loss_cause, result.error) == ("worker_died", None)


def test_repeated_startup_failures_raise_with_their_cause():
    def fail_to_start():
        raise ImportError("no module named torch")

    with TunePool(fail_to_start, Slots(1, 1, 0)) as pool, pytest.raises(SearchError, match="no module named torch"):
        collect_events(pool, "a")


def test_a_hung_job_times_out_with_its_stack_trace_and_a_slow_one_does_not():
    def block_forever():
        time.sleep(1000)

    def run_job(job, weights):
        if job.name == "blocked":
            block_forever()
        if job.name == "suspended" and not weights:
            heartbeat.HEARTBEAT.pending_checkpoints.append(b"epoch 7")
            time.sleep(1.5)  # for a status report to send it
            os.kill(os.getpid(), signal.SIGSTOP)
        if job.name == "slow":
            for _ in range(25):
                time.sleep(0.2)
                heartbeat.HEARTBEAT.record_beat()
        return JobResult(artifact=b"".join(weights))

    with TunePool(lambda: run_job, Slots(3, 0.5, 0), timeout=3) as pool:
        events = collect_events(pool, "blocked", "suspended", "slow")
    assert [type(event) for event in events["blocked"]] == [LostAttempt, JobResult]
    assert events["blocked"][0].loss_cause == "timeout"
    assert re.match("Timed out: no batch finished within 3 s.*block_forever", events["blocked"][-1].error, re.S)
    assert [type(event) for event in events["suspended"]] == [Checkpoint, LostAttempt, JobResult]
    assert events["suspended"][-1].artifact == b"epoch 7"
    assert [event.error for event in events["slow"]] == [None]
