"""The choice of a `Runtime` by its name, or by the format of a file."""

from collections.abc import Mapping

from ghostgraft.errors import SearchError
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.model_file import FileFormat
from ghostgraft.workers.inference.runtimes.base import Runtime
from ghostgraft.workers.inference.runtimes.command import CommandRuntime
from ghostgraft.workers.inference.runtimes.cuda import CudaRuntime
from ghostgraft.workers.inference.runtimes.onnx import OnnxRuntime
from ghostgraft.workers.inference.runtimes.openvino import OpenVinoRuntime
from ghostgraft.workers.jobs import DeploymentSettings, RuntimeName

RUNTIME_TYPES: Mapping[RuntimeName, type[Runtime]] = {
    "onnx": OnnxRuntime,
    "openvino": OpenVinoRuntime,
    "cuda": CudaRuntime,
    "command": CommandRuntime,
}


def create_runtime(settings: DeploymentSettings, thread_count: int, block_code: str | None = None) -> Runtime:
    """Return the runtime that `settings` name.

    Args:
        settings: The run's deployment.
        thread_count: The threads of a CPU runtime.
        block_code: The source code of the run's user-defined options.
    """
    match settings.runtime:
        case "onnx":
            return OnnxRuntime(thread_count)
        case "openvino":
            return OpenVinoRuntime(thread_count)
        case "command":
            command = settings.benchmark_command or ""
            return CommandRuntime(command, settings.benchmark_directory, OnnxRuntime(thread_count))
        case "cuda":
            device = detect_device(use_gpu=True)
            if not device.is_cuda:
                raise SearchError("runtime=cuda needs a GPU, and this worker has no GPU")
            return CudaRuntime(device, block_code)


def create_default_runtime(file_format: FileFormat, thread_count: int) -> Runtime:
    """Return a runtime that runs files of `file_format` on this machine, with `thread_count` threads on a CPU."""
    match file_format:
        case "onnx":
            return OnnxRuntime(thread_count)
        case "openvino":
            return OpenVinoRuntime(thread_count)
        case "pt":
            return CudaRuntime(detect_device(use_gpu=True))
