from typing import NamedTuple

import pytest
import torch
from helpers import IMGSZ
from simulation import RecordingWatcher

from ghostgraft import InputError
from ghostgraft.orchestrator.config.loading import load_config
from ghostgraft.orchestrator.launch import resource_planner
from ghostgraft.orchestrator.launch.preparation import Workload
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.cluster.resources import Node, Slots
from ghostgraft.workers.device import Device
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.training.memory import MemoryFootprint
from ghostgraft.workers.training.trainer import Trainer

GB = 10**9


class PlannedResources(NamedTuple):
    batch_size: int
    gpus_per_worker: float
    worker_count: int
    log: str
    worker_slots: Slots
    planner: resource_planner.ResourcePlanner


@pytest.fixture
def plan_resources(monkeypatch, splits):
    """Plans for a model that needs 1 GB, plus half a GB for each image of a batch. A CPU search adds 0.27 GB."""

    def run_planner(nodes, gpu_bytes=None, slot_kind=None, nodes_may_join=False, **settings):
        monkeypatch.setattr(resource_planner, "get_min_gpu_memory", lambda: gpu_bytes)
        monkeypatch.setattr(MemoryFootprint, "from_model", lambda model, pixel_count: MemoryFootprint(GB, GB / 2))
        config = load_config({"data": "data", "model": "model", "out": "out", **settings})
        watcher = RecordingWatcher()
        workload = Workload([None], IMGSZ, {IMGSZ: splits})
        planner = resource_planner.ResourcePlanner(
            config, nodes, workload, watcher, slot_kind, nodes_may_join=nodes_may_join
        )
        batch_size = planner.choose_batch_size()
        slots = planner.plan_worker_slots(batch_size, max_concurrent_jobs=16)
        return PlannedResources(
            batch_size, slots.gpus, slots.get_capacity(nodes), " ".join(watcher.messages), slots, planner
        )

    return run_planner


@pytest.mark.parametrize(
    ("gpu_count", "gpu_bytes", "settings", "expected"),
    [
        (1, 80 * GB, {}, (16, 0.25, 4)),
        (1, 30 * GB, {}, (16, 0.33, 3)),
        (2, 80 * GB, {}, (16, 0.5, 4)),
        (8, 80 * GB, {}, (16, 1, 8)),
        (3, 80 * GB, {"workers": 4}, (16, 1, 3)),
        (2, 80 * GB, {"cpus_per_trial": 8}, (16, 1, 2)),
        (1, 80 * GB, {"runtime": "cuda"}, (16, 1, 1)),
        (1, 12 * GB, {}, (16, 1, 1)),
        (1, 9.01 * GB, {}, (16, 1, 1)),
        (1, 9.001 * GB, {}, (8, 1, 1)),  # the images take 2.5 MB of the GPU
        (1, 4 * GB, {}, (4, 1, 1)),
        (1, GB, {}, (1, 1, 1)),
        (1, 0, {}, (1, 1, 1)),
        (1, None, {}, (16, 1, 1)),
        (1, 80 * GB, {"workers": 1}, (16, 1, 1)),
        (1, 12 * GB, {"gpus_per_trial": 0.5}, (8, 0.5, 2)),
        (1, 4 * GB, {"batch": 32}, (32, 1, 1)),
        (1, 80 * GB, {"task": "compare", "runtime": "cuda"}, (16, 0.25, 4)),  # a comparison ignores runtime
    ],
)
def test_batch_size_and_gpu_share_follow_gpu_memory(plan_resources, gpu_count, gpu_bytes, settings, expected):
    planned = plan_resources([Node(16, gpu_count, memory=64 * GB)], gpu_bytes, **settings)
    assert (planned.batch_size, planned.gpus_per_worker, planned.worker_count) == expected
    assert (f"Using batch={planned.batch_size}," in planned.log) == (planned.batch_size < 16)


@pytest.mark.parametrize(
    ("node_gigabytes", "settings", "worker_count"),
    [
        ([100], {}, 8),
        ([20], {}, 2),
        ([4], {}, 1),
        ([4.3, 4.2], {}, 2),
        ([4, 30], {}, 3),
        ([7, 10], {}, 1),
        ([20], {"workers": 8}, 8),
    ],
)
def test_host_memory_limits_the_worker_count(plan_resources, node_gigabytes, settings, worker_count):
    planned = plan_resources([Node(8, 0, memory=gigabytes * GB) for gigabytes in node_gigabytes], batch=16, **settings)
    assert (planned.batch_size, planned.worker_count) == (16, worker_count)
    assert (f"memory allows {worker_count} at a time" in planned.log) == (worker_count < 8)


@pytest.mark.parametrize(("gigabytes", "batch_size"), [(9.3, 16), (9.2, 8), (3.3, 4), (1, 1)])
def test_a_cpu_batch_is_fitted_to_the_largest_node(plan_resources, gigabytes, batch_size):
    head = Node(0, 0, memory=100 * GB)
    planned = plan_resources([head, Node(4, 0, memory=GB), Node(4, 0, memory=gigabytes * GB)])
    assert planned.batch_size == batch_size
    assert (f"Using batch={batch_size}, to fit in {gigabytes:.1f} GB of RAM" in planned.log) == (batch_size < 16)
    assert ("may run out of memory" in planned.log) == (gigabytes == 1)


