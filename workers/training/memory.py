"""Estimating a worker's memory, and configuring its allocator."""

import ctypes
import platform
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import get_input_channels
from ghostgraft.workers.tasks.head_outputs import compute_head_outputs

_PROCESS_BYTES = 10**9  # of an idle worker, and roughly of its CUDA context
# Teacher, weight source, student, gradients, two moments, the moving average, and the weights to revert to.
_WEIGHT_COPY_COUNT = 8
_PROBE_IMGSZ = 256  # a multiple of every stride

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@dataclass(frozen=True)
class MemoryFootprint:
    """The memory that training needs, as a linear function of the batch size."""

    fixed_bytes: float
    bytes_per_image: float

    @classmethod
    def from_model(cls, model: DetectionModel, pixel_count: int) -> "MemoryFootprint":
        """Measure the activations that autograd saves in fp32 for `model`, scaled to an image of `pixel_count` pixels.

        Mixed precision saves about half of that, which leaves a GPU memory for cuDNN's workspace and fragmentation.
        """
        saved_bytes: dict[int, int] = {}  # by address

        def record_tensor(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            saved_bytes[storage.data_ptr()] = storage.nbytes()
            return tensor

        model = deepcopy(model).eval().requires_grad_(True)
        weight_bytes = {weight.untyped_storage().data_ptr(): weight.nbytes for weight in model.parameters()}
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            compute_head_outputs(model, torch.zeros(1, get_input_channels(model), _PROBE_IMGSZ, _PROBE_IMGSZ))
        activation_bytes = sum(size for address, size in saved_bytes.items() if address not in weight_bytes)
        return cls(
            fixed_bytes=_PROCESS_BYTES + _WEIGHT_COPY_COUNT * sum(weight_bytes.values()),
            bytes_per_image=activation_bytes * pixel_count / _PROBE_IMGSZ**2,
        )

    def estimate_bytes(self, batch_size: int) -> float:
        return self.fixed_bytes + batch_size * self.bytes_per_image

    def find_batch_size(self, max_batch_size: int, available_bytes: float) -> int:
        """Halve `max_batch_size` until it fits in `available_bytes`, or is 1."""
        batch_size = max_batch_size
        while batch_size > 1 and self.estimate_bytes(batch_size) > available_bytes:
            batch_size //= 2
        return batch_size


def reuse_freed_memory() -> None:
    """Stop glibc from returning each large feature map to the system, after which every step would page-fault."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
