"""Waiting for nodes and opening pools, on a real Ray head with no CPUs. Its nodes have loopback addresses."""

import shutil
import socket
import subprocess
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
from helpers import IMGSZ, wait_until
from ray.autoscaler.v2.sdk import get_cluster_status

from ghostgraft.errors import InputError, Interrupted
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.launch import pools
from ghostgraft.orchestrator.launch.preparation import Workload
from ghostgraft.orchestrator.launch.slot_requirements import get_required_slots, get_stored_slot_kind
from ghostgraft.orchestrator.storage.run import open_run
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.cluster.connection import connect_to_ray, get_live_nodes
from ghostgraft.workers.cluster.environment import MAX_OBJECT_STORE_BYTES, get_ray_token
from ghostgraft.workers.cluster.node import NodeSettings, find_free_port, start_node
from ghostgraft.workers.cluster.pool import TunePool
from ghostgraft.workers.cluster.resources import Slots
from ghostgraft.workers.inference.workload import FRAME_COUNT
from ghostgraft.workers.jobs import Job, JobResult

HEAD_HOST = "127.0.0.2"  # Ray replaces 127.0.0.1 with a network address once a second node joins
WORKER_HOST = "127.0.0.3"
RELEASED_RUN = Path(__file__).parents[2] / "stored" / "format-2" / "run"


def create_config(**settings):
    return load_config({"data": "data", "model": "model", "out": "out", **settings})


def create_run_log(on_wait=lambda: None):
    """Return a run log that records each reason for waiting in its `reasons`, and then calls `on_wait`."""
    reasons = []

    def report_waiting(reason):
        if reason:
            reasons.append(reason)
            on_wait()

    return SimpleNamespace(report_waiting=report_waiting, say=lambda message: None, reasons=reasons)


def list_demand():
    """Return the bundles that Ray's autoscaler would add nodes for."""
    demands = get_cluster_status(ray.get_runtime_context().gcs_address).resource_demands.placement_group_demand
    return [entry.bundle for demand in demands for entry in demand.bundles_by_count for _ in range(entry.count)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HEAD_HOST, port)) == 0


class TestEmptyCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def add_cpu_node(cls):
        """Connect to the head, and yield a function that joins a node with one CPU, unless it has joined."""
        token = get_ray_token(create=True)
        port = find_free_port()
        address = f"{HEAD_HOST}:{port}"
        with ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setenv("RAY_AUTH_MODE", "token")
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            head = NodeSettings(token, HEAD_HOST, port=port, jobs_port=find_free_port(), cpus=0)
            stack.enter_context(start_node(head, subprocess.DEVNULL))
            wait_until(lambda: is_listening(port))
            stack.enter_context(connect_to_ray(address))

            def add_node():
                if len(get_live_nodes()) == 1:
                    stack.enter_context(
                        start_node(NodeSettings(token, WORKER_HOST, address, cpus=1), subprocess.DEVNULL)
                    )
                    wait_until(lambda: len(get_live_nodes()) == 2)

            yield add_node

    @pytest.fixture
    def workload(self, tiny, splits):
        return Workload([tiny.model], IMGSZ, {IMGSZ: splits})

    def test_demand_appears_and_leaves_and_the_node_that_joins_gets_the_work(self, add_cpu_node, workload):
        def scale_up():
            wait_until(lambda: list_demand() == [{"CPU": 1}])
            add_cpu_node()

        def run_job(job, weights):
            return JobResult(worker=ray.util.get_node_ip_address())

        run_log = create_run_log(scale_up)
        with pools.connect_to_cluster(create_config(workers=3), workload, run_log) as planner:
            assert run_log.reasons == ["Waiting for a node with 1 CPUs and 0 GPUs free."]
            with TunePool(lambda: run_job, planner.plan_worker_slots(16, max_concurrent_jobs=8)) as pool:
                [(_, result)] = pool.run_jobs([Job(name="a", plan=Plan())])
                assert result.worker == WORKER_HOST
                wait_until(lambda: list_demand() == [{"CPU": 1}] * 2)  # for the two workers that do not fit
        wait_until(lambda: not list_demand() and ray.available_resources().get("CPU") == 1)
        assert ray.cluster_resources()["object_store_memory"] <= 2 * MAX_OBJECT_STORE_BYTES

    @pytest.mark.parametrize("is_resume", [True, False])
    def test_a_gpu_run_waits_beside_a_cpu_node_until_it_is_stopped(
        self, add_cpu_node, workload, monkeypatch, is_resume
    ):
        def stop_run():
            wait_until(lambda: list_demand() == [{"CPU": 1, "GPU": 1}])
            raise Interrupted

        add_cpu_node()
        config = create_config(gpus_per_trial=None if is_resume else 1)
        run = SimpleNamespace(manifest=SimpleNamespace(config=config, slot_kind="gpu")) if is_resume else None
        run_log = create_run_log(stop_run)
        if not is_resume:  # a new run waits only if an autoscaler could add the node
            with (
                pytest.raises(InputError, match="no node has that"),
                pools.connect_to_cluster(config, workload, run_log),
            ):
                pass
            monkeypatch.setattr(pools, "is_autoscaled", lambda: True)
        with pytest.raises(Interrupted), pools.connect_to_cluster(config, workload, run_log, run):
            pass
        assert run_log.reasons == ["Waiting for a node with 1 CPUs and 1 GPUs free."]
        wait_until(lambda: not list_demand())


