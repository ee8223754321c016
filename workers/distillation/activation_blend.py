"""Moving a student from its source's SiLU to ReLU gradually, which loses less accuracy than a sudden change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_SHARPNESS = 50.0  # from which the function is within 0.006 of ReLU


class SharpenedSiLU(nn.Module):
    """`x * sigmoid(sharpness * x)`, which is SiLU at a sharpness of 1, and tends to ReLU. It has no stored weights."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._sharpness = torch.ones((), device=device)

    def set_progress(self, progress: float) -> None:
        """Set the function to SiLU at a `progress` of 0, and almost to ReLU at 1. A CUDA graph sees the change."""
        self._sharpness.fill_(1 / max(1 - progress, 1 / _MAX_SHARPNESS))

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.silu(inputs * self._sharpness) / self._sharpness


@contextmanager
def replace_relu(model: nn.Module, activation: nn.Module) -> Iterator[None]:
    """Within the block, every layer of `model` whose `act` is a ReLU uses `activation`."""
    relu_by_layer = {layer: layer.act for layer in model.modules() if isinstance(getattr(layer, "act", None), nn.ReLU)}
    for layer in relu_by_layer:
        layer.act = activation
    try:
        yield
    finally:
        for layer, relu in relu_by_layer.items():
            layer.act = relu
