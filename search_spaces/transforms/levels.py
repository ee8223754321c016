"""Pruning detection levels, together with every layer that only they need."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

from ghostgraft.search_spaces.plan import Site

_STOCK_PADDING = 32  # ultralytics pads images to a multiple of this, or of the head's largest stride if that is more


def get_level_name(stride: int) -> str:
    """The name of the pyramid level with this stride: `p3` for 8."""
    return f"p{stride.bit_length() - 1}"


def find_level_options(
    sources: Sequence[Sequence[int]], strides: Sequence[int], concats: Sequence[int], neck_start: int
) -> dict[str, list[Site]]:
    """For each option of the site `levels`, the layers and levels that it removes.

    `p3_p4` detects at those two levels, and has no layer that is coarser, nor any in the neck that is finer.
    `p3_via_p5` detects at P3 alone, but its features still pass through P5.

    Args:
        sources: The indices of each layer's inputs, with the head last.
        strides: The stride of each layer's output.
        concats: The indices of the layers that still work with only some of their inputs.
        neck_start: The index of the first layer after the backbone.
    """
    *layer_sources, head_sources = sources
    level_strides = [strides[index] for index in head_sources]
    if level_strides != sorted(set(level_strides)):
        return {}
    options: dict[str, list[Site]] = {}
    for first, last, deepest in combinations_with_replacement(range(len(level_strides)), 3):
        if level_strides[deepest] > max(level_strides[last], _STOCK_PADDING):
            continue
        allowed = [
            stride <= level_strides[deepest] and (index < neck_start or stride >= level_strides[first])
            for index, stride in enumerate(strides)
        ]
        computable = _find_computable_layers(layer_sources, allowed, concats)
        kept_sources = head_sources[first : last + 1]
        if len(kept_sources) == len(head_sources) or not computable.issuperset(kept_sources):
            continue
        required = _find_required_layers(layer_sources, kept_sources, computable)
        removed: list[Site] = [index for index in range(len(layer_sources)) if index not in required]
        removed += [get_level_name(strides[index]) for index in head_sources if index not in kept_sources]
        name_parts = [get_level_name(stride) for stride in level_strides[first : last + 1]]
        if deepest > last:
            name_parts += ["via", get_level_name(level_strides[deepest])]
        if removed not in options.values():
            options["_".join(name_parts)] = removed
    return options


def _find_computable_layers(
    layer_sources: Sequence[Sequence[int]], allowed: Sequence[bool], concats: Sequence[int]
) -> set[int]:
    """The allowed layers that have a path from the image (-1) through allowed layers, for each input that they need."""
    computable = {-1}
    for index, sources in enumerate(layer_sources):
        has_inputs = not computable.isdisjoint(sources) if index in concats else computable.issuperset(sources)
        if allowed[index] and has_inputs:
            computable.add(index)
    return computable


def _find_required_layers(
    layer_sources: Sequence[Sequence[int]], outputs: Sequence[int], computable: set[int]
) -> set[int]:
    """The layers `outputs`, and their computable ancestors."""
    required = set(outputs)
    for index in reversed(range(len(layer_sources))):
        if index in required:
            required |= computable.intersection(layer_sources[index])
    return required
