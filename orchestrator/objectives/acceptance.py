"""The limits that a model must meet to be delivered, and a coarse accuracy rule for trials that have no file yet."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.scoring import (
    COST_NAMES,
    ModelCosts,
    compute_cost_ratio,
    compute_drop,
    find_lost_classes,
)
from ghostgraft.orchestrator.storage.records import JobRecord

RejectionCode = Literal[
    "failed",
    "max_drop",
    "lost_class",
    "recall",
    "precision",
    "within_noise",
    "max_params",
    "max_latency",
    "no_gain",
    "vetoed",
]

UNLIMITED_DROP = 100  # the max_drop that turns off every accuracy rule


class Rejection(NamedTuple):
    """Why a model cannot be delivered. Programs read the `code`, and people the `reason`."""

    code: RejectionCode
    reason: str


def find_violated_limit(config: SearchConfig, params: int, latency_ms: float | None = None) -> Rejection | None:
    """Return the limit in `config` that a model with `params` parameters and `latency_ms` exceeds, or None."""
    if not config.is_within_max_params(params):
        return Rejection("max_params", f"{params:,} parameters, more than max_params={config.max_params}")
    if latency_ms and config.max_latency and latency_ms > config.max_latency:
        return Rejection("max_latency", f"latency {latency_ms:.4g} ms, more than max_latency={config.max_latency}")
    return None


def find_drop_violation(config: SearchConfig, record: JobRecord, baseline: JobRecord) -> Rejection | None:
    """Return a rejection if the mAP50-95 of `record` is more than `config.max_drop` below that of `baseline`."""
    drop = compute_drop(record, baseline)
    if drop <= config.max_drop:
        return None
    return Rejection("max_drop", f"loses {drop:.2f} points of mAP50-95, more than max_drop={config.max_drop}")


def find_class_violation(
    config: SearchConfig, class_names: Sequence[str], record: JobRecord, baseline: JobRecord
) -> Rejection | None:
    """Return a rejection if a class has lost half of its AP, however few objects it has.

    Args:
        config: Its `max_drop` can turn the rule off.
        class_names: The names by class index.
        record: The evaluation of a model.
        baseline: That of the baseline, on the same images.
    """
    lost_classes = find_lost_classes(record, baseline)
    if not lost_classes or config.max_drop >= UNLIMITED_DROP:
        return None
    names = format_class_names(class_names, lost_classes)
    return Rejection("lost_class", f"AP50-95 of {names} is below half of the baseline's")


def find_gain_violation(config: SearchConfig, model: ModelCosts, baseline: ModelCosts) -> Rejection | None:
    """Return a rejection unless `model` costs less than `baseline` under `config.objective`."""
    cost_ratio = compute_cost_ratio(config, model, baseline)
    if cost_ratio < 1:
        return None
    if config.objective == "latency":
        return Rejection("no_gain", f"speed-up {1 / cost_ratio:.2f}x: not faster than the baseline")
    return Rejection("no_gain", f"{cost_ratio:.2f}x the baseline's {COST_NAMES[config.objective]}: not smaller")


def format_class_names(class_names: Sequence[str], class_indices: Collection[int]) -> str:
    """Return a phrase such as "classes a, b" for the `class_indices` into `class_names`."""
    noun = "class" if len(class_indices) == 1 else "classes"
    return f"{noun} {', '.join(class_names[index] for index in sorted(class_indices))}"
