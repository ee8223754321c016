"""The `Runtime` protocol. tests/workers/inference/test_runtimes.py checks this contract for each implementation."""

import platform
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ghostgraft.workers.device import Device, detect_device
from ghostgraft.workers.inference.model_file import FileFormat, ModelFile

# Maps the result of `Runtime.prepare_input` to the fp32 outputs that `Task.decode_outputs` takes.
Network = Callable[[Tensor], Tensor]


class Runtime(Protocol):
    """An inference engine that runs deployable files.

    Attributes:
        file_format: The format of its files.
        for_gpu: Whether its files are built for a GPU.
    """

    file_format: ClassVar[FileFormat]
    for_gpu: ClassVar[bool]

    @property
    def thread_count(self) -> int | None:
        """The threads of an operator: 0 for every core, and None if the timed network does not run on this CPU."""

    def load_file(self, file: ModelFile) -> Network:
        """Return a function that runs `file` on inputs of its shape and batch size. Each call returns a new tensor.

        Its first call may compile the model, so a latency measurement must warm up.
        """

    def prepare_input(self, pixels: Tensor) -> Tensor:
        """Convert uint8 NHWC `pixels` to NCHW floats, on the device and in the layout that a network reads directly."""

    def describe_host(self) -> str:
        """Return the machine and processor that its timings are from."""


class CpuRuntime:
    """What the runtimes on this machine's CPU share."""

    for_gpu: ClassVar[bool] = False

    def prepare_input(self, pixels: Tensor) -> Tensor:
        return detect_device(use_gpu=False).convert_pixels(pixels).contiguous()

    def describe_host(self) -> str:
        return describe_machine(detect_device(use_gpu=False))


def describe_machine(device: Device) -> str:
    """Return this machine's name, and the model of the CPU or GPU that `device` is."""
    if device.is_cuda:
        return f"{socket.gethostname()} ({torch.cuda.get_device_name(device.torch_device)})"
    cpu_info = Path("/proc/cpuinfo")
    match = cpu_info.exists() and re.search(r"^model name\s*: (.+)$", cpu_info.read_text(), re.MULTILINE)
    return f"{socket.gethostname()} ({match[1] if match else platform.machine()})"
