"""Running each job once: a recorded job is answered from the store, and a new one is recorded when it ends."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import SearchError
from ghostgraft.orchestrator.progress import EtaEstimator, Progress, Watcher
from ghostgraft.orchestrator.storage.records import AuxiliaryJobKind, AuxiliaryJobRecord, JobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import Run
from ghostgraft.orchestrator.storage.table import Table
from ghostgraft.text import replace_surrogates
from ghostgraft.workers.jobs import (
    Checkpoint,
    FitBlock,
    Job,
    JobEvent,
    JobResult,
    LostAttempt,
    MeasureLatency,
    Pool,
    ProfileTraining,
    TimeFiles,
    Train,
)

# Approximate costs in training steps, for the estimate of the remaining time.
_BLOCK_FITTING_STEP_COST = 0.1
_VALIDATION_BATCH_COST = 0.4


@dataclass(frozen=True)
class _StartedBatch:
    """A pool whose one batch is already running."""

    events: Iterator[tuple[Job, JobEvent]]

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobEvent]]:
        return self.events


class JobRunner:
    """Runs the jobs of `run`, stores their records, and reports their progress to `watcher`.

    Attributes:
        eta: The estimate of the remaining time. The caller sets its `remaining_work`.
    """

    def __init__(self, run: Run, watcher: Watcher) -> None:
        self._run = run
        self._watcher = watcher
        # A failed trial is a result. A failed auxiliary job is retried, because other jobs depend on it.
        final_records = [*run.trials.rows, *(row for row in run.auxiliary_jobs.rows if not row.error)]
        self._records_by_name: dict[str, Any] = {record.name: record for record in final_records}
        self._last_seconds_by_plan = {trial.plan: trial.seconds for trial in run.trials.rows}
        self.eta = EtaEstimator()

    def estimate_work(self, steps: int, job_type: type[Job] = Job) -> float:
        """Return the cost, in training steps, of a job of `job_type` that takes `steps` steps and is then validated."""
        manifest = self._run.manifest
        validation_cost = _VALIDATION_BATCH_COST * manifest.data.images["val"] / manifest.batch
        validates_each_epoch = job_type is Train and manifest.config.keep == "best"
        validation_count = 1 + (steps / manifest.schedule.steps_per_epoch if validates_each_epoch else 0)
        step_cost = _BLOCK_FITTING_STEP_COST if job_type is FitBlock else 1
        return validation_count * validation_cost + steps * step_cost

    def run_auxiliary_jobs(
        self,
        activity: str,
        kind: AuxiliaryJobKind,
        jobs: Sequence[Job],
        pool: Pool,
        *,
        get_columns: Callable[[Job], Mapping[str, Any]] = lambda job: {},
        required: bool = False,
        sequential: bool = False,
    ) -> list[AuxiliaryJobRecord]:
        """Run jobs that are not trials. The arguments that are not listed here are those of `run_jobs`.

        Args:
            kind: The value of the records' `kind` column.
            get_columns: Returns the further columns of a job's record, such as `trial_name`.
        """

        def build_row(job: Job, record: JobRecord) -> AuxiliaryJobRecord:
            return AuxiliaryJobRecord(**dict(record), kind=kind, **get_columns(job))

        table = self._run.auxiliary_jobs
        return self.run_jobs(activity, jobs, pool, table, build_row, required=required, sequential=sequential)

    def start_auxiliary_jobs(
        self, activity: str, kind: AuxiliaryJobKind, jobs: Sequence[Job], pool: Pool
    ) -> Callable[[], list[AuxiliaryJobRecord]]:
        """Submit the jobs that have no stored row, and return the function that waits for the rows of all.

        The arguments are those of `run_auxiliary_jobs`. `pool` must get no other job until that function returns.
        """
        events = pool.run_jobs([self._attach_checkpoint(job) for job in jobs if job.name not in self._records_by_name])
        return partial(self.run_auxiliary_jobs, activity, kind, jobs, _StartedBatch(events))

    def run_jobs[Row: (AuxiliaryJobRecord, TrialRecord)](
        self,
        activity: str,
        jobs: Sequence[Job],
        pool: Pool,
        table: Table[Row],
        build_row: Callable[[Job, JobRecord], Row],
        *,
        required: bool = False,
        sequential: bool = False,
    ) -> list[Row]:
        """Run the jobs that have no stored row, and return the rows of all jobs, in the order of `jobs`.

        Args:
            activity: What the jobs are for, as shown to the user.
            jobs: The jobs, whose names identify them in the store.
            pool: Runs them.
            table: Receives each row as its job ends.
            build_row: Adds the columns that only the caller knows to a job's record.
            required: If true, a failure raises SearchError and is not recorded, so that resuming retries the job.
            sequential: If true, the jobs run one at a time, as latency measurements must.
        """
        pending_jobs = [job for job in jobs if job.name not in self._records_by_name]
        # Longest first: a long job that starts last leaves the other workers idle.
        pending_jobs.sort(key=lambda job: -self._last_seconds_by_plan.get(str(job.plan), 0))
        self.eta.skip_work(self._sum_work(jobs) - self._sum_work(pending_jobs))
        done_count = len(jobs) - len(pending_jobs)
        if pending_jobs:
            self._watcher.progress(Progress(activity, done_count, len(jobs), self.eta.seconds_left))
        batches = [[job] for job in pending_jobs] if sequential else [pending_jobs]
        for batch in batches:
            for job, result in self._run_batch(batch, pool):
                if result.error and required:
                    raise SearchError(f"{activity} failed: {result.error}")
                self._store_row(job, build_row(job, self._save_result(job, result)), table)
                if result.error:
                    self._watcher.say(f"{activity}: {job.plan or job.name} failed. {result.error.splitlines()[0]}")
                self._update_eta(job, result.seconds)
                done_count += 1
                self._watcher.progress(Progress(activity, done_count, len(jobs), self.eta.seconds_left))
        return [self._records_by_name[job.name] for job in jobs]

    def delete_artifacts(self, records: Iterable[JobRecord]) -> None:
        """Delete the weights of `records`. No job that is still to run may need them."""
        for record in records:
            if record.artifact:
                self._run.get_weights_path(record.artifact).unlink(missing_ok=True)

    def _run_batch(self, jobs: Sequence[Job], pool: Pool) -> Iterator[tuple[Job, JobResult]]:
        """Yield each job's result, and store its checkpoints and lost attempts as they arrive."""
        jobs_by_name = {job.name: job for job in jobs}
        for job, event in pool.run_jobs([self._attach_checkpoint(job) for job in jobs]):
            if isinstance(event, Checkpoint):
                write_atomically(self._get_checkpoint_path(job), event.content)
            elif isinstance(event, LostAttempt):
                self._run.auxiliary_jobs.append(AuxiliaryJobRecord(**dict(self._save_result(job, event)), kind="lost"))
                self._watcher.say(f"{job.name} on {event.worker} runs again. {str(event.error).splitlines()[0]}")
            else:
                yield jobs_by_name[job.name], event

    def _attach_checkpoint(self, job: Job) -> Job:
        checkpoint_path = self._get_checkpoint_path(job)
        return replace(job, weights=(*job.weights, checkpoint_path)) if checkpoint_path.exists() else job

    def _get_checkpoint_path(self, job: Job) -> Path:
        return self._run.get_weights_path(f"{job.name}.checkpoint.safetensors")

    def _save_result(self, job: Job, result: JobResult) -> JobRecord:
        """Write the artifact and return the record that names it, so that no stored row names a missing file."""
        artifact_name = None
        if result.artifact:
            artifact_name = f"{job.name}.safetensors"
            write_atomically(self._run.get_weights_path(artifact_name), result.artifact)
        columns = dict(result)
        columns.update(artifact=artifact_name, error=result.error and replace_surrogates(result.error))
        return JobRecord(
            **columns,
            name=job.name,
            plan=str(job.plan),
            steps=job.steps,
            status="failed" if result.error else "completed",
        )

    def _store_row[Row: (AuxiliaryJobRecord, TrialRecord)](self, job: Job, row: Row, table: Table[Row]) -> None:
        self._records_by_name[job.name] = row
        table.append(row)
        if isinstance(row, TrialRecord):
            self._last_seconds_by_plan[row.plan] = row.seconds
        self._get_checkpoint_path(job).unlink(missing_ok=True)

    def _sum_work(self, jobs: Iterable[Job]) -> float:
        return sum(self.estimate_work(job.steps, type(job)) for job in jobs)

    def _update_eta(self, job: Job, seconds: float) -> None:
        work = self.estimate_work(job.steps, type(job))
        if isinstance(job, ProfileTraining | MeasureLatency | TimeFiles):
            self.eta.exclude_work(work, seconds)
        else:
            self.eta.record_work(work, seconds)


def require_any_success(records: Sequence[AuxiliaryJobRecord], activity: str) -> list[AuxiliaryJobRecord]:
    """Return the `records` that have no error.

    Raises:
        SearchError: All jobs of `activity` failed. The cause is then not in their plans, and resuming retries them.
    """
    if records and all(record.error for record in records):
        raise SearchError(f"{activity} failed for every plan: {records[0].error}")
    return [record for record in records if not record.error]
