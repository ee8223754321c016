"""The runtime that runs OpenVINO models on the CPU."""

from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import torch

from ghostgraft.environment import override_environment
from ghostgraft.extras import require_openvino_extra
from ghostgraft.workers.inference.model_file import FileFormat, ModelFile
from ghostgraft.workers.inference.runtimes.base import CpuRuntime, Network


def import_openvino() -> ModuleType:
    """Import OpenVINO without its telemetry, which otherwise sends an event on import and writes to the home directory.

    Raises:
        InputError: If the `openvino` extra is not installed.
    """
    require_openvino_extra("OpenVINO")
    with override_environment(OPENVINO_TELEMETRY_OPTOUT="1"):
        import openvino
    return openvino


@dataclass(frozen=True)
class OpenVinoRuntime(CpuRuntime):
    """The `Runtime` of OpenVINO, with one synchronous request."""

    file_format: ClassVar[FileFormat] = "openvino"

    thread_count: int = 0

    def load_file(self, file: ModelFile) -> Network:
        openvino = import_openvino()
        core = openvino.Core()
        properties = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 or fp16 on CPUs that have them
            "INFERENCE_NUM_THREADS": self.thread_count,
            "ENABLE_CPU_PINNING": False,  # every process would pin itself to the same cores
        }
        model = core.read_model(file.parts["model.xml"], file.parts["model.bin"])
        request = core.compile_model(model, "CPU", properties).create_infer_request()
        return lambda images: torch.from_numpy(request.infer(images.numpy(), share_inputs=True)[0])
