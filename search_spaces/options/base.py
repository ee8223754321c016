"""The interface of an option that replaces a layer, and helpers that the built-in options share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from ghostgraft.search_spaces.ultralytics_imports import C3, A2C2f, C2f, C3k2, Conv

STAGES = (C3, C2f, C3k2, A2C2f)  # each holds its repeated units in `m`, between 1x1 convolutions


class Option(ABC):
    """A way to replace a layer with a block that has the same input and output shapes."""

    exact = False  # whether `inherit` reproduces the layer's outputs exactly, so that the block needs no fitting

    @abstractmethod
    def fits(self, layer: Any) -> bool:
        """Whether this option can replace the layer."""

    @abstractmethod
    def build(self, layer: Any) -> nn.Module:
        """Build a new block to replace the layer."""

    def inherit(self, block: Any, layer: Any, outputs: Tensor) -> None:
        """Initialize a block from a trained layer. By default, copy each weight of the same name and shape.

        Args:
            block: The result of `build`.
            layer: The trained layer that it replaces.
            outputs: The layer's outputs for a batch of images.
        """
        shapes = {name: weight.shape for name, weight in block.state_dict().items()}
        shared = {name: weight for name, weight in layer.state_dict().items() if shapes.get(name) == weight.shape}
        block.load_state_dict(shared, strict=False)

    def get_stock_row(self, layer: Any, args: list[Any]) -> tuple[str, list[Any]] | None:
        """The module name and arguments from which stock ultralytics builds the block, or None if it cannot.

        Args:
            layer: The layer that the block replaces.
            args: That layer's arguments in the model YAML.
        """
        return None


def is_plain_conv(layer: Any) -> bool:
    """Whether the layer is a dense `Conv` with a square kernel, the default padding and no dilation."""
    if type(layer) is not Conv or type(layer.conv) is not nn.Conv2d:
        return False
    conv = layer.conv
    kernel_size = conv.kernel_size[0]
    return (
        conv.groups == 1
        and conv.dilation == (1, 1)
        and conv.kernel_size == (kernel_size, kernel_size)
        and conv.padding == (kernel_size // 2, kernel_size // 2)
    )


def find_units(layer: nn.Module, *unit_types: type) -> dict[str, Any]:
    """The submodules of a stage that have exactly one of `unit_types`, by name. Any other `layer` has none."""
    if type(layer) not in STAGES:
        return {}
    return {name: unit for name, unit in layer.named_modules() if type(unit) in unit_types}


def replace_submodules(
    layer: nn.Module, submodules: dict[str, Any], build_replacement: Callable[[Any], nn.Module]
) -> nn.Module:
    """Copy a layer, with some of its submodules replaced.

    Args:
        layer: The layer, which is not modified.
        submodules: The submodules to replace, by name.
        build_replacement: Called with each of them.
    """
    block = deepcopy(layer)
    for name, submodule in submodules.items():
        block.set_submodule(name, build_replacement(submodule))
    return block
