"""The default search with latency measured on a --target node, and its models under stock ultralytics."""

import json
import os
import socket
import subprocess
import sys

import pandas
import pytest
from helpers import wait_until

import ghostgraft
from ghostgraft.workers.cluster.node import NodeSettings, find_free_port, start_node
from ghostgraft.workers.cluster.resources import Node, Slots, get_target_slots

RAY_TOKEN = "test-token"
STOCK_PREDICT_SCRIPT = """
import json, sys
sys.modules["ghostgraft"] = None  # as if it were not installed
from ultralytics import YOLO

results = [YOLO(file).predict(sys.argv[1], conf=0.01, rect=False, verbose=False)[0] for file in sys.argv[2:]]
print(json.dumps([result.boxes.data.tolist() for result in results]))
"""
SEARCH_SCRIPT = """
import sys, ghostgraft
settings = {"max_drop": 15, "effort": 0.05, "trials": 3, "workers": 1, "gpus_per_trial": 0, "target": "line-pc"}
settings["precision"] = "fp32"
ghostgraft.search(data=sys.argv[1], model=sys.argv[2], out=sys.argv[3], address=sys.argv[4], **settings)
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_every_point_of_the_front_is_measured_by_a_dedicated_worker_while_no_trial_runs(rings, teacher_pt, tmp_path):
    run = tmp_path / "run"
    port = find_free_port()
    node_settings = NodeSettings(RAY_TOKEN, port=port, jobs_port=find_free_port(), label="line-pc")
    with start_node(node_settings, subprocess.DEVNULL):
        wait_until(lambda: is_listening(port))
        command = [sys.executable, "-c", SEARCH_SCRIPT, rings, teacher_pt, run, f"127.0.0.1:{port}"]
        subprocess.run(command, env=os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": RAY_TOKEN}, check=True)
        assert is_listening(port)  # a search leaves an existing cluster running

    summary = ghostgraft.show(run)
    auxiliary_jobs = pandas.read_parquet(run / "stages")
    assert (summary.state, summary.failed_trials, auxiliary_jobs.error.count()) == ("finished", 0, 0)
    assert all(point.spread for point in summary.front)
    assert [metrics.name for metrics in summary.test.classes] == ["crack", "chip", "impurity", "wear"]
    latency_jobs = auxiliary_jobs[auxiliary_jobs.kind == "speed"]
    other_jobs = pandas.concat([auxiliary_jobs[auxiliary_jobs.kind != "speed"], pandas.read_parquet(run / "trials")])
    assert len(set(latency_jobs.worker) - set(other_jobs.worker)) == latency_jobs.worker.nunique() == 1
    other_jobs = other_jobs[other_jobs.kind != "measure"]  # these run beside the sample plans
    for job in latency_jobs.itertuples():
        starts_before_its_end = other_jobs.started < job.started + job.seconds
        ends_after_its_start = other_jobs.started + other_jobs.seconds > job.started
        assert not (starts_before_its_end & ends_after_its_start).any()


def test_stock_ultralytics_and_predict_agree_on_a_model_with_a_reduced_image_size(
    without_ray, rings, teacher_pt, tmp_path
):
    settings = {"imgsz": 80, "min_imgsz": 64, "effort": 0.15, "trials": 4, "early_stopping": False, "precision": "fp32"}
    settings["objective"] = "flops"  # under which smaller images always save cost, whatever the machine's load
    settings["strategy"] = "ladder"  # which tries every base plan
    run = ghostgraft.search(data=rings, model=teacher_pt, out=tmp_path / "run", gpus_per_trial=0, **settings).run
    distilled_trials = pandas.read_parquet(run / "trials").query("rung > 0 and plan.str.contains('imgsz=64')")
    plan = distilled_trials.sort_values("map50").plan.iloc[-1]
    image = min((rings.parent / "images" / "test").iterdir())
    files = [ghostgraft.export(run, tmp_path / f"model.{name}", format=name, plan=plan) for name in ("pt", "onnx")]
    [prediction] = ghostgraft.predict(run, image, tmp_path / "predictions", plan=plan, confidence=0.01).images
    expected = prediction.boxes[0]

    environment = os.environ | {
        "YOLO_CONFIG_DIR": str(tmp_path),
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "ORT_DISABLE_TELEMETRY": "1",
    }
    output = subprocess.check_output([sys.executable, "-c", STOCK_PREDICT_SCRIPT, image, *files], env=environment)
    for boxes in json.loads(output.splitlines()[-1]):
        assert boxes[0][4] == pytest.approx(expected.confidence, abs=0.02)
        assert pytest.approx([*expected.xyxy, expected.class_id], abs=0.9) in [[*box[:4], box[5]] for box in boxes]


@pytest.mark.parametrize(
    ("target", "expected_message"), [("line-pc", "No node has the label line-pc"), ("CPU", "cannot be CPU")]
)
def test_a_target_that_is_not_a_node_label_is_rejected(target, expected_message):
    with pytest.raises(ghostgraft.InputError, match=expected_message):
        get_target_slots([Node(4, 0, frozenset({"CPU"}))], Slots(4, 1, 0), target, on_gpu=False)
