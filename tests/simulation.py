"""The real runners and store, over a pool that computes each job's result from a table."""

import json
import os
import random
from contextlib import contextmanager
from functools import partial

import numpy as np

from ghostgraft.environment import override_attribute
from ghostgraft.orchestrator.comparison.runner import ComparisonRunner
from ghostgraft.orchestrator.comparison.table_export import write_tables
from ghostgraft.orchestrator.config.loading import apply_resume_settings, load_config
from ghostgraft.orchestrator.config.schedule import TrainingSchedule
from ghostgraft.orchestrator.config.schema import ComparisonConfig
from ghostgraft.orchestrator.delivery import file_checks, veto
from ghostgraft.orchestrator.delivery.deployment import write_deployment
from ghostgraft.orchestrator.delivery.reselection import create_selection
from ghostgraft.orchestrator.objectives.policy import choose_policy_name, get_policy
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.reselection import select_model
from ghostgraft.orchestrator.search.runner import SearchRunner
from ghostgraft.orchestrator.storage.manifest import ComparisonManifest, DatasetRecord, SearchManifest
from ghostgraft.orchestrator.storage.records import ComparisonEntry
from ghostgraft.orchestrator.storage.run import ComparisonRun, open_run
from ghostgraft.orchestrator.storage.run_writer import create_run, finish_run, mark_running, reopen_run
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Layer, LayerCost, Space
from ghostgraft.workers.inference.model_file import ModelFile
from ghostgraft.workers.jobs import (
    BuildFile,
    EvaluateFile,
    EvaluateTest,
    FileTiming,
    FitBlock,
    JobResult,
    MeasureLatency,
    MeasureSensitivity,
    ProfileTraining,
    TimeFiles,
)
from ghostgraft.workers.tasks.accuracy_comparison import compare_accuracy
from ghostgraft.workers.tasks.metrics import Matches

BASELINE_ACCURACY = 0.5
OPTION_COSTS = {"ghost": LayerCost(params=10, gflops=0.5), "wide": LayerCost(params=110, gflops=2)}
PACKED_MATCHES = Matches(np.array([0]), np.array([0]), np.ones((1, 10), bool), np.array([[1]])).to_bytes()

SCORE_OFFSETS = (0.25, -0.5)  # of every calibrated file

_OBJECT_COUNT = 101  # of each class, so that one more hit adds exactly one of AP's 101 recall points
_EPOCH_COUNT = 40
_STEPS_PER_EPOCH = 10
_MODEL_SPEC = {"classes": ["crack", "chip"]}


class SimulatedCrash(BaseException):
    """Ends the driver as a kill would, with no failure recorded."""


class RecordingWatcher(Watcher):
    def __init__(self):
        self.messages = []

    def say(self, message):
        self.messages.append(message)


def create_latency_result(speedup):
    """Return the latency measurement of a model whose baseline takes 10 ms."""
    return JobResult(
        latency_ms=10 / speedup, speedup=speedup, speedup_low=0.98 * speedup, speedup_high=1.02 * speedup, seconds=1
    )


def create_matches(class_ap, recall=0.9, image_count=1):
    """Return the matches of a model. With one image, every bootstrap resample is the same, so they have no noise.

    Args:
        class_ap: The AP50-95 of each class, which is rounded to a multiple of 1/1010.
        recall: At any confidence below 0.9. Each class also has one false alarm.
        image_count: The objects are spread evenly over this many images.
    """
    class_count = len(class_ap)
    object_indices = np.arange(_OBJECT_COUNT)
    objects = np.repeat(np.bincount(object_indices % image_count)[:, None], class_count, axis=1)

    def create_detections(hits_by_class, **fields):
        row_count = len(hits_by_class[0])
        images = np.tile(np.arange(row_count) % image_count, class_count)
        classes = np.repeat(np.arange(class_count), row_count)
        hits = np.concatenate(hits_by_class)
        return Matches(images, classes, hits, objects, confidences=np.full(len(hits), 0.9), **fields)

    hit_count = round(recall * _OBJECT_COUNT)
    single_label_hits = np.repeat((np.arange(hit_count + 1) < hit_count)[:, None], 10, axis=1)
    cell_indices = np.arange(10 * _OBJECT_COUNT).reshape(_OBJECT_COUNT, 10)
    hits_by_class = [cell_indices < round(cell_indices.size * ap) for ap in class_ap]
    return create_detections(hits_by_class, single_label=create_detections([single_label_hits] * class_count))


