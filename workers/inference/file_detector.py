"""Inference from pixels to detections with a deployable file."""

import numpy as np
import torch

from ghostgraft.workers.inference.frames import pad_pixels, split_into_batches
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.inference.runtimes.base import Runtime
from ghostgraft.workers.inference.runtimes.registry import create_default_runtime
from ghostgraft.workers.tasks.base import MAX_PREDICTIONS
from ghostgraft.workers.tasks.detection import DetectionTask


class FileDetector:
    """A `file` that is loaded into a `runtime`, which by default is that of its format, with torch's thread count."""

    def __init__(self, file: ModelFile, runtime: Runtime | None = None) -> None:
        self._file = file
        self._runtime = runtime or create_default_runtime(file.format, torch.get_num_threads())
        self._network = self._runtime.load_file(file)

    def compute_outputs(self, pixels: np.ndarray) -> torch.Tensor:
        """Return the outputs before NMS, for any number of uint8 NHWC images that fit in the file's input shape."""
        batches = split_into_batches(pad_pixels(pixels, self._file.input_shape), self._file.batch_size or len(pixels))
        outputs = [self._network(self._runtime.prepare_input(torch.from_numpy(batch))) for batch in batches]
        return torch.cat(outputs)[: len(pixels)]

    def detect_objects(
        self, pixels: np.ndarray, confidence: float | None = None, max_detections: int = MAX_PREDICTIONS
    ) -> list[np.ndarray]:
        """As `Detector.detect_objects`, for `pixels` as in `compute_outputs`."""
        height, width = pixels.shape[1:3]
        return DetectionTask().decode_outputs(self.compute_outputs(pixels), (width, height), confidence, max_detections)
