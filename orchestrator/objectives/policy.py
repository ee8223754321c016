"""Selection policies: all that differs between a multi-objective and a scalarized search.

A policy is chosen once, when a run is created, and its name is stored in the manifest.
"""

from collections.abc import Sequence
from typing import Protocol

from ghostgraft.orchestrator.config.schedule import Schedule
from ghostgraft.orchestrator.config.schema import KNAPSACK_STRATEGIES, SearchConfig
from ghostgraft.orchestrator.objectives.acceptance import find_class_violation, find_drop_violation
from ghostgraft.orchestrator.objectives.front import ParetoFront
from ghostgraft.orchestrator.objectives.promotion import (
    FrontPromotion,
    ProjectedPromotion,
    PromotionRule,
    ScorePromotion,
)
from ghostgraft.orchestrator.objectives.scheduling import ScheduleBuilder
from ghostgraft.orchestrator.objectives.scoring import (
    COST_NAMES,
    format_score_formula,
    is_below_baseline,
    rank_by_score,
)
from ghostgraft.orchestrator.storage.manifest import SelectionPolicyName
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun

MAX_TESTED_STUDENTS = 3  # in one fallback order; the error rate of the accuracy rules assumes few


class SelectionPolicy(Protocol):
    """How a search spends its steps, promotes trials, and selects the model to deliver.

    Attributes:
        uses_holdout: Whether validation images are held out from ranking, if there are enough.
        measures_sensitivity: Whether each option's sensitivity is measured before the first round.
        promotes_by_front: Whether trials are ranked by their distance from the front, and not by their score.
        unused_settings: The settings that have no effect under this policy.
    """

    uses_holdout: bool
    measures_sensitivity: bool
    promotes_by_front: bool
    unused_settings: tuple[str, ...]

    def describe_search(self, config: SearchConfig) -> str:
        """Return a message that names the kind of search that `config` selects, and what it optimizes."""

    def create_schedule(self, config: SearchConfig, epoch_count: int, steps_per_epoch: int) -> Schedule:
        """Return the schedule for `config`, whose teacher trains for `epoch_count` epochs of `steps_per_epoch`."""

    def create_promotion_rule(self, run: SearchRun) -> PromotionRule:
        """Return the rule for a `run` whose baseline has been scored."""

    def select_kept_trials(self, schedule: Schedule, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        """Return the `trials` whose weights are kept for export: the baseline, and at most one rung of each plan.

        A policy may keep only the plans that reached the last rung of `schedule`.
        """

    def build_front(self, run: SearchRun) -> ParetoFront | None:
        """Return the current front of `run`, or None if this policy has none."""

    def select_delivered_trial(self, run: SearchRun) -> TrialRecord:
        """Return the best trial of `run` so far, or its baseline, by the trials' own records."""

    def list_delivery_candidates(self, run: SearchRun) -> list[TrialRecord]:
        """Return the trials of `run` whose files are verified, the preferred first."""


class MultiObjectivePolicy(SelectionPolicy):
    """Searches for the Pareto front of accuracy and cost, and delivers its cheapest point within the constraints."""

    uses_holdout = True
    measures_sensitivity = True
    promotes_by_front = True
    unused_settings = ("deliver",)

    def describe_search(self, config: SearchConfig) -> str:
        cost_name = COST_NAMES[config.objective]
        return (
            f"Multi-objective search: it finds the Pareto front of mAP50-95 and {cost_name}, and delivers the "
            f"{'fastest' if config.objective == 'latency' else 'smallest'} model that loses at most "
            f"max_drop={config.max_drop} points of mAP50-95."
        )

    def create_schedule(self, config: SearchConfig, epoch_count: int, steps_per_epoch: int) -> Schedule:
        builder = ScheduleBuilder(config, epoch_count, steps_per_epoch)
        if config.protocol == "scratch":
            return builder.build_scratch_schedule(fits_blocks=True)
        return builder.build_front_schedule()

    def create_promotion_rule(self, run: SearchRun) -> PromotionRule:
        if run.manifest.config.strategy == "progressive":
            return ProjectedPromotion(run)
        return FrontPromotion(run) if self.promotes_by_front else ScorePromotion(run)

    def select_kept_trials(self, schedule: Schedule, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        return _select_highest_rungs(trials, min_rung=0)

    def build_front(self, run: SearchRun) -> ParetoFront:
        return ParetoFront(run, self.select_kept_trials(run.manifest.schedule, run.trials.rows))

    def select_delivered_trial(self, run: SearchRun) -> TrialRecord:
        point = self.build_front(run).recommend_point()
        return run.get_trial(point.name) if point else run.baseline

    def list_delivery_candidates(self, run: SearchRun) -> list[TrialRecord]:
        return self.build_front(run).find_candidates()


class GreedyFrontPolicy(MultiObjectivePolicy):
    """Delivers from the Pareto front, but ranks by the score, since a greedy round builds on a single winner."""

    measures_sensitivity = False
    promotes_by_front = False

    def describe_search(self, config: SearchConfig) -> str:
        return f"{super().describe_search(config)} Each greedy round ranks by score = {format_score_formula(config)}."


class ScalarizedPolicy(SelectionPolicy):
    """Maximizes one score, a weighted sum of accuracy and cost."""

    uses_holdout = False
    measures_sensitivity = False
    promotes_by_front = False
    unused_settings = ()

    def describe_search(self, config: SearchConfig) -> str:
        return f"Scalarized search: it maximizes score = {format_score_formula(config)}, and reports no Pareto front."

    def create_schedule(self, config: SearchConfig, epoch_count: int, steps_per_epoch: int) -> Schedule:
        builder = ScheduleBuilder(config, epoch_count, steps_per_epoch)
        if config.protocol == "scratch":
            return builder.build_scratch_schedule(fits_blocks=False)
        return builder.build_scalarized_schedule()

    def create_promotion_rule(self, run: SearchRun) -> PromotionRule:
        return ScorePromotion(run)

    def select_kept_trials(self, schedule: Schedule, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        return _select_highest_rungs(trials, min_rung=schedule.last_rung)

    def build_front(self, run: SearchRun) -> None:
        return None

    def select_delivered_trial(self, run: SearchRun) -> TrialRecord:
        return next(iter(self.list_delivery_candidates(run)), run.baseline)

    def list_delivery_candidates(self, run: SearchRun) -> list[TrialRecord]:
        """Finalists come first, because the best of many briefly distilled trials is inflated by selection bias."""
        last_rung = run.manifest.schedule.last_rung
        ranked_trials = rank_by_score(trial for trial in run.trials.rows if trial.round and trial.rung >= last_rung)
        accepted_trials = [trial for trial in ranked_trials if self._is_accepted(run, trial)]
        if run.manifest.config.deliver == "last":
            accepted_trials.sort(key=lambda trial: -trial.round)
        trials_by_plan: dict[str, TrialRecord] = {}
        for trial in sorted(accepted_trials, key=lambda trial: -trial.rung):
            trials_by_plan.setdefault(trial.plan, trial)
        return list(trials_by_plan.values())[:MAX_TESTED_STUDENTS]

    def _is_accepted(self, run: SearchRun, trial: TrialRecord) -> bool:
        config = run.delivery_config
        return (
            config.is_within_max_params(trial.params)
            and not find_drop_violation(config, trial, run.baseline)
            and not find_class_violation(config, run.manifest.classes, trial, run.baseline)
            and not is_below_baseline(trial, run.baseline)
        )


class FineTuningPolicy(ScalarizedPolicy):
    """The policy of `finetune`. Its one candidate is the teacher after more training, so both have the empty plan."""

    def describe_search(self, config: SearchConfig) -> str:
        return (
            f"Fine-tuning {config.model}. The result is delivered in {config.precision} unless it loses more than "
            f"max_drop={config.max_drop:g} points of mAP50-95 against that model on the new data."
        )

    def create_schedule(self, config: SearchConfig, epoch_count: int, steps_per_epoch: int) -> Schedule:
        schedule = ScheduleBuilder(config, epoch_count, steps_per_epoch).build_scratch_schedule(fits_blocks=False)
        return schedule.model_copy(update={"rung_steps": (schedule.training_steps,)})

    def select_kept_trials(self, schedule: Schedule, trials: Sequence[TrialRecord]) -> list[TrialRecord]:
        return list(trials)


_POLICIES: dict[SelectionPolicyName, SelectionPolicy] = {
    "multi_objective": MultiObjectivePolicy(),
    "greedy_front": GreedyFrontPolicy(),
    "scalarized": ScalarizedPolicy(),
    "finetune": FineTuningPolicy(),
}


def choose_policy_name(config: SearchConfig) -> SelectionPolicyName:
    """Return the policy of a new run. It is scalarized only if `config` asks for a part of the paper's method."""
    has_front = config.objective == "latency" or config.strategy in KNAPSACK_STRATEGIES or not config.uses_paper_method
    if not has_front:
        return "scalarized"
    return "greedy_front" if config.strategy == "greedy" else "multi_objective"


def get_policy(name: SelectionPolicyName) -> SelectionPolicy:
    return _POLICIES[name]


def _select_highest_rungs(trials: Sequence[TrialRecord], min_rung: int) -> list[TrialRecord]:
    """Return the baseline, and each plan's latest trial that has weights and has reached `min_rung`."""
    latest_by_plan = {
        trial.plan: trial for trial in trials if not trial.round or (trial.artifact and trial.rung >= min_rung)
    }
    return list(latest_by_plan.values())
