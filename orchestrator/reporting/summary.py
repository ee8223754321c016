"""The summary of a run, which `show` prints and the Python API returns. Its field names are documented JSON keys."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ghostgraft.orchestrator.comparison.results import Comparison, build_comparison
from ghostgraft.orchestrator.config.schema import DEFAULT_MAX_DROP, SearchConfig
from ghostgraft.orchestrator.objectives.scoring import describe_weak_baseline, format_score_formula
from ghostgraft.orchestrator.objectives.selection import (
    count_test_reads,
    get_best_trial,
    get_front_points,
    pair_class_metrics,
)
from ghostgraft.orchestrator.progress import Progress
from ghostgraft.orchestrator.reporting.rank_correlation import RankCorrelation, compute_rank_correlations
from ghostgraft.orchestrator.storage.delivery import (
    Accuracy,
    Delivery,
    Deployment,
    FrontPoint,
    Reference,
    TestResult,
    Verdict,
    VerifiedFile,
    ZoomResult,
)
from ghostgraft.orchestrator.storage.manifest import Manifest, SearchManifest, SelectionPolicyName
from ghostgraft.orchestrator.storage.records import RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import ComparisonRun, Run, SearchRun
from ghostgraft.orchestrator.storage.run_directory import RunDirectory, RunState, read_optional_text
from ghostgraft.orchestrator.storage.run_log import get_interruption_reason, read_progress
from ghostgraft.orchestrator.storage.run_request import read_request
from ghostgraft.workers.jobs import DEFAULT_CONFIDENCE, InputShape, Precision, Preprocess, RuntimeName


class ModelMetrics(Accuracy, frozen=True):
    """One model. Accuracy is on the validation split, and is that of its file once that is verified."""

    plan: str
    params: int
    gflops: float
    score: float
    imgsz: int
    input_shape: InputShape
    precision: Precision = "fp32"
    latency_ms: float | None = None  # before its file is timed, an estimate, and only if the objective is latency
    speedup: float | None = None  # over the teacher in fp32
    speedup_over_reference: float | None = None


class Cost(BaseModel, frozen=True):
    """Job durations, summed over workers."""

    baseline_seconds: float
    search_seconds: float


class Summary(BaseModel, frozen=True):
    """A search or a comparison, in any state."""

    run: Path
    state: RunState
    reason: str | None  # why it stopped or failed, for display only
    stopped: bool  # on request; it stays interrupted until a user resumes it
    resumes_automatically: bool = False  # it is interrupted, and its server will resume it
    progress: Progress | None  # while it runs
    verdict: Verdict | None = None  # of a search that has finished, unless format 1 to 3 finished it
    verdict_reason: str | None = None  # for display only
    selection_failure: str | None = None  # why the last `select` on a server changed nothing
    selection_policy: SelectionPolicyName | None = None  # of a search that has started
    score_formula: str | None = None  # likewise
    max_drop: float
    max_latency: float | None = None
    max_params: int | None = None
    confidence: float = DEFAULT_CONFIDENCE
    runtime: RuntimeName | None = None  # of a search that has started
    is_chosen: bool = False  # the user chose the best model, with `select --point`
    model: Path | None = None  # the best model, for ultralytics
    deployment: Deployment | None = None  # set together with `verdict`, as are `reference`, `zoom` and `weak_classes`
    reference: Reference | None = None
    baseline: ModelMetrics | None = None
    best: ModelMetrics | None = None  # so far
    test: TestResult | None = None
    zoom: list[ZoomResult] = []
    weak_classes: list[str] = []  # the classes that the baseline itself hardly finds
    front: list[FrontPoint] = []  # the cheapest first; empty in a scalarized search
    held_out: int = 0  # validation images that are excluded from ranking, and on which the front is checked
    agreement: list[RankCorrelation] = []
    warning: str | None = None  # why the result is unreliable
    rounds: list[RoundRecord] = []
    trials: int = 0
    failed_trials: int = 0
    cost: Cost = Cost(baseline_seconds=0, search_seconds=0)
    notes: tuple[str, ...] = ()
    preprocess: Preprocess = "none"  # what its models need applied to an input image
    comparison: Comparison | None = None  # replaces `baseline`, `best`, `test` and `rounds`


def summarize_request(directory: RunDirectory) -> Summary:
    """Summarize a submitted run that has not started, and so has no manifest."""
    state = directory.state
    failure = read_optional_text(directory.failure_file) if state == "failed" else None
    config = read_request(directory).config
    max_drop = config.max_drop if isinstance(config, SearchConfig) else DEFAULT_MAX_DROP
    return Summary(**_read_status_fields(directory, state, failure), max_drop=max_drop)


def summarize_run(run: Run) -> Summary:
    reason = run.result.reason if run.result else run.failure or None
    task_fields = _build_search_fields(run) if isinstance(run, SearchRun) else _build_comparison_fields(run)
    return Summary(
        **_read_status_fields(run.directory, run.state, reason),
        **task_fields,
        model=run.model_file if run.last_result else None,
        cost=_compute_cost(run),
        notes=run.manifest.data.notes,
        preprocess=run.manifest.preprocess,
    )


def _read_status_fields(directory: RunDirectory, state: RunState, reason: str | None) -> dict[str, Any]:
    is_interrupted = state == "interrupted"
    is_stopped = is_interrupted and directory.stop_marker.exists()
    return {
        "run": directory.path,
        "state": state,
        "reason": get_interruption_reason(directory) if is_interrupted else reason,
        "stopped": is_stopped,
        "resumes_automatically": is_interrupted and not is_stopped and directory.request_file.exists(),
        "selection_failure": read_optional_text(directory.selection_failure_file) or None,
        "progress": read_progress(directory) if state == "running" else None,
    }


def _build_search_fields(run: SearchRun) -> dict[str, Any]:
    manifest = run.manifest
    trials = run.trials.rows
    front = get_front_points(run)
    baseline, best = _build_model_metrics(run, front) if trials else (None, None)
    return {
        **run.delivery_config.model_dump(include={"max_drop", "max_latency", "max_params", "confidence", "runtime"}),
        **(_build_delivery_fields(run, run.delivery) if run.delivery else {}),
        "selection_policy": manifest.selection_policy,
        "score_formula": format_score_formula(manifest.config),
        "baseline": baseline,
        "best": best,
        "test": run.delivery.test if run.delivery else _build_legacy_test_result(run),
        "front": front,
        "held_out": manifest.data.images["val"] // 2 if manifest.uses_holdout else 0,
        "agreement": compute_rank_correlations(trials, manifest.schedule.last_rung),
        "warning": _find_warning(manifest, baseline.map50 if baseline else None),
        "rounds": [record for record in run.rounds.rows if record.plan],
        "trials": len({trial.trial_id for trial in trials if trial.round}),
        "failed_trials": sum(trial.status == "failed" for trial in trials),
    }


def _build_delivery_fields(run: SearchRun, delivery: Delivery) -> dict[str, Any]:
    return {
        "verdict": delivery.verdict,
        "verdict_reason": delivery.verdict_reason,
        "is_chosen": delivery.selection.chosen_trial is not None,
        "deployment": delivery.deployment.model_copy(update={"path": run.path / delivery.deployment.path}),
        "reference": delivery.reference,
        "zoom": delivery.zoom,
        "weak_classes": delivery.weak_classes,
    }


def _build_comparison_fields(run: ComparisonRun) -> dict[str, Any]:
    comparison = build_comparison(run)
    baseline_map50 = comparison.rows[0].map50
    latest_trainings = {(row.contender, row.seed): row for row in run.auxiliary_jobs.rows if row.kind == "train"}
    return {
        "max_drop": DEFAULT_MAX_DROP,
        "comparison": comparison,
        "warning": _find_warning(run.manifest, baseline_map50.mean if baseline_map50 else None),
        "trials": len(latest_trainings),
        "failed_trials": sum(record.status == "failed" for record in latest_trainings.values()),
    }


def _compute_cost(run: Run) -> Cost:
    teacher_seconds = sum(record.seconds for record in run.auxiliary_jobs.rows if record.kind == "teacher")
    total_seconds = sum(record.seconds for record in [*run.trials.rows, *run.auxiliary_jobs.rows])
    return Cost(baseline_seconds=teacher_seconds, search_seconds=total_seconds - teacher_seconds)


def _find_warning(manifest: Manifest, baseline_map50: float | None) -> str | None:
    # A fine-tuning's baseline is expected to be weak on new images.
    is_fine_tuning = isinstance(manifest, SearchManifest) and manifest.selection_policy == "finetune"
    if not is_fine_tuning and (warning := describe_weak_baseline(baseline_map50)):
        return warning
    may_have_seen_data = manifest.teacher == "given" or (manifest.teacher == "fine-tuned" and manifest.config.fine_tune)
    if manifest.data.has_held_out_split or not may_have_seen_data:
        return None
    return (
        "The data has no validation or test split. If the given model was trained on it, every accuracy here is of "
        "images that it has seen, and says little about new ones. Add a validation split that it has not seen."
    )


def _build_model_metrics(run: SearchRun, front: list[FrontPoint]) -> tuple[ModelMetrics, ModelMetrics]:
    """Return the metrics of the baseline and of the best model.

    Without verified files, the baseline's latency is the one that was measured with the best or the cheapest model.
    """
    best_trial = get_best_trial(run)
    if run.delivery:
        baseline = _describe_model(run, run.baseline, run.delivery.baseline_file)
        return baseline, _describe_model(run, best_trial, run.delivery.best_file)
    baseline, best = _describe_model(run, run.baseline), _describe_model(run, best_trial)
    if not front:
        return baseline, best
    point = next((point for point in front if point.name == best_trial.name), front[0])
    if not (point.latency_ms and point.speedup):
        return baseline, best
    baseline = baseline.model_copy(update={"latency_ms": point.latency_ms * point.speedup, "speedup": 1.0})
    if not best.plan:
        return baseline, baseline
    return baseline, best.model_copy(update={"latency_ms": point.latency_ms, "speedup": point.speedup})


def _describe_model(run: SearchRun, trial: TrialRecord, file: VerifiedFile | None = None) -> ModelMetrics:
    fields = trial.model_dump(exclude={"precision"}) | (dict(file) if file else {})  # a trial's is that of detection
    return ModelMetrics(**fields, imgsz=run.get_imgsz(trial), input_shape=run.get_input_shape(trial))


def _build_legacy_test_result(run: SearchRun) -> TestResult | None:
    """Formats 1 to 3 evaluated torch models, and stored only the interval in result.json."""
    result = run.last_result
    if not result or not result.interval:
        return None
    test_records = {row.trial_name: row for row in run.auxiliary_jobs.rows if row.kind == "test" and not row.file_name}
    baseline_record = test_records[run.baseline.name]
    best_record = test_records[result.best]
    baseline = Accuracy(**dict(baseline_record))
    best = Accuracy(**dict(best_record))
    return TestResult(
        images=run.manifest.data.images["test"],
        baseline=baseline,
        best=best,
        difference=best.map50_95 - baseline.map50_95,
        interval=result.interval,
        reads=count_test_reads(run),
        classes=pair_class_metrics(run.manifest.classes, baseline_record, best_record),
    )
