"""The `ghost` option: Conv becomes GhostConv, and a stage becomes C3Ghost. Both are stock ultralytics layers."""

from functools import reduce
from typing import Any

import scipy.linalg
import torch
from torch import Tensor, nn

from ghostgraft.search_spaces.options.base import STAGES, Option, is_plain_conv
from ghostgraft.search_spaces.ultralytics_imports import C3, C3Ghost, Conv, GhostConv


class Ghost(Option):
    def fits(self, layer: Any) -> bool:
        if type(layer) in STAGES:
            return _get_hidden_channels(layer) % 4 == 0  # a GhostBottleneck halves its width twice
        return is_plain_conv(layer)  # GhostConv takes neither a padding nor a dilation

    def build(self, layer: Any) -> nn.Module:
        block: nn.Module
        if isinstance(layer, Conv):
            conv = layer.conv
            activation = layer.act
            block = GhostConv(conv.in_channels, conv.out_channels, conv.kernel_size[0], conv.stride[0])
        else:
            activation = layer.cv1.act
            in_channels = layer.cv1.conv.in_channels
            block = C3Ghost(in_channels, _get_output_channels(layer), len(layer.m), e=_compute_expansion(layer))
        for module in block.modules():
            if isinstance(module, Conv) and not isinstance(module.act, nn.Identity):
                module.act = activation
        return block

    @torch.no_grad()
    def inherit(self, block: Any, layer: Any, outputs: Tensor) -> None:
        if isinstance(layer, Conv):
            _copy_channels(block.cv1, layer, _select_channels(outputs, block.cv1.conv.out_channels))
            return
        if isinstance(layer, C3):
            super().inherit(block, layer, outputs)
        else:
            _inherit_split_stage(block, layer)
        for bottleneck in block.m:  # each starts close to the identity
            for conv in bottleneck.conv[-1].children():
                conv.bn.weight.fill_(0.1)

    def get_stock_row(self, layer: Any, args: list[Any]) -> tuple[str, list[Any]]:
        if isinstance(layer, Conv):
            return "GhostConv", args[:3] + args[4:5] + args[6:]  # without padding and dilation
        if isinstance(layer, C3):
            return "C3Ghost", args
        return "C3Ghost", [args[0], True, 1, _compute_expansion(layer)]


def _get_output_channels(stage: Any) -> int:
    output_conv = stage.cv3 if isinstance(stage, C3) else stage.cv2
    return output_conv.conv.out_channels


def _get_hidden_channels(stage: Any) -> int:
    return getattr(stage, "c", stage.cv1.conv.out_channels)  # C2f's first convolution computes both of its branches


def _compute_expansion(stage: Any) -> float:
    """The ratio of hidden to output channels, with a margin because ultralytics rounds their product down."""
    return (_get_hidden_channels(stage) + 0.5) / _get_output_channels(stage)


def _inherit_split_stage(block: Any, stage: Any) -> None:
    """A C2f-like stage concatenates a bypass with every unit's output. C3Ghost's last unit substitutes for them all."""
    hidden_channels = _get_hidden_channels(stage)
    _copy_channels(block.cv2, stage.cv1, slice(hidden_channels))
    _copy_channels(block.cv1, stage.cv1, slice(-hidden_channels, None))
    bypass_weight, *unit_weights = stage.cv2.conv.weight.split(hidden_channels, dim=1)
    weight = torch.cat([reduce(torch.add, unit_weights), bypass_weight], dim=1)
    block.cv3.load_state_dict(stage.cv2.state_dict() | {"conv.weight": weight})
    block.cv3.bn.reset_running_stats()  # block fitting recalibrates them


def _copy_channels(target: Conv, source: Conv, channels: list[int] | slice) -> None:
    weights = source.state_dict()
    target.load_state_dict({name: weight[channels] if weight.ndim else weight for name, weight in weights.items()})


def _select_channels(outputs: Tensor, channel_count: int) -> list[int]:
    """The channels whose linear combinations best reconstruct the others: the pivots of a QR factorisation."""
    samples = outputs.movedim(1, -1).flatten(0, -2).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(samples.T @ samples)
    gram_root = eigenvectors * eigenvalues.clamp(min=0).sqrt()  # has the pivots of `samples`, and is far smaller
    _, pivots = scipy.linalg.qr(gram_root.T.cpu().numpy(), mode="r", pivoting=True)
    return sorted(pivots[:channel_count].tolist())
