"""Building a model's search space: finding its sites, and measuring the cost of each layer under each option."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from ghostgraft.errors import InputError
from ghostgraft.search_spaces.head_spec import HeadSpec
from ghostgraft.search_spaces.model.builder import (
    LIGHT_HEAD_MODULES,
    DetectionModel,
    build_block,
    build_layer,
    get_options,
)
from ghostgraft.search_spaces.model.graph import (
    get_input_channels,
    get_max_stride,
    get_replaceable_layers,
    get_sources,
    trace_layers,
)
from ghostgraft.search_spaces.model.head import build_resized_level, get_branch_widths, get_branches
from ghostgraft.search_spaces.model.validation import MAX_NUMBER, MAX_PARAMS, get_rows, has_anchor_head
from ghostgraft.search_spaces.options import OPTIONS, Option
from ghostgraft.search_spaces.plan import ACTIVATION, LEVELS, REG_MAX, Choice, is_pruning
from ghostgraft.search_spaces.space import CostVector, Layer, LayerCost, Space
from ghostgraft.search_spaces.space_spec import SpaceSetting, SpaceSpec
from ghostgraft.search_spaces.transforms.box_range import restrict_to_box_size
from ghostgraft.search_spaces.transforms.pruning import CHANNEL_MULTIPLE, UNPRUNED, Pruner

_IMGSZ_FRACTIONS = (7 / 8, 3 / 4, 5 / 8, 1 / 2)


@torch.no_grad()
def build_space(
    model: DetectionModel,
    imgsz: int,
    space: SpaceSetting = "ghost",
    min_imgsz: int | None = None,
    *,
    input_shape: tuple[int, int] | None = None,
    max_box_side: float | None = None,
) -> Space:
    """Build the search space of a model.

    Args:
        model: The baseline model, which is not modified.
        imgsz: The long side of the images.
        space: The name or the spec that selects the options.
        min_imgsz: If set, smaller image sizes down to this one are options too.
        input_shape: The height and width for which FLOPs are counted. By default, a square of `imgsz`.
        max_box_side: The longest side of a labelled box, in input pixels. Options whose head could not predict it
            are left out.
    """
    stride = get_max_stride(model)
    if imgsz % stride or imgsz < 2 * stride:
        raise InputError(f"imgsz is {imgsz}, but this model needs a multiple of {stride}, from {2 * stride} up.")
    if imgsz > MAX_NUMBER:
        raise InputError(f"imgsz is {imgsz}, and the limit is {MAX_NUMBER:,}.")
    profiler = _CostProfiler(model, input_shape or (imgsz, imgsz), space)
    with torch.device("meta"):
        layers = [profiler.measure_layer(site) for site in range(len(model.model))]
        heads = {name: profiler.measure_level(name) for name in profiler.pruner.level_sources}
    # The head's own output is no feature map, so its activations are counted by level.
    head_size = layers[-1].size.model_copy(update={"values": sum(level.size.values for level in heads.values())})
    layers[-1] = layers[-1].model_copy(update={"size": head_size})
    max_params = sum(max(cost.params for cost in (layer.size, *layer.options.values())) for layer in layers)
    if max_params > MAX_PARAMS:
        raise InputError(
            f"The largest plan in this space has {max_params:,} parameters, and the limit is {MAX_PARAMS:,}."
        )
    levels = {
        name: sites for name, sites in profiler.pruner.level_options.items() if (LEVELS, name) in profiler.choices
    }
    smaller_sizes = _find_smaller_sizes(imgsz, min_imgsz, stride) if min_imgsz else ()
    whole_space = Space(
        layers=layers,
        heads=heads,
        levels=levels,
        imgsz=imgsz,
        smaller=smaller_sizes,
        activations=tuple(name for site, name in profiler.choices if site == ACTIVATION),
        reg_max=tuple(int(name) for site, name in profiler.choices if site == REG_MAX),
        stock_head=profiler.describe_stock_head(),
    )
    return restrict_to_box_size(whole_space, model, max_box_side) if max_box_side else whole_space


def _find_smaller_sizes(imgsz: int, min_imgsz: int, stride: int) -> tuple[int, ...]:
    smallest = max((min_imgsz + stride - 1) // stride, 2) * stride
    if smallest >= imgsz:
        raise InputError(
            f"min_imgsz is {min_imgsz}, which allows no size below {imgsz}. Sizes are multiples of {stride}."
        )
    sizes = {smallest, *(round(imgsz * fraction / stride) * stride for fraction in _IMGSZ_FRACTIONS)}
    return tuple(sorted((size for size in sizes if smallest <= size < imgsz), reverse=True))


class _CostProfiler:
    """Measures a copy of the model on the meta device, so that time and memory do not depend on `imgsz`."""

    def __init__(self, model: DetectionModel, input_shape: tuple[int, int], space: SpaceSetting) -> None:
        self._model = deepcopy(model).eval().to("meta")
        self._model.model[-1].stride = model.stride  # the head needs their values
        images = torch.zeros(1, get_input_channels(model), *input_shape, device="meta")
        self._inputs, self._outputs = zip(*trace_layers(self._model, images), strict=True)
        self._gflops = [
            _measure_gflops(layer, layer_input)[0]
            for layer, layer_input in zip(self._model.model, self._inputs, strict=True)
        ]
        self.pruner = Pruner(self._model, self._outputs[:-1], input_shape[1])
        self.choices = _select_choices(self._model, self.pruner, space)
        self._has_pruning = any(map(is_pruning, self.choices))

    def measure_layer(self, site: int) -> Layer:
        layer = self._model.model[site]
        module = get_rows(self._model.yaml)[site][2]
        sources = tuple(source for source in get_sources(layer) if source >= 0)
        input_channels = sum(self.pruner.output_channels[source] for source in sources)
        return Layer(
            kind=module if "+" in module else type(layer).__name__,
            size=self._measure_layer_option(site, UNPRUNED, input_channels),
            options={name: self._measure_layer_option(site, name, input_channels) for name in self._get_names(site)},
            sources=sources,
            inputs=input_channels,
        )

    def measure_level(self, site: str) -> Layer:
        source = self.pruner.level_sources[site]
        return Layer(
            kind="Level",
            size=self._measure_level_cost(site),
            sources=(source,),
            inputs=self.pruner.output_channels[source],
        )

    def describe_stock_head(self) -> HeadSpec | None:
        """Return the spec of the head, if pruning gives it the widths of stock ultralytics."""
        if has_anchor_head(self._model.yaml) or not self.pruner.level_sources:
            return None
        head = self._model.model[-1]
        return HeadSpec(
            class_count=head.nc,
            reg_max=head.reg_max,
            is_depthwise=isinstance(head.cv3[0][0], nn.Sequential),
            head_count=len(get_branches(head)) // 2,
            positions={name: self._count_positions(source) for name, source in self.pruner.level_sources.items()},
        )

    def _get_names(self, site: int) -> list[str]:
        return [name for choice_site, name in self.choices if choice_site == site]

    def _measure_layer_option(self, site: int, name: str, input_channels: int) -> LayerCost:
        shapes = self.pruner.layer_shapes.get(site, {})
        compute_cost = partial(self._compute_resized_cost, site, name)
        conv_cost = _compute_conv_cost(self._model.model[site], self._count_positions(site))
        gflops = self._gflops[site]
        if name != UNPRUNED and name in shapes:
            attention_gflops = (gflops - conv_cost[1]) * shapes[name].depth / max(shapes[UNPRUNED].depth, 1)
            conv_cost = compute_cost(input_channels or get_input_channels(self._model))  # the stem reads the image
            gflops = conv_cost[1] + attention_gflops
        elif name != UNPRUNED:
            block, gflops = self._measure_block(site, name)
            conv_cost = _compute_conv_cost(block, self._count_positions(site))
        growth = self._fit_growth(compute_cost, input_channels, conv_cost) if shapes else ()
        params, _, activations, conv_count = conv_cost
        width = self.pruner.get_output_width(site, name)
        return _make_layer_cost((params, gflops, activations, conv_count), growth, width)

    def _measure_level_cost(self, site: str) -> LayerCost:
        source = self.pruner.level_sources[site]
        level = list(self.pruner.level_sources).index(site)
        head = self._model.model[-1]
        widths = (0, 0) if has_anchor_head(self._model.yaml) else get_branch_widths(head)[level]

        def compute_cost(channels: int) -> CostVector:
            branches = build_resized_level(head, level, channels, widths)
            return _compute_conv_cost(nn.ModuleDict(branches), self._count_positions(source))

        input_channels = self.pruner.output_channels[source]
        cost = compute_cost(input_channels)
        return _make_layer_cost(cost, self._fit_growth(compute_cost, input_channels, cost))

    def _measure_block(self, site: int, name: str) -> tuple[nn.Module, float]:
        """Build and run an option's block, and verify its output shape. Returns the block and its GFLOPs."""
        layer = self._model.model[site]
        with _convert_option_errors(name, layer):
            block = build_block(get_options(self._model)[name], layer).eval()
            gflops, output = _measure_gflops(block, self._inputs[site])
            shape = list(output.shape)
        expected_shape = list(self._outputs[site].shape)
        if shape != expected_shape:
            raise InputError(f"The option {name} gives {shape} at layer {layer.i}, which gives {expected_shape}.")
        return block, gflops

    def _compute_resized_cost(self, site: int, name: str, input_channels: int) -> CostVector:
        """The cost of a prunable layer under a pruning or block option, rebuilt for `input_channels`."""
        is_block = name not in self.pruner.layer_shapes[site]
        row = self.pruner.build_row(site, UNPRUNED if is_block else name, input_channels)
        layer = build_layer(self._model.yaml, row, input_channels)
        if is_block:
            option = get_options(self._model)[name]
            if _can_replace(name, option, layer):
                with _convert_option_errors(name, self._model.model[site]):
                    layer = option.build(layer)
        return _compute_conv_cost(layer, self._count_positions(site))

    def _fit_growth(
        self, compute_cost: Callable[[int], CostVector], input_channels: int, cost: CostVector
    ) -> tuple[CostVector, ...]:
        """A layer's cost is at most quadratic in its input channels, so two narrower inputs determine it."""
        narrower_inputs = [width for width in (CHANNEL_MULTIPLE, 2 * CHANNEL_MULTIPLE) if width < input_channels]
        if not (narrower_inputs and self._has_pruning):
            return ()
        added_channels = np.array(narrower_inputs) - input_channels
        powers = np.vander(added_channels, len(narrower_inputs) + 1, increasing=True)[:, 1:]
        cost_changes = np.array([compute_cost(channels) for channels in narrower_inputs]) - cost
        return tuple(map(tuple, np.linalg.solve(powers, cost_changes).tolist()))

    def _count_positions(self, site: int) -> int:
        """The height times the width of a layer's output."""
        output = self._outputs[site]
        return output[0, 0].numel() if isinstance(output, Tensor) else 0


