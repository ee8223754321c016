"""The forward pass of training, which returns a head's outputs before they are decoded."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import trace_layers

# `boxes` and `scores` in fp32, and the input feature maps as `feats`. The anchor head adds `objects`.
HeadOutputs = dict[str, Any]

DUAL_HEAD_NAMES = ("one2many", "one2one")  # YOLO26 has both


def compute_head_outputs(
    model: DetectionModel, images: Tensor, cached_outputs: Sequence[Tensor] = ()
) -> list[HeadOutputs]:
    """Return the raw outputs of each head of a model. The first is the head that inference uses.

    Args:
        model: The model, in training or evaluation mode.
        images: A batch of inputs.
        cached_outputs: The outputs of the model's first layers for `images`. Those layers are not run.
    """
    head = model.model[-1]
    was_training = head.training
    head.training = True  # skips decoding; unlike `train()`, it leaves the mode of BatchNorm unchanged
    [(_, outputs)] = deque(trace_layers(model, images, cached_outputs), maxlen=1)
    head.training = was_training
    heads = [outputs[name] for name in DUAL_HEAD_NAMES] if "one2one" in outputs else [outputs]
    # Fusing a model removes one of its two heads, whose outputs are then empty.
    return [_convert_to_float(head_outputs) for head_outputs in heads if head_outputs]


def gather_predictions(values: Tensor, image_indices: Tensor, prediction_indices: Tensor) -> Tensor:
    """Return `values[image_indices, :, prediction_indices]`, with the channels as the first dimension.

    The gradient of advanced indexing sorts its indices on a GPU, and that of `gather` does not.
    """
    _, channel_count, prediction_count = values.shape
    starts = image_indices * (channel_count * prediction_count) + prediction_indices
    offsets = torch.arange(0, channel_count * prediction_count, prediction_count, device=values.device)
    return values.flatten().gather(0, (offsets[:, None] + starts.flatten()).flatten()).view(-1, *starts.shape)


def _convert_to_float(outputs: HeadOutputs) -> HeadOutputs:
    return {name: value if name == "feats" else value.float() for name, value in outputs.items()}
