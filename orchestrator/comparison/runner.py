"""Running a comparison: every entry is trained, tested and timed with every seed."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ghostgraft.errors import SearchError
from ghostgraft.orchestrator.comparison.results import find_best_training, get_completed_jobs
from ghostgraft.orchestrator.execution.cost_estimate import CostEstimate
from ghostgraft.orchestrator.execution.job_names import LATENCY_PREFIX, PROFILE_PREFIX, TEST_PREFIX, TRAINING_PREFIX
from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.records import AuxiliaryJobKind, AuxiliaryJobRecord
from ghostgraft.orchestrator.storage.run import ComparisonRun
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import EvaluateTest, Job, MeasureLatency, Pool, ProfileTraining, Train

# Trainings between two rounds of tests. With fewer, workers would often wait for the slowest job.
_TRAININGS_PER_WORKER = 8
_LATENCY_REPETITIONS = 10  # at least 20 frames, however slow the model

type _JobFactory = Callable[..., Job]


class ComparisonRunner:
    """Runs the phases of `run`, and reports to `watcher`. Call the public methods in the order of their definition."""

    def __init__(self, run: ComparisonRun, watcher: Watcher) -> None:
        self._run = run
        self._watcher = watcher
        self._entries = run.manifest.entries
        self._seeds = run.manifest.config.seed_range
        self._training_steps = run.manifest.schedule.training_steps
        self._job_runner = JobRunner(run, watcher)
        self._training_work = self._job_runner.estimate_work(self._training_steps, Train)

    def report_estimate(self, pool: Pool, worker_count: int) -> None:
        """Profile each entry in `pool`, and report the cost of the remaining trainings on `worker_count` workers."""
        pending_counts = [
            len(self._seeds) - len(get_completed_jobs(self._run, "train", entry)) for entry in self._entries
        ]
        if not any(pending_counts):
            return
        estimate = CostEstimate(self._run.manifest, self._watcher, is_upper_bound=False)
        estimate.report_trainings(sum(pending_counts))
        jobs = [
            self._create_job(ProfileTraining, PROFILE_PREFIX, entry_index, self._seeds[0])
            for entry_index in range(len(self._entries))
        ]
        profiles = self._run_jobs("Profiling training", "probe", jobs, pool, required=True)
        durations = []
        for profile, pending_count in zip(profiles, pending_counts, strict=True):
            durations += [estimate.estimate_seconds(self._training_work, profile)] * pending_count
        estimate.report_duration(max(sum(durations) / worker_count, *durations), worker_count, profiles[0].device)

    def train_entries(self, pool: Pool, worker_count: int) -> None:
        """Train and test a few seeds at a time on the `worker_count` workers of `pool`, so the table fills early."""
        work_per_seed = self._training_work + 2 * self._job_runner.estimate_work(0)
        self._job_runner.eta.remaining_work = len(self._entries) * len(self._seeds) * work_per_seed
        create_training = partial(
            Train, steps=self._training_steps, completed_steps=0, total_steps=self._training_steps
        )
        seeds_per_batch = max(math.ceil(_TRAININGS_PER_WORKER * (worker_count - 1) / len(self._entries)), 1)
        for start in range(0, len(self._seeds), seeds_per_batch):
            seeds = self._seeds[start : start + seeds_per_batch]
            jobs = [
                self._create_job(create_training, TRAINING_PREFIX, entry_index, seed, entry.initial_weights)
                for seed in seeds
                for entry_index, entry in enumerate(self._entries)
            ]
            seed_numbers = f"seeds {start + 1} to {start + len(seeds)}" if len(seeds) > 1 else f"seed {start + 1}"
            self._run_jobs(f"Training, {seed_numbers} of {len(self._seeds)}", "train", jobs, pool)
            jobs = self._create_evaluation_jobs(EvaluateTest, TEST_PREFIX, seeds)
            self._run_jobs("Scoring on the test split", "test", jobs, pool)

    def measure_latency(self, pool: Pool) -> None:
        """Time every trained model. `pool` must have one worker, so that all are timed alone and on one machine."""
        create_measurement = partial(MeasureLatency, runtime="torch", has_baseline=False, steps=_LATENCY_REPETITIONS)
        jobs = self._create_evaluation_jobs(create_measurement, LATENCY_PREFIX, self._seeds)
        self._run_jobs("Measuring latency", "speed", jobs, pool)

    def create_result(self) -> RunResult:
        """Return the result, or raise SearchError if the latest attempt at any job failed."""
        latest_attempts = {record.name: record for record in self._run.auxiliary_jobs.rows}
        failures = [(name, record.error) for name, record in latest_attempts.items() if record.error]
        if failures:
            job_name, error = failures[0]
            raise SearchError(
                f"{len(failures)} of its jobs failed, such as {job_name}: {error.splitlines()[0]} "
                "`ghostgraft show` has the other results, and `ghostgraft resume` retries the failed jobs."
            )
        best_training = find_best_training(self._run, self._entries)
        assert best_training
        return RunResult(best=best_training.name, reason="every model is trained, tested and timed")

    def _create_evaluation_jobs(self, job_factory: _JobFactory, prefix: str, seeds: range) -> list[Job]:
        """Return a job on the weights of each completed training with one of `seeds`."""
        jobs = [
            self._create_job(job_factory, prefix, entry_index, training.seed or 0, training.artifact)
            for entry_index, entry in enumerate(self._entries)
            for training in get_completed_jobs(self._run, "train", entry)
            if training.seed in seeds
        ]
        return sorted(jobs, key=lambda job: job.seed)  # so that drift in a machine's speed affects all entries alike

    def _create_job(
        self, job_factory: _JobFactory, prefix: str, entry_index: int, seed: int, weights_name: str | None = None
    ) -> Job:
        entry = self._entries[entry_index]
        return job_factory(
            name=f"{prefix}-{entry.label}-{seed}",
            plan=Plan.parse(entry.plan),
            model_index=entry_index,
            seed=seed,
            weights=(self._run.get_weights_path(weights_name),) if weights_name else (),
        )

    def _run_jobs(
        self, activity: str, kind: AuxiliaryJobKind, jobs: Sequence[Job], pool: Pool, required: bool = False
    ) -> list[AuxiliaryJobRecord]:
        return self._job_runner.run_auxiliary_jobs(
            activity,
            kind,
            jobs,
            pool,
            get_columns=lambda job: {"contender": self._entries[job.model_index].label, "seed": job.seed},
            required=required,
        )
