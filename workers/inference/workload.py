"""What a latency measurement times: the work from one prepared frame to its detections after NMS."""

import numpy as np
from torch import Tensor

from ghostgraft.workers.inference.runtimes.base import Network
from ghostgraft.workers.tasks.detection import DetectionTask

FRAME_COUNT = 8


class Workload:
    """Detects the objects in the frame with a given index. The frames repeat, so any index is valid.

    Args:
        network: What to time.
        inputs: The frames, from the runtime's `prepare_input`. They are real images, since NMS takes longer where there
            are objects.
        confidence: The threshold of NMS.
        nms_source: A trained model's workload, for a `network` that is untrained and so detects nothing. NMS then
            processes the most confident predictions of `nms_source`, as many as `network` has.
    """

    def __init__(
        self, network: Network, inputs: Tensor, confidence: float, nms_source: "Workload | None" = None
    ) -> None:
        self._network = network
        self._frames = inputs.split(1)
        self._image_size = (inputs.shape[3], inputs.shape[2])
        self._confidence = confidence
        self._task = DetectionTask()
        prediction_count = self.compute_outputs(0).shape[2]  # a runtime may compile the model in its first call
        self._nms_inputs = [
            self._task.select_top_outputs(nms_source.compute_outputs(frame_index), prediction_count).contiguous()
            for frame_index in range(len(self._frames))
            if nms_source
        ]

    def compute_outputs(self, frame_index: int) -> Tensor:
        """Return the network's outputs for a frame, before NMS."""
        return self._network(self._frames[frame_index % len(self._frames)])

    def __call__(self, frame_index: int) -> np.ndarray:
        outputs = self.compute_outputs(frame_index)
        if self._nms_inputs:
            outputs = self._nms_inputs[frame_index % len(self._frames)]
        return self._task.decode_outputs(outputs, self._image_size, self._confidence)[0]
