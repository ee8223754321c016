"""Running a model that has not been exported, as a search does to score its trials."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.device import Device
from ghostgraft.workers.inference.fusion import prepare_for_inference
from ghostgraft.workers.inference.runtimes.base import Network


@dataclass(frozen=True)
class TorchRuntime:
    """Eager torch in fp32. Unlike a `Runtime`, it runs a model and not a file, at any batch size and image size.

    Attributes:
        device: Where the model runs.
        fuse: Whether to run a fused copy. If false, a model must already be on `device` and in evaluation mode.
    """

    device: Device
    fuse: bool = True

    def load_model(self, model: DetectionModel) -> Network:
        module = prepare_for_inference(model, self.device) if self.fuse else model

        @torch.no_grad()
        def run_network(images: Tensor) -> Tensor:
            return module(images)[0]

        return run_network

    def prepare_input(self, pixels: Tensor) -> Tensor:
        return self.device.convert_pixels(pixels)
