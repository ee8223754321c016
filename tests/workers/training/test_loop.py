"""The loop's finite check and log, and when it captures a CUDA graph."""

import math
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from ghostgraft.errors import InputError
from ghostgraft.workers.device import Device
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.training.cuda_graph import CAPTURE_VARIABLE, should_capture
from ghostgraft.workers.training.loop import TrainingLoop

CPU = Device(torch.device("cpu"), torch.float32)
CUDA = Device(torch.device("cuda"), torch.float32)
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _reset_log():
    HEARTBEAT.reset_state()


def create_loop(device, total_steps):
    weight = nn.Parameter(torch.ones((), device=device.torch_device))
    return weight, TrainingLoop([weight], device, learning_rate=0.01, total_steps=total_steps)


@pytest.mark.parametrize(("total_steps", "expected_step_count"), [(5, 5), (1000, 31)])
def test_first_non_finite_loss_is_reported_at_the_next_check(total_steps, expected_step_count):
    weight, loop = create_loop(CPU, total_steps)
    on_step_end = Mock()
    with pytest.raises(FloatingPointError, match=r"the loss became inf at step 3$"):
        loop.minimize_loss(
            lambda step: torch.tensor(math.inf if step == 3 else 1.0), weight.mul, range(total_steps), on_step_end
        )
    assert on_step_end.call_count == expected_step_count


def test_state_after_a_non_finite_loss_is_not_returned():
    weight, loop = create_loop(CPU, 10)
    states = []
    with pytest.raises(FloatingPointError, match="at step 2"):
        loop.minimize_loss(
            lambda step: torch.tensor(math.nan if step == 2 else 1.0),
            weight.mul,
            range(10),
            lambda step: states.append(loop.get_state()),
        )
    assert len(states) == 2


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_fp16_overflow_in_only_a_muon_gradient_lowers_the_loss_scale(device_type):
    device = Device(torch.device(device_type), torch.float16)
    kernel = nn.Parameter(torch.zeros(4, 4, 1, 1, device=device_type))
    bias = nn.Parameter(torch.zeros((), device=device_type))
    loop = TrainingLoop([kernel, bias], device, learning_rate=0.01, total_steps=4, muon_parameters=[kernel])
    # The kernel's scaled gradient is finite in fp16 from a loss scale of 256 down, which takes two halvings.
    loop.minimize_loss(lambda step: (), lambda inputs: 200 * kernel.half().float().sum() + bias, range(4))
    assert (kernel < 0).all()
    assert {name: float(step) for name, step in loop.get_state().items() if name.endswith(".step")} == {
        "optimiser.0.step": 2
    }


def test_log_has_five_losses_and_ends_with_the_last():
    weight, loop = create_loop(CPU, 100)
    loop.minimize_loss(torch.tensor, lambda step: 0 * weight + step, range(100))
    assert HEARTBEAT.log_lines == [f"step {step} of 100: loss {step - 1}" for step in range(20, 101, 20)]


@pytest.mark.parametrize(
    ("setting", "device", "step_count", "expected"),
    [("1", CUDA, 1000, True), ("0", CUDA, 1000, False), ("1", CUDA, 5, False), ("1", CPU, 1000, False)],
)
def test_only_long_gpu_jobs_are_captured(monkeypatch, setting, device, step_count, expected):
    monkeypatch.setenv(CAPTURE_VARIABLE, setting)
    assert should_capture(device, step_count) == expected


def test_invalid_capture_setting_is_named(monkeypatch):
    monkeypatch.setenv(CAPTURE_VARIABLE, "yes")
    with pytest.raises(InputError, match="GHOSTGRAFT_CUDA_GRAPHS must be 0 or 1, and is 'yes'"):
        should_capture(CPU, 1)


@requires_cuda
@pytest.mark.parametrize(("synchronizes", "expected_graph_count"), [(False, 2), (True, 0)])
def test_cuda_graphs_follow_the_inputs_and_the_learning_rate(monkeypatch, synchronizes, expected_graph_count):
    def train_weight(setting):
        monkeypatch.setenv(CAPTURE_VARIABLE, setting)
        weight, loop = create_loop(CUDA, 60)
        loop.minimize_loss(
            lambda step: torch.full((1 + step % 2,), math.sin(step), device="cuda"),
            lambda targets: (weight - (targets[0].item() if synchronizes else targets)).square().sum(),
            range(60),
        )
        return weight.item()

    assert train_weight("1") == pytest.approx(train_weight("0"), abs=1e-5)
    assert sum(line.startswith("captured") for line in HEARTBEAT.log_lines) == expected_graph_count
    assert any(line.startswith("no CUDA graph") for line in HEARTBEAT.log_lines) == synchronizes
