"""The runtime that runs .pt files in torch on a GPU, under a CUDA graph."""

import io
import zipfile
from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar

import torch
from torch import Tensor

from ghostgraft.search_spaces.checkpoints.loader import read_checkpoint
from ghostgraft.search_spaces.checkpoints.reader import CheckpointReader
from ghostgraft.workers.device import Device
from ghostgraft.workers.inference.fusion import prepare_for_inference
from ghostgraft.workers.inference.model_file import FileFormat, ModelFile
from ghostgraft.workers.inference.runtimes.base import Network, describe_machine
from ghostgraft.workers.training.cuda_graph import ExtensionRecorder

_WARMUP_COUNT = 3


@dataclass(frozen=True)
class CudaRuntime:
    """The `Runtime` of torch on a GPU. A CUDA graph launches all kernels at once, as a deployment would.

    Attributes:
        device: The GPU. On a CPU, the file runs eagerly and in fp32.
        block_code: The source code of the run's user-defined options. A file's own copy is never executed.
    """

    file_format: ClassVar[FileFormat] = "pt"
    for_gpu: ClassVar[bool] = True

    device: Device
    block_code: str | None = None
    thread_count: None = field(default=None, init=False)

    def load_file(self, file: ModelFile) -> Network:
        with zipfile.ZipFile(io.BytesIO(file.parts["model.pt"])) as archive:
            model = read_checkpoint(CheckpointReader(archive), self.block_code).model
        dtype = torch.float16 if file.precision == "fp16" and self.device.is_cuda else torch.float32

        @cache
        def get_network(input_size: torch.Size) -> Network:
            # Each size has its own copy, since a head caches one grid, and a graph keeps reading that grid's memory.
            module = prepare_for_inference(model, self.device).to(dtype)

            @torch.no_grad()
            def run_module(images: Tensor) -> Tensor:
                return module(images.to(dtype))[0].float()

            if not self.device.is_cuda:
                return run_module
            with ExtensionRecorder() as recorder:  # a graph may omit an extension's kernels, such as those of dcn
                run_module(torch.zeros(input_size, device=self.device.torch_device))
            return run_module if recorder.operator_names else _CapturedNetwork(run_module, input_size)

        return lambda images: get_network(images.shape)(images)

    def prepare_input(self, pixels: Tensor) -> Tensor:
        return self.device.convert_pixels(pixels)

    def describe_host(self) -> str:
        return describe_machine(self.device)


class _CapturedNetwork:
    """Replays the kernels of `network` for inputs of `input_size`."""

    def __init__(self, network: Network, input_size: torch.Size) -> None:
        self._network = network  # owns the weights, of which the graph has only the addresses
        self._input = torch.zeros(input_size, device="cuda").contiguous(memory_format=torch.channels_last)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The warm-up selects cuDNN's kernels and builds the head's grid, neither of which can happen in a capture.
        with torch.cuda.stream(stream):
            for _ in range(_WARMUP_COUNT):
                network(self._input)
        torch.cuda.current_stream().wait_stream(stream)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._output = network(self._input)

    def __call__(self, images: Tensor) -> Tensor:
        self._input.copy_(images)
        self._graph.replay()
        return self._output.clone()
