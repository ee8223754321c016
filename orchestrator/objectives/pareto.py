"""Pareto dominance between trials, in cost and mAP50-95."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ghostgraft.orchestrator.objectives.scoring import compute_drop, get_map50_95
from ghostgraft.orchestrator.storage.records import TrialRecord

type CostFunction = Callable[[TrialRecord], float]
type TrialPredicate = Callable[[TrialRecord], bool]


def sort_by_cost(trials: Iterable[TrialRecord], get_cost: CostFunction) -> list[TrialRecord]:
    """Return `trials` by ascending `get_cost`. Accuracy, and then plan text, break ties."""
    return sorted(trials, key=lambda trial: (get_cost(trial), -get_map50_95(trial), trial.plan))


def find_non_dominated(
    sorted_trials: Iterable[TrialRecord], can_dominate: TrialPredicate | None = None
) -> list[TrialRecord]:
    """Return the trials that are more accurate than every trial before them.

    Args:
        sorted_trials: In ascending order of cost.
        can_dominate: A trial for which this is false can be in the result, but excludes no other trial from it.
    """
    return [trial for trial, dominator in _sweep_front(sorted_trials, can_dominate) if dominator is None]


def find_pareto_front(trials: Iterable[TrialRecord], get_cost: CostFunction) -> list[TrialRecord]:
    """Return the `trials` that no other dominates in `get_cost` and mAP50-95, cheapest first."""
    return find_non_dominated(sort_by_cost(trials, get_cost))


def compute_front_gaps(trials: Iterable[TrialRecord], get_cost: CostFunction) -> dict[TrialRecord, float]:
    """Return how many points of mAP50-95 each of `trials` is below the Pareto front at its `get_cost`."""
    return {
        trial: compute_drop(trial, dominator) if dominator else 0
        for trial, dominator in _sweep_front(sort_by_cost(trials, get_cost))
    }


def sample_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Divide `items` into at most `count` equal intervals, and return the middle item of each."""
    count = min(count, len(items))
    offset = -1 if len(items) == 2 * count else 0  # an interval of two items gives its first
    return [items[(2 * index + 1) * len(items) // (2 * count) + offset] for index in range(count)]


def _sweep_front(
    sorted_trials: Iterable[TrialRecord], can_dominate: TrialPredicate | None = None
) -> Iterator[tuple[TrialRecord, TrialRecord | None]]:
    """Yield each trial with the most accurate earlier trial that dominates it, or with None."""
    most_accurate: TrialRecord | None = None
    for trial in sorted_trials:
        if most_accurate and get_map50_95(most_accurate) >= get_map50_95(trial):
            yield trial, most_accurate
            continue
        yield trial, None
        if can_dominate is None or can_dominate(trial):
            most_accurate = trial
