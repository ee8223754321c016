"""The jobs of `select`: training stopped trials to the end, and delivering again."""

from collections.abc import Iterable
from dataclasses import replace

from ghostgraft.orchestrator.delivery.deliverer import Deliverer, Verification
from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.objectives.scoring import compute_cost_ratio, compute_score
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.search.protocols import Candidate, create_protocol
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.records import JobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import Job, Pool


def select_model(run: SearchRun, watcher: Watcher, pool: Pool, latency_pool: Pool | None = None) -> RunResult:
    """Deliver a finished search again, under `run.selection`. This only adds rows and weights to the run.

    Args:
        run: Is held for writing.
        watcher: Receives the progress.
        pool: Runs the jobs.
        latency_pool: Times the files. By default, `pool` does.

    Raises:
        InputError: No model within `max_drop` meets `max_latency` and `max_params`.
    """
    assert run.last_result
    job_runner = JobRunner(run, watcher)
    deliverer = Deliverer(run, job_runner, pool, latency_pool or pool)
    trial_names = list(run.selection.trials_to_complete)
    while True:
        _complete_trials(run, trial_names, job_runner, pool)
        verification = deliverer.verify_candidates()
        if not run.selection.chosen_trial:
            verification.check_limits_reachable()
        # The stored front only predicts which point is accepted first. One whose completion once failed stays stopped.
        trial_name = _find_stopped_choice(verification)
        if not trial_name or trial_name in trial_names:
            return RunResult.from_delivery(deliverer.deliver_file(verification), run.last_result.reason)
        trial_names.append(trial_name)


def _find_stopped_choice(verification: Verification) -> str | None:
    """Return the name of the first trial of the fallback order, if it was stopped early."""
    trial_name = verification.fallback_order[0].trial.name
    return next((point.name for point in verification.front if point.name == trial_name and point.stopped_early), None)


def _complete_trials(run: SearchRun, trial_names: Iterable[str], job_runner: JobRunner, pool: Pool) -> None:
    """Run all remaining steps of each trial as one job.

    Its row has the finalists' rung, which strategies and promotion ignore, so the search's replay is unchanged.
    """
    config, schedule = run.manifest.config, run.manifest.schedule
    protocol = create_protocol(run)
    rung = schedule.last_rung + 1
    trials_by_job: dict[Job, TrialRecord] = {}
    for trial in map(run.get_trial, trial_names):
        weights = run.get_weights_path(trial.artifact)
        candidate = Candidate(Plan.parse(trial.plan), trial.round, trial.parent, previous_weights=weights)
        steps = sum(schedule.rung_steps[trial.rung + 1 :]) + schedule.finalist_steps
        job = protocol.create_job(candidate, trial.rung + 1)
        trials_by_job[replace(job, name=candidate.format_job_name(rung), steps=steps)] = trial

    def build_row(job: Job, record: JobRecord) -> TrialRecord:
        trial = trials_by_job[job]
        cost_ratio = compute_cost_ratio(config, trial, run.baseline)
        score = compute_score(config, record.map50 or 0, record.map50_95 or 0, cost_ratio)
        estimates = trial.model_dump(include={"latency_ms", "speedup"})
        return trial.model_copy(update=dict(record) | estimates | {"rung": rung, "score": score})

    jobs = list(trials_by_job)
    job_runner.eta.remaining_work = sum(job_runner.estimate_work(job.steps, type(job)) for job in jobs)
    job_runner.run_jobs("Training stopped trials to the end", jobs, pool, run.trials, build_row, required=True)
