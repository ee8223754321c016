"""The contract of `Runtime`. To test a new runtime, add its name to `RUNTIME_PRECISIONS`."""

import subprocess
import sys

import pytest
import torch
from helpers import IMGSZ, create_guarded_environment

from ghostgraft import InputError, SearchError, extras
from ghostgraft.workers.device import detect_device
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.inference.runtimes.cuda import CudaRuntime
from ghostgraft.workers.inference.runtimes.openvino import import_openvino
from ghostgraft.workers.inference.runtimes.registry import create_runtime
from ghostgraft.workers.inference.workload import FRAME_COUNT, Workload
from ghostgraft.workers.jobs import RUNTIME_PRECISIONS, DeploymentSettings

INPUT_SHAPE = (IMGSZ, IMGSZ)
# The mean error of the confident predictions, in pixels and in confidence. A GPU computes fp32 convolutions in TF32.
TOLERANCES = {"fp32": (0.02, 1e-3), "fp16": (0.1, 5e-3), "int8": (0.5, 0.05)}
TELEMETRY_SCRIPT = """
import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ghostgraft.workers.inference.quantization.onnx import quantize_onnx
from ghostgraft.workers.inference.quantization.openvino import quantize_openvino
from ghostgraft.workers.inference.runtimes.openvino import import_openvino

ones = np.ones((1, 1, 1, 1), np.float32)
tensors = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ones.shape)] for name in ("images", "output0")]
convolution = helper.make_node("Conv", ["images", "weight"], ["output0"], "convolution")
graph = helper.make_graph([convolution], "", *tensors, [numpy_helper.from_array(ones, "weight")])
model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 19)])
quantize_openvino(import_openvino().Core().read_model(model.SerializeToString()), [ones], [])
assert sys.modules["openvino_telemetry"].Telemetry().consent is False
quantize_onnx(model, [ones], [], for_gpu=True)
"""


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, precision) for name, precisions in RUNTIME_PRECISIONS.items() for precision in precisions],
)
def test_network_gives_the_models_outputs_and_its_workload_detects_objects(name, precision, teacher, splits):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    runtime = create_runtime(DeploymentSettings(name, benchmark_command="echo 1 {model}"), thread_count=1)
    spec = FileSpec(runtime.file_format, precision, INPUT_SHAPE, for_gpu=runtime.for_gpu)
    network = runtime.load_file(build_file(teacher, spec, splits.train.pixels[:16]))
    pixels = torch.from_numpy(splits.val.pixels[:FRAME_COUNT])
    inputs = runtime.prepare_input(pixels)
    actual = torch.cat([network(image) for image in inputs.split(1)]).cpu()  # no call overwrites an earlier result
    with torch.no_grad():
        expected = teacher(pixels.permute(0, 3, 1, 2) / 255)[0]
    assert (actual.dtype, actual.shape, actual.requires_grad) == (torch.float32, expected.shape, False)
    errors = (actual - expected).abs().mT[expected[:, 4:].amax(dim=1) > 0.25]
    box_tolerance, score_tolerance = TOLERANCES[precision]
    assert errors[:, :4].mean() < box_tolerance
    assert errors[:, 4:].amax(dim=1).mean() < score_tolerance

    workload = Workload(network, inputs, confidence=0.25)
    assert any(len(workload(frame_index)) for frame_index in range(FRAME_COUNT))
    assert runtime.describe_host()


def test_cuda_runtimes_file_also_runs_on_a_cpu(teacher, splits):
    runtime = CudaRuntime(detect_device(use_gpu=False))
    network = runtime.load_file(build_file(teacher, FileSpec("pt", "fp16", INPUT_SHAPE)))
    for pixels in (splits.val.pixels[:2], splits.val.pixels[:1][:, :32]):
        inputs = runtime.prepare_input(torch.from_numpy(pixels))
        torch.testing.assert_close(network(inputs), teacher(inputs)[0], rtol=0.01, atol=0.1)


def test_cuda_runtime_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SearchError, match="runtime=cuda needs a GPU"):
        create_runtime(DeploymentSettings("cuda"), thread_count=1)


def test_missing_openvino_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"openvino is not installed.*\[search,openvino\]"):
        import_openvino()


def test_runtimes_and_quantizers_send_no_telemetry_and_write_nothing_to_the_home_directory(tmp_path):
    home = tmp_path / "home"
    home.mkdir()
    log_path = tmp_path / "connections.log"
    opt_outs = ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI", "NNCF_DEV", "CI", "XDG_CACHE_HOME")
    environment = {name: value for name, value in create_guarded_environment(log_path).items() if name not in opt_outs}
    environment |= {"HOME": str(home), "YOLO_CONFIG_DIR": str(tmp_path)}  # ultralytics' own settings file
    subprocess.run([sys.executable, "-c", TELEMETRY_SCRIPT], env=environment, check=True)
    assert log_path.read_text() == ""
    assert not list(home.iterdir())  # each library stores its telemetry's client ID there
