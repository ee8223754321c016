import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from ghostgraft import InputError, export, inspect
from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.workers.inference.export import serialize_pt
from ghostgraft.workers.weights import serialize_weights

STOCK_ULTRALYTICS_SCRIPT = """
import json, sys
sys.modules["ghostgraft"] = None  # as if it were not installed
from ultralytics import YOLO

def count_parameters(model):
    return sum(parameter.numel() for parameter in model.model.parameters())

options = {"data": "data/data.yaml", "plots": False, "workers": 0, "project": sys.argv[1], "device": "cpu"}
results = {"params": count_parameters(YOLO("model.pt"))}
results["names"] = YOLO("model.pt").names
results["boxes"] = sum(len(result.boxes) for result in YOLO("model.pt").predict("data/images/val"))
results["map50"] = YOLO("model.pt").val(rect=False, **options).box.map50
results["onnx_names"] = YOLO("model.onnx").names
results["onnx_map50"] = YOLO("model.onnx").val(rect=False, imgsz=64, **options).box.map50
fine_tuned = YOLO("model.pt")
results["trained_map50"] = fine_tuned.train(epochs=1, amp=False, **options).box.map50
results["trained_params"] = count_parameters(YOLO(fine_tuned.trainer.last))
open("results.json", "w").write(json.dumps(results))
"""


def test_stock_ultralytics_runs_the_export_and_trains_it_without_changing_its_size(finished_search, rings, tmp_path):
    export(finished_search.run, tmp_path / "model.pt")
    export(finished_search.run, tmp_path / "model.onnx", format="onnx")
    shutil.copytree(rings.parent, tmp_path / "data")
    (tmp_path / "Ultralytics").mkdir()
    (tmp_path / "Ultralytics" / "Arial.ttf").touch()  # or ultralytics downloads it
    environment = os.environ | {
        "YOLO_CONFIG_DIR": str(tmp_path),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    subprocess.run(
        [sys.executable, "-c", STOCK_ULTRALYTICS_SCRIPT, tmp_path], cwd=tmp_path, env=environment, check=True
    )

    results = json.loads((tmp_path / "results.json").read_text())
    best = finished_search.summary["best"]
    assert results["params"] == results["trained_params"] == best["params"]
    assert best["params"] < finished_search.summary["baseline"]["params"]
    assert list(results["names"].values()) == ["crack", "chip", "impurity", "wear"]
    assert results["onnx_names"] == results["names"]
    assert results["onnx_map50"] == pytest.approx(results["map50"], abs=0.01)
    assert results["boxes"] > 20
    # ultralytics matches boxes and integrates precision slightly differently.
    assert results["map50"] == pytest.approx(best["map50"], abs=0.03)
    assert results["trained_map50"] > best["map50"] / 2


def test_a_value_outside_the_fp16_range_is_kept_without_doubling_the_file_size(tiny, tmp_path):
    weights = tiny.model.state_dict() | {"model.3.bn.running_var": torch.full((64,), 1e6)}
    model = tiny.spec.build_model()
    model.load_state_dict(weights)
    path = tmp_path / "model.pt"
    path.write_bytes(serialize_pt(model, 64, {}))
    torch.testing.assert_close(load_model(str(path)).model.state_dict(), weights, rtol=1e-3, atol=1e-6)
    assert path.stat().st_size < 0.8 * len(serialize_weights(weights))


def test_any_round_winner_and_the_baseline_can_be_exported(finished_search, tmp_path):
    plans = ["", *(record["plan"] for record in finished_search.summary["rounds"])]
    for round_number, plan in enumerate(plans):
        path = export(finished_search.run, tmp_path / "models" / f"{round_number}.pt", plan=plan)
        assert sum(layer.kind in ("GhostConv", "C3Ghost") for layer in inspect(path).layers) == round_number


@pytest.mark.parametrize(
    ("file_name", "options", "expected_message"),
    [
        ("existing.pt", {}, "already exists"),
        ("model.onnx", {}, "must end in .pt"),
        ("model.pt", {"format": "tflite"}, "Unknown format"),
        ("model.pt", {"plan": "1=ghost,2=ghost,3=ghost"}, "no weights for"),
        ("model.pt", {"plan": "", "point": 1}, "only one"),
        ("model.pt", {"point": 1}, "no Pareto front"),
        ("model.pt", {"precision": "int8"}, "takes: auto, fp32, fp16"),
        ("model.pt", {"dynamic": True}, "for onnx and openvino"),
        ("model.xml", {"format": "openvino"}, "must end in _openvino_model"),
        ("model.onnx", {"format": "onnx", "batch": 0}, "from 1 to"),
        ("model.onnx", {"format": "onnx", "batch": 2, "dynamic": True}, "only one"),
        ("model.onnx", {"format": "onnx", "data": "data"}, "calibration images"),
    ],
)
def test_an_invalid_export_is_rejected_and_writes_nothing(
    finished_search, tmp_path, file_name, options, expected_message
):
    (tmp_path / "existing.pt").write_text("original")
    with pytest.raises(InputError, match=expected_message):
        export(finished_search.run, tmp_path / file_name, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["original"]
