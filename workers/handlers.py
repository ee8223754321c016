"""One function for each type of job. It takes the job and its `JobContext`, and returns the result or raises."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.transforms.editor import load_weights
from ghostgraft.workers.context import JobContext
from ghostgraft.workers.distillation.block_fitting import fit_block, record_activations
from ghostgraft.workers.distillation.compression import create_compression
from ghostgraft.workers.distillation.distiller import Distiller
from ghostgraft.workers.distillation.sensitivity import SensitivityProbe
from ghostgraft.workers.inference.evaluation import evaluate_network
from ghostgraft.workers.inference.file_builder import CALIBRATION_IMAGE_COUNT, FileSpec, build_file
from ghostgraft.workers.inference.file_detector import FileDetector
from ghostgraft.workers.inference.frames import sample_images
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.inference.runtimes.registry import RUNTIME_TYPES
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.score_calibration import calibrate_scores, detect_calibration_objects
from ghostgraft.workers.jobs import (
    RUNTIME_PRECISIONS,
    BuildFile,
    Distill,
    EvaluateFile,
    EvaluateTest,
    FitBlock,
    Job,
    JobResult,
    MeasureLatency,
    MeasureSensitivity,
    ProfileTraining,
    TimeFiles,
    Train,
)
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.tasks.registry import get_task
from ghostgraft.workers.timing_handlers import handle_measure_latency, handle_time_files
from ghostgraft.workers.training.best_epoch import BestEpoch
from ghostgraft.workers.training.checkpoints import Checkpointer
from ghostgraft.workers.training.profiling import measure_step_rate
from ghostgraft.workers.training.trainer import Trainer
from ghostgraft.workers.weights import Weights, deserialize_weights, serialize_weights

_PROFILED_SCHEDULE_STEPS = 100_000  # only the first few are run


def handle_train(job: Train, context: JobContext) -> JobResult:
    """The artifact is the trained weights, or the trainer's whole state if a later job continues the training."""
    setup = context.setup
    model = context.editor.apply_plan(job.plan)
    weights = deserialize_weights(*context.weight_files)
    steps = range(job.completed_steps, job.completed_steps + job.steps)
    checkpointer = Checkpointer(steps, setup.steps_per_epoch, weights)
    initial_state = checkpointer.saved_state or weights
    if initial_state:
        load_weights(model, initial_state)
    trainer = Trainer(model, context.sampler, context.device, total_steps=job.total_steps, seed=job.seed)
    if checkpointer.remaining_steps.start > 0:
        trainer.load_state(initial_state)
    best_epoch = BestEpoch(initial_state)

    def get_state() -> Weights:
        return trainer.get_state() | best_epoch.get_state()

    def finish_step(step: int) -> None:
        if setup.keep_best and (step + 1) % setup.steps_per_epoch == 0:
            fitness = sum(context.validate_model(trainer.ema_model).compute_map())
            best_epoch.record_epoch(trainer.ema_model, fitness)
        checkpointer.save_if_due(step, get_state)

    trainer.run_steps(checkpointer.remaining_steps, finish_step)
    # The state is serialized first, since it must hold the last epoch's average and not the best one's.
    resumable_state = serialize_weights(get_state()) if steps.stop < job.total_steps else None
    if best_epoch.weights:
        trainer.ema_model.load_state_dict(best_epoch.weights)
    artifact = resumable_state or serialize_weights(trainer.ema_model.state_dict())
    return _summarize_matches(context.validate_model(trainer.ema_model), artifact=artifact)


def handle_profile_training(job: ProfileTraining, context: JobContext) -> JobResult:
    model = context.editor.apply_plan(job.plan)
    trainer = Trainer(model, context.sampler, context.device, total_steps=_PROFILED_SCHEDULE_STEPS, seed=job.seed)
    return JobResult(fps=measure_step_rate(trainer) * context.setup.batch_size)


def handle_fit_block(job: FitBlock, context: JobContext) -> JobResult:
    [site] = job.plan.blocks
    fused_teacher = context.teacher_cache.factory.teacher
    activations = record_activations(fused_teacher, site, context.sampler, context.device, job.seed)
    unfused_teacher = context.restore_teacher()
    blocks = context.editor.build_replacement_blocks(job.plan)
    context.device.move_module(blocks)
    fit_block(blocks.by_site[site], unfused_teacher.model[site], activations, context.device, job.steps)
    return JobResult(artifact=serialize_weights(blocks.state_dict()))


