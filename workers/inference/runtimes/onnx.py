"""The runtime that runs ONNX files in ONNX Runtime, on the CPU."""

from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import torch

from ghostgraft.environment import override_environment
from ghostgraft.workers.inference.model_file import FileFormat, ModelFile
from ghostgraft.workers.inference.onnx_graph import INPUT_NAME
from ghostgraft.workers.inference.runtimes.base import CpuRuntime, Network

_LOG_ERRORS_ONLY = 3


def import_onnxruntime() -> ModuleType:
    """Import ONNX Runtime without its telemetry, which otherwise starts on import."""
    with override_environment(ORT_DISABLE_TELEMETRY="1"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
    return onnxruntime


@dataclass(frozen=True)
class OnnxRuntime(CpuRuntime):
    """The `Runtime` of ONNX Runtime. It has the default graph optimizations, as stock `YOLO()` does."""

    file_format: ClassVar[FileFormat] = "onnx"

    thread_count: int = 0

    def load_file(self, file: ModelFile) -> Network:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.thread_count
        options.log_severity_level = _LOG_ERRORS_ONLY
        # Idle threads that spin would slow down the next model in a latency measurement.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file.parts["model.onnx"], options, providers=["CPUExecutionProvider"])
        return lambda images: torch.from_numpy(session.run(None, {INPUT_NAME: images.numpy()})[0])