def read_file_description(path):
    """Return the `plan`, `precision` and `float_level` of the simulated file in the artifact at `path`."""
    return json.loads(ModelFile.from_bytes(path.read_bytes()).parts["model.onnx"])


class TablePool:
    """A pool with no workers. In a comparison, each seed gains one more point on the test split than the one before.

    Args:
        costs: The points of mAP that each site loses. The option `wide` gains them instead.
        shuffle_seed: Seeds the order in which the results of a batch arrive.
        crash_after: The number of jobs after which `SimulatedCrash` is raised.
        should_fail: Selects the jobs that end with an error.
        int8_speedup: Of an INT8 file over the same model in fp32.
        int8_losses: The points of mAP that an INT8 file loses, by float level.
    """

    def __init__(
        self,
        costs,
        *,
        shuffle_seed=0,
        crash_after=None,
        should_fail=lambda job: False,
        int8_speedup=1,
        int8_losses=(0, 0, 0),
    ):
        self._int8_speedup = int8_speedup
        self._int8_losses = int8_losses
        self.costs = costs
        self.jobs = []
        self._random = random.Random(shuffle_seed)
        self._crash_after = crash_after
        self._should_fail = should_fail

    def run_jobs(self, jobs):
        for job in self._random.sample(list(jobs), len(jobs)):
            if len(self.jobs) == self._crash_after:
                raise SimulatedCrash
            assert all(path.exists() for path in job.weights)
            self.jobs.append(job)
            is_file_job = isinstance(job, BuildFile | EvaluateFile | TimeFiles) and not self._should_fail(job)
            yield job, self.compute_file_result(job) if is_file_job else self.compute_result(job)

    def compute_file_result(self, job):
        """A file's accuracy and latency are those that `compute_result` gives to its plan, changed by INT8."""
        if isinstance(job, BuildFile):
            description = {"plan": str(job.plan), "precision": job.precision, "float_level": job.float_level}
            file = ModelFile("onnx", job.precision, (64, 64), {"model.onnx": json.dumps(description).encode()})
            offsets = SCORE_OFFSETS if job.calibrate_scores else None
            return JobResult(artifact=file.to_bytes(), score_offsets=offsets, seconds=1)
        descriptions = list(map(read_file_description, job.weights))
        if isinstance(job, TimeFiles):
            speedups = list(map(self._compute_file_speedup, descriptions))
            timings = [_create_timing(speedup, speedups[job.reference_index]) for speedup in speedups]
            return JobResult(timings=timings, repetitions=15, threads=1, host="alpha (Simulated CPU)", seconds=1)
        [description] = descriptions
        result = self.compute_result(job)
        if result.error:
            return result
        loss = self._int8_losses[description["float_level"]] / 100 if description["precision"] == "int8" else 0
        class_ap = [ap - loss for ap in result.class_ap or (result.map50_95,) * 2]
        artifact = result.artifact or create_matches(class_ap).to_bytes()
        return result.model_copy(update={"artifact": artifact, "map50_95": result.map50_95 - loss})

    def _compute_file_speedup(self, description):
        job = MeasureLatency(name="file", plan=Plan.parse(description["plan"]), runtime="onnx")
        return self.compute_result(job).speedup * (self._int8_speedup if description["precision"] == "int8" else 1)

    def compute_result(self, job):
        if self._should_fail(job):
            return JobResult(error="OutOfMemoryError: as planned\ntraceback", seconds=1)
        if isinstance(job, FitBlock):
            return JobResult(artifact=b"block", seconds=1)
        if isinstance(job, ProfileTraining):
            return JobResult(fps=160, seconds=1, device="cpu float32")
        if isinstance(job, MeasureLatency) and not job.has_baseline:
            return JobResult(latency_ms=1000 / 160, fps=160, seconds=1, device="cpu float32")
        if isinstance(job, MeasureLatency):
            return create_latency_result(1 / (1 - 0.05 * len(job.plan)))
        points = sum(self.costs[site] * (1 if option == "wide" else -1) for site, option in job.plan)
        if isinstance(job, MeasureSensitivity):
            return JobResult(distance=-points, seconds=1)
        artifact = b"weights" if job.steps else None
        if isinstance(job, EvaluateTest):
            points += job.seed
            artifact = PACKED_MATCHES
        accuracy = BASELINE_ACCURACY + points / 100
        return JobResult(map50=accuracy, map50_95=accuracy, precision=0.9, recall=0.8, artifact=artifact, seconds=1)


