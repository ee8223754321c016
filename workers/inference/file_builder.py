"""Building a deployable file from a model, in any format, precision, input shape and batch size."""

import tempfile
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import yaml

from ghostgraft.errors import InputError, SearchError
from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.model.graph import get_input_channels, get_max_stride
from ghostgraft.workers.inference.export import FP32_TOLERANCE, serialize_pt, verify_outputs
from ghostgraft.workers.inference.file_detector import FileDetector
from ghostgraft.workers.inference.frames import pad_pixels, split_into_batches
from ghostgraft.workers.inference.model_file import FileFormat, ModelFile
from ghostgraft.workers.inference.onnx_graph import build_onnx_graph, find_convolutions, find_decoding_nodes
from ghostgraft.workers.inference.quantization.onnx import convert_to_fp16, quantize_onnx
from ghostgraft.workers.inference.quantization.openvino import quantize_openvino
from ghostgraft.workers.inference.quantization.sensitivity import select_float_convolutions
from ghostgraft.workers.inference.runtimes.base import CpuRuntime
from ghostgraft.workers.inference.runtimes.openvino import import_openvino
from ghostgraft.workers.jobs import MAX_FLOAT_LEVEL, InputShape, Precision

CALIBRATION_IMAGE_COUNT = 48


@dataclass(frozen=True)
class FileSpec:
    """What to build.

    Attributes:
        format: A .pt file has no INT8, and runs at any batch size and input shape.
        precision: In OpenVINO, fp16 is that of the stored weights.
        input_shape: The height and width, in multiples of the model's stride.
        batch_size: The number of images in the input, or None for dynamic axes.
        float_level: As in `BuildFile`.
        for_gpu: Whether an INT8 ONNX file is quantized for TensorRT, and not for ONNX Runtime on a CPU.
        metadata: Stored in the file, beside the keys that ultralytics reads.
    """

    format: FileFormat
    precision: Precision
    input_shape: InputShape
    batch_size: int | None = 1
    float_level: int = 0
    for_gpu: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)


def build_file(
    model: DetectionModel, spec: FileSpec, calibration_pixels: np.ndarray | None = None, *, verify: bool = True
) -> ModelFile:
    """Export `model` as a file that stock `YOLO()` runs.

    Args:
        model: On any device. It is not modified.
        spec: What to build.
        calibration_pixels: For INT8: training images as uint8 in NHWC order, which fit in the input shape.
        verify: Whether to check that the conversion keeps the outputs of `model`, before any loss of precision, and
            that the file loads and has finite outputs. Its accuracy is for an evaluation to measure.

    Raises:
        InputError: If `spec` cannot be built.
        SearchError: If the verification fails.
    """
    _validate_spec(model, spec, calibration_pixels)
    model = deepcopy(model).cpu()
    if spec.format == "pt":
        # An fp16 file is rounded when it is loaded, and an evaluation measures what that costs.
        stored_precision: Precision | None = "fp32" if spec.precision == "fp32" else None
        content = serialize_pt(model, spec.input_shape, dict(spec.metadata), precision=stored_precision)
        return ModelFile("pt", spec.precision, spec.input_shape, {"model.pt": content}, None)

    graph = build_onnx_graph(model, spec.input_shape, spec.batch_size)
    if verify:
        fp32_file = _convert_graph(graph, model, replace(spec, precision="fp32"), None)
        verify_outputs(FileDetector(fp32_file).compute_outputs, model, spec.input_shape, FP32_TOLERANCE)
        if spec.precision == "fp32":
            return fp32_file
    file = _convert_graph(graph, model, spec, calibration_pixels)
    if verify:
        grey_pixels = np.full((1, *spec.input_shape, get_input_channels(model)), 128, np.uint8)
        if not FileDetector(file).compute_outputs(grey_pixels).isfinite().all():
            raise SearchError(f"The model's outputs are not finite in {spec.precision}. It was not written.")
    return file


