"""Searches on wide images in each CPU runtime, and the exports of and predictions with their verified files."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import onnx
import pytest
from helpers import TINY_YAML
from in_process import invoke_cli, replace_ray
from PIL import Image
from ultralytics import YOLO

from ghostgraft import InputError, Watcher, export, inspect, predict, resume, search, trust
from ghostgraft.workers.data import read_dataset

INPUT_SHAPE = (64, 128)
CONFIDENCE = 0.3
BENCHMARK_SCRIPT = "import os, sys; print(os.path.getsize(sys.argv[1]) / 1e5)"  # a smaller file is faster
STORED_RUN = Path(__file__).parents[1] / "stored" / "format-2" / "run"


@pytest.fixture(scope="module")
def wide_data(rings, tmp_path_factory):
    """A data set whose images each hold two of `rings` side by side."""
    directory = tmp_path_factory.mktemp("wide_data")
    for split, samples in read_dataset(rings).splits.items():
        for kind in ("images", "labels"):
            (directory / kind / split).mkdir(parents=True)
        for index, pair in enumerate(zip(samples[:40:2], samples[1:40:2], strict=True)):
            pixels = np.hstack([Image.open(sample.path) for sample in pair])
            Image.fromarray(pixels).save(directory / "images" / split / f"{index:02}.png")
            rows = [
                f"{class_id} {(column + (x1 + x2) / 2) / 2} {(y1 + y2) / 2} {(x2 - x1) / 2} {y2 - y1}\n"
                for column, sample in enumerate(pair)
                for class_id, (x1, y1, x2, y2) in zip(sample.classes, sample.boxes, strict=True)
            ]
            (directory / "labels" / split / f"{index:02}.txt").write_text("".join(rows))
    shutil.copy(rings, directory)
    (directory / "space.yml").write_text("sites: [3]")
    return directory


def run_search(data, model, run, *flags):
    """Run a search of one plan through the command line, and return its summary."""
    budget_flags = ["--space", data / "space.yml", "--trials", 1, "--effort", 0.05, "--max-drop", 15]
    input_flags = ["--data", data, "--model", model, "--confidence", CONFIDENCE, "--gpus-per-trial", 0]
    with replace_ray():
        return json.loads(invoke_cli("search", *input_flags, *budget_flags, *flags, "--out", run, "--json").stdout)


def predict_with_ultralytics(path, images, **options):
    """Return the rows of xyxy, confidence and class for each of `images`."""
    results = YOLO(path).predict(images, conf=CONFIDENCE, device="cpu", verbose=False, **options)
    return [result.boxes.data.numpy() for result in results]


def assert_matches_predict(run, path, image, output_directory, tolerance=1e-3):
    """Assert that stock ultralytics with the file `path` finds the same top box in `image` as `predict` on `run`."""
    predictions = predict(run, image, output_directory, watcher=Watcher())
    expected = predictions.images[0].boxes[0]
    [rows] = predict_with_ultralytics(path, image)
    assert rows[0, 4] == pytest.approx(expected.confidence, abs=tolerance)
    assert pytest.approx([*expected.xyxy, expected.class_id], abs=1) in rows[:, [0, 1, 2, 3, 5]].tolist()
    return predictions


def read_input_dimensions(path):
    return [axis.dim_value or None for axis in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]


@pytest.fixture(scope="module")
def int8_search(wide_data, teacher_pt, tmp_path_factory):
    """A finished search in ONNX Runtime INT8, whose data set has been removed."""
    directory = tmp_path_factory.mktemp("int8_search")
    data = shutil.copytree(wide_data, directory / "data")
    # Under this objective, the plan is delivered whatever the timings.
    summary = run_search(
        data, teacher_pt, directory / "run", "--imgsz", 128, "--precision", "int8", "--objective", "params"
    )
    shutil.rmtree(data)
    return SimpleNamespace(run=directory / "run", summary=summary, file=Path(summary["deployment"]["path"]))


@pytest.fixture
def image(wide_data):
    return max((wide_data / "images" / "test").iterdir(), key=lambda path: path.stat().st_size)


def test_the_verified_file_has_the_datas_shape_and_runs_in_stock_ultralytics(int8_search, image, tmp_path):
    deployment = int8_search.summary["deployment"]
    assert (deployment["precision"], tuple(deployment["input_shape"])) == ("int8", INPUT_SHAPE)
    assert read_input_dimensions(int8_search.file) == [1, 3, *INPUT_SHAPE]
    assert int8_search.summary["baseline"]["gflops"] == inspect(TINY_YAML, classes=4, imgsz=INPUT_SHAPE).gflops
    predictions = assert_matches_predict(int8_search.run, int8_search.file, image, tmp_path / "int8")
    assert (predictions.runtime, predictions.precision, predictions.confidence) == ("onnx", "int8", CONFIDENCE)
    assert_matches_predict(int8_search.run, int8_search.run / "best.pt", image, tmp_path / "pt", tolerance=0.1)


def test_export_copies_the_verified_file_only_on_request(int8_search, tmp_path):
    [point] = [point for point in int8_search.summary["front"] if point["plan"] == int8_search.summary["best"]["plan"]]
    flags = ["export", int8_search.run, "--format", "onnx", "--out"]
    invoke_cli(*flags, tmp_path / "auto.onnx", "--precision", "auto")
    invoke_cli(*flags, tmp_path / "point.onnx", "--precision", "int8", "--point", point["number"])
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {int8_search.file.read_bytes()}
    assert "--precision int8" in invoke_cli(*flags, tmp_path / "default.onnx").stderr
    assert "QuantizeLinear" not in {node.op_type for node in onnx.load(tmp_path / "default.onnx").graph.node}


@pytest.mark.parametrize(
    ("options", "expected_batch_size"), [({"batch": 2, "precision": "int8"}, 2), ({"dynamic": True}, None)]
)
def test_an_export_takes_a_batch_without_the_data_set(int8_search, image, tmp_path, options, expected_batch_size):
    path = export(int8_search.run, tmp_path / "model.onnx", format="onnx", watcher=Watcher(), **options)
    assert read_input_dimensions(path)[0] == expected_batch_size
    [expected] = predict_with_ultralytics(int8_search.file, image)
    for rows in predict_with_ultralytics(path, [cv2.imread(image)] * 2):
        assert rows[0, 4] == pytest.approx(expected[0, 4], abs=0.1)


def test_an_older_run_exports_a_square_and_calibrates_on_the_given_data(tmp_path):
    options = {"format": "onnx", "precision": "int8", "watcher": Watcher()}
    with pytest.raises(InputError, match="Give the data set as --data"):
        export(STORED_RUN, tmp_path / "model.onnx", **options)
    path = export(STORED_RUN, tmp_path / "model.onnx", data=STORED_RUN.parent / "data", **options)
    _, _, height, width = read_input_dimensions(path)
    assert height == width


def write_video(path, image_paths):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), 12, INPUT_SHAPE[::-1])  # a lossless codec
    for image_path in image_paths:
        writer.write(cv2.imread(image_path))
    writer.release()


def test_predict_finds_the_same_boxes_in_a_video_as_in_its_frames(int8_search, wide_data, tmp_path):
    inputs = shutil.copytree(wide_data / "images" / "test", tmp_path / "inputs")
    image_paths = sorted(inputs.iterdir())
    write_video(inputs / "line 100%d.AVI", image_paths)
    (inputs / "broken.mp4").write_bytes(b"not a video")

    stdout = invoke_cli("predict", int8_search.run, inputs, "--out", tmp_path / "out").stdout

    assert "broken.mp4: not a readable video" in stdout
    entries = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    stills, frames = entries[: len(image_paths)], entries[len(image_paths) :]
    assert [frame["frame"] for frame in frames] == list(range(len(image_paths)))
    assert [frame["boxes"] for frame in frames] == [still["boxes"] for still in stills]
    assert any(frame["boxes"] for frame in frames)
    annotated = cv2.VideoCapture(str(tmp_path / "out" / frames[0]["picture"]))
    assert (annotated.get(cv2.CAP_PROP_FRAME_COUNT), annotated.get(cv2.CAP_PROP_FPS)) == (len(frames), 12)


def test_predict_reports_a_truncated_video(int8_search, wide_data, tmp_path):
    path = tmp_path / "line.avi"
    write_video(path, sorted((wide_data / "images" / "test").iterdir()))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    [note] = predict(int8_search.run, path, tmp_path / "out", watcher=Watcher()).notes
    assert "of 20 frames are readable" in note


def test_an_openvino_search_delivers_a_directory_in_the_given_shape(wide_data, teacher_pt, image, tmp_path):
    run = tmp_path / "run"
    flags = ["--runtime", "openvino", "--precision", "fp32", "--imgsz", "64,160", "--objective", "flops"]
    deployment = run_search(wide_data, teacher_pt, run, *flags)["deployment"]
    assert (deployment["runtime"], deployment["input_shape"]) == ("openvino", [64, 160])
    assert assert_matches_predict(run, deployment["path"], image, tmp_path / "openvino").runtime == "openvino"
    assert_matches_predict(run, run / "best.pt", image, tmp_path / "pt", tolerance=0.05)
    copy = export(run, tmp_path / "copy_openvino_model", format="openvino", watcher=Watcher())
    assert (copy / "model.bin").read_bytes() == Path(deployment["path"], "model.bin").read_bytes()


def test_a_benchmark_command_is_private_and_needs_trust_on_another_machine(
    without_ray, wide_data, teacher_pt, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    command = shlex.join([sys.executable, "-S", "-c", BENCHMARK_SCRIPT]) + " {model}"
    flags = ["--runtime", "command", "--benchmark-command", command, "--precision", "fp32", "--objective", "flops"]
    summary = run_search(wide_data, teacher_pt, run, "--imgsz", 128, *flags)
    assert summary["best"]["latency_ms"] == pytest.approx(Path(summary["deployment"]["path"]).stat().st_size / 1e5)
    assert "getsize" not in (run / "report.html").read_text()

    monkeypatch.setenv("GHOSTGRAFT_CACHE", str(tmp_path / "other-cache"))
    with pytest.raises(InputError, match=r"`benchmark_command`.*ghostgraft trust"):
        resume(run, workers=1, watcher=Watcher())
    trust(run)
    assert resume(run, workers=1, watcher=Watcher()).state == "finished"


def test_a_missing_openvino_extra_is_refused_before_the_data_is_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(InputError, match="needs the openvino extra"):
        search(data=tmp_path / "absent", model="yolov5n", out=tmp_path / "run", runtime="openvino", watcher=Watcher())
