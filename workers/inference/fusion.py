"""Folding BatchNorm into convolutions, for inference."""

from copy import deepcopy

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.device import Device


def fuse_model(model: DetectionModel) -> DetectionModel:
    """Return a copy with BatchNorm folded in. Of YOLO26's two heads, it keeps the default of `YOLO.predict`."""
    return deepcopy(model).eval().fuse(verbose=False)


def prepare_for_inference(model: DetectionModel, device: Device) -> DetectionModel:
    """Return a fused and frozen copy of `model` on `device`."""
    fused_model = fuse_model(model).requires_grad_(False)
    device.move_module(fused_model)
    return fused_model
