"""The search loop. Resuming runs the same loop over a store that is not empty."""

from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

from ghostgraft.errors import SearchError
from ghostgraft.orchestrator.config.schedule import Schedule
from ghostgraft.orchestrator.delivery.deliverer import Deliverer
from ghostgraft.orchestrator.delivery.reference import TeacherFiles, check_latency_reachable
from ghostgraft.orchestrator.execution.cost_estimate import CostEstimate
from ghostgraft.orchestrator.execution.job_names import BLOCK_FITTING_PREFIX, PROFILE_PREFIX, TEACHER_PREFIX
from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.objectives.cost_model import CostModel
from ghostgraft.orchestrator.objectives.promotion import PromotionRule
from ghostgraft.orchestrator.objectives.scoring import compute_score, describe_weak_baseline, rank_by_score
from ghostgraft.orchestrator.objectives.selection import get_kept_trials, get_run_policy
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.baseline import check_baseline
from ghostgraft.orchestrator.search.protocols import Candidate, ScoringProtocol, create_protocol
from ghostgraft.orchestrator.search.sensitivity import SensitivityAnalysis
from ghostgraft.orchestrator.search.work_estimate import WorkEstimator, balance_steps, list_blocks_to_fit
from ghostgraft.orchestrator.storage.manifest import INITIAL_WEIGHTS_FILE, RunResult
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, JobRecord, RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.orchestrator.strategies import STRATEGIES
from ghostgraft.orchestrator.strategies.base import Done, History, Measurements, Proposal
from ghostgraft.search_spaces.plan import Choice, Plan
from ghostgraft.search_spaces.space import Space
from ghostgraft.workers.jobs import Distill, FitBlock, Job, Pool, ProfileTraining, Train


