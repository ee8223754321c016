"""Caching a model's activations, so that a changed copy of it runs only from its first changed layer."""

from typing import Any

import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import find_last_consumers, trace_layers


class ActivationCache:
    """The forward pass of `model` over `images`, paused before one layer, since all outputs would need too much memory.

    Options are measured in the order of their layers, so the pass can usually continue from where it paused.
    """

    def __init__(self, model: DetectionModel, images: Tensor) -> None:
        self.images = images
        self._model = model
        self._last_consumers = find_last_consumers(model)
        self._outputs: list[Any] = []

    @torch.no_grad()
    def get_outputs_before(self, layer_index: int) -> list[Any]:
        """Return the outputs of the layers before `layer_index`, with None for those that no later layer reads.

        They are copies, since a custom block may modify its input in place.
        """
        outputs = self._outputs if len(self._outputs) <= layer_index else []
        for next_index in range(len(outputs), layer_index):
            [(_, next_output)] = trace_layers(self._model, self.images, outputs, stop=next_index + 1)
            outputs = [
                output if self._last_consumers.get(index, -1) > next_index else None
                for index, output in enumerate([*outputs, next_output])
            ]
        self._outputs = outputs
        return [None if output is None else output.clone() for output in outputs]
