"""Loads a model of a run for inference on this machine: as its verified file where possible, and else in torch."""

from dataclasses import dataclass
from importlib.util import find_spec

from ghostgraft.orchestrator.inference.models import read_verified_file, restore_model
from ghostgraft.orchestrator.storage.records import ModelRecord
from ghostgraft.orchestrator.storage.run import Run
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.detector import Detector
from ghostgraft.workers.inference.file_detector import FileDetector
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime


@dataclass(frozen=True)
class LoadedDetector:
    """A model that is ready to detect objects.

    Attributes:
        model: The torch model, which describes its classes, stride and channels.
        file: The verified file that `detector` runs, or None if it runs `model`.
        detector: Takes pixels that fit in the file's input shape.
    """

    model: DetectionModel
    file: ModelFile | None
    detector: Detector | FileDetector


def load_detector(run: Run, record: ModelRecord, *, use_gpu: bool) -> LoadedDetector:
    """Load the model in `record` of `run`. `use_gpu` applies only if it runs in torch."""
    model = restore_model(run, record)
    file = read_verified_file(run, record)
    # A .pt is a pickle, and the run may come from someone else. `model` has the same weights.
    if file and (file.format == "onnx" or (file.format == "openvino" and find_spec("openvino"))):
        return LoadedDetector(model, file, FileDetector(file))
    return LoadedDetector(model, None, Detector(model, TorchRuntime(detect_device(use_gpu=use_gpu))))