class SearchRunner:
    """Runs the phases of `run`, and reports to `watcher`. Call the public methods in the order of their definition."""

    def __init__(self, run: SearchRun, watcher: Watcher) -> None:
        self._run = run
        self._watcher = watcher
        self._config = run.manifest.config
        self._schedule = run.manifest.schedule
        self._space = run.manifest.space
        self._policy = get_run_policy(run)
        self._cost_model = CostModel.from_size(self._space, self._config.objective)  # until latency is measured
        self._job_runner = JobRunner(run, watcher)
        self._work_estimator = WorkEstimator(run, self._job_runner)
        self._job_runner.eta.remaining_work = self._work_estimator.estimate_total()

    def report_policy(self) -> None:
        """Tell the user which kind of search this is, and what its rungs are."""
        self._watcher.say(f"{self._policy.describe_search(self._config)} {_describe_rungs(self._schedule)}")

    def report_estimate(self, pool: Pool, worker_count: int, slowdown: float) -> None:
        """Profile a few training steps, and report the cost and the duration of the search.

        Args:
            pool: The teacher's pool.
            worker_count: The number of workers that run trials.
            slowdown: How many times as long a step takes on one of those as in `pool`.
        """
        total_work = self._job_runner.eta.remaining_work
        teacher_work = self._work_estimator.estimate_teacher()
        estimate = CostEstimate(self._run.manifest, self._watcher, is_upper_bound=True)
        estimate.report_trainings(total_work / self._job_runner.estimate_work(self._schedule.training_steps, Train))
        job = ProfileTraining(name=PROFILE_PREFIX, plan=Plan(), seed=self._config.seed)
        [profile] = self._job_runner.run_auxiliary_jobs("Profiling training", "probe", [job], pool, required=True)
        serial_steps = teacher_work + (total_work - teacher_work) * slowdown / worker_count
        estimate.report_duration(estimate.estimate_seconds(serial_steps, profile), worker_count, profile.device)

    def train_teacher(self, pool: Pool) -> None:
        """Train the teacher as one job per checkpoint interval, so that a crash repeats at most one interval."""
        if self._run.manifest.teacher == "given":
            return
        is_fine_tuned = self._run.manifest.teacher == "fine-tuned"
        weights = (self._run.get_weights_path(INITIAL_WEIGHTS_FILE),) if is_fine_tuned else ()
        previous_record: AuxiliaryJobRecord | None = None
        for interval in self._schedule.get_teacher_intervals():
            job = Train(
                name=f"{TEACHER_PREFIX}-{interval.stop}",
                plan=Plan(),
                weights=weights,
                steps=len(interval),
                completed_steps=interval.start,
                total_steps=self._schedule.training_steps,
                seed=self._config.seed,
            )
            epoch_number = interval.start // self._schedule.steps_per_epoch + 1
            activity = f"Training the teacher, epoch {epoch_number} of {self._schedule.epoch_count}"
            if previous_record:
                activity += f", mAP50 {previous_record.map50:.3f}"
            [record] = self._job_runner.run_auxiliary_jobs(activity, "teacher", [job], pool, required=True)
            if previous_record:
                self._job_runner.delete_artifacts([previous_record])
            weights = (self._run.get_weights_path(record.artifact),)
            previous_record = record

    def run_search(self, pool: Pool, latency_pool: Pool | None = None) -> RunResult:
        """Run every phase after the teacher's training.

        Args:
            pool: Runs the jobs.
            latency_pool: Runs the latency measurements. By default, `pool` does.
        """
        latency_pool = latency_pool or pool
        self._report_selection()
        self._score_baseline(pool)
        deliverer = Deliverer(self._run, self._job_runner, pool, latency_pool)
        teacher_files = self._find_reference(deliverer)
        space, block_weights = self._fit_blocks(pool)
        analysis = SensitivityAnalysis(self._run, self._job_runner, space, block_weights)
        idle_pool = pool if latency_pool is not pool and self._policy.measures_sensitivity else None
        self._cost_model = analysis.fit_cost_model(latency_pool, teacher_files.fastest_precision, idle_pool)
        if self._cost_model.min_latency_ms and not self._run.rounds.rows:
            check_latency_reachable(self._config.max_latency, self._cost_model.min_latency_ms, teacher_files)
        measurements = None
        if self._policy.measures_sensitivity:
            measurements = analysis.measure_sensitivity(self._cost_model, pool)

        protocol = create_protocol(self._run, block_weights)
        rule = self._policy.create_promotion_rule(self._run)
        done = self._run_rounds(space, measurements, protocol, rule, pool)
        self._run_finalists(protocol, rule, pool)

        return RunResult.from_delivery(deliverer.deliver_file(deliverer.verify_candidates()), done.reason)

    def _find_reference(self, deliverer: Deliverer) -> TeacherFiles:
        teacher_files = deliverer.find_reference()
        reference = teacher_files.reference
        if timing := teacher_files.timings.get(reference):
            self._watcher.say(
                f"Reference: the teacher in {reference.precision}, {timing.latency_ms:.3g} ms, "
                f"{timing.speedup:.2f}x as fast as in fp32, with runtime={self._config.runtime} and "
                f"threads={self._config.thread_count}. Estimates below are over the teacher in "
                f"{teacher_files.fastest_precision}."
            )
        return teacher_files

    def _score_baseline(self, pool: Pool) -> None:
        candidate = Candidate(Plan(), round=0)
        job = Distill(name=candidate.format_job_name(0), plan=Plan(), weights=(self._run.get_teacher_weights(),))
        [baseline] = self._run_trials("Scoring the baseline", {job: candidate}, 0, pool, required=True)
        self._watcher.say(f"Baseline: {self._format_metrics(baseline)}. Workers train on {baseline.device}.")
        check_baseline(self._run.manifest, baseline.map50 or 0)
        if warning := describe_weak_baseline(baseline.map50):
            self._watcher.say(warning)

    def _fit_blocks(self, pool: Pool) -> tuple[Space, dict[Choice, Path]]:
        """Return the space without the replacement blocks that could not be fitted, and the weights of the others."""
        choices = list_blocks_to_fit(self._run.manifest)
        teacher_weights = self._run.get_teacher_weights()
        jobs = [
            FitBlock(
                name=f"{BLOCK_FITTING_PREFIX}-{site}-{option}",
                plan=Plan.from_choices({site: option}),
                weights=(teacher_weights,),
                steps=self._schedule.block_fitting_steps,
                seed=self._config.seed,
            )
            for site, option in choices
        ]
        records = self._job_runner.run_auxiliary_jobs("Fitting replacement blocks", "prepare", jobs, pool)
        block_weights = {
            choice: self._run.get_weights_path(record.artifact)
            for choice, record in zip(choices, records, strict=True)
            if record.artifact
        }
        failed_choices = set(choices) - block_weights.keys()
        space = self._space.restrict_to(set(self._space.choices) - failed_choices)
        if not space.choices:
            raise SearchError(f"No replacement block could be fitted: {records[0].error}")
        return space, block_weights

    def _report_selection(self) -> None:
        selection = self._run.selection
        if selection.limits:
            limits = ", ".join(f"{name}={value}" for name, value in selection.limits.items())
            self._watcher.say(f"Delivery keeps the limits of `ghostgraft select`: {limits}.")
        if selection.chosen_trial:
            self._watcher.say("Delivery keeps the point that was chosen. Run `ghostgraft select` to choose again.")

    def _run_rounds(
        self,
        space: Space,
        measurements: Measurements | None,
        protocol: ScoringProtocol,
        rule: PromotionRule,
        pool: Pool,
    ) -> Done:
        strategy = STRATEGIES[self._config.strategy](space, self._config)
        estimator = self._work_estimator
        self._job_runner.eta.remaining_work = estimator.estimate_rounds() + estimator.estimate_finalists()
        while True:
            history = History.from_records(
                self._run.trials.rows, self._run.rounds.rows, self._schedule.last_rung, measurements
            )
            proposal = strategy.propose(history)
            if not isinstance(proposal, Proposal):
                return proposal
            self._run_round(proposal, protocol, rule, pool)

    def _run_round(self, proposal: Proposal, protocol: ScoringProtocol, rule: PromotionRule, pool: Pool) -> None:
        """Run synchronous successive halving. Promotion waits for the whole rung, so job order has no effect."""
        round_number = len(self._run.rounds.rows) + 1
        parent_id = proposal.parent.trial_id if proposal.parent else None
        parent_weights = self._get_trial_weights(proposal.parent) if proposal.parent else None
        candidates = [
            self._derive_candidate(plan, round_number, proposal.sources[plan])
            if plan in proposal.sources
            else Candidate(plan, round_number, parent_id, parent_weights)
            for plan in proposal.plans
        ]
        rung_trials: list[TrialRecord] = []
        round_trials: list[TrialRecord] = []
        for rung in range(len(self._schedule.rung_steps)):
            if rung:
                candidates = [self._promote_trial(trial, parent_weights) for trial in rule.select_promoted(rung_trials)]
            activity = f"Round {round_number}, rung {rung}" if self._schedule.last_rung else f"Round {round_number}"
            rung_trials = self._run_trials(activity, self._create_jobs(protocol, candidates, rung), rung, pool)
            round_trials += rung_trials
        self._record_round(round_number, rule.select_winner(rung_trials), round_trials)

    def _record_round(self, round_number: int, winner: TrialRecord | None, trials: list[TrialRecord]) -> None:
        winner_columns = winner.model_dump(include={"trial_id", "plan", "score"}) if winner else {}
        self._run.rounds.append(RoundRecord(round=round_number, **winner_columns))
        kept_names = {trial.name for trial in get_kept_trials(self._run, trials)}
        self._job_runner.delete_artifacts(trial for trial in trials if trial.name not in kept_names)
        if winner:
            self._watcher.say(f"Round {round_number}: {self._format_metrics(winner)}")
        elif not any(record.plan for record in self._run.rounds.rows):
            raise SearchError(f"Every candidate failed. The last cause: {self._run.trials.rows[-1].error}")

    def _run_finalists(self, protocol: ScoringProtocol, rule: PromotionRule, pool: Pool) -> None:
        self._job_runner.eta.remaining_work = self._work_estimator.estimate_finalists()
        if not self._schedule.finalist_steps:
            return
        rung = self._schedule.last_rung + 1
        candidates = [self._promote_trial(trial) for trial in rule.select_finalists(self._run.trials.rows)]
        jobs = self._create_jobs(protocol, candidates, rung)
        for trial in rank_by_score(self._run_trials("Distilling the finalists", jobs, rung, pool)):
            self._watcher.say(f"Finalist from round {trial.round}: {self._format_metrics(trial)}")

    def _create_jobs(self, protocol: ScoringProtocol, candidates: list[Candidate], rung: int) -> dict[Job, Candidate]:
        jobs = [protocol.create_job(candidate, rung) for candidate in candidates]
        return dict(
            zip(balance_steps(jobs, self._space) if self._schedule.balances_steps else jobs, candidates, strict=True)
        )

    def _run_trials(
        self, activity: str, candidates_by_job: Mapping[Job, Candidate], rung: int, pool: Pool, required: bool = False
    ) -> list[TrialRecord]:
        def build_row(job: Job, record: JobRecord) -> TrialRecord:
            candidate = candidates_by_job[job]
            score = None
            if record.map50 is not None and record.map50_95 is not None:
                score = compute_score(self._config, record.map50, record.map50_95, self._cost_model(job.plan))
            columns = dict(record) | dict(self._space.size(job.plan))
            columns.update(self._cost_model.estimate_latency(job.plan))
            return TrialRecord(
                **columns,
                trial_id=candidate.trial_id,
                round=candidate.round,
                rung=rung,
                parent=candidate.parent,
                score=score,
            )

        jobs = list(candidates_by_job)
        return self._job_runner.run_jobs(activity, jobs, pool, self._run.trials, build_row, required=required)

    def _derive_candidate(self, plan: Plan, round_number: int, source: TrialRecord) -> Candidate:
        return Candidate(
            plan,
            round_number,
            parent=source.trial_id,
            previous_weights=self._get_trial_weights(source),
            source_plan=None if source.plan == str(plan) else Plan.parse(source.plan),
        )

    def _promote_trial(self, trial: TrialRecord, parent_weights: Path | None = None) -> Candidate:
        plan = Plan.parse(trial.plan)
        return Candidate(plan, trial.round, trial.parent, parent_weights, self._get_trial_weights(trial))

    def _get_trial_weights(self, trial: TrialRecord) -> Path | None:
        return self._run.get_weights_path(trial.artifact) if trial.artifact else None

    def _format_metrics(self, trial: TrialRecord) -> str:
        metrics = [] if self._policy.promotes_by_front else [f"score {trial.score:.4f}"]
        metrics += [f"mAP50-95 {trial.map50_95:.3f}", f"{trial.params:,} parameters"]
        if trial.speedup:
            metrics.append(f"about {trial.speedup:.1f}x as fast")
        if trial.plan:
            metrics.append(Plan.parse(trial.plan).format_summary())
        return ", ".join(metrics)


def _describe_rungs(schedule: Schedule) -> str:
    if not schedule.last_rung:
        finalists = f", and the finalists for {schedule.finalist_steps} more" if schedule.finalist_steps else ""
        return f"Each round trains its plans for about {schedule.rung_steps[0]} steps{finalists}."
    total_steps = ", ".join(map(str, accumulate(schedule.rung_steps)))
    if schedule.finalist_steps:
        total_steps += f"; finalists {sum(schedule.rung_steps) + schedule.finalist_steps}"
    promoted = "the best plans are" if schedule.reduction_factor > 1 else "with early_stopping=False, all plans are"
    return (
        f"A rung is a stage of successive halving: after each, {promoted} trained further. "
        f"Total steps by rung: {total_steps}."
    )
