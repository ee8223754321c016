"""The check of a GPU, with torch's CUDA queries replaced."""

import pytest
import torch

from ghostgraft.workers.cluster.cuda_check import find_cuda_problem
from ghostgraft.workers.cluster.gpu_memory import GpuMemory, estimate_available_bytes


@pytest.fixture
def _two_gpus(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_100", "sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"GPU {index}")


@pytest.mark.usefixtures("_two_gpus")
class TestCudaProblem:
    def test_a_cpu_build_is_named(self, monkeypatch):
        monkeypatch.setattr(torch.version, "cuda", None)
        assert "built without CUDA" in find_cuda_problem()

    def test_an_old_driver_is_named_with_the_required_cuda_version(self, monkeypatch):
        def fail_to_initialize():
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).\nDetails")

        monkeypatch.setattr(torch.cuda, "init", fail_to_initialize)
        assert find_cuda_problem().endswith(
            "CUDA 13.2. The NVIDIA driver on your system is too old (found version 12040)."
        )

    def test_every_gpu_needs_the_lowest_capability_of_the_build(self, monkeypatch):
        capabilities = [(12, 0), (7, 5)]
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        assert find_cuda_problem() is None
        capabilities[1] = (7, 0)
        assert (
            find_cuda_problem()
            == f"GPU 1 has compute capability 7.0, and torch {torch.__version__} needs 7.5 or later."
        )


@pytest.mark.parametrize(
    ("reserved_gpus", "expected"), [(0, [8, 50]), (0.25, [28, 50]), (1, [80, 50]), (1.25, [80, 70]), (2, [80, 80])]
)
def test_memory_counts_as_available_if_it_is_free_or_reserved_through_ray(reserved_gpus, expected):
    assert estimate_available_bytes([GpuMemory(50, 80), GpuMemory(8, 80)], reserved_gpus) == expected
