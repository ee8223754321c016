"""The `ghostv2` option: GhostNetV2 bottlenecks, with decoupled fully connected (DFC) attention.

Exported models import the modules below, so their path, names and attributes must not change.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ghostgraft.search_spaces.options.base import Option, find_units, is_plain_conv, replace_submodules
from ghostgraft.search_spaces.ultralytics_imports import ABlock, Bottleneck, Conv


class GhostModule(nn.Module):
    """Half of the outputs come from a 1x1 convolution, and the rest from those by a 3x3 depthwise one."""

    def __init__(self, in_channels: int, out_channels: int, *, relu: bool) -> None:
        super().__init__()
        half_channels = out_channels // 2
        self.primary = Conv(in_channels, half_channels, 1, act=relu and nn.ReLU())
        self.cheap = Conv(half_channels, half_channels, 3, g=half_channels, act=relu and nn.ReLU())

    def forward(self, features: Tensor) -> Tensor:
        intrinsic = self.primary(features)
        return torch.cat([intrinsic, self.cheap(intrinsic)], dim=1)


class DfcAttention(nn.Module):
    """A gate for each channel and position, aggregated along rows and then columns at half the resolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.mix = Conv(in_channels, out_channels, 1, act=False)
        self.rows = Conv(out_channels, out_channels, (1, 5), g=out_channels, act=False)
        self.columns = Conv(out_channels, out_channels, (5, 1), g=out_channels, act=False)

    def forward(self, features: Tensor) -> Tensor:
        gate = self.columns(self.rows(self.mix(_downsample_features(features)))).sigmoid()
        return functional.interpolate(gate, features.shape[2:], mode="nearest")


class GhostBottleneckV2(nn.Module):
    """With stride 1 it keeps the channel count. With stride 2 its shortcut is pooled, and then projected."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.first = GhostModule(in_channels, hidden_channels, relu=True)
        self.attention = DfcAttention(in_channels, hidden_channels)
        self.down = (
            Conv(hidden_channels, hidden_channels, 3, 2, g=hidden_channels, act=False) if stride == 2 else nn.Identity()
        )
        self.second = GhostModule(hidden_channels, out_channels, relu=False)
        # Pooling, unlike GhostNet's depthwise convolution, lets the previous block's adapter be folded in.
        self.shortcut = Conv(in_channels, out_channels, 1, act=False) if stride == 2 else None

    def forward(self, features: Tensor) -> Tensor:
        residual = self.second(self.down(self.first(features) * self.attention(features)))
        return residual + (self.shortcut(_downsample_features(features)) if self.shortcut else features)


class GhostV2(Option):
    """In a stage, each bottleneck or attention block gets stride 1. A Conv that halves the resolution gets stride 2."""

    def fits(self, layer: Any) -> bool:
        if is_plain_conv(layer):
            conv = layer.conv
            return conv.stride == (2, 2) and conv.kernel_size[0] % 2 == 1 and conv.out_channels % 4 == 0
        widths = [_get_width(unit) for unit in find_units(layer, Bottleneck, ABlock).values()]
        return bool(widths) and all(width % 4 == 0 for width in widths)  # it halves its width twice

    def build(self, layer: Any) -> nn.Module:
        if isinstance(layer, Conv):
            return GhostBottleneckV2(layer.conv.in_channels, layer.conv.out_channels, stride=2)
        units = find_units(layer, Bottleneck, ABlock)
        return replace_submodules(layer, units, lambda unit: GhostBottleneckV2(_get_width(unit), _get_width(unit)))

    @torch.no_grad()
    def inherit(self, block: Any, layer: Any, outputs: Tensor) -> None:
        super().inherit(block, layer, outputs)
        for name in find_units(layer, Bottleneck, ABlock):  # each starts close to the identity
            for conv in block.get_submodule(name).second.children():
                conv.bn.weight.fill_(0.1)


def _downsample_features(features: Tensor) -> Tensor:
    return functional.avg_pool2d(features, 2, ceil_mode=True)


def _get_width(unit: nn.Module) -> int:
    return next(module for module in unit.modules() if isinstance(module, nn.Conv2d)).in_channels
