"""Every type of job, without Ray, on the CPU and in both precisions of a GPU."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import IMGSZ, SITES, run_job

from ghostgraft.search_spaces.model.loader import load_model
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.context import WorkerSetup
from ghostgraft.workers.data.pixel_store import Images, Splits
from ghostgraft.workers.device import Device, detect_device
from ghostgraft.workers.distillation import block_fitting, distiller
from ghostgraft.workers.distillation.compression import BlockReplacement
from ghostgraft.workers.distillation.student_factory import StudentFactory
from ghostgraft.workers.heartbeat import HEARTBEAT
from ghostgraft.workers.inference.evaluation import evaluate_model
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.jobs import (
    BuildFile,
    Distill,
    EvaluateFile,
    EvaluateTest,
    FitBlock,
    MeasureLatency,
    MeasureSensitivity,
    ProfileTraining,
    Train,
)
from ghostgraft.workers.tasks.detection import DetectionTask
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.training import checkpoints
from ghostgraft.workers.weights import deserialize_weights, serialize_weights
from ghostgraft.workers.worker import Worker

PRUNING_PLAN = Plan.parse("2=ghost,3=w50,4=w50_d0,7=w50,reg_max=8")
ALL_GHOST_PLAN = Plan.from_choices(dict.fromkeys(SITES, "ghost"))
TEACHER = (Path("teacher"),)
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def create_setup(model_spec, splits, **options):
    return WorkerSetup(model_spec, splits, batch_size=16, seed=0, thread_count=1, use_gpu=False, imgsz=IMGSZ, **options)


def distill(worker, weight_files, plan=ALL_GHOST_PLAN, steps=0):
    return run_job(worker, Distill(name="", plan=plan, weights=TEACHER, steps=steps), weight_files)


def assert_same_weights(actual, expected):
    if actual.device.startswith("cpu"):
        assert actual.artifact == expected.artifact
    else:  # CUDA does not sum in a fixed order
        torch.testing.assert_close(
            deserialize_weights(actual.artifact), deserialize_weights(expected.artifact), rtol=0.02, atol=0.02
        )


@pytest.fixture(
    scope="module",
    params=[
        "cpu float32",
        "cpu bfloat16",
        pytest.param("cuda bfloat16", marks=needs_gpu),
        pytest.param("cuda float16", marks=needs_gpu),
    ],
)
def device(request):
    device_type, dtype = request.param.split()
    device = Device(torch.device(device_type), getattr(torch, dtype))
    if request.param == "cpu bfloat16" and device != detect_device(use_gpu=False):
        pytest.skip("needs a CPU with bfloat16")
    return device


@pytest.fixture(scope="module")
def worker(tiny, splits, device):
    return Worker(create_setup(tiny.spec, splits), device)


@pytest.fixture(scope="module")
def weight_files(worker, teacher):
    """The teacher's weights, followed by those of a fitted Ghost block for each site."""
    teacher_file = serialize_weights(teacher.state_dict())
    jobs = [FitBlock(name="", plan=Plan.from_choices({site: "ghost"}), weights=TEACHER, steps=50) for site in SITES]
    return [teacher_file, *(run_job(worker, job, [teacher_file]).artifact for job in jobs)]


def test_training_learns(worker, device, teacher_result):
    if teacher_result.device == str(device):  # a training on this device has already run
        assert teacher_result.map50 > 0.8
    else:
        assert run_job(worker, Train(name="", plan=Plan(), steps=600, completed_steps=0, total_steps=600)).map50 > 0.4


def test_training_in_two_jobs_equals_training_in_one(worker):
    job = Train(name="", plan=Plan.parse("3=ghost"), steps=12, completed_steps=0, total_steps=12)
    first_part = run_job(worker, replace(job, steps=5))
    second_part = run_job(worker, replace(job, steps=7, completed_steps=5), [first_part.artifact])
    assert_same_weights(second_part, run_job(worker, job))


