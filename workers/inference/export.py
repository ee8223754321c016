"""Serializing a model as a checkpoint of ultralytics, and verifying an exported file against its model.

A .pt file with only stock layers does not need ghostgraft, and ultralytics can also train it further.
"""

import io
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ghostgraft.errors import SearchError
from ghostgraft.search_spaces.model.builder import DetectionModel, ModelSpec, guard_against_stock_training
from ghostgraft.search_spaces.model.graph import get_input_channels
from ghostgraft.workers.jobs import InputShape, Precision


class Tolerance(NamedTuple):
    """The maximum difference between a file's outputs and the model's."""

    pixels: float
    confidence: float


FP32_TOLERANCE = Tolerance(pixels=0.05, confidence=1e-3)
_FP16_TOLERANCE = Tolerance(pixels=0.5, confidence=1e-2)


def serialize_pt(
    model: DetectionModel,
    imgsz: int | InputShape,
    metadata: dict[str, str],
    train_args: Mapping[str, Any] = {},
    precision: Precision | None = None,
) -> bytes:
    """Return a checkpoint in fp16, like those of ultralytics, or in fp32 if fp16 would change the outputs.

    Args:
        model: The model to export, on the CPU.
        imgsz: The side of its input, or its height and width.
        metadata: Stored under the checkpoint's key "ghostgraft".
        train_args: Merged into the checkpoint's training arguments.
        precision: If set, the weights are stored in it: fp32 or fp16.

    Raises:
        SearchError: If the file's outputs differ from those of `model`.
    """
    fields = {
        "epoch": -1,
        "train_args": {**train_args, "task": "detect", "imgsz": imgsz if isinstance(imgsz, int) else list(imgsz)},
        "license": "AGPL-3.0",
        "ghostgraft": metadata | {"version": version("ghostgraft")},
    }
    input_shape = (imgsz, imgsz) if isinstance(imgsz, int) else imgsz
    if precision:
        return _serialize_checkpoint(model, input_shape, fields, use_fp16=precision == "fp16")
    try:
        return _serialize_checkpoint(model, input_shape, fields, use_fp16=True)
    except SearchError:
        return _serialize_checkpoint(model, input_shape, fields, use_fp16=False)


def _serialize_checkpoint(
    model: DetectionModel, input_shape: InputShape, fields: dict[str, Any], *, use_fp16: bool
) -> bytes:
    # ultralytics trains the model that a checkpoint's YAML builds. So that model is saved, and the weights must fit it.
    rebuilt = ModelSpec.from_model(model, tuple(model.names.values())).build_model().eval().requires_grad_(False)
    rebuilt.load_state_dict(model.state_dict())
    del rebuilt.own_block  # a custom block that is in use pickles its own source code
    guard_against_stock_training(rebuilt)  # converts it to fp32 in place, so it comes first
    if use_fp16:
        for tensor in rebuilt.state_dict(keep_vars=True).values():
            if tensor.is_floating_point() and tensor.half().isfinite().all():
                tensor.data = tensor.half()
    buffer = io.BytesIO()
    torch.save({"model": rebuilt, **fields}, buffer)
    content = buffer.getvalue()
    loaded = torch.load(io.BytesIO(content), weights_only=False)["model"].float()  # trusted: it was just written
    tolerance = _FP16_TOLERANCE if use_fp16 else FP32_TOLERANCE
    verify_outputs(partial(_run_model, loaded), model, input_shape, tolerance)
    return content


@torch.no_grad()
def _run_model(model: DetectionModel, pixels: np.ndarray) -> Tensor:
    return model.eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)[0]


def verify_outputs(
    run_file: Callable[[np.ndarray], Tensor], model: DetectionModel, input_shape: InputShape, tolerance: Tolerance
) -> None:
    """Raise SearchError unless a file and its model have the same outputs for a random image.

    Args:
        run_file: Maps uint8 NHWC pixels to the file's outputs.
        model: On the CPU.
        input_shape: The height and width of the image.
        tolerance: The largest differences that pass.
    """
    pixels = np.random.default_rng(0).integers(256, size=(1, *input_shape, get_input_channels(model)), dtype=np.uint8)
    errors = abs(run_file(pixels) - _run_model(model, pixels))
    box_error = float(errors[:, :4].max())
    score_error = float(errors[:, 4:].max())
    if not (box_error <= tolerance.pixels and score_error <= tolerance.confidence):  # also true for NaN
        raise SearchError(
            f"The exported model differs from the searched one by {box_error:.2g} pixels and {score_error:.2g} in "
            f"confidence, where the limits are {tolerance.pixels} and {tolerance.confidence}. It was not written."
        )
