"""Files in each format, precision and batch size, run by stock ultralytics."""

from collections import Counter
from copy import deepcopy

import numpy as np
import onnx
import pytest
import torch
from helpers import IMGSZ, TINY_YAML, calibrate_batch_norm
from ultralytics import YOLO

from ghostgraft import InputError, SearchError
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import ModelEditor
from ghostgraft.workers.inference import onnx_graph
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.inference.file_detector import FileDetector
from ghostgraft.workers.inference.frames import pad_pixels
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.inference.quantization.sensitivity import select_float_convolutions
from ghostgraft.workers.inference.runtimes.onnx import import_onnxruntime
from ghostgraft.workers.inference.runtimes.openvino import import_openvino

SQUARE = (IMGSZ, IMGSZ)


def assert_stock_detections_match(file, pixels, directory, confidence):
    """Return the detections of stock `YOLO()`, after comparing their confidences and boxes with ours."""
    path = directory / f"model{file.suffix}"
    ModelFile.from_bytes(file.to_bytes()).write_to(path)
    stock_model = YOLO(path)
    results = stock_model([image[..., ::-1].copy() for image in pixels], conf=confidence, verbose=False, device="cpu")
    for result, expected in zip(results, FileDetector(file).detect_objects(pixels, confidence), strict=True):
        actual = result.boxes.data.numpy()
        assert (len(actual) > 0) == (len(expected) > 0)
        np.testing.assert_allclose(actual[:1, 4], expected[:1, 4], rtol=0.02)
        if confidence > 0.1:  # a random model's confidences tie
            np.testing.assert_allclose(actual[:1], expected[:1], atol=0.5)
    assert any(len(result) for result in results)
    return results


def parse_graph(file):
    return onnx.load_from_string(file.parts["model.onnx"])


@pytest.mark.parametrize(
    ("file_format", "precision", "batch_size"),
    [
        ("onnx", "fp32", None),
        ("onnx", "fp16", 2),
        ("onnx", "int8", 2),
        ("onnx", "int8", None),
        ("openvino", "fp16", 2),
        ("openvino", "int8", None),
        ("pt", "fp16", 1),
    ],
)
def test_stock_ultralytics_runs_each_file(teacher, splits, tmp_path, file_format, precision, batch_size):
    spec = FileSpec(file_format, precision, (IMGSZ + 32, IMGSZ), batch_size, metadata={"preprocess": "none"})
    file = build_file(teacher, spec, splits.train.pixels[:5])
    results = assert_stock_detections_match(file, pad_pixels(splits.val.pixels[:5], spec.input_shape), tmp_path, 0.25)
    assert results[0].names == teacher.names


@pytest.mark.parametrize(
    ("name", "plan", "file_format", "precision", "batch_size"),
    [
        ("yolov5n-classic", "2=ghostv2,3=w50,7=ghost,13=dcn,levels=p3_p4_via_p5", "onnx", "int8", 1),
        ("yolov5n-classic", "levels=p3_via_p4", "openvino", "fp32", None),
        ("yolo26n", "6=ghost,levels=p3_via_p4", "onnx", "fp16", 1),
    ],
)
def test_each_head_and_option_runs_in_stock_ultralytics(tmp_path, name, plan, file_format, precision, batch_size):
    model = ModelEditor(load_model(name).with_classes(("a", "b")).model).apply_plan(Plan.parse(plan))
    for module in model.modules():
        if hasattr(module, "steer"):
            module.steer.weight.data.normal_(std=0.02)
    pixels = np.random.default_rng(0).integers(256, size=(2, 64, 96, 3), dtype=np.uint8)
    file = build_file(calibrate_batch_norm(model, 96), FileSpec(file_format, precision, (64, 96), batch_size), pixels)
    assert_stock_detections_match(file, pixels, tmp_path, 1e-6)
    if "dcn" in plan:
        assert b"DeformConv" in file.parts["model.onnx"]
        assert b".py" not in file.parts["model.onnx"][:20_000]


