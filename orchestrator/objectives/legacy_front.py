"""The front of a search that formats 1 to 3 finished. They stored its measurements, and not the decisions."""

from collections.abc import Sequence

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.acceptance import (
    Rejection,
    find_class_violation,
    find_drop_violation,
    find_gain_violation,
    find_violated_limit,
)
from ghostgraft.orchestrator.objectives.front import ParetoFront, create_front_point, number_points
from ghostgraft.orchestrator.objectives.scoring import compute_cost_ratio, compute_drop, get_map50_95
from ghostgraft.orchestrator.storage.delivery import FrontPoint
from ghostgraft.orchestrator.storage.records import AuxiliaryJobKind, AuxiliaryJobRecord, JobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun

type _Attempts = dict[tuple[AuxiliaryJobKind, str | None], AuxiliaryJobRecord]

_VERIFICATION_NAMES: dict[AuxiliaryJobKind, str] = {"check": "accuracy check", "speed": "latency measurement"}


def list_verified_trials(run: SearchRun) -> list[TrialRecord]:
    """Return the trials of `run` that its release verified, and so none that a failed `select` or a resume added."""
    trial_names = {trial_name for kind, trial_name in _collect_attempts(run) if kind in _VERIFICATION_NAMES}
    return [trial for trial in run.trials.rows if trial.name in trial_names] or run.trials.rows


def build_legacy_points(run: SearchRun, kept_trials: Sequence[TrialRecord]) -> list[FrontPoint]:
    """Return the front of the `kept_trials` of `run`, cheapest first, under the rules that chose its model."""
    attempts = _collect_attempts(run)
    points = [_build_point(run, trial, attempts) for trial in ParetoFront(run, kept_trials).find_candidates()]
    return number_points(sorted(points, key=lambda point: compute_cost_ratio(run.manifest.config, point, run.baseline)))


def _collect_attempts(run: SearchRun) -> _Attempts:
    return {(row.kind, row.trial_name): row for row in run.auxiliary_jobs.rows if not row.file_name}


def _build_point(run: SearchRun, trial: TrialRecord, attempts: _Attempts) -> FrontPoint:
    config, class_names = run.manifest.config, run.manifest.classes
    completed = {key: record for key, record in attempts.items() if not record.error}
    check, baseline_check = completed.get(("check", trial.name)), completed.get(("check", run.baseline.name))
    evaluation, baseline_evaluation = (check, baseline_check) if check and baseline_check else (trial, run.baseline)
    timing = completed.get(("speed", trial.name), trial)
    spread = (timing.speedup_low, timing.speedup_high) if timing.speedup_low and timing.speedup_high else None
    rejection = (
        _find_failed_verification(trial, attempts)
        or find_drop_violation(config, evaluation, baseline_evaluation)
        or find_class_violation(config, class_names, evaluation, baseline_evaluation)
        or find_class_violation(config, class_names, trial, run.baseline)
        or _find_noise_violation(config, evaluation, baseline_evaluation)
        or find_violated_limit(config, trial.params, timing.latency_ms)
        or find_gain_violation(config, trial.model_copy(update={"speedup": timing.speedup}), run.baseline)
    )
    if not rejection and spread and spread[0] <= 1:
        percentiles = f"10th to 90th percentile {spread[0]:.2f}x to {spread[1]:.2f}x"
        rejection = Rejection("no_gain", f"speed-up {timing.speedup:.2f}x, {percentiles}: not significant")
    return create_front_point(
        run.manifest.schedule,
        trial,
        rejection,
        map50_95=get_map50_95(evaluation),
        drop=compute_drop(evaluation, baseline_evaluation),
        latency_ms=timing.latency_ms,
        speedup=timing.speedup,
        spread=spread,
    )


def _find_failed_verification(trial: TrialRecord, attempts: _Attempts) -> Rejection | None:
    for kind, verification_name in _VERIFICATION_NAMES.items():
        record = attempts.get((kind, trial.name))
        if record and record.error:
            return Rejection("failed", f"{verification_name} failed: {record.error.splitlines()[0]}")
    return None


def _find_noise_violation(config: SearchConfig, evaluation: JobRecord, baseline: JobRecord) -> Rejection | None:
    drop, standard_error = compute_drop(evaluation, baseline), 100 * (evaluation.noise or 0)
    if drop + min(standard_error, config.max_drop / 2) <= config.max_drop:
        return None
    loss = f"loses {drop:.2f} points of mAP50-95, standard error {standard_error:.2f}"
    return Rejection("within_noise", f"{loss}: within noise of max_drop={config.max_drop}")