def _create_timing(speedup, reference_speedup):
    medians = {"latency": 10 / speedup, "speedup": speedup, "speedup_over_reference": speedup / reference_speedup}
    fields = {"latency_ms" if name == "latency" else name: median for name, median in medians.items()}
    for name, median in medians.items():
        fields |= {f"{name}_low": 0.98 * median, f"{name}_high": 1.02 * median}
    return FileTiming(**fields)


@contextmanager
def _skip_fixed_costs():
    """Skip what takes most of a simulated run's time, and cannot change its result.

    A simulated crash loses no unsynced write, and every bootstrap resample of one image is the same.
    """
    compare_briefly = partial(compare_accuracy, resample_count=8)
    with (
        override_attribute(os, "fsync", lambda descriptor: None),
        override_attribute(file_checks, "compare_accuracy", compare_briefly),
        override_attribute(veto, "compare_accuracy", compare_briefly),
    ):
        yield


@_skip_fixed_costs()
def simulate_run(run_directory, pool, watcher=None, options=("ghost",), search_space=None, **settings):
    """Start a run in `run_directory`, or resume the one that is there, and return it as read from the store.

    Args:
        run_directory: The run's `out`.
        pool: A `TablePool`. The default space has one site for each of its costs.
        watcher: Receives the messages and the progress.
        options: The options of each site. The model has 1,000 parameters, and `ghost` saves 50: 0.003 of score.
        search_space: A `Space` to use in place of the default one.
        settings: Those of a new run, or those of a resume.
    """
    if (run_directory / "run.json").exists():
        run_context = reopen_run(run_directory)
        resume_settings = settings
    else:
        config = load_config({"data": "data", "model": "model", "out": run_directory, "space": "ghost", **settings})
        run_context = create_run(_build_manifest(config, search_space or _build_space(len(pool.costs), options)))
        resume_settings = {}
    with run_context as run, mark_running(run, apply_resume_settings(run.manifest.config, resume_settings)):
        run_phases = _run_comparison if isinstance(run, ComparisonRun) else _run_search
        finish_run(run, run_phases(run, pool, watcher or Watcher()))
    return open_run(run_directory)


@_skip_fixed_costs()
def simulate_selection(run_directory, pool, point=None, **limits):
    """Deliver the finished search in `run_directory` again, as `select` does, and return it as read from the store."""
    with reopen_run(run_directory) as run:
        run.selection = create_selection(run, limits, point)
        result = select_model(run, Watcher(), pool)
        write_deployment(run, result, run.path)
        finish_run(run, result)
    return open_run(run_directory)


def _build_space(site_count, options):
    option_costs = {option: OPTION_COSTS[option] for option in options}
    site = Layer(kind="Conv", size=LayerCost(params=60, gflops=1), options=option_costs)
    stem = Layer(kind="Conv", size=LayerCost(params=1000 - 60 * site_count, gflops=1))
    return Space(layers=[stem, *[site] * site_count])


def _build_manifest(config, space):
    data = DatasetRecord(fingerprint="", images={"train": 160, "val": 16, "test": 16}, notes=())
    common_fields = {"config": config, "imgsz": 64, "teacher": "trained", "data": data, "libraries": {}}
    if isinstance(config, ComparisonConfig):
        entries = [
            ComparisonEntry(
                label=label, model=config.model, plan=plan, model_spec=_MODEL_SPEC, size=space.size(Plan.parse(plan))
            )
            for label, plan in zip("abcdef", ["", *(config.plan or [])], strict=False)
        ]
        schedule = TrainingSchedule(steps_per_epoch=_STEPS_PER_EPOCH, training_steps=_EPOCH_COUNT * _STEPS_PER_EPOCH)
        return ComparisonManifest(**common_fields, schedule=schedule, entries=entries)
    policy_name = choose_policy_name(config)
    return SearchManifest(
        **common_fields,
        selection_policy=policy_name,
        schedule=get_policy(policy_name).create_schedule(config, _EPOCH_COUNT, _STEPS_PER_EPOCH),
        teacher_cpus=1,
        model_spec=_MODEL_SPEC,
        space=space,
    )


def _run_search(run, pool, watcher):
    runner = SearchRunner(run, watcher)
    runner.report_policy()
    if run.manifest.config.preset:
        runner.report_estimate(pool, worker_count=2, slowdown=1)
    runner.train_teacher(pool)
    result = runner.run_search(pool)
    write_deployment(run, result, run.path)
    return result


def _run_comparison(run, pool, watcher):
    runner = ComparisonRunner(run, watcher)
    runner.report_estimate(pool, worker_count=2)
    runner.train_entries(pool, worker_count=2)
    runner.measure_latency(pool)
    write_tables(run)
    return runner.create_result()
