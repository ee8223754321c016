"""The levels of a detection head and the widths of their branches, which ultralytics' YAML cannot express."""

from copy import copy
from typing import Any

from torch import Tensor, nn

from ghostgraft.search_spaces.ultralytics_imports import Conv, DWConv

BranchWidths = tuple[int, int]  # the hidden channels of a level's box branch, and of its class branch

# Each branch's index in `BranchWidths`. YOLO26 has a second, one-to-one head.
_WIDTH_INDICES = {"cv2": 0, "cv3": 1, "one2one_cv2": 0, "one2one_cv3": 1}


def get_branches(head: Any) -> dict[str, nn.ModuleList]:
    """The head's branches by name, each with one module per level. The anchor head has a single branch."""
    return {name: child for name, child in head.named_children() if isinstance(child, nn.ModuleList)}


def get_branch_widths(head: Any) -> list[BranchWidths]:
    """The branch widths of each level of an anchor-free head."""
    return [(box[-1].in_channels, classes[-1].in_channels) for box, classes in zip(head.cv2, head.cv3, strict=True)]


def get_level_indices(head: Any, strides: Tensor) -> list[int]:
    """The indices of the levels of `head` that have these `strides`."""
    return [head.stride.tolist().index(stride) for stride in strides.tolist()]


def select_levels(head: Any, levels: list[int]) -> Any:
    """A shallow copy of `head` with only the `levels` of these indices. It can compute raw outputs, but not decode."""
    head_copy = copy(head)
    branches = {name: nn.ModuleList(branch[level] for level in levels) for name, branch in get_branches(head).items()}
    head_copy._modules = head._modules | branches
    head_copy.nl = len(levels)
    head_copy.f = [head.f[level] for level in levels]
    return head_copy


def rebuild_class_branches(head: Any, input_channels: list[int], *, depthwise: bool) -> None:
    """Replace the class branches of a stock head with new ones of the same width and random weights.

    Args:
        head: The head, which is modified in place.
        input_channels: The input channel count of each level.
        depthwise: Build depthwise separable branches, as in YOLO11, and not dense ones.
    """
    width = head.cv3[0][-1].in_channels
    activation = head.cv2[0][0].act

    def build_block(channels: int) -> nn.Module:
        if depthwise:
            return nn.Sequential(
                DWConv(channels, channels, 3, act=activation), Conv(channels, width, 1, act=activation)
            )
        return Conv(channels, width, 3, act=activation)

    for name, branch in get_branches(head).items():
        if name.endswith("cv3"):
            for level, channels in enumerate(input_channels):
                branch[level] = nn.Sequential(build_block(channels), build_block(width), nn.Conv2d(width, head.nc, 1))


def build_resized_level(head: Any, level: int, input_channels: int, widths: BranchWidths) -> dict[str, nn.Module]:
    """Build new modules with random weights for one level of a head, by branch name.

    Args:
        head: The head whose structure is copied.
        level: The level's index.
        input_channels: The new modules' input channel count.
        widths: Their hidden channel counts.
    """
    return {
        name: _build_resized_module(branch[level], input_channels, widths[_WIDTH_INDICES.get(name, 0)])[0]
        for name, branch in get_branches(head).items()
    }


def _build_resized_module(module: Any, channels: int, width: int) -> tuple[nn.Module, int]:
    """A module of the same structure for an input of `channels`, and its output channel count."""
    if isinstance(module, DWConv):
        return DWConv(channels, channels, module.conv.kernel_size[0], act=module.act), channels
    if isinstance(module, Conv):
        return Conv(channels, width, module.conv.kernel_size[0], act=module.act), width
    if isinstance(module, nn.Conv2d):
        return nn.Conv2d(channels, module.out_channels, 1), module.out_channels
    sequence = nn.Sequential()
    for child in module:
        resized_child, channels = _build_resized_module(child, channels, width)
        sequence.append(resized_child)
    return sequence, channels
