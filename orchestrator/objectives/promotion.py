"""Successive halving: which trials are promoted to the next rung, win a round, and become finalists."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ghostgraft.orchestrator.objectives.pareto import compute_front_gaps, sample_evenly
from ghostgraft.orchestrator.objectives.recovery import FINALIST_ROUNDS, list_students, list_target_drops
from ghostgraft.orchestrator.objectives.scoring import (
    compute_cost_ratio,
    compute_drop,
    find_lost_classes,
    get_map50_95,
    rank_by_score,
)
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun

MAX_FINALISTS = 2
RECOVERY_PER_RUNG = 1.0  # points of mAP50-95 that one more rung of distillation typically recovers

_FINALIST_RECOVERY_RATIO = 0.6  # what a finalist's distillation recovers, relative to what its last rung did
_MAX_FINALIST_RECOVERY = 2.5  # points
_MAX_FRONT_GAP = 1.0  # points below the Pareto front, within which a trial can be promoted
_MIN_LEARNED_MAP50_RATIO = 0.1  # of the baseline's mAP50


class PromotionRule(ABC):
    """Selects among the trials of `run`, a search whose baseline has been scored."""

    def __init__(self, run: SearchRun) -> None:
        self._config = run.manifest.config
        self._schedule = run.manifest.schedule
        self._baseline = run.baseline

    def select_promoted(self, rung_trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return those of `rung_trials`, all trials of a complete rung, that continue to the next.

        Until some trial has learned to detect, the scores differ only by cost, so all are promoted.
        """
        ranked_trials = rank_by_score(rung_trials)
        min_map50 = _MIN_LEARNED_MAP50_RATIO * (self._baseline.map50 or 0)
        has_learned = any((trial.map50 or 0) >= min_map50 for trial in ranked_trials)
        if not has_learned or self._schedule.reduction_factor <= 1:
            return ranked_trials
        return self._select_best(ranked_trials, self._schedule.count_promotions(len(rung_trials)))

    @abstractmethod
    def select_winner(self, rung_trials: Sequence[TrialRecord]) -> TrialRecord | None:
        """Return the winner among `rung_trials`, the trials of a round's last rung, or None if they all failed."""

    @abstractmethod
    def select_finalists(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return at most `MAX_FINALISTS` of all the `trials` of a run, for a longer distillation."""

    @abstractmethod
    def _select_best(self, ranked_trials: list[TrialRecord], count: int) -> list[TrialRecord]: ...

    def _find_eligible_finalists(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        last_rung = self._schedule.last_rung
        ranked_trials = rank_by_score(trial for trial in trials if trial.round and trial.rung == last_rung)
        return [trial for trial in ranked_trials if self._config.is_within_max_params(trial.params)]

    def _compute_cost_ratio(self, trial: TrialRecord) -> float:
        return compute_cost_ratio(self._config, trial, self._baseline)


class ScorePromotion(PromotionRule):
    """Prefers the highest score."""

    def select_winner(self, rung_trials: Sequence[TrialRecord]) -> TrialRecord | None:
        return next(iter(rank_by_score(rung_trials)), None)

    def select_finalists(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the best trial within `max_drop`, and the best cheaper one that may recover to within it."""
        eligible_trials = self._find_eligible_finalists(trials)
        conservative = [trial for trial in eligible_trials if self._is_within_max_drop(trial, slack=0)][:1]
        cheaper_trials = [
            trial
            for trial in eligible_trials
            if all(self._compute_cost_ratio(trial) < self._compute_cost_ratio(other) for other in conservative)
        ]
        aggressive = [trial for trial in cheaper_trials if self._is_within_max_drop(trial, slack=RECOVERY_PER_RUNG)][:1]
        return conservative + aggressive

    def _select_best(self, ranked_trials: list[TrialRecord], count: int) -> list[TrialRecord]:
        return ranked_trials[:count]

    def _is_within_max_drop(self, trial: TrialRecord, slack: float) -> bool:
        return compute_drop(trial, self._baseline) <= self._config.max_drop + slack


class FrontPromotion(PromotionRule):
    """Prefers trials near the Pareto front and, at higher rungs, near the cost at which it crosses `max_drop`."""

    def select_winner(self, rung_trials: Sequence[TrialRecord]) -> TrialRecord | None:
        return next(iter(self._select_near_max_drop(rank_by_score(rung_trials), 1, lambda trial: 0)), None)

    def select_finalists(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return a conservative and an aggressive finalist.

        The aggressive one is the cheapest that is expected to end within `max_drop`, less a margin for noise.
        The conservative one costs more, and has a wider margin.
        """
        eligible_trials = self._find_eligible_finalists(trials)
        noise_margin = self._config.max_drop / 2
        previous_rungs = {trial.trial_id: trial for trial in trials if trial.rung == self._schedule.last_rung - 1}

        def compute_slack(trial: TrialRecord) -> float:
            last_recovery = compute_drop(previous_rungs[trial.trial_id], trial)
            expected_recovery = max(_FINALIST_RECOVERY_RATIO * last_recovery, RECOVERY_PER_RUNG / 2)
            return min(expected_recovery, _MAX_FINALIST_RECOVERY) - noise_margin

        aggressive = self._select_near_max_drop(eligible_trials, 1, compute_slack)
        other_trials = [trial for trial in eligible_trials if trial not in aggressive]
        costlier_trials = [
            trial for trial in other_trials if self._compute_cost_ratio(trial) > self._compute_cost_ratio(aggressive[0])
        ]
        conservative = self._select_near_max_drop(
            costlier_trials or other_trials, 1, lambda trial: compute_slack(trial) - RECOVERY_PER_RUNG / 4
        )
        return conservative + aggressive

    def _select_best(self, ranked_trials: list[TrialRecord], count: int) -> list[TrialRecord]:
        gaps = compute_front_gaps(ranked_trials, self._compute_cost_ratio)
        near_front = [trial for trial in ranked_trials if gaps[trial] <= _MAX_FRONT_GAP]
        near_front.sort(key=self._compute_cost_ratio, reverse=True)
        is_distilled = self._config.protocol == "inherit" and near_front[0].steps > 0
        if is_distilled:
            remaining_rung_count = len(self._schedule.rung_steps) - near_front[0].rung
            return self._select_near_max_drop(near_front, count, lambda trial: RECOVERY_PER_RUNG * remaining_rung_count)
        # It is too early to tell where the front crosses max_drop, but it does so before half of the accuracy is lost.
        min_accuracy = max(map(get_map50_95, near_front)) / 2
        recoverable = [trial for trial in near_front if get_map50_95(trial) >= min_accuracy]
        front_samples = sample_evenly([trial for trial in recoverable if not gaps[trial]], count)
        by_preference = [*front_samples, *sorted(recoverable, key=gaps.__getitem__), *near_front]
        return list(dict.fromkeys(by_preference))[:count]

    def _select_near_max_drop(
        self, trials: Sequence[TrialRecord], count: int, get_slack: Callable[[TrialRecord], float]
    ) -> list[TrialRecord]:
        """Return `count` trials of adjacent cost, centred on the cheapest that is within `max_drop` plus its slack.

        If none is within it, they are centred on the trial that exceeds it least.
        """
        sorted_trials = sorted(trials, key=self._compute_cost_ratio, reverse=True)

        def compute_violation(index: int) -> tuple[bool, float]:
            trial = sorted_trials[index]
            excess_drop = compute_drop(trial, self._baseline) - self._config.max_drop - get_slack(trial)
            return bool(find_lost_classes(trial, self._baseline)), max(excess_drop, 0)

        center_index = min(reversed(range(len(sorted_trials))), key=compute_violation, default=0)
        start_index = max(min(center_index - count // 2, len(sorted_trials) - count), 0)
        return sorted_trials[start_index : start_index + count]


class ProjectedPromotion(FrontPromotion):
    """For rounds of one rung, whose students have had unequal amounts of training."""

    def select_finalists(self, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return, for each target drop, the cheapest student that is projected to reach it, or else the nearest."""
        round_trials = [trial for trial in trials if trial.round and trial.rung == self._schedule.last_rung]
        students = [
            student
            for student in list_students(self._config, self._baseline, round_trials)
            if self._config.is_within_max_params(student.trial.params)
        ]
        max_latency = self._config.max_latency
        if max_latency:
            students = [student for student in students if (student.trial.latency_ms or 0) <= max_latency] or students
        finalists = []
        for target_drop in list_target_drops(self._config.max_drop, MAX_FINALISTS)[: len(students)]:
            finalist = min(
                students,
                key=lambda student: (max(student.project_drop(FINALIST_ROUNDS) - target_drop, 0), student.cost_ratio),
            )
            students.remove(finalist)
            finalists.append(finalist.trial)
        return finalists
