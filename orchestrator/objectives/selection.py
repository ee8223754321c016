"""The models that a search run offers, under its stored selection policy."""

from collections.abc import Sequence

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.objectives.legacy_front import build_legacy_points, list_verified_trials
from ghostgraft.orchestrator.objectives.policy import SelectionPolicy, get_policy
from ghostgraft.orchestrator.storage.delivery import ClassMetrics, FrontPoint
from ghostgraft.orchestrator.storage.records import JobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun


def get_run_policy(run: SearchRun) -> SelectionPolicy:
    return get_policy(run.manifest.selection_policy)


def get_best_trial(run: SearchRun) -> TrialRecord:
    """Return the trial that `run` delivered or, if it never finished, would deliver now. It must have a baseline."""
    if run.last_result:
        return run.get_trial(run.last_result.best)
    return get_run_policy(run).select_delivered_trial(run)


def get_kept_trials(run: SearchRun, among: Sequence[TrialRecord] | None = None) -> list[TrialRecord]:
    """Return the trials that can be exported: the baseline, and the highest rung of each plan whose weights are kept.

    Args:
        run: The search.
        among: The trials to consider. By default, all of its trials.
    """
    trials = run.trials.rows if among is None else among
    return get_run_policy(run).select_kept_trials(run.manifest.schedule, trials)


def get_front_points(run: SearchRun) -> list[FrontPoint]:
    """Return the Pareto front of `run`, cheapest first. It is empty for a scalarized search."""
    if run.delivery:
        return run.delivery.front
    front = get_run_policy(run).build_front(run) if run.trials.rows else None
    if not front:
        return []
    if not run.last_result:
        return front.build_points()
    return build_legacy_points(run, get_kept_trials(run, list_verified_trials(run)))


def resolve_point(run: SearchRun, number: int) -> TrialRecord:
    """Return the trial of the point of the front of `run` whose 1-based index is `number`.

    Raises:
        InputError: There is no such point.
    """
    points = get_front_points(run)
    if not points:
        raise InputError(f"{run.path} has no Pareto front, so it has no point {number}.")
    if not 1 <= number <= len(points):
        raise InputError(f"point is {number}: the Pareto front of {run.path} has points 1 to {len(points)}.")
    return run.get_trial(points[number - 1].name)


def count_test_reads(run: SearchRun, baseline_file_name: str | None = None) -> int:
    """Return how many times `run` has judged a model on the test split.

    The baseline, whose file is `baseline_file_name` from format 4 on, counts only if nothing else was judged.
    """
    baselines = {(run.baseline.name, None), (run.baseline.name, baseline_file_name)}
    test_records = [row for row in run.auxiliary_jobs.rows if row.kind == "test" and not row.error]
    return max(sum((record.trial_name, record.file_name) not in baselines for record in test_records), 1)


def pair_class_metrics(class_names: Sequence[str], baseline: JobRecord, best: JobRecord) -> list[ClassMetrics]:
    """Return a row for each of `class_names`, from the evaluations `baseline` and `best`. Format 1 stored none."""
    no_recalls = [None] * len(baseline.class_ap or ())
    ap_pairs = zip(baseline.class_ap or (), best.class_ap or (), strict=True)
    recall_pairs = zip(baseline.class_recall or no_recalls, best.class_recall or no_recalls, strict=True)
    return [
        ClassMetrics(name=name, ap=ap, recall=recall)
        for name, ap, recall in zip(class_names, ap_pairs, recall_pairs, strict=False)
    ]
