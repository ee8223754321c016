"""The score of a trial, and its comparison with the baseline."""

from collections.abc import Iterable
from typing import Protocol

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.storage.records import JobRecord, TrialRecord

COST_NAMES = {"latency": "latency", "params": "parameters", "flops": "FLOPs"}  # by objective

_MIN_DETECTED_CLASS_AP = 0.05  # the AP50-95 from which the baseline counts as detecting a class
_MIN_MEANINGFUL_MAP50 = 0.05


class ModelCosts(Protocol):
    """The cost of a model under each objective."""

    @property
    def params(self) -> int: ...
    @property
    def gflops(self) -> float: ...
    @property
    def speedup(self) -> float | None: ...


def compute_accuracy(map50: float, map50_95: float) -> float:
    """Return the accuracy term of the score: the mean of `map50` and `map50_95`."""
    return (map50 + map50_95) / 2


def compute_score(config: SearchConfig, map50: float, map50_95: float, cost_ratio: float) -> float:
    """Scalarize accuracy and cost. `format_score_formula` gives the same formula as text.

    Args:
        config: Supplies the two weights.
        map50: The model's mAP50, as a fraction.
        map50_95: Its mAP50-95, as a fraction.
        cost_ratio: Its cost divided by the baseline's.
    """
    return config.accuracy_weight * compute_accuracy(map50, map50_95) - config.size_weight * cost_ratio


def format_score_formula(config: SearchConfig) -> str:
    cost_name = COST_NAMES[config.objective]
    return (
        f"{config.accuracy_weight:g} * mean(mAP50, mAP50-95) "
        f"- {config.size_weight:g} * {cost_name} / baseline {cost_name}"
    )


def compute_cost_ratio(config: SearchConfig, model: ModelCosts, baseline: ModelCosts) -> float:
    """Return the cost of `model` under `config.objective`, divided by the cost of `baseline`."""
    if config.objective == "latency":
        return 1 / (model.speedup or 1)
    if config.objective == "params":
        return model.params / baseline.params
    return model.gflops / baseline.gflops


def rank_by_score(trials: Iterable[TrialRecord]) -> list[TrialRecord]:
    """Return the trials that have a score, best first. Plan text breaks ties, so completion order has no effect."""
    scored_trials = [trial for trial in trials if trial.score is not None]
    return sorted(scored_trials, key=lambda trial: (-(trial.score or 0), trial.plan, trial.name))


def is_below_baseline(trial: TrialRecord, baseline: TrialRecord) -> bool:
    """Whether `trial` has a lower score than `baseline`, or either has no score."""
    return trial.score is None or baseline.score is None or trial.score < baseline.score


def get_map50_95(record: JobRecord) -> float:
    """Return the mAP50-95 of `record`, or 0 if the job failed."""
    return record.map50_95 or 0


def compute_drop(record: JobRecord, baseline: JobRecord) -> float:
    """Return how many percentage points of mAP50-95 `record` has less than `baseline`."""
    return round(100 * (get_map50_95(baseline) - get_map50_95(record)), 9)


def find_lost_classes(record: JobRecord, baseline: JobRecord) -> set[int]:
    """Return the classes whose AP in `record` is below half of that in `baseline`, which a mean over classes hides.

    Recall is not used: at a fixed confidence, that of a weak class varies widely between equally accurate models.
    """
    ap_pairs = zip(record.class_ap or (), baseline.class_ap or (), strict=False)
    return {
        class_index
        for class_index, (ap, baseline_ap) in enumerate(ap_pairs)
        if baseline_ap and baseline_ap >= _MIN_DETECTED_CLASS_AP and (ap or 0) < baseline_ap / 2
    }


def describe_weak_baseline(map50: float | None) -> str | None:
    """Return a warning if the baseline's `map50` is too low to compare with. A `map50` of None is not measured yet."""
    if map50 is None or map50 >= _MIN_MEANINGFUL_MAP50:
        return None
    return (
        f"The baseline detects almost nothing (mAP50 {map50:.3f}), so any plan can match it. "
        "Check the labels, or train it for more epochs."
    )