@pytest.mark.parametrize(
    "job",
    [
        Train(name="training", plan=Plan.parse("3=ghost"), steps=25, completed_steps=0, total_steps=25),
        Distill(name="blocks", plan=Plan.parse("3=ghost"), weights=TEACHER, steps=25),
        Distill(name="pruning", plan=Plan.parse("3=ghost,4=w50_d0"), weights=TEACHER, steps=25),
    ],
    ids=lambda job: job.name,
)
def test_job_resumes_from_its_last_epoch_to_the_same_weights(worker, weight_files, monkeypatch, job):
    monkeypatch.setattr(checkpoints, "_MIN_INTERVAL_SECONDS", 0)
    inputs = weight_files if job.weights else []
    uninterrupted = run_job(worker, job, inputs)
    resumed = run_job(worker, job, [*inputs, *HEARTBEAT.pending_checkpoints])
    assert resumed.log.startswith("resuming from the checkpoint at step 20\nstep 21 of 25")
    assert_same_weights(resumed, uninterrupted)


def test_job_resumes_while_its_activation_is_blended(worker, weight_files, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(distiller, "_ACTIVATION_BLEND_SHARE", 0.8)
    job = Distill(name="", plan=Plan.parse("activation=relu,reg_max=1"), weights=TEACHER, steps=15)
    uninterrupted = run_job(worker, job, weight_files[:1])
    resumed = run_job(worker, job, [weight_files[0], *HEARTBEAT.pending_checkpoints])
    assert resumed.log.startswith("resuming from the checkpoint at step 10")
    assert_same_weights(resumed, uninterrupted)


def test_student_pruned_from_a_trained_student_keeps_what_that_recovered(worker, weight_files):
    source_plan = Plan.parse("activation=relu,reg_max=1")
    source = distill(worker, weight_files[:1], source_plan, steps=100)
    job = Distill(name="", plan=source_plan.with_choice(3, "w75"), weights=TEACHER)
    from_teacher = run_job(worker, job, weight_files[:1])
    from_student = run_job(worker, replace(job, source_plan=source_plan), [weight_files[0], source.artifact])
    assert source.map50 > 0.8 * distill(worker, weight_files, Plan()).map50
    assert from_student.map50_95 > max(from_teacher.map50_95, 0.8 * source.map50_95)


def test_training_throughput_is_measured(worker):
    assert 1 < run_job(worker, ProfileTraining(name="", plan=Plan())).fps < 1e6


def test_latency_without_a_baseline_has_fps_and_no_speedup(worker, weight_files):
    job = MeasureLatency(name="", plan=Plan(), runtime="torch", has_baseline=False)
    result = run_job(worker, job, weight_files[:1])
    assert 1 < result.fps < 1e6
    assert result.fps == pytest.approx(1000 / result.latency_ms)
    assert result.speedup is None


def test_each_fitted_block_keeps_most_accuracy_without_distillation(worker, weight_files):
    baseline = distill(worker, weight_files, Plan())
    assert baseline.map50 > 0.8
    for site in SITES:
        assert distill(worker, weight_files, Plan.from_choices({site: "ghost"})).map50 > 0.75 * baseline.map50


def test_distillation_recovers_accuracy_which_survives_merging_the_adapters(worker, weight_files):
    adapter = deserialize_weights(*weight_files)["model.1.map.weight"]
    degraded_files = [*weight_files, serialize_weights({"model.1.map.weight": 0.5 * adapter})]
    before = distill(worker, degraded_files)
    after = distill(worker, degraded_files, steps=100)
    assert after.map50 > before.map50 + 0.1
    tested = run_job(worker, EvaluateTest(name="", plan=ALL_GHOST_PLAN), [weight_files[0], after.artifact])
    assert tested.map50 != after.map50
    assert tested.map50 == pytest.approx(after.map50, abs=0.2)


def test_pruned_model_starts_from_the_teacher_and_is_distilled(worker, weight_files, device):
    before = distill(worker, weight_files, PRUNING_PLAN)
    after = distill(worker, weight_files, PRUNING_PLAN, steps=100)
    assert 0.2 < before.map50 < after.map50
    assert after.map50 > 0.8 * distill(worker, weight_files, Plan()).map50
    name = "model.1.conv.weight"  # before the first changed layer
    teacher_weight = deserialize_weights(weight_files[0])[name]
    assert torch.equal(deserialize_weights(after.artifact)[name].sign(), teacher_weight.sign())

    student_files = [weight_files[0], after.artifact]
    fields = {"name": "", "plan": PRUNING_PLAN, "weights": TEACHER}
    initial_distance = run_job(worker, MeasureSensitivity(**fields), weight_files).distance
    assert run_job(worker, MeasureSensitivity(**fields, is_composed=True), student_files).distance < initial_distance

    job = MeasureLatency(**fields, is_composed=True, steps=3, runtime="cuda" if device.is_cuda else "onnx")
    latency = run_job(worker, job, student_files)
    assert latency.latency_ms > 0
    assert 0 < latency.speedup_low <= latency.speedup <= latency.speedup_high


def test_untrained_student_is_timed_with_nms_on_the_teachers_boxes(worker, weight_files, monkeypatch):
    detections = []
    decode_outputs = DetectionTask.decode_outputs
    monkeypatch.setattr(DetectionTask, "decode_outputs", lambda *args: detections.extend(decode_outputs(*args)) or [[]])
    monkeypatch.delattr(StudentFactory, "prune_model")
    run_job(worker, MeasureLatency(name="", plan=PRUNING_PLAN, weights=TEACHER, steps=1, runtime="onnx"), weight_files)
    box_counts = [len(rows) for rows in detections[2:]]  # the first two frames set the length of a repetition
    assert box_counts[: len(box_counts) // 2] == box_counts[len(box_counts) // 2 :]
    assert any(box_counts)


@pytest.mark.parametrize("first_index", [0, 1])
def test_ranking_and_holdout_use_alternate_validation_images(tiny, teacher, splits, first_index):
    worker = Worker(create_setup(tiny.spec, splits, hold_out=True))
    weight_files = [serialize_weights(teacher.state_dict())]
    if first_index:
        file = run_job(worker, BuildFile(name="", plan=Plan(), weights=TEACHER), weight_files).artifact
        result = run_job(worker, EvaluateFile(name="", plan=Plan(), split="holdout"), [file])
    else:
        result = run_job(worker, Distill(name="", plan=Plan(), weights=TEACHER), weight_files)
    half = slice(first_index, None, 2)
    images = Images(splits.val.pixels[half], splits.val.boxes[half], splits.val.classes[half])
    _, expected = evaluate_model(teacher, images, TorchRuntime(detect_device(use_gpu=False)), 16).compute_map()
    assert result.map50_95 == pytest.approx(expected, abs=1e-3)


def test_distillation_that_raises_the_loss_is_reverted(worker, weight_files, monkeypatch):
    build_student = BlockReplacement.build_student
    monkeypatch.setattr(
        BlockReplacement,
        "build_student",
        lambda *args, **kwargs: replace(build_student(*args, **kwargs), learning_rate=0.2),
    )
    result = distill(worker, weight_files, steps=3)
    assert "the initial weights were restored" in result.log
    assert result.map50 == pytest.approx(distill(worker, weight_files).map50, abs=1e-3)


def test_block_fitting_that_raises_the_loss_keeps_the_least_squares_start(worker, weight_files, teacher, monkeypatch):
    monkeypatch.setattr(block_fitting, "_compute_learning_rate", lambda channel_count: 0.3)
    job = FitBlock(name="", plan=Plan.parse("4=ghost"), weights=TEACHER, steps=2)
    weights = deserialize_weights(run_job(worker, job, weight_files[:1]).artifact)
    assert torch.equal(weights["model.4.block.cv3.conv.weight"], teacher.model[4].cv3.conv.weight)
    assert weights["model.4.map.weight"].abs().max() < 10


def test_result_does_not_depend_on_earlier_jobs(worker, tiny, splits, device, weight_files):
    from_used_worker = distill(worker, weight_files, steps=5)
    from_new_worker = distill(Worker(create_setup(tiny.spec, splits), device), weight_files, steps=5)
    if not device.is_cuda:
        assert from_used_worker.artifact == from_new_worker.artifact
    assert from_used_worker.map50 == pytest.approx(from_new_worker.map50, abs=0.02)


@pytest.mark.parametrize("steps", [0, 2])
def test_nan_is_reported_as_an_error_and_leaves_the_worker_usable(worker, weight_files, steps):
    nan_file = serialize_weights({"model.3.map.weight": torch.full((64, 64, 1, 1), torch.nan)})
    result = worker(Distill(name="", plan=ALL_GHOST_PLAN, weights=TEACHER, steps=steps), [*weight_files, nan_file])
    assert result.error.startswith("FloatingPointError")
    assert result.map50 is None
    assert result.artifact is None
    assert distill(worker, weight_files).map50 > 0


def test_running_out_of_memory_is_reported_as_an_error(worker, weight_files, device, monkeypatch):
    monkeypatch.setattr(distiller, "compute_head_outputs", lambda *_: torch.empty(2**50, device=device.torch_device))
    result = worker(Distill(name="", plan=ALL_GHOST_PLAN, weights=TEACHER, steps=1), weight_files)
    assert "memory" in result.error.splitlines()[0]


def test_error_with_an_undecodable_file_name_is_reported(tiny, splits, monkeypatch):
    def raise_error(*_):
        raise OSError("cannot read caf\udce9.jpg")

    monkeypatch.setattr(DetectionTask, "decode_outputs", raise_error)
    worker = Worker(create_setup(tiny.spec, splits))
    result = worker(EvaluateTest(name="", plan=Plan()), [serialize_weights(tiny.model.state_dict())])
    assert result.error.startswith("OSError: cannot read caf")


@pytest.mark.parametrize("family", ["yolo11n", "yolo26n"])
def test_other_heads_are_trained_and_distilled(tiny, splits, device, family):
    few_images = Splits(splits.train, splits.val.select(slice(4)), splits.test)
    worker = Worker(create_setup(load_model(family).with_classes(tiny.spec.classes).spec, few_images), device)
    plan = Plan.parse("17=ghost")
    teacher_file = run_job(worker, Train(name="", plan=Plan(), steps=2, completed_steps=0, total_steps=2)).artifact
    block_file = run_job(worker, FitBlock(name="", plan=plan, weights=TEACHER, steps=2), [teacher_file]).artifact
    result = distill(worker, [teacher_file, block_file], plan, steps=2)
    assert "model.17.block.cv2.conv.weight" in deserialize_weights(result.artifact)


@needs_gpu
def test_gpu_is_used_with_mixed_precision_unless_disabled():
    assert str(detect_device()) in ("cuda bfloat16", "cuda float16")
    assert not detect_device(use_gpu=False).is_cuda


def test_detection_limit_applies_to_each_image(tiny, splits):
    """An untrained model reaches any limit."""
    model = deepcopy(tiny.model)
    torch.nn.init.zeros_(model.model[-1].cv3[0][-1].bias)
    torch.nn.init.constant_(model.model[-1].cv2[0][-1].bias.view(4, -1)[:, 0], 20)  # small boxes, which NMS keeps
    images = Images(np.zeros((1, 128, 128, 3), np.uint8), splits.test.boxes[:1], splits.test.classes[:1])
    worker = Worker(create_setup(tiny.spec, Splits(images, images, images), max_detections=400))
    result = run_job(worker, EvaluateTest(name="", plan=Plan()), [serialize_weights(model.state_dict())])
    assert len(Matches.from_bytes(result.artifact).classes) == 400
