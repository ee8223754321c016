"""Inference from pixels to detections."""

import numpy as np
import torch

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.tasks.base import MAX_PREDICTIONS
from ghostgraft.workers.tasks.registry import get_task


class Detector:
    """A `model` that is loaded into a `runtime`, and the decoding of its task."""

    def __init__(self, model: DetectionModel, runtime: TorchRuntime) -> None:
        self._runtime = runtime
        self._network = runtime.load_model(model)
        self._task = get_task(model)

    def detect_objects(
        self, pixels: np.ndarray, confidence: float | None = None, max_detections: int = MAX_PREDICTIONS
    ) -> list[np.ndarray]:
        """Return each image's detections: rows of xyxy, confidence and class, by descending confidence.

        Args:
            pixels: A batch of uint8 images in NHWC order, whose sides are multiples of the model's stride.
            confidence: The threshold of a prediction. None keeps all that mAP needs, as in `YOLO.val`.
            max_detections: The limit per image.
        """
        height, width = pixels.shape[1:3]
        outputs = self._network(self._runtime.prepare_input(torch.from_numpy(pixels)))
        return self._task.decode_outputs(outputs, (width, height), confidence, max_detections)