def handle_distill(job: Distill, context: JobContext) -> JobResult:
    """A job with no steps has no artifact, since composing its student again is cheaper than storing it."""
    factory = context.teacher_cache.factory
    weights = deserialize_weights(*context.weight_files[1:])
    compression = create_compression(factory, job.plan, job.source_plan)
    student = compression.build_student(weights, is_composed=job.is_composed)
    artifact = None
    if job.steps:
        distiller = Distiller(compression, student, factory.teacher, context.sampler, context.device, job.seed)
        distiller.train_student(Checkpointer(range(job.steps), context.setup.steps_per_epoch, weights))
        artifact = serialize_weights(student.artifact_module.state_dict())
    return _summarize_matches(context.validate_model(student.model, fuse=student.can_fuse), artifact=artifact)


def handle_measure_sensitivity(job: MeasureSensitivity, context: JobContext) -> JobResult:
    cache = context.teacher_cache
    if cache.sensitivity_probe is None:
        cache.sensitivity_probe = SensitivityProbe(cache.factory, context.setup.seed + 1)
    model = context.build_student_model()
    first_changed_layer = context.editor.find_first_changed_layer(job.plan)
    return JobResult(distance=cache.sensitivity_probe.measure_distance(model, first_changed_layer))


def handle_evaluate_test(job: EvaluateTest, context: JobContext) -> JobResult:
    matches = context.evaluate_model(context.restore_trained_model(), context.splits.test)
    return _summarize_matches(matches, artifact=matches.to_bytes())


def handle_build_file(job: BuildFile, context: JobContext) -> JobResult:
    setup = context.setup
    deployment = setup.deployment
    if job.precision not in RUNTIME_PRECISIONS[deployment.runtime]:
        raise ValueError(f"runtime={deployment.runtime} has no precision={job.precision}")
    is_teacher = job.plan == Plan() and len(context.weight_files) == 1
    model = context.restore_teacher() if is_teacher else context.build_student_model()
    score_offsets = _calibrate_scores(model, context) if job.calibrate_scores and not is_teacher else None
    runtime_type = RUNTIME_TYPES[deployment.runtime]
    spec = FileSpec(
        format=runtime_type.file_format,
        precision=job.precision,
        input_shape=setup.get_input_shape(context.imgsz),
        float_level=job.float_level,
        for_gpu=runtime_type.for_gpu,
        metadata={**deployment.metadata, "plan": str(job.plan)},
    )
    pixels = sample_images(context.splits.train, CALIBRATION_IMAGE_COUNT).pixels[:] if job.precision == "int8" else None
    return JobResult(artifact=build_file(model, spec, pixels).to_bytes(), score_offsets=score_offsets)


def handle_evaluate_file(job: EvaluateFile, context: JobContext) -> JobResult:
    setup = context.setup
    [content] = context.weight_files
    runtime = setup.create_runtime(setup.file_thread_count or setup.thread_count)
    detector = FileDetector(ModelFile.from_bytes(content), runtime)
    matches = evaluate_network(
        lambda pixels: detector.compute_outputs(pixels.numpy()),
        get_task(context.editor.model),
        context.splits.test if job.split == "test" else setup.select_holdout_images(context.splits),
        len(setup.model_spec.classes),
        batch_size=setup.batch_size,
        max_detections=setup.max_detections,
        zoom=job.zoom,
    )
    return _summarize_matches(matches, artifact=matches.to_bytes())


HANDLERS: dict[type[Job], Callable[[Any, JobContext], JobResult]] = {
    Train: handle_train,
    ProfileTraining: handle_profile_training,
    FitBlock: handle_fit_block,
    Distill: handle_distill,
    MeasureSensitivity: handle_measure_sensitivity,
    EvaluateTest: handle_evaluate_test,
    MeasureLatency: handle_measure_latency,
    BuildFile: handle_build_file,
    EvaluateFile: handle_evaluate_file,
    TimeFiles: handle_time_files,
}


def _calibrate_scores(student: DetectionModel, context: JobContext) -> tuple[float, ...]:
    setup = context.setup
    cache = context.teacher_cache
    options = (TorchRuntime(context.device), setup.batch_size, setup.deployment.confidence)
    if cache.calibration_detections is None:
        teacher_images = setup.select_ranking_images(setup.splits)
        cache.calibration_detections = detect_calibration_objects(cache.factory.teacher, teacher_images, *options)
    return calibrate_scores(
        student, cache.calibration_detections, setup.select_ranking_images(context.splits), *options
    )


def _summarize_matches(matches: Matches, *, artifact: bytes | None = None) -> JobResult:
    map50, map50_95 = matches.compute_map()
    precision, recall = matches.compute_precision_recall()
    return JobResult(
        map50=map50,
        map50_95=map50_95,
        class_ap=_replace_nan(matches.compute_average_precision().mean(axis=1)),
        class_recall=_replace_nan(recall),
        precision=float(np.nanmean(precision)),
        recall=float(np.nanmean(recall)),
        artifact=artifact,
    )


def _replace_nan(values: np.ndarray) -> tuple[float | None, ...]:
    return tuple(None if math.isnan(value) else value for value in values.tolist())
