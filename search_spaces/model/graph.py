"""The layer graph of a built detector.

ultralytics keeps the layers in the sequence `model.model`. Each has its index in `i`, and in `f` the index or the list
of indices of its inputs, which are relative if negative.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.head import get_branches
from ghostgraft.search_spaces.options.ghostv2 import GhostBottleneckV2
from ghostgraft.search_spaces.ultralytics_imports import (
    C2PSA,
    C3,
    SPPF,
    A2C2f,
    C2f,
    C3Ghost,
    C3k2,
    Concat,
    Conv,
    Detect,
    DetectionModel,
    GhostConv,
)

# The convolutions through which a layer reads its input, for the layers that read it in no other way.
_INPUT_CONVS: dict[type, tuple[str, ...]] = {
    Conv: ("conv",),
    GhostConv: ("cv1.conv",),
    C3: ("cv1.conv", "cv2.conv"),
    C3Ghost: ("cv1.conv", "cv2.conv"),
    C2f: ("cv1.conv",),
    A2C2f: ("cv1.conv",),
    C3k2: ("cv1.conv",),
    C2PSA: ("cv1.conv",),
    SPPF: ("cv1.conv",),
    GhostBottleneckV2: ("first.primary.conv", "attention.mix.conv", "shortcut.conv"),
}


def get_max_stride(model: DetectionModel) -> int:
    """The number that an image's sides must be multiples of. It can exceed the largest stride that the head reads."""
    return model.deepest_stride


def get_input_channels(model: DetectionModel) -> int:
    """The channel count of the model's input: 3 for RGB, or 1 for grayscale."""
    return model.yaml.get("channels", 3)


def get_replaceable_layers(model: DetectionModel) -> list[Any]:
    """The layers that a block can replace: all that have a single input, except the stem."""
    return [layer for layer in list(model.model)[1:-1] if isinstance(layer.f, int)]


def get_sources(layer: Any) -> list[int]:
    """The absolute indices of the layers that feed `layer`. -1 is the image."""
    sources = [layer.f] if isinstance(layer.f, int) else layer.f
    return [layer.i + source if source < 0 else source for source in sources]


def find_last_consumers(model: DetectionModel) -> dict[int, int]:
    """For each layer whose output is used, the index of the last layer that uses it."""
    return {source: index for index, layer in enumerate(model.model) for source in get_sources(layer)}


def set_layer(model: DetectionModel, index: int, block: Any) -> None:
    """Replace a layer in place.

    Args:
        model: The model. Its `yaml` is not updated.
        index: The layer's index.
        block: The new layer. It gains the attributes by which ultralytics routes and prints layers.
    """
    block.i = index
    block.f = model.model[index].f
    block.type = f"{type(block).__module__}.{type(block).__name__}"
    block.np = sum(parameter.numel() for parameter in block.parameters())
    model.model[index] = block


def copy_with_layers(model: DetectionModel, blocks: Mapping[int, nn.Module]) -> DetectionModel:
    """A shallow copy of `model` that has `blocks` at their indices, and shares all other layers."""
    model_copy = copy(model)
    model_copy._modules = {"model": nn.Sequential(*model.model)}
    for index, block in blocks.items():
        set_layer(model_copy, index, block)
    return model_copy


def trace_layers(
    model: DetectionModel, images: Tensor, cached_outputs: Sequence[Any] = (), stop: int | None = None
) -> Iterator[tuple[Any, Any]]:
    """Run a model lazily, and yield the input and the output of each layer that runs.

    Args:
        model: The model.
        images: Its input.
        cached_outputs: The outputs of its first layers, which are skipped.
        stop: The index of the first layer that is not run, as in a slice.
    """
    outputs: dict[int, Any] = dict(enumerate([images, *cached_outputs], start=-1))
    last_consumers = find_last_consumers(model)
    for index, layer in list(enumerate(model.model))[len(cached_outputs) : stop]:
        inputs = [outputs[source] for source in get_sources(layer)]
        # Frees the outputs that no later layer uses.
        outputs = {source: output for source, output in outputs.items() if last_consumers.get(source, -1) > index}
        layer_input = inputs[0] if isinstance(layer.f, int) else inputs
        outputs[index] = layer(layer_input)
        yield layer_input, outputs[index]


def find_consumer_convs(
    model: DetectionModel, index: int, output_channels: list[int]
) -> list[tuple[nn.Conv2d, int]] | None:
    """Find the dense convolutions that read a layer's output, directly or through concatenation and upsampling.

    Args:
        model: The model.
        index: The layer's index.
        output_channels: The output channel count of every layer.

    Returns:
        Each convolution, with the input channel at which the layer's output starts. None if something else reads
        the output too, such as a residual sum or a depthwise convolution, so that its channels cannot be remixed.
    """
    consumers: list[tuple[nn.Conv2d, int]] = []
    for consumer_index, layer in enumerate(model.model[index + 1 :], index + 1):
        sources = get_sources(layer)
        for position, source in enumerate(sources):
            if source != index:
                continue
            if isinstance(layer, (Concat, nn.Upsample)):
                indirect_consumers = find_consumer_convs(model, consumer_index, output_channels)
                if indirect_consumers is None:
                    return None
                offset = sum(output_channels[earlier_source] for earlier_source in sources[:position])
                consumers += [(conv, start + offset) for conv, start in indirect_consumers]
            else:
                convs = _find_input_convs(layer, position, output_channels[index])
                if convs is None:
                    return None
                consumers += [(conv, 0) for conv in convs]
    return consumers


def _find_input_convs(layer: nn.Module, position: int, channels: int) -> list[nn.Conv2d] | None:
    """The dense convolutions that read the layer's input number `position`, or None if anything else does."""
    convs: list[Any]
    if isinstance(layer, Detect):
        levels = [branch[position] for branch in get_branches(layer).values()]
        convs = [next(module for module in level.modules() if isinstance(module, nn.Conv2d)) for level in levels]
    elif getattr(layer, "is_own", False):
        return _probe_input_convs(layer, channels)
    elif type(layer) in _INPUT_CONVS and not _is_residual(layer):
        convs = [layer.get_submodule(name) for name in _INPUT_CONVS[type(layer)]]
    else:
        return None
    return convs if all(conv.groups == 1 for conv in convs) else None


@torch.enable_grad()
def _probe_input_convs(block: nn.Module, channels: int) -> list[nn.Conv2d] | None:
    """For a user-defined block: detach its input at each dense convolution, and test whether a gradient remains."""
    block_input = torch.zeros(2, channels, 8, 8, requires_grad=True)
    called_convs: list[nn.Conv2d] = []
    input_convs: list[nn.Conv2d] = []

    def detach_input(conv: nn.Conv2d, inputs: tuple[Tensor, ...]) -> Tensor | None:
        called_convs.append(conv)
        if inputs[0] is not block_input:
            return None
        input_convs.append(conv)
        return block_input.detach()

    dense_convs = [module for module in block.modules() if type(module) is nn.Conv2d and module.groups == 1]
    with ExitStack() as hooks:
        for conv in dense_convs:
            hooks.enter_context(conv.register_forward_pre_hook(detach_input))
        output = block.eval()(block_input).sum()
    if output.requires_grad and torch.autograd.grad(output, block_input, allow_unused=True)[0] is not None:
        return None
    if not input_convs or any(called_convs.count(conv) > 1 for conv in input_convs):
        return None
    return input_convs


def _is_residual(layer: nn.Module) -> bool:
    return getattr(layer, "add", False) or getattr(layer, "gamma", None) is not None  # SPPF, A2C2f