def _select_choices(model: DetectionModel, pruner: Pruner, space: SpaceSetting) -> list[Choice]:
    options = get_options(model)
    block_choices: list[Choice] = [
        (layer.i, name)
        for layer in get_replaceable_layers(model)
        for name, option in options.items()
        if _can_replace(name, option, layer)
    ]
    if isinstance(space, SpaceSpec):
        neck_start = len(model.yaml["backbone"])
        sections = {"backbone": range(neck_start), "neck": range(neck_start, len(model.model))}
        return space.select_choices(block_choices + pruner.choices, options, sections)
    if space == "full":
        return block_choices + pruner.choices
    # One light-head stage must remain, or stock ultralytics could not fine-tune the result. The first is the smallest.
    kept_site = next((site for site, row in enumerate(get_rows(model.yaml)) if row[2] in LIGHT_HEAD_MODULES), None)
    return [
        (site, name) for site, name in block_choices if name not in OPTIONS or (name == "ghost" and site != kept_site)
    ]


@contextmanager
def _convert_option_errors(name: str, layer: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the option may be user-defined
        raise InputError(f"The option {name} fails at layer {layer.i}: {type(error).__name__}: {error}") from error


def _can_replace(name: str, option: Option, layer: Any) -> bool:
    with _convert_option_errors(name, layer):
        return option.fits(layer)


def _measure_gflops(module: nn.Module, module_input: Any) -> tuple[float, Any]:
    """Run a module, and return its GFLOPs and its output."""
    with FlopCounterMode(display=False, custom_mapping=CUSTOM_FLOP_FORMULAS) as counter:
        output = module(module_input)
    return counter.get_total_flops() / 1e9, output


def _compute_conv_cost(module: nn.Module, position_count: int) -> CostVector:
    """The cost of a module without running it, assuming that each convolution's output has `position_count` pixels."""
    convs = [conv for conv in module.modules() if isinstance(conv, nn.Conv2d)]
    weight_count = sum(conv.weight.numel() for conv in convs)
    channel_count = sum(conv.out_channels for conv in convs)
    params = sum(parameter.numel() for parameter in module.parameters())
    return params, 2 * weight_count * position_count / 1e9, channel_count * position_count / 1e6, len(convs)


def _make_layer_cost(cost: CostVector, growth: tuple[CostVector, ...], width: int | None = None) -> LayerCost:
    params, gflops, activations, conv_count = cost
    return LayerCost(
        params=int(params), gflops=gflops, values=activations, convs=int(conv_count), width=width, growth=growth
    )


def _count_deform_conv_flops(
    input_shape: torch.Size, weight_shape: torch.Size, *_: Any, out_shape: torch.Size, **__: Any
) -> int:
    return 2 * out_shape.numel() * weight_shape[1:].numel()


# Operators for which torch's counter has no formula, and would count 0.
CUSTOM_FLOP_FORMULAS = {torch.ops.torchvision.deform_conv2d: _count_deform_conv_flops}
