"""The step of each kind of job has static shapes and does not synchronize, so a graph of it replays correctly."""

from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import run_job
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ghostgraft.search_spaces.model.builder import ModelSpec
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.data.pixel_store import Splits
from ghostgraft.workers.device import Device
from ghostgraft.workers.jobs import Distill, FitBlock, Train
from ghostgraft.workers.tasks import batches
from ghostgraft.workers.training import cuda_graph, loop, teacher_outputs
from ghostgraft.workers.weights import deserialize_weights, serialize_weights
from ghostgraft.workers.worker import Worker

STEP_COUNT = 7
BLENDED_STEP_COUNT = 13  # five steps blend the activation: three eager ones, and two replays
TEACHER = (Path("teacher"),)
HEAD_SETTINGS = {"anchor-free": {}, "dual": {"end2end": True, "reg_max": 1}, "anchors": {"anchors": [[9, 9, 20, 20]]}}
JOBS = {
    "train": Train(name="", plan=Plan(), steps=STEP_COUNT, completed_steps=0, total_steps=STEP_COUNT),
    "dcn": Train(name="", plan=Plan.parse("7=dcn"), steps=STEP_COUNT, completed_steps=0, total_steps=STEP_COUNT),
    "prune": Distill(name="", plan=Plan.parse("3=w50"), weights=TEACHER, steps=STEP_COUNT),
    "relu": Distill(name="", plan=Plan.parse("activation=relu,reg_max=1"), weights=TEACHER, steps=BLENDED_STEP_COUNT),
    "fit": FitBlock(name="", plan=Plan.parse("3=ghost"), weights=TEACHER, steps=STEP_COUNT),
}
CASES = [
    ("anchor-free", "prune"),
    ("anchor-free", "relu"),
    ("anchors", "prune"),
    ("dual", "train"),
    ("anchor-free", "fit"),
]
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class OperatorGraph(TorchDispatchMode):
    """A CPU model of a CUDA graph: a capture has no effect, and a replay runs the same operators on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.initial_storages = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten.lift_fresh.default, "a GPU would copy this constant from the host"
        for storage in (leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in self.initial_storages:
                self.initial_storages[storage.data_ptr()] = (storage, storage.clone())
        outputs = operator(*args, **kwargs or {})
        if operator.namespace != "profiler" and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, outputs))
        return outputs

    @contextmanager
    def capture_operators(self, *args, **kwargs):
        with self:
            yield
        for storage, initial_storage in self.initial_storages.values():
            storage.copy_(initial_storage)

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for output, value in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                if output is not None:
                    output.copy_(value)


@pytest.fixture
def create_job_runner(tiny, splits, monkeypatch):
    # Both as on a GPU.
    monkeypatch.setattr(teacher_outputs, "MAX_CACHED_BYTES", 0)
    monkeypatch.setattr(batches, "_CPU_ROW_COUNT_BITS", batches._GPU_ROW_COUNT_BITS)

    def create_runner(head, job_name, device):
        yaml = deepcopy(tiny.spec.yaml) | HEAD_SETTINGS[head]
        if head == "anchors":
            yaml["head"][-1][3] = ["nc", "anchors"]
        spec = ModelSpec(yaml=yaml, classes=tiny.spec.classes)
        few_images = Splits(splits.train, splits.val.select(slice(2)), splits.test)
        worker = Worker(WorkerSetup(spec, few_images, batch_size=8, seed=0, thread_count=1, use_gpu=True), device)
        teacher_file = serialize_weights(spec.build_model().state_dict())
        job = JOBS[job_name]
        return lambda: run_job(worker, job, [teacher_file] if job.weights else [])

    return create_runner


def get_losses(result):
    return [float(line.split()[-1]) for line in result.log.splitlines() if line.startswith("step ")]


@pytest.mark.parametrize(("head", "job_name"), CASES)
def test_step_runs_on_fake_tensors(create_job_runner, monkeypatch, head, job_name):
    """A fake tensor has no data, so `.item()`, a branch on a tensor and a data-dependent shape all raise."""
    fake_losses = []

    def create_fake_step(run_step, optimizer):
        def run_real_and_fake_step(inputs):
            loss = run_step(inputs)
            if not fake_losses:
                with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                    fake_losses.append(run_step(tree_map(mode.from_tensor, inputs)))
            return loss

        return run_real_and_fake_step

    monkeypatch.setattr(loop, "should_capture", lambda *args: True)
    monkeypatch.setattr(loop, "GraphedStep", create_fake_step)
    create_job_runner(head, job_name, Device(torch.device("cpu"), torch.float32))()
    assert [loss.shape for loss in fake_losses] == [()]


def emulate_capture(monkeypatch):
    """Make each job on the CPU use `GraphedStep`, with `OperatorGraph` for its graphs."""
    replacements = {"CUDAGraph": OperatorGraph, "graph": OperatorGraph.capture_operators, "stream": nullcontext}
    for name in ("graph_pool_handle", "current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
        replacements[name] = Mock()
    monkeypatch.setattr(cuda_graph, "torch", Mock(clone=torch.clone, cuda=Mock(**replacements)))
    monkeypatch.setattr(cuda_graph, "_get_capture_stream", Mock())
    monkeypatch.setattr(loop, "should_capture", lambda *args: True)


@pytest.mark.parametrize(("head", "job_name"), CASES)
def test_replayed_operators_give_the_weights_of_eager_steps(create_job_runner, monkeypatch, head, job_name):
    run = create_job_runner(head, job_name, Device(torch.device("cpu"), torch.float32))
    expected = run()
    emulate_capture(monkeypatch)
    actual = run()
    assert "captured CUDA graph 1" in actual.log
    assert get_losses(actual) == get_losses(expected)
    torch.testing.assert_close(deserialize_weights(actual.artifact), deserialize_weights(expected.artifact))


def test_step_with_an_extension_operator_is_not_captured(create_job_runner, monkeypatch):
    emulate_capture(monkeypatch)
    result = create_job_runner("anchor-free", "dcn", Device(torch.device("cpu"), torch.float32))()
    assert "no CUDA graph: torchvision::" in result.log
    assert "captured" not in result.log


@requires_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("head", "job_name"), CASES)
def test_cuda_graph_gives_the_losses_of_eager_steps(create_job_runner, monkeypatch, head, job_name, dtype):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the GPU has no bfloat16")
    run = create_job_runner(head, job_name, Device(torch.device("cuda"), dtype))
    monkeypatch.setattr(cuda_graph, "_MIN_CAPTURED_STEPS", 1)
    monkeypatch.setenv(cuda_graph.CAPTURE_VARIABLE, "0")
    expected = run()
    monkeypatch.setenv(cuda_graph.CAPTURE_VARIABLE, "1")
    actual = run()
    assert "captured CUDA graph 1" in actual.log, actual.log
    # Atomic sums make any two GPU trainings differ, and a different assignment then amplifies the difference.
    assert get_losses(actual) == pytest.approx(get_losses(expected), rel=0.03 if dtype == torch.float32 else 0.15)