def _validate_spec(model: DetectionModel, spec: FileSpec, calibration_pixels: np.ndarray | None) -> None:
    stride = get_max_stride(model)
    if any(side < stride or side % stride for side in spec.input_shape):
        raise InputError(f"The input shape {spec.input_shape} must be in multiples of the model's stride, {stride}.")
    if spec.batch_size is not None and spec.batch_size < 1:
        raise InputError(f"The batch size must be at least 1, and it is {spec.batch_size}.")
    if not 0 <= spec.float_level <= MAX_FLOAT_LEVEL:
        raise InputError(f"float_level must be from 0 to {MAX_FLOAT_LEVEL}, and it is {spec.float_level}.")
    if spec.precision == "int8" and spec.format == "pt":
        raise InputError("A .pt file has no int8 precision. Use the format onnx or openvino.")
    if spec.precision == "int8" and (calibration_pixels is None or not len(calibration_pixels)):
        raise InputError("The precision int8 needs training images to calibrate on.")


def _convert_graph(
    graph: onnx.ModelProto, model: DetectionModel, spec: FileSpec, calibration_pixels: np.ndarray | None
) -> ModelFile:
    batches: Iterator[np.ndarray] = iter(())
    float_nodes = []
    if spec.precision == "int8":
        assert calibration_pixels is not None
        pixels = pad_pixels(calibration_pixels, spec.input_shape)
        batches = (
            CpuRuntime().prepare_input(torch.from_numpy(batch)).numpy()
            for batch in split_into_batches(pixels, spec.batch_size or 1)
        )
        float_nodes = find_convolutions(graph, select_float_convolutions(model, pixels, spec.float_level))
    serialize = _serialize_onnx if spec.format == "onnx" else _serialize_openvino
    parts = serialize(graph, spec, _create_metadata(model, spec), batches, float_nodes)
    return ModelFile(spec.format, spec.precision, spec.input_shape, parts, spec.batch_size)


def _serialize_onnx(
    graph: onnx.ModelProto,
    spec: FileSpec,
    metadata: Mapping[str, Any],
    batches: Iterator[np.ndarray],
    float_nodes: list[str],
) -> dict[str, bytes]:
    if spec.precision == "int8":
        graph = quantize_onnx(graph, batches, float_nodes, for_gpu=spec.for_gpu)
    elif spec.precision == "fp16":
        graph = convert_to_fp16(graph)
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    return {"model.onnx": graph.SerializeToString()}


def _serialize_openvino(
    graph: onnx.ModelProto,
    spec: FileSpec,
    metadata: Mapping[str, Any],
    batches: Iterator[np.ndarray],
    float_nodes: list[str],
) -> dict[str, bytes]:
    openvino = import_openvino()
    model = openvino.Core().read_model(graph.SerializeToString())
    if spec.precision == "int8":
        model = quantize_openvino(model, batches, [*float_nodes, *find_decoding_nodes(graph)])
    with tempfile.TemporaryDirectory() as directory:
        openvino.save_model(model, Path(directory) / "model.xml", compress_to_fp16=spec.precision == "fp16")
        parts = {path.name: path.read_bytes() for path in Path(directory).iterdir()}
    return parts | {"metadata.yaml": yaml.safe_dump(dict(metadata), sort_keys=False).encode()}


def _create_metadata(model: DetectionModel, spec: FileSpec) -> dict[str, Any]:
    """Return the keys that stock `YOLO()` reads, and the spec's own."""
    batch_size = spec.batch_size or 1
    return {
        "task": "detect",
        "head": "Detect",
        "stride": get_max_stride(model),
        "batch": batch_size,
        "imgsz": list(spec.input_shape),
        "channels": get_input_channels(model),
        "names": dict(model.names),
        "end2end": False,
        "args": {"batch": batch_size, "dynamic": spec.batch_size is None, "nms": False},
        "precision": spec.precision,
        "license": "AGPL-3.0",
        "ghostgraft": version("ghostgraft"),
        **spec.metadata,
    }
