"""The handlers of the jobs that measure latency. They read only `FRAME_COUNT` images of a split."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ghostgraft.search_spaces.model.builder import DetectionModel
from ghostgraft.workers.context import JobContext, WorkerSetup
from ghostgraft.workers.inference.file_builder import FileSpec, build_file
from ghostgraft.workers.inference.frames import pad_pixels, sample_images
from ghostgraft.workers.inference.latency import measure_latencies
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.inference.runtimes.base import Runtime, describe_machine
from ghostgraft.workers.inference.runtimes.command import CommandRuntime
from ghostgraft.workers.inference.runtimes.torch import TorchRuntime
from ghostgraft.workers.inference.timers import Timer, create_timers, hold_timing_lock
from ghostgraft.workers.inference.workload import FRAME_COUNT, Workload
from ghostgraft.workers.jobs import InputShape, JobResult, MeasureLatency, Precision, TimeFiles

# Totals of repetitions. Eight are the fewest for a 99% interval, and six for a 95% one.
_STAGES = (8, 16, 32, 64)
_COMMAND_STAGES = (3, 6)  # a call may take minutes, and reports an average of its own
_CALIBRATION_FRAME_COUNT = 1  # of an INT8 file that is only timed
_MIN_STANDALONE_SECONDS = 1.0  # of a latency measurement without a baseline, which has nothing to cancel its noise


def handle_time_files(job: TimeFiles, context: JobContext) -> JobResult:
    setup = context.setup
    runtime = setup.create_runtime(setup.timing_thread_count)
    files = [ModelFile.from_bytes(content) for content in context.weight_files]
    if not 0 <= job.reference_index < len(files):
        raise ValueError(f"reference_index={job.reference_index} is not the index of one of {len(files)} files")
    with hold_timing_lock():
        if isinstance(runtime, CommandRuntime):
            timers = [_create_command_timer(runtime, file) for file in files]
            stages = list(_COMMAND_STAGES)
        else:
            workloads = [_load_workload(runtime, file, setup) for file in files]
            timers = create_timers(workloads, is_single_threaded=runtime.thread_count == 1)
            stages = [max(job.steps, repetition_count) for repetition_count in _STAGES]
        timings, repetitions = measure_latencies(timers, stages, job.reference_index, job.max_latency)
    return JobResult(
        timings=tuple(timings), repetitions=repetitions, threads=runtime.thread_count, host=runtime.describe_host()
    )


def handle_measure_latency(job: MeasureLatency, context: JobContext) -> JobResult:
    if job.has_baseline == (job.runtime == "torch"):
        raise ValueError(f"runtime={job.runtime} needs has_baseline={not job.has_baseline}")
    if job.runtime == "torch":
        return _measure_eager_latency(job, context)
    setup = replace(context.setup, deployment=replace(context.setup.deployment, runtime=job.runtime))
    runtime = setup.create_runtime(setup.timing_thread_count)
    teacher_cache = context.teacher_cache
    key = (job.runtime, job.precision)
    model = context.build_student_model() if job.is_composed else context.editor.apply_plan(job.plan)
    file = _build_timed_file(model, runtime, job.precision, setup, context.imgsz)

    def build_teacher_file() -> ModelFile:
        return _build_timed_file(context.restore_teacher(), runtime, job.precision, setup, setup.imgsz)

    if isinstance(runtime, CommandRuntime):
        if key not in teacher_cache.timers:
            teacher_cache.timers[key] = cache(_create_command_timer(runtime, build_teacher_file()))
        with hold_timing_lock():
            timers = [teacher_cache.timers[key], _create_command_timer(runtime, file)]
            timings, repetitions = measure_latencies(timers, [1])
    else:
        if key not in teacher_cache.workloads:
            teacher_cache.workloads[key] = _load_workload(runtime, build_teacher_file(), setup)
        teacher_workload = teacher_cache.workloads[key]
        workload = _load_workload(runtime, file, setup, None if job.is_composed else teacher_workload)
        with hold_timing_lock():
            timers = create_timers([teacher_workload, workload], is_single_threaded=runtime.thread_count == 1)
            timings, repetitions = measure_latencies(timers, [max(job.steps, 1)])
    return JobResult(
        **timings[1].model_dump(include={"latency_ms", "speedup", "speedup_low", "speedup_high"}),
        repetitions=repetitions,
        threads=runtime.thread_count,
        host=runtime.describe_host(),
    )


def _measure_eager_latency(job: MeasureLatency, context: JobContext) -> JobResult:
    setup = context.setup
    runtime = TorchRuntime(context.device)
    inputs = runtime.prepare_input(torch.from_numpy(sample_images(context.splits.test, FRAME_COUNT).pixels[:]))
    workload = Workload(runtime.load_model(context.restore_trained_model()), inputs, setup.deployment.confidence)
    thread_count = None if context.device.is_cuda else setup.thread_count
    with hold_timing_lock():
        [timer] = create_timers([workload], is_single_threaded=thread_count == 1)
        min_repetitions = math.ceil(_MIN_STANDALONE_SECONDS / (FRAME_COUNT * timer(0)))
        [timing], repetitions = measure_latencies([timer], [max(job.steps, min_repetitions)])
    return JobResult(
        latency_ms=timing.latency_ms,
        fps=1000 / timing.latency_ms,
        repetitions=repetitions,
        threads=thread_count,
        host=describe_machine(context.device),
    )


def _build_timed_file(
    model: DetectionModel, runtime: Runtime, precision: Precision, setup: WorkerSetup, imgsz: int
) -> ModelFile:
    spec = FileSpec(runtime.file_format, precision, setup.get_input_shape(imgsz), for_gpu=runtime.for_gpu)
    pixels = sample_images(setup.splits_by_imgsz[imgsz].val, _CALIBRATION_FRAME_COUNT).pixels[:]
    return build_file(model, spec, pixels, verify=False)


def _load_workload(
    runtime: Runtime, file: ModelFile, setup: WorkerSetup, nms_source: Workload | None = None
) -> Workload:
    inputs = runtime.prepare_input(torch.from_numpy(_read_frames(setup, file.input_shape)))
    return Workload(runtime.load_file(file), inputs, setup.deployment.confidence, nms_source)


def _read_frames(setup: WorkerSetup, input_shape: InputShape) -> np.ndarray:
    for imgsz, splits in setup.splits_by_imgsz.items():
        if setup.get_input_shape(imgsz) == input_shape:
            return pad_pixels(sample_images(splits.val, FRAME_COUNT).pixels[:], input_shape)
    raise ValueError(f"a file has input_shape={input_shape}, which is not one of this run's")


def _create_command_timer(runtime: CommandRuntime, file: ModelFile) -> Timer:
    return lambda repetition: runtime.time_file(file)
