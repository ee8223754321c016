"""Ranking a model's convolutions by the error that their quantization adds to the detections."""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.fusion import prepare_for_inference

_FLOAT_SHARES = (0.0, 0.1, 0.3)  # of the convolutions, at each float level
_IMAGE_COUNT = 8
_MAX_WEIGHT = 63  # weights have 7 bits on a CPU
_MAX_ACTIVATION = 255


def select_float_convolutions(model: DetectionModel, pixels: np.ndarray, float_level: int) -> list[str]:
    """Return the names of the convolutions that stay in float, most sensitive first.

    A convolution's sensitivity is the first-order change in the confident predictions when only its input and weights
    are rounded. One backward pass per image gives that of every convolution.

    Args:
        model: It is not modified.
        pixels: Calibration images, as uint8 in NHWC order.
        float_level: As in `BuildFile`.
    """
    if not float_level:
        return []
    device = detect_device(use_gpu=False)
    fused_model = prepare_for_inference(model, device)
    sensitivities: dict[str, float] = defaultdict(float)

    def track_error(name: str, convolution: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        with torch.no_grad():
            rounded_output = convolution._conv_forward(
                _round_activations(inputs[0]), _round_weights(convolution.weight), convolution.bias
            )
            error = rounded_output - output

        def add_sensitivity(gradient: Tensor) -> None:
            sensitivities[name] += float((gradient * error).square().sum())

        output.register_hook(add_sensitivity)
        return output.clone()  # the activation may be in place

    for name, module in fused_model.named_modules():
        if isinstance(module, nn.Conv2d) and ".dfl." not in name:
            module.register_forward_hook(partial(track_error, name))
    generator = torch.Generator().manual_seed(0)
    for image in torch.from_numpy(pixels[:: math.ceil(len(pixels) / _IMAGE_COUNT)]).split(1):
        with torch.enable_grad():
            outputs = fused_model(device.convert_pixels(image).requires_grad_())[0]
            boxes, scores = outputs[:, :4], outputs[:, 4:]
            box_sizes = boxes.detach()[:, 2:].clamp(min=1).repeat(1, 2, 1)
            weighted_boxes = boxes / box_sizes * scores.detach().amax(dim=1, keepdim=True)
            predictions = torch.cat([weighted_boxes, scores], dim=1)
            predictions.backward(torch.randn(predictions.shape, generator=generator))
    ranking = sorted(sensitivities, key=sensitivities.__getitem__, reverse=True)
    return ranking[: math.ceil(_FLOAT_SHARES[float_level] * len(ranking))]


def _round_activations(activations: Tensor) -> Tensor:
    step = (activations.max().clamp(min=0) - activations.min().clamp(max=0)) / _MAX_ACTIVATION
    return _round_to_step(activations, step)


def _round_weights(weights: Tensor) -> Tensor:
    return _round_to_step(weights, weights.abs().amax(dim=(1, 2, 3), keepdim=True) / _MAX_WEIGHT)


def _round_to_step(values: Tensor, step: Tensor) -> Tensor:
    step = step.clamp(min=1e-12)
    return (values / step).round() * step
