"""The jobs of `finetune`. The run's teacher is the starting model, and its candidate is that model trained further."""

from ghostgraft.orchestrator.delivery.deliverer import Deliverer
from ghostgraft.orchestrator.delivery.file_jobs import CandidateFile
from ghostgraft.orchestrator.execution.job_names import BUILD_PREFIX, TRAINING_PREFIX
from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.objectives.scoring import compute_score
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.protocols import Candidate
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, JobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import Distill, Job, Pool, Train

STARTING_FILE_ARTIFACT = "starting-file.safetensors"  # in weights/: a copy of the starting model's verified file


class FineTuner:
    """Runs the phases of `run`, and reports to `watcher`. Resuming runs them again over the stored jobs."""

    def __init__(self, run: SearchRun, watcher: Watcher) -> None:
        self._run = run
        self._watcher = watcher
        self._job_runner = JobRunner(run, watcher)

    def train_model(self, pool: Pool) -> TrialRecord:
        """Score the starting model, train it in `pool` as one job per checkpoint interval, and return its trial."""
        run, schedule = self._run, self._run.manifest.schedule
        intervals = schedule.get_teacher_intervals()
        self._job_runner.eta.remaining_work = sum(self._job_runner.estimate_work(len(steps)) for steps in intervals)
        weights = (run.get_teacher_weights(),)
        candidate = Candidate(Plan(), round=0)
        scoring_job = Distill(name=candidate.format_job_name(0), plan=Plan(), weights=weights)
        baseline = self._run_trial("Scoring the starting model", scoring_job, candidate, pool)
        self._watcher.say(f"Starting model: mAP50-95 {baseline.map50_95:.3f} on the new validation images.")

        candidate = Candidate(Plan(), round=1)
        previous_records: list[JobRecord] = []
        for interval in intervals:
            is_last = interval is intervals[-1]
            job = Train(
                name=candidate.format_job_name(0) if is_last else f"{TRAINING_PREFIX}-{interval.stop}",
                plan=Plan(),
                weights=weights,
                steps=len(interval),
                completed_steps=interval.start,
                total_steps=schedule.training_steps,
                seed=run.manifest.config.seed,
            )
            activity = f"Fine-tuning, epoch {interval.start // schedule.steps_per_epoch + 1} of {schedule.epoch_count}"
            record: JobRecord
            if is_last:
                record = self._run_trial(activity, job, candidate, pool)
            else:
                [record] = self._job_runner.run_auxiliary_jobs(activity, "train", [job], pool, required=True)
            self._job_runner.delete_artifacts(previous_records)
            previous_records = [record]
            weights = (run.get_weights_path(record.artifact),)
        trial = run.get_trial(candidate.format_job_name(0))
        self._watcher.say(f"Fine-tuned model: mAP50-95 {trial.map50_95:.3f}, after {schedule.training_steps:,} steps.")
        return trial

    def deliver_model(self, trial: TrialRecord, pool: Pool, latency_pool: Pool | None = None) -> RunResult:
        """Deliver the fine-tuned `trial`, or the starting model if `trial` is beyond the budget.

        Args:
            trial: From `train_model`.
            pool: Builds and evaluates the files.
            latency_pool: Times them. By default, `pool` does.
        """
        self._record_starting_file()
        deliverer = Deliverer(self._run, JobRunner(self._run, self._watcher), pool, latency_pool or pool)
        verification = deliverer.verify_fine_tuned(trial, self._run.manifest.starting_float_level)
        delivery = deliverer.deliver_file(verification)
        if delivery.best_file.trial_name == trial.name:
            return RunResult.from_delivery(delivery, "the fine-tuned model is delivered")
        causes = [f"on the test split, {veto.reason}" for veto in delivery.test.vetoes]
        causes += [f"on the validation split, {item.reason}" for item in verification.rejections.values() if item]
        reason = f"the starting model is delivered, and the fine-tuned model is rejected: {'; '.join(causes)}"
        return RunResult.from_delivery(delivery, reason)

    def _record_starting_file(self) -> None:
        """Store the deployed file as the baseline's build, since a new build would calibrate INT8 on the new images."""
        run = self._run
        file = CandidateFile(run.baseline, run.manifest.config.precisions[0], run.manifest.starting_float_level)
        name = f"{BUILD_PREFIX}-{file.name}"
        is_recorded = any(record.name == name for record in run.auxiliary_jobs.rows)
        if is_recorded or not run.get_weights_path(STARTING_FILE_ARTIFACT).exists():  # formats 1 to 3 have no file
            return
        record = AuxiliaryJobRecord(
            name=name,
            plan="",
            status="completed",
            kind="build",
            started=run.baseline.started,
            artifact=STARTING_FILE_ARTIFACT,
            trial_name=run.baseline.name,
            file_name=file.name,
        )
        run.auxiliary_jobs.append(record)

    def _run_trial(self, activity: str, job: Job, candidate: Candidate, pool: Pool) -> TrialRecord:
        manifest = self._run.manifest

        def build_row(job: Job, record: JobRecord) -> TrialRecord:
            score = compute_score(manifest.config, record.map50 or 0, record.map50_95 or 0, 1)
            columns = dict(record) | dict(manifest.space.size(job.plan))
            return TrialRecord(**columns, trial_id=candidate.trial_id, round=candidate.round, rung=0, score=score)

        [trial] = self._job_runner.run_jobs(activity, [job], pool, self._run.trials, build_row, required=True)
        return trial
