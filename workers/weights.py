"""Serialization of weights. They are sent and stored as safetensors, never as pickles."""

from collections.abc import Mapping

import safetensors.torch
from torch import Tensor

Weights = dict[str, Tensor]


def serialize_weights(weights: Mapping[str, Tensor]) -> bytes:
    """Return `weights`, which may be on any device, in the safetensors format."""
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()})


def deserialize_weights(*contents: bytes) -> Weights:
    """Merge the weights of safetensors `contents`. Later ones override earlier ones."""
    return {name: tensor for content in contents for name, tensor in safetensors.torch.load(content).items()}


def add_prefix(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    """Return `weights` with `prefix` prepended to each name. The tensors are not copied."""
    return {prefix + name: tensor for name, tensor in weights.items()}


def select_prefix(prefix: str, weights: Mapping[str, Tensor]) -> Weights:
    """Return the `weights` whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