def test_untrained_relu_model_runs_as_integer_kernels_from_its_stem_to_its_head(splits, tmp_path):
    model = ModelEditor(load_model(str(TINY_YAML)).model).apply_plan(Plan.parse("activation=relu"))
    file = build_file(model, FileSpec("onnx", "int8", SQUARE), splits.train.pixels[:1], verify=False)
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(file.parts["model.onnx"], options, providers=["CPUExecutionProvider"])
    counts = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
    convolution_count = sum(node.op_type == "Conv" for node in parse_graph(file).graph.node)
    assert counts["QLinearConv"] == convolution_count - 3  # the stem, and the last of the box and class branches
    assert (counts["Relu"], counts["QuantizeLinear"], counts["DequantizeLinear"]) == (0, 1, 2)


@pytest.mark.parametrize("for_gpu", [False, True])
def test_int8_weights_and_activations_suit_their_hardware(teacher, splits, for_gpu):
    graph = parse_graph(build_file(teacher, FileSpec("onnx", "int8", SQUARE, for_gpu=for_gpu), splits.train.pixels[:2]))
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""}
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.graph.initializer}
    nodes = [node for node in graph.graph.node if node.op_type == "DequantizeLinear"]
    assert nodes
    if for_gpu:  # TensorRT takes only symmetric INT8, and so no INT32 bias
        assert all(tensors[node.input[2]].dtype == np.int8 and not tensors[node.input[2]].any() for node in nodes)
    else:  # two products of a weight and a uint8 activation must fit in 16 bits
        assert max(int(abs(tensor).max()) for tensor in tensors.values() if tensor.dtype == np.int8) * 255 * 2 < 2**15


@pytest.mark.parametrize("file_format", ["onnx", "openvino"])
def test_float_level_keeps_a_sensitive_convolution_in_float(teacher, splits, file_format):
    # One channel's scale is moved from a layer into the next. The outputs stay, but the other channels lose their bits.
    model = deepcopy(teacher)
    model.model[0].act = torch.nn.ReLU()
    pixels = splits.train.pixels[:4]
    with torch.no_grad():
        channel = model.model[0](torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).amax(dim=(0, 2, 3)).argmax()
        model.model[0].bn.weight[channel] *= 200
        model.model[0].bn.bias[channel] *= 200
        model.model[1].conv.weight[:, channel] /= 200
    assert select_float_convolutions(model, pixels, 1)[0] == "model.1.conv"

    def compute_scores(precision, float_level=0):
        file = build_file(
            model, FileSpec(file_format, precision, SQUARE, float_level=float_level), pixels, verify=False
        )
        return FileDetector(file).compute_outputs(pixels)[:, 4:].logit(1e-9)

    expected = compute_scores("fp32")
    errors = [(compute_scores("int8", float_level) - expected).abs().mean() for float_level in (0, 1)]
    assert errors[1] < errors[0] / 2


def test_openvino_file_has_no_quantizer_after_the_heads_convolutions(teacher, splits):
    file = build_file(teacher, FileSpec("openvino", "int8", SQUARE), splits.train.pixels[:1], verify=False)
    model = import_openvino().Core().read_model(file.parts["model.xml"], file.parts["model.bin"])
    operations = [model.output().get_node()]
    while operations:
        operation = operations.pop()
        assert operation.get_type_name() != "FakeQuantize"
        if operation.get_type_name() != "Convolution":
            operations += [value.get_node() for value in operation.input_values()]


def test_file_that_differs_from_the_model_is_rejected(teacher, monkeypatch):
    changed = deepcopy(teacher)
    changed.model[3].conv.weight.data.mul_(1.05)
    monkeypatch.setattr(onnx_graph, "fuse_model", lambda model: changed)
    with pytest.raises(SearchError, match="differs from the searched one"):
        build_file(teacher, FileSpec("onnx", "fp32", SQUARE))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (FileSpec("onnx", "fp32", (64, 60)), "multiples of the model's stride"),
        (FileSpec("onnx", "fp32", SQUARE, batch_size=0), "at least 1"),
        (FileSpec("onnx", "int8", SQUARE, float_level=9), "float_level"),
        (FileSpec("onnx", "int8", SQUARE), "needs training images"),
        (FileSpec("pt", "int8", SQUARE), "no int8"),
    ],
)
def test_invalid_spec_is_rejected(tiny, spec, message):
    with pytest.raises(InputError, match=message):
        build_file(tiny.model, spec)