@pytest.mark.parametrize(
    ("settings", "slot_kind", "expected"),
    [
        ({}, None, [Slots(1, 1, 0)]),
        ({"runtime": "cuda"}, None, [Slots(1, 1, 1)]),
        ({"threads": 4}, "gpu", [Slots(1, 1, 1), Slots(1, 4, 0)]),
        ({"gpus_per_trial": 0}, "gpu", [Slots(1, 1, 0)]),
        ({"threads": 4, "target": "line-pc"}, "cpu", [Slots(1, 1, 0), Slots(1, 0, 0, "line-pc")]),
    ],
)
def test_required_slots_follow_the_settings_and_the_stored_slot_kind(settings, slot_kind, expected):
    assert get_required_slots(create_config(**settings), slot_kind) == expected


def test_the_slot_kind_of_a_released_run_is_that_of_its_jobs(tmp_path):
    run = open_run(shutil.copytree(RELEASED_RUN, tmp_path / "run"))
    assert (run.manifest.slot_kind, get_stored_slot_kind(run)) == (None, "cpu")
    run.trials.rows[0] = run.trials.rows[0].model_copy(update={"device": "cuda bfloat16"})
    assert get_stored_slot_kind(run) == "gpu"


def test_the_latency_pool_gets_only_the_timed_frames(splits, monkeypatch):
    def record_pool(worker_factory, slots, on_poll, *, cache_files, **options):
        pool = SimpleNamespace(setup=worker_factory.args[0], cache_files=cache_files, wait_for_worker=None)
        return nullcontext(pool)

    monkeypatch.setattr(pools, "TunePool", record_pool)
    run = open_run(RELEASED_RUN)
    workload = Workload([], IMGSZ, dict.fromkeys((IMGSZ, *run.manifest.reduced_image_sizes), splits))
    planner = SimpleNamespace(latency_slots=Slots(1, 0, 0, "line-pc"), choose_file_thread_count=lambda slots: 3)
    with pools.PoolFactory(run, workload, create_run_log()).open_search_pools(planner, Slots(4, 1, 1)) as opened_pools:
        worker_pool, latency_pool = opened_pools
    assert (set(worker_pool.cache_files), latency_pool.cache_files) == (set(splits.files), ())
    assert (worker_pool.setup.use_gpu, latency_pool.setup.use_gpu) == (True, False)
    assert max(len(images) for images in vars(latency_pool.setup.splits).values()) == FRAME_COUNT
