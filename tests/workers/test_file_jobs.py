"""The jobs that build, evaluate and time deployable files, in the real runtimes."""

import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import IMGSZ, run_job

from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.data.pixel_store import PixelFile
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.jobs import (
    RUNTIME_PRECISIONS,
    BuildFile,
    DeploymentSettings,
    EvaluateFile,
    EvaluateTest,
    MeasureLatency,
    TimeFiles,
)
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.weights import serialize_weights
from ghostgraft.workers.worker import Worker

TEACHER = (Path("teacher"),)
INPUT_SHAPE = (IMGSZ, IMGSZ + 16)
# Stands for a device on which the latency in milliseconds is the file's size in kilobytes.
BENCHMARK_COMMAND = (
    f"{shlex.quote(sys.executable)} -Sc 'import os, sys; print(os.stat(sys.argv[1])[6] / 1e3)' {{model}}"
)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["onnx", "openvino", "command", pytest.param("cuda", marks=needs_gpu)])
def setup(request, tiny, splits):
    deployment = DeploymentSettings(
        request.param, benchmark_command=BENCHMARK_COMMAND, input_shapes={IMGSZ: INPUT_SHAPE}
    )
    return WorkerSetup(tiny.spec, splits, 16, 0, 1, request.param == "cuda", imgsz=IMGSZ, deployment=deployment)


@pytest.fixture(scope="module")
def teacher_weights(teacher):
    return serialize_weights(teacher.state_dict())


def build_file(worker, weight_files, **fields):
    return run_job(worker, BuildFile(name="", plan=Plan(), weights=TEACHER, **fields), weight_files)


def test_file_of_each_precision_keeps_the_accuracy_and_is_timed(setup, teacher_weights, monkeypatch):
    worker = Worker(setup)
    expected = run_job(worker, EvaluateTest(name="", plan=Plan()), [teacher_weights])
    artifacts = []
    for precision in RUNTIME_PRECISIONS[setup.deployment.runtime]:
        artifacts.append(build_file(worker, [teacher_weights], precision=precision).artifact)
        file = ModelFile.from_bytes(artifacts[-1])
        assert (file.precision, file.input_shape) == (precision, INPUT_SHAPE)
        result = run_job(worker, EvaluateFile(name="", plan=Plan(), split="test"), artifacts[-1:])
        assert result.map50_95 == pytest.approx(expected.map50_95, abs=0.04)
        assert Matches.from_bytes(result.artifact).compute_map()[1] == result.map50_95

    timing_worker = Worker(setup.keep_timing_frames())
    monkeypatch.delattr(PixelFile, "__getitem__")
    result = run_job(timing_worker, TimeFiles(name="", plan=Plan(), reference_index=1), artifacts)
    assert result.host
    assert result.threads == (1 if setup.deployment.runtime in ("onnx", "openvino") else None)
    assert (result.timings[0].speedup, result.timings[1].speedup_over_reference) == (1, 1)
    for timing in result.timings:
        assert timing.latency_ms * timing.speedup == pytest.approx(result.timings[0].latency_ms)
        assert timing.speedup_low <= timing.speedup <= timing.speedup_high
    if setup.deployment.runtime == "command":
        sizes = [len(ModelFile.from_bytes(artifact).parts["model.onnx"]) / 1e3 for artifact in artifacts]
        assert [timing.latency_ms for timing in result.timings] == pytest.approx(sizes)
        assert result.repetitions == 3

    job = MeasureLatency(
        name="",
        plan=Plan.parse("3=w50,activation=relu"),
        weights=TEACHER,
        steps=2,
        runtime=setup.deployment.runtime,
        precision=precision,
    )
    result = run_job(timing_worker, job, [teacher_weights])
    assert 0 < result.speedup_low <= result.speedup <= result.speedup_high
    assert result.host


@pytest.mark.parametrize("setup", ["onnx"], indirect=True)
def test_students_scores_are_calibrated_inside_its_file(setup, teacher, teacher_weights):
    worker = Worker(setup)
    name = "model.9.cv3.0.2.bias"
    student_files = [teacher_weights, serialize_weights({name: teacher.state_dict()[name] - 1.5})]
    calibrated = build_file(worker, student_files, is_composed=True)
    uncalibrated = build_file(worker, student_files, is_composed=True, calibrate_scores=False)
    assert calibrated.score_offsets == pytest.approx([1.5] * 4, abs=0.7)
    assert uncalibrated.score_offsets is None
    assert calibrated.artifact != uncalibrated.artifact
    assert build_file(worker, [teacher_weights]).score_offsets is None


@pytest.mark.parametrize("setup", ["onnx"], indirect=True)
def test_invalid_jobs_fail_with_their_cause(setup, teacher_weights):
    worker = Worker(setup)
    result = worker(BuildFile(name="", plan=Plan(), weights=TEACHER, precision="fp16"), [teacher_weights])
    assert "runtime=onnx has no precision=fp16" in result.error
    artifact = build_file(worker, [teacher_weights]).artifact
    assert "reference_index=1" in worker(TimeFiles(name="", plan=Plan(), reference_index=1), [artifact]).error
    square_worker = Worker(replace(setup, deployment=DeploymentSettings()))
    assert "not one of this run's" in square_worker(TimeFiles(name="", plan=Plan()), [artifact]).error
