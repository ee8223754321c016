"""Fitting one replacement block to reproduce the outputs of the teacher's layer."""

import math
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import trace_layers
from ghostgraft.search_spaces.transforms.replacement import ReplacementBlock
from ghostgraft.workers.device import Device
from ghostgraft.workers.distillation.channel_statistics import flatten_positions
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.tasks.batches import BatchSampler
from ghostgraft.workers.training.loop import TrainingLoop, revert_if_worse

_RIDGE = 1e-3
# Each position in a feature map is one example, so an early layer needs few images and a late one many.
_RECORDED_POSITIONS = 16_384
_POSITIONS_PER_STEP = 1024
_MIN_RECORDED_IMAGES = 32
_MAX_RECORDED_IMAGES = 512
_MIN_BATCH_SIZE = 4
_CALIBRATION_BATCH_COUNT = 4


class LayerActivations(NamedTuple):
    """The inputs and outputs of one layer, for the same images."""

    inputs: Tensor
    outputs: Tensor


@torch.no_grad()
def record_activations(
    teacher: DetectionModel, layer_index: int, sampler: BatchSampler, device: Device, seed: int
) -> LayerActivations:
    """Record one layer's activations on augmented training images.

    Args:
        teacher: The model to run, on `device`.
        layer_index: The layer to record.
        sampler: Supplies the images.
        device: Supplies the precision.
        seed: Seeds the batches.
    """
    input_batches = []
    output_batches = []
    for step in range(math.ceil(_MAX_RECORDED_IMAGES / sampler.batch_size)):
        images = sampler.draw_batch(seed, step, mosaic=step % 2 == 0).images
        with device.autocast():
            inputs, outputs = next(islice(trace_layers(teacher, images), layer_index, None))
        input_batches.append(inputs)
        output_batches.append(outputs)
        image_count = (step + 1) * sampler.batch_size
        if image_count >= _MIN_RECORDED_IMAGES and image_count * outputs[0, 0].numel() >= _RECORDED_POSITIONS:
            break
    return LayerActivations(torch.cat(input_batches), torch.cat(output_batches))


def fit_block(
    replacement: ReplacementBlock, layer: nn.Module, activations: LayerActivations, device: Device, steps: int
) -> None:
    """Inherit weights from the layer, solve the adapter by least squares, and then minimize the squared error.

    Args:
        replacement: The block to fit in place, on `device`.
        layer: The teacher's layer that it replaces, with its BatchNorm.
        activations: The inputs and targets.
        device: Where to train.
        steps: The number of optimizer steps.
    """
    inputs, targets = activations
    device.move_module(layer)  # an option may run it, or combine its weights with the block's
    replacement.option.inherit(replacement.block, layer, targets)
    if replacement.option.exact:
        HEARTBEAT.log_lines.append("the block starts as an exact copy of its layer, so there is nothing to fit")
        return
    batch_size = min(max(_POSITIONS_PER_STEP // targets[0, 0].numel(), _MIN_BATCH_SIZE), len(inputs))
    calibration_indices = torch.arange(len(inputs), device=inputs.device)[: _CALIBRATION_BATCH_COUNT * batch_size]
    target_power = targets.float().square().mean()
    _calibrate_batch_norm(replacement, inputs[: len(calibration_indices)].float())
    _solve_adapter(replacement, activations, batch_size)

    def compute_error(indices: Tensor) -> Tensor:
        with device.autocast():
            outputs = replacement(inputs[indices])
        return functional.mse_loss(outputs.float(), targets[indices].float()) / target_power

    def draw_indices(step: int) -> Tensor:
        return device.upload_array(torch.randperm(len(inputs))[:batch_size].numpy())

    with revert_if_worse(replacement, lambda: compute_error(calibration_indices)):
        learning_rate = _compute_learning_rate(targets.shape[1])
        loop = TrainingLoop(replacement.parameters(), device, learning_rate=learning_rate, total_steps=steps)
        loop.minimize_loss(draw_indices, compute_error, range(steps))
        _solve_adapter(replacement, activations, batch_size)


def _compute_learning_rate(channel_count: int) -> float:
    """Adam moves every weight equally, so a wider layer's output moves further. Too far, and its activations die."""
    return min(1.6 / channel_count, 2e-2)


@torch.no_grad()
def _calibrate_batch_norm(replacement: ReplacementBlock, inputs: Tensor) -> None:
    """Give each new BatchNorm the statistics of its input. They then stay frozen, like the teacher's."""

    def set_statistics(norm: nn.BatchNorm2d, arguments: tuple[Tensor, ...]) -> None:
        norm.running_var, norm.running_mean = torch.var_mean(arguments[0], dim=(0, 2, 3))

    norms = [module for module in replacement.modules() if isinstance(module, nn.BatchNorm2d)]
    hooks = [norm.register_forward_pre_hook(set_statistics) for norm in norms if not norm.num_batches_tracked]
    replacement.eval()(inputs)
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def _solve_adapter(replacement: ReplacementBlock, activations: LayerActivations, batch_size: int) -> None:
    """Set the adapter, if there is one, to the ridge regression from the block's outputs to the teacher's."""
    adapter = replacement.map
    if not adapter:
        return
    shape = (adapter.in_channels, adapter.in_channels)
    gram = activations.inputs.new_zeros(shape, dtype=torch.float64)
    cross_products = torch.zeros_like(gram)
    for inputs, targets in zip(
        activations.inputs.split(batch_size), activations.outputs.split(batch_size), strict=True
    ):
        features = flatten_positions(replacement.block(inputs.float()).float())
        gram += features.T @ features
        cross_products += features.T @ flatten_positions(targets.float())
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    adapter.weight.copy_(torch.linalg.solve(gram, cross_products).T[..., None, None])
