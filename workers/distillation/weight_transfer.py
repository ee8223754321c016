"""Initializing a pruned model from the model that it was pruned from, without training.

A narrowed convolution keeps the channels from which the others are best reconstructed. Then, in one forward pass, each
convolution is refitted: least squares gives the linear map from its new inputs to its original ones, and that map is
multiplied into its weights. So no layer needs to know what was removed before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.head import get_branches, get_level_indices
from ghostgraft.search_spaces.ultralytics_imports import C2PSA, SPPF, Bottleneck, C2f, Conv
from ghostgraft.workers.distillation.activation_cache import ActivationCache
from ghostgraft.workers.distillation.box_refit import refit_box_conv
from ghostgraft.workers.distillation.channel_statistics import (
    flatten_positions,
    match_channels,
    sample_positions,
    select_channels,
    solve_ridge_regression,
)
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.recipe import TrainingRecipe
from ghostgraft.workers.tasks.batches import Batch
from ghostgraft.workers.tasks.head_outputs import HeadOutputs, compute_head_outputs
from ghostgraft.workers.tasks.registry import get_task

Covariances = dict[nn.Module, Tensor]  # by convolution

_REGRESSION_POSITIONS = 4096  # sampled from each feature map, over all batches
_TARGET_WEIGHT_RMS = 0.07
_KERNEL_FITTING_IMAGES = 4
_REPEAT_NOISE = 0.1


class WeightSource:
    """A trained model, with statistics of its convolutions' inputs, outputs and gradients.

    Args:
        model: The unpruned model, with its BatchNorm. It is frozen in place.
        batches: The labelled images on which the statistics are recorded, and on which students are refitted.
        recipe: Defines the loss whose gradients rank the channels.
    """

    def __init__(self, model: DetectionModel, batches: Sequence[Batch], recipe: TrainingRecipe) -> None:
        self._model = model.eval().requires_grad_(False)
        self._task = get_task(model)
        self._batch_count = len(batches)
        self._activations = ActivationCache(model, torch.cat([batch.images for batch in batches]))
        self._input_samples: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self._output_covariances: Covariances = {}
        self._gradient_covariances: Covariances = {}
        self._selected_channels: dict[tuple[nn.Module, int, int], Tensor] = {}
        label_loss = self._task.create_label_loss(model, recipe)
        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, nn.Conv2d):
                    hooks.enter_context(module.register_forward_pre_hook(self._record_input))
                elif isinstance(module, Conv):
                    hooks.enter_context(module.register_forward_hook(self._record_output))
            for batch in batches:
                images = batch.images.detach().requires_grad_()
                loss = label_loss(compute_head_outputs(model, images), replace(batch, images=images))
                torch.autograd.grad(loss, images)
                HEARTBEAT.record_beat()

    @torch.no_grad()
    def initialize_student(self, student: DetectionModel, first_changed_layer: int = 0) -> None:
        """Set all weights of a pruned model.

        Args:
            student: A model that was pruned from this one, on the same device.
            first_changed_layer: The layers before this index are not pruned, so they are copied and not run.
        """
        levels = get_level_indices(self._model.model[-1], student.stride)
        sources = dict(_pair_modules(student, self._model, levels))
        for module, source in sources.items():
            _copy_unpruned_tensors(module, source)
        self._task.copy_priors(student, self._model, levels)

        norms = {block.conv: block.bn for block in sources if isinstance(block, Conv)}
        # These stages split the outputs of their first convolution into halves, which must stay equal.
        split_convs = {stage.cv1.conv for stage in sources if isinstance(stage, C2f | C2PSA)}
        residual_exits = _find_residual_exits(sources)
        tied_channels: dict[nn.Module, Tensor] = {}
        box_convs = _find_resized_box_convs(student, sources, levels)

        def refit_conv(conv: Any, arguments: tuple[Tensor, ...]) -> None:
            source = sources[conv]
            if conv in box_convs:
                head_index, level = box_convs[conv]
                refit_box_conv(conv, arguments[0], self._head_outputs[head_index], level)
                return
            inputs = torch.cat([self._sample_positions(batch) for batch in arguments[0].chunk(self._batch_count)])
            source_inputs = torch.cat(self._input_samples[source])
            if inputs.shape != source_inputs.shape and (conv in residual_exits or conv.groups > 1):
                # A residual sum must add corresponding channels, and a depthwise filter must follow its channel.
                tied_channels[residual_exits.get(conv, conv)] = match_channels(inputs, source_inputs)
            if conv in tied_channels:
                channels = tied_channels[conv]
            else:
                channels = self._select_channels(source, conv.out_channels, 2 if conv in split_convs else 1)
            weight = source.weight[channels]
            if conv.kernel_size != source.kernel_size:
                weight = _fit_smaller_kernel(conv, source, weight, arguments[0][:_KERNEL_FITTING_IMAGES])
            elif conv.groups == 1:
                weight = _adapt_to_inputs(weight, inputs, source_inputs)
            conv.weight.copy_(weight)
            # Repeated channels would get equal gradients, and so stay equal.
            repeated_weight = conv.weight[source.out_channels :]
            repeated_weight.mul_(1 + _REPEAT_NOISE * torch.randn_like(repeated_weight))
            if conv.bias is not None:
                conv.bias.copy_(source.bias[channels])
            if conv in norms:
                _copy_batch_norm(norms[conv], sources[norms[conv]], channels)
                _normalize_weight_scale(conv, norms[conv])

        with ExitStack() as hooks:
            for module in sources:
                if isinstance(module, nn.Conv2d):
                    hooks.enter_context(module.register_forward_pre_hook(refit_conv))
            cached_outputs = self._activations.get_outputs_before(first_changed_layer)
            compute_head_outputs(student.eval(), self._activations.images, cached_outputs)
        HEARTBEAT.record_beat()

    @cached_property
    def _head_outputs(self) -> list[HeadOutputs]:
        head_index = len(self._model.model) - 1
        return compute_head_outputs(
            self._model, self._activations.images, self._activations.get_outputs_before(head_index)
        )

    def _select_channels(self, conv: Any, channel_count: int, group_count: int) -> Tensor:
        """A stock head grows with its first level's input, so it can have more channels than `conv`. Those repeat."""
        device = conv.weight.device
        if channel_count >= conv.out_channels or conv not in self._output_covariances:
            return torch.arange(channel_count, device=device) % conv.out_channels
        key = (conv, channel_count, group_count)
        if key not in self._selected_channels:
            self._selected_channels[key] = select_channels(
                self._output_covariances[conv], self._gradient_covariances.get(conv), channel_count, group_count
            ).to(device)
        return self._selected_channels[key]

    def _record_input(self, conv: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._input_samples[conv].append(self._sample_positions(arguments[0].detach()))

    def _record_output(self, block: Any, _: Any, output: Tensor) -> None:
        def add_rows(covariances: Covariances, rows: Tensor) -> None:
            covariances[block.conv] = covariances.get(block.conv, 0) + rows.T @ rows

        add_rows(self._output_covariances, self._sample_positions(output.detach()))
        if output.requires_grad:
            # Gradients are too sparse to be sampled.
            output.register_hook(lambda gradient: add_rows(self._gradient_covariances, flatten_positions(gradient)))

    def _sample_positions(self, features: Tensor) -> Tensor:
        return sample_positions(features, _REGRESSION_POSITIONS // self._batch_count)


def _pair_modules(student: DetectionModel, source: DetectionModel, levels: list[int]) -> Iterator[tuple[Any, Any]]:
    """Yield each module of `student` with the module of the same name in `source`, whose head `levels` it keeps."""
    layer_pairs = list(zip(student.model[:-1], source.model[:-1], strict=True))
    source_branches = get_branches(source.model[-1])
    for name, branch in get_branches(student.model[-1]).items():
        layer_pairs += zip(branch, (source_branches[name][level] for level in levels), strict=True)
    for layer, source_layer in layer_pairs:
        source_modules = dict(source_layer.named_modules())
        for name, module in layer.named_modules():
            if name in source_modules:
                yield module, source_modules[name]


def _find_resized_box_convs(
    student: DetectionModel, sources: dict[Any, Any], levels: list[int]
) -> dict[nn.Module, tuple[int, int]]:
    """Map each last box convolution that has fewer bins than its source to the source's head index and level."""
    box_branches = [branch for name, branch in get_branches(student.model[-1]).items() if name.endswith("cv2")]
    return {
        modules[-1]: (head_index, level)
        for head_index, branch in enumerate(box_branches)
        for modules, level in zip(cast(Iterable[nn.Sequential], branch), levels, strict=True)
        if modules[-1].out_channels != sources[modules[-1]].out_channels
    }


def _find_residual_exits(modules: dict[Any, Any]) -> dict[nn.Module, nn.Module]:
    """Map the first convolution of each residual unit among `modules` to its last."""
    units = [unit for unit in modules if type(unit) in (Bottleneck, SPPF) and unit.add]  # no other kind is pruned
    return {unit.cv1.conv: unit.cv2.conv for unit in units if unit.cv2.conv in modules}


def _copy_unpruned_tensors(module: nn.Module, source: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        source_tensor = getattr(source, name)
        if tensor.shape == source_tensor.shape:
            tensor.copy_(source_tensor)


def _copy_batch_norm(norm: nn.Module, source: nn.Module, channels: Tensor) -> None:
    state = {name: tensor[channels] if tensor.ndim else tensor for name, tensor in source.state_dict().items()}
    norm.load_state_dict(state)


def _adapt_to_inputs(weight: Tensor, inputs: Tensor, source_inputs: Tensor) -> Tensor:
    """Return a kernel that approximates on `inputs` what `weight` computes on `source_inputs`."""

    def multiply_weight(mapping: Tensor) -> Tensor:
        return torch.einsum("oihw,ji->ojhw", weight, mapping)

    if inputs.shape != source_inputs.shape:
        return multiply_weight(solve_ridge_regression(inputs, source_inputs))
    if torch.allclose(inputs, source_inputs, atol=1e-3):
        return weight
    # Regressing on the difference makes the ridge penalty favour the original weights, and not zero.
    return weight + multiply_weight(solve_ridge_regression(inputs, source_inputs - inputs))


def _fit_smaller_kernel(conv: Any, source: Any, weight: Tensor, images: Tensor) -> Tensor:
    """Return a kernel for the stem `conv` that approximates on `images` what `weight` computes in `source`."""
    patches = functional.unfold(images, conv.kernel_size, padding=conv.padding, stride=conv.stride)
    targets = functional.conv2d(images, weight, stride=source.stride, padding=source.padding)
    return solve_ridge_regression(flatten_positions(patches), flatten_positions(targets)).T.reshape(conv.weight.shape)


def _normalize_weight_scale(conv: Any, norm: Any) -> None:
    """Scale the weights to a fixed RMS without changing the outputs, so that one learning rate suits any teacher."""
    scale = _TARGET_WEIGHT_RMS / conv.weight.square().mean().sqrt().clamp(min=1e-6)
    scaled_deviation = (norm.running_var + norm.eps).sqrt() * scale
    conv.weight.mul_(scale)
    norm.running_mean.mul_(scale)
    norm.running_var.mul_(scale**2)
    if conv.bias is not None:
        conv.bias.mul_(scale)
    norm.weight.mul_((norm.running_var + norm.eps).sqrt() / scaled_deviation)