def test_a_comparison_needs_no_memory_for_teacher_outputs(plan_resources):
    assert plan_resources([Node(4, 0, memory=9 * GB)], task="compare").batch_size == 16


def test_the_cuda_runtime_is_refused_on_cpu_workers_even_with_a_target(plan_resources):
    nodes = [Node(2, 0, memory=64 * GB), Node(0, 1, frozenset({"line-pc"}))]
    with pytest.raises(InputError, match="the workers have no GPU"):
        plan_resources(nodes, runtime="cuda", target="line-pc")


def test_a_given_batch_that_exceeds_the_memory_is_kept_with_a_warning(plan_resources):
    planned = plan_resources([Node(4, 0, memory=10 * GB)], batch=32)
    assert (planned.batch_size, planned.worker_count) == (32, 1)
    assert "With batch=32 a worker needs about 17.3 GB, and only 10.0 GB is free" in planned.log


@pytest.mark.parametrize(
    ("slot_kind", "settings", "expected"),
    [
        (None, {}, "gpu"),
        ("cpu", {}, "cpu"),
        ("gpu", {}, "gpu"),
        ("gpu", {"gpus_per_trial": 0}, "cpu"),
        ("cpu", {"gpus_per_trial": 1}, "gpu"),
    ],
)
def test_a_stored_run_keeps_its_slot_kind_unless_gpus_per_trial_is_set(plan_resources, slot_kind, settings, expected):
    planned = plan_resources([Node(8, 1, memory=64 * GB)], 80 * GB, slot_kind, **settings)
    assert planned.planner.slot_kind == expected


def test_a_gpu_run_is_refused_on_cpus(plan_resources):
    with pytest.raises(InputError, match=r"trains on GPUs, and no node has one.*--gpus-per-trial 0"):
        plan_resources([Node(8, 0, memory=64 * GB)], slot_kind="gpu")


@pytest.mark.parametrize(
    ("shapes", "settings", "expected"),
    [
        ([(16, 1)], {}, (1, 4, 1, 3)),
        ([(16, 1)], {"threads": 4, "runtime": "openvino"}, (4, 4, 1, 3)),
        ([(64, 1)], {}, (1, 4, 1, 8)),
        ([(4, 1)], {"threads": 2}, (2, 2, 1, 1)),  # fewer workers share the GPU
        ([(1, 1), (4, 0)], {"threads": 4}, (4, 1, 1, 1)),
        ([(4, 1)], {"threads": 4}, (None, 1, 4, 4)),
        ([(4, 4)], {"workers": 1}, (None, 1, 1, 4)),  # other runs may take the three other CPUs
        ([(16, 1)], {"runtime": "cuda"}, (None, 1, 1, 8)),
        ([(16, 1)], {"runtime": "command", "benchmark_command": "time {model}"}, (None, 4, 1, 4)),
        ([(4, 0)], {}, (None, 4, 1, 1)),
        ([(4, 0), (1, 0)], {"threads": 2}, (None, 2, 2, 2)),
    ],
)
def test_latency_gets_spare_cpus_beside_gpu_workers_or_else_widens_them(plan_resources, shapes, settings, expected):
    planned = plan_resources([Node(cpus, gpus, memory=64 * GB) for cpus, gpus in shapes], 80 * GB, **settings)
    latency_slots = planned.planner.latency_slots
    file_thread_count = planned.planner.choose_file_thread_count(planned.worker_slots)
    latency_cpus = latency_slots and latency_slots.cpus
    assert (latency_cpus, planned.worker_count, planned.worker_slots.cpus, file_thread_count) == expected
    assert not (latency_slots and latency_slots.gpus)


def test_more_threads_than_any_node_has_cpus_need_a_target(plan_resources):
    nodes = [Node(2, 0, memory=64 * GB), Node(0, 0, frozenset({"line-pc"}))]
    with pytest.raises(InputError, match="threads=4, and the largest node has 2 CPUs"):
        plan_resources(nodes, threads=4)
    planned = plan_resources(nodes, threads=4, target="line-pc")
    assert (planned.worker_slots.cpus, planned.planner.latency_slots.label) == (1, "line-pc")


@pytest.mark.parametrize(("nodes_may_join", "workers", "demand"), [(False, None, 1), (True, None, 4), (True, 9, 9)])
def test_workers_are_requested_only_if_nodes_may_join(plan_resources, nodes_may_join, workers, demand):
    planned = plan_resources([Node(1, 0, memory=64 * GB)], nodes_may_join=nodes_may_join, workers=workers)
    assert planned.worker_slots.demand == demand


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_footprint_is_near_the_peak_memory_of_a_training_step(device_type, splits):
    if device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    batch_size = 64
    model = load_model("yolov5n").with_classes(tuple("abcd")).model
    device = Device(torch.device(device_type), torch.float32)
    expected_bytes = batch_size * MemoryFootprint.from_model(model, IMGSZ * IMGSZ).bytes_per_image
    trainer = Trainer(model, BatchSampler(splits.train, batch_size, device), device, total_steps=2, seed=0)
    trainer.run_steps(range(1))
    with torch.profiler.profile(profile_memory=True) as profile:
        trainer.run_steps(range(1, 2))
    memory_events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    byte_changes = [event.nbytes() for event in sorted(memory_events, key=lambda event: event.start_ns())]
    assert torch.tensor(byte_changes).cumsum(0).max().item() == pytest.approx(expected_bytes, rel=0.3)
