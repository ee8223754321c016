"""The Pareto front of a search: which trials are candidates for it, and which points it shows."""

from collections.abc import Iterable, Sequence
from typing import Any

from ghostgraft.orchestrator.config.schedule import Schedule
from ghostgraft.orchestrator.objectives.acceptance import (
    Rejection,
    find_class_violation,
    find_drop_violation,
    find_gain_violation,
    find_violated_limit,
)
from ghostgraft.orchestrator.objectives.pareto import find_non_dominated, sort_by_cost
from ghostgraft.orchestrator.objectives.scoring import (
    ModelCosts,
    compute_cost_ratio,
    compute_drop,
    find_lost_classes,
    get_map50_95,
)
from ghostgraft.orchestrator.storage.delivery import FrontPoint
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun


class ParetoFront:
    """The front as the trials' own records show it, before any file is verified.

    Args:
        run: A search whose baseline has been scored.
        kept_trials: Its trials whose weights are kept.
    """

    def __init__(self, run: SearchRun, kept_trials: Sequence[TrialRecord]) -> None:
        self._run = run
        self._config = run.delivery_config
        self._baseline = run.baseline
        self._kept_trials = kept_trials

    def find_candidates(self) -> list[TrialRecord]:
        """Return the trials to verify, cheapest first: the finalists, and those that no deliverable trial dominates."""
        trials = sort_by_cost((trial for trial in self._kept_trials if trial.round), self._compute_cost_ratio)
        non_dominated_names = {trial.name for trial in find_non_dominated(trials, self._can_dominate)}
        last_rung = self._run.manifest.schedule.last_rung
        return [trial for trial in trials if trial.name in non_dominated_names or trial.rung > last_rung]

    def build_points(self) -> list[FrontPoint]:
        """Return the non-dominated points, cheapest first, with estimated latencies."""
        return arrange_front(map(self._build_point, self.find_candidates()), self._run)

    def recommend_point(self) -> FrontPoint | None:
        """Return the cheapest accepted point of the highest rung that has one.

        The rung comes first because the best of many briefly distilled trials is inflated by selection bias.
        """
        accepted_points = [point for point in self.build_points() if not point.rejection_code]
        return max(accepted_points, key=lambda point: point.rung, default=None)

    def _can_dominate(self, trial: TrialRecord) -> bool:
        return self._config.is_within_max_params(trial.params) and not find_lost_classes(trial, self._baseline)

    def _build_point(self, trial: TrialRecord) -> FrontPoint:
        rejection = (
            find_drop_violation(self._config, trial, self._baseline)
            or find_class_violation(self._config, self._run.manifest.classes, trial, self._baseline)
            or find_violated_limit(self._config, trial.params, trial.latency_ms)
            or find_gain_violation(self._config, trial, self._baseline)
        )
        return create_front_point(
            self._run.manifest.schedule,
            trial,
            rejection,
            map50_95=get_map50_95(trial),
            drop=compute_drop(trial, self._baseline),
            latency_ms=trial.latency_ms,
            speedup=trial.speedup,
            spread=None,
        )

    def _compute_cost_ratio(self, model: ModelCosts) -> float:
        return compute_cost_ratio(self._config, model, self._baseline)


def create_front_point(
    schedule: Schedule, trial: TrialRecord, rejection: Rejection | None, **measurements: Any
) -> FrontPoint:
    """Return a point that has no number yet.

    Args:
        schedule: Shows whether the trial was stopped early.
        trial: Supplies the plan and the size.
        rejection: Why it cannot be delivered, or None.
        measurements: Its fields of accuracy and latency.
    """
    return FrontPoint(
        **trial.model_dump(include={"name", "plan", "rung", "params", "gflops"}),
        **measurements,
        stopped_early=trial.rung < schedule.last_rung + bool(schedule.finalist_steps),
        objection=rejection.reason if rejection else None,
        rejection_code=rejection.code if rejection else None,
    )


def arrange_front(points: Iterable[FrontPoint], run: SearchRun, chosen_name: str | None = None) -> list[FrontPoint]:
    """Return points of which none dominates another, numbered from the cheapest.

    A rejected point never displaces an accepted one: if it dominates one, it is the rejected point that is omitted.

    Args:
        points: In any order.
        run: Supplies the objective.
        chosen_name: The name of a point that is kept in any case.
    """

    def get_cost(point: FrontPoint) -> float:
        return compute_cost_ratio(run.manifest.config, point, run.baseline)

    def get_priority(point: FrontPoint) -> tuple[bool, bool, float, float, str]:
        return point.name != chosen_name, bool(point.rejection_code), get_cost(point), -point.map50_95, point.plan

    front: list[FrontPoint] = []
    for point in sorted(points, key=get_priority):
        if all((get_cost(point) - get_cost(other)) * (point.map50_95 - other.map50_95) > 0 for other in front):
            front.append(point)
    return number_points(sorted(front, key=get_cost))


def number_points(points: Iterable[FrontPoint]) -> list[FrontPoint]:
    """Return `points` with their 1-based indices as their numbers."""
    return [point.model_copy(update={"number": number}) for number, point in enumerate(points, start=1)]
