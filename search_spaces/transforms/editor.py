"""Applying a plan to a model: first its pruning (pruning.py), then its blocks (replacement.py)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel, apply_option, build_block, get_options
from ghostgraft.search_spaces.model.graph import (
    copy_with_layers,
    find_consumer_convs,
    get_input_channels,
    get_max_stride,
    get_replaceable_layers,
    get_sources,
    trace_layers,
)
from ghostgraft.search_spaces.model.head import get_level_indices, select_levels
from ghostgraft.search_spaces.options import OPTIONS, Option
from ghostgraft.search_spaces.plan import ACTIVATION, IMGSZ, Plan
from ghostgraft.search_spaces.transforms.pruning import Pruner
from ghostgraft.search_spaces.transforms.replacement import ReplacementBlock, ReplacementBlocks, has_replacement_weights


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Set every weight of `model` from `weights`. A missing key is an error; keys of replaced layers are ignored."""
    model.load_state_dict({name: weights[name] for name in model.state_dict()})


def restrict_to_strides(model: DetectionModel, strides: Tensor) -> DetectionModel:
    """A view of `model` that shares its layers, and runs only those needed for its raw outputs at `strides`."""
    if len(strides) == len(model.stride):
        return model
    head = select_levels(model.model[-1], get_level_indices(model.model[-1], strides))
    unused_indices = range(max(get_sources(head)) + 1, head.i)
    restricted_model = copy_with_layers(model, {index: nn.Identity() for index in unused_indices})
    restricted_model.model[-1] = head
    return restricted_model


class ModelEditor:
    """Builds variants of one baseline `model`, which it puts in evaluation mode and otherwise leaves unchanged."""

    def __init__(self, model: DetectionModel) -> None:
        self.model = model.eval()
        imgsz = 2 * get_max_stride(model)
        with torch.no_grad():
            images = torch.zeros(1, get_input_channels(model), imgsz, imgsz)
            self._outputs = [output for _, output in trace_layers(model, images, stop=-1)]
        self.pruner = Pruner(model, self._outputs, imgsz)
        # An adapter must be foldable into any layer that a plan may put after it. Built-in options read their input
        # as the layers that they replace do, but a user-defined option may not.
        user_options = [option for name, option in get_options(model).items() if name not in OPTIONS]
        self._consumer_variants = [model, *map(self._apply_everywhere, user_options)]

    def apply_plan(self, plan: Plan, *, copy_exact: bool = False) -> DetectionModel:
        """Build the model of a plan. Its `yaml` describes it.

        Blocks are untrained. The other layers copy the baseline's weights, unless the plan prunes: then all are random.

        Args:
            plan: The plan.
            copy_exact: Initialize each block of an `exact` option from the baseline's layer.
        """
        model = self.pruner.build_model(plan.pruning)
        for site, name in plan.blocks.items():
            apply_option(model, site, name)
            option = get_options(model)[name]
            if copy_exact and option.exact:
                option.inherit(model.model[site], self.model.model[site], self._outputs[site])
        return model.eval()

    def find_first_changed_layer(self, plan: Plan) -> int:
        """The index of the first layer whose output can differ from the baseline's when the plan is distilled."""
        if IMGSZ in plan.sites or ACTIVATION in plan.sites:
            return 0
        changed_sites = (*plan.sites, *self.pruner.get_removed_sites(plan.pruning))
        head_index = len(self._outputs)
        return min([head_index, *(site for site in changed_sites if isinstance(site, int))])

    def build_replacement_blocks(self, plan: Plan) -> ReplacementBlocks:
        """Build the plan's blocks for the baseline's layers, untrained, with adapters wherever they can be folded."""
        by_site = {site: self._build_replacement_block(site, name) for site, name in plan.blocks.items()}
        return ReplacementBlocks(by_site).eval()

    @torch.no_grad()
    def restore_model(self, plan: Plan, weights: Mapping[str, Tensor]) -> DetectionModel:
        """Build the model of a plan with trained weights, and without adapters.

        Args:
            plan: The plan.
            weights: The state dict of the plan's model, or the baseline's merged with that of its `ReplacementBlocks`.
        """
        model = self.apply_plan(plan)
        if any(has_replacement_weights(weights, site, model.model[site]) for site in plan.blocks):
            replacements = self.build_replacement_blocks(plan)
            load_weights(copy_with_layers(model, replacements.by_site), weights)
            replacements.fold_into(model, self.pruner.output_channels)
        else:
            load_weights(model, weights)
        return model

    def _build_replacement_block(self, site: int, name: str) -> ReplacementBlock:
        channels = self.pruner.output_channels
        has_adapter = all(find_consumer_convs(model, site, channels) is not None for model in self._consumer_variants)
        return ReplacementBlock(get_options(self.model)[name], self.model.model[site], channels[site], has_adapter)

    def _apply_everywhere(self, option: Option) -> DetectionModel:
        layers = filter(option.fits, get_replaceable_layers(self.model))
        return copy_with_layers(self.model, {layer.i: build_block(option, layer) for layer in layers})
