"""The `dcn` option: the last 3x3 of each bottleneck becomes a modulated deformable convolution (DCNv2).

Exported models import `DeformableConv2d` from this module, so its path, name and attributes must not change.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from ghostgraft.search_spaces.options.base import Option, find_units, is_plain_conv, replace_submodules
from ghostgraft.search_spaces.ultralytics_imports import Bottleneck


class DeformableConv2d(nn.Conv2d):
    """A 3x3 convolution that predicts a sampling offset and a modulation mask for each of its nine taps.

    ultralytics fuses BatchNorm into it as into any other convolution.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)
        self.steer = nn.Conv2d(in_channels, 27, 3, padding=1)  # 18 offsets, then 9 masks
        for parameter in self.steer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor) -> Tensor:
        # torchvision has no bfloat16 kernel, and offsets need the precision of float32.
        dtype = torch.promote_types(features.dtype, torch.float32)
        offsets, masks = self.steer(features).to(dtype).split([18, 9], dim=1)
        weight = self.weight.to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        output = deform_conv2d(features.to(dtype), offsets, weight, bias, padding=(1, 1), mask=masks.sigmoid())
        return output.to(features.dtype)


class Dcn(Option):
    exact = True

    def fits(self, layer: Any) -> bool:
        return bool(_find_replaceable_convs(layer))

    def build(self, layer: Any) -> nn.Module:
        convs = _find_replaceable_convs(layer)
        return replace_submodules(layer, convs, lambda conv: DeformableConv2d(conv.in_channels, conv.out_channels))

    @torch.no_grad()
    def inherit(self, block: Any, layer: Any, outputs: Tensor) -> None:
        super().inherit(block, layer, outputs)
        for name in _find_replaceable_convs(layer):
            block.get_submodule(name).weight.mul_(2)  # every mask starts at sigmoid(0) = 0.5


def _find_replaceable_convs(layer: nn.Module) -> dict[str, nn.Conv2d]:
    return {
        f"{name}.cv2.conv": unit.cv2.conv
        for name, unit in find_units(layer, Bottleneck).items()
        if is_plain_conv(unit.cv2) and unit.cv2.conv.kernel_size == (3, 3)
    }
