"""Replaying a training step as a CUDA graph, which launches all of its kernels in one call."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ghostgraft.errors import InputError
from ghostgraft.workers.device import Device
from ghostgraft.workers.heartbeat import HEARTBEAT

CAPTURE_VARIABLE = "GHOSTGRAFT_CUDA_GRAPHS"
_IS_CAPTURE_DEFAULT = False

_MIN_CAPTURED_STEPS = 40  # the warm-up and each capture cost several eager steps
_WARMUP_STEP_COUNT = 3
_TORCH_NAMESPACES = ("aten", "prim", "prims", "profiler")
_SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"


def should_capture(device: Device, step_count: int) -> bool:
    """Return whether `step_count` consecutive steps on `device` are to run as a CUDA graph."""
    setting = os.environ.get(CAPTURE_VARIABLE) or str(int(_IS_CAPTURE_DEFAULT))
    if setting not in ("0", "1"):
        raise InputError(f"{CAPTURE_VARIABLE} must be 0 or 1, and is {setting!r}.")
    return setting == "1" and device.is_cuda and step_count >= _MIN_CAPTURED_STEPS


class GraphedStep[Inputs]:
    """Runs the first steps eagerly, and then captures and replays one graph for each combination of input shapes.

    Each call applies `run_step` exactly once. If the warm-up synchronizes with the host, as a user-defined block may,
    or calls an operator from outside torch, all steps stay eager.

    Args:
        run_step: Takes a tensor or a tuple of tensors on the GPU, updates the parameters, and returns the loss.
        optimizer: The fused optimizer that `run_step` calls.
    """

    def __init__(self, run_step: Callable[[Inputs], Tensor], optimizer: torch.optim.Optimizer) -> None:
        self._run_step = run_step
        self._optimizer = optimizer
        self._eager_step_count = 0
        self._is_capturable = True
        # The graphs share a memory pool. That is safe in any replay order, since none reads another's outputs.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Inputs, Tensor]] = {}

    def __call__(self, inputs: Inputs) -> Tensor:
        if not self._is_capturable:
            return self._run_step(inputs)
        if self._eager_step_count == 0:
            return self._run_first_step(inputs)
        if self._eager_step_count < _WARMUP_STEP_COUNT:
            return self._run_warmup_step(inputs)
        tensors = tree_leaves(inputs)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture_graph(inputs)
        graph, static_inputs, static_loss = self._graphs[shapes]
        for static_tensor, tensor in zip(tree_leaves(static_inputs), tensors, strict=True):
            static_tensor.copy_(tensor)
        graph.replay()
        return static_loss.clone()

    def _run_first_step(self, inputs: Inputs) -> Tensor:
        """Run an eager step on the current stream, and disable the capture if it calls an extension's operator.

        A graph silently omits a kernel that is launched on the default stream, as torchvision's `deform_conv2d` was.
        """
        self._eager_step_count += 1
        with ExtensionRecorder() as recorder:
            loss = self._run_step(inputs)
        if recorder.operator_names:
            self._disable_capture(f"{min(recorder.operator_names)} is not one of torch's operators")
        return loss

    def _run_warmup_step(self, inputs: Inputs) -> Tensor:
        """Create the libraries' workspaces on the stream that will be captured."""
        self._eager_step_count += 1
        stream = _get_capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            is_last = self._eager_step_count == _WARMUP_STEP_COUNT
            loss = self._run_checked_step(inputs) if is_last else self._run_step(inputs)
        torch.cuda.current_stream().wait_stream(stream)
        return loss

    def _run_checked_step(self, inputs: Inputs) -> Tensor:
        """Run an eager step, and disable the capture if it synchronizes."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = self._run_step(inputs)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        for warning in caught_warnings:
            if _SYNCHRONIZATION_WARNING in str(warning.message):
                self._disable_capture(f"{warning.filename}:{warning.lineno} synchronizes")
                break
        return loss

    def _disable_capture(self, reason: str) -> None:
        self._is_capturable = False
        HEARTBEAT.log_lines.append(f"no CUDA graph: {reason}")

    def _capture_graph(self, inputs: Inputs) -> tuple[torch.cuda.CUDAGraph, Inputs, Tensor]:
        """Record a step without executing it. Return the graph, and the tensors of its inputs and of its loss."""
        graph = torch.cuda.CUDAGraph()
        static_inputs = tree_map(torch.clone, inputs)
        # The fused kernel ignores `capturable`, but torch requires it in a capture and warns about it outside one.
        for group in self._optimizer.param_groups:
            group["capturable"] = True
        try:
            with torch.cuda.graph(graph, self._memory_pool, _get_capture_stream(), capture_error_mode="thread_local"):
                static_loss = self._run_step(static_inputs)
        finally:
            for group in self._optimizer.param_groups:
                group["capturable"] = False
        HEARTBEAT.log_lines.append(f"captured CUDA graph {len(self._graphs) + 1}")
        return graph, static_inputs, static_loss


class ExtensionRecorder(TorchDispatchMode):
    """Records the names of the called operators that are not torch's own."""

    def __init__(self) -> None:
        super().__init__()
        self.operator_names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in _TORCH_NAMESPACES:
            self.operator_names.add(func.name())
        return func(*args, **kwargs or {})


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """One stream serves all jobs of a process, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()
