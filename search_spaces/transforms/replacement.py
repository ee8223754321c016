"""Replacement blocks: the form in which a block that inherits a trained layer's weights is searched.

A replacement block is the block followed by an adapter, a linear map back to the channels of the layer that it
replaces. The adapter lets the block keep any features in any order, while the next layers still receive the input that
they were trained on. So blocks that were fitted separately can be combined freely. Adapters cost nothing in the final
model, because each is folded into the convolutions that read it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.model.builder import DetectionModel, build_block
from ghostgraft.search_spaces.model.graph import find_consumer_convs, set_layer
from ghostgraft.search_spaces.options import Option


class ReplacementBlock(nn.Module):
    """An untrained `block` and its adapter, `map`. Both attribute names are in stored weight keys.

    Args:
        option: The option that builds the block.
        layer: The layer that it replaces.
        channels: That layer's output channel count.
        has_adapter: Whether the layer's consumers allow an adapter. It starts as the identity.
    """

    def __init__(self, option: Option, layer: nn.Module, channels: int, has_adapter: bool) -> None:
        super().__init__()
        self.option = option
        self.block = build_block(option, layer)
        self.map = nn.Conv2d(channels, channels, 1, bias=False) if has_adapter else None
        if self.map:
            nn.init.dirac_(self.map.weight)

    def forward(self, features: Tensor) -> Tensor:
        features = self.block(features)
        return self.map(features) if self.map else features


class ReplacementBlocks(nn.Module):
    """The replacement blocks of a plan. Their weights have the keys that they would have in the whole model."""

    def __init__(self, by_site: Mapping[int, ReplacementBlock]) -> None:
        super().__init__()
        self.by_site = dict(by_site)
        self.model = nn.ModuleDict({str(site): replacement for site, replacement in by_site.items()})

    @torch.no_grad()
    def fold_into(self, model: DetectionModel, output_channels: list[int]) -> None:
        """Insert the bare blocks into a model, and multiply each adapter into the convolutions that read it.

        Args:
            model: The model, which is modified in place.
            output_channels: The output channel count of each of its layers.
        """
        for site, replacement in self.by_site.items():
            set_layer(model, site, replacement.block)
        for site, replacement in self.by_site.items():
            if not replacement.map:
                continue
            consumers = find_consumer_convs(model, site, output_channels)
            assert consumers is not None, f"the adapter of layer {site} cannot be folded into its consumers"
            for conv, start in consumers:
                weight = conv.weight[:, start : start + output_channels[site]]
                weight.copy_(torch.einsum("oihw,ij->ojhw", weight, replacement.map.weight[:, :, 0, 0]))


def has_replacement_weights(weights: Mapping[str, Tensor], site: int, block: nn.Module) -> bool:
    """Whether a state dict holds a block inside a `ReplacementBlock`, as opposed to directly in the model.

    Args:
        weights: The state dict.
        site: The block's layer index.
        block: A module of the block's structure.
    """
    keys = [f"model.{site}.block.{key}" for key in block.state_dict()]
    return bool(keys) and all(key in weights for key in keys)
