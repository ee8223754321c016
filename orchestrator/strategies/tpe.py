"""Optuna's TPE proposes whole plans, a round at a time, for the best score or for the Pareto front."""

import heapq
import math
from itertools import islice
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from ghostgraft.orchestrator.config.schema import DEFAULT_TRIALS, SearchConfig
from ghostgraft.orchestrator.objectives.cost_model import CostModel
from ghostgraft.orchestrator.objectives.pareto import find_non_dominated, sample_evenly
from ghostgraft.orchestrator.objectives.scoring import compute_cost_ratio, compute_drop, get_map50_95
from ghostgraft.orchestrator.storage.records import TrialRecord
from ghostgraft.orchestrator.strategies.base import Done, History, Proposal, find_reached_limit
from ghostgraft.orchestrator.strategies.ladder import generate_plans
from ghostgraft.search_spaces.plan import Plan, Site
from ghostgraft.search_spaces.space import Space

_ROUND_SIZE = 8
_UNCHANGED = "-"  # the category of a site that a plan leaves alone; no option can have this name
# A study holds the most recent trials, and the best of the older ones. With all, each sample would take ever longer.
_MAX_RECENT_TRIALS = 192
_MAX_OLDER_TRIALS = 64
# Consecutive duplicate samples, after which one plan is sampled at random.
_MAX_TPE_DUPLICATES = 3
# Consecutive duplicate samples, after which the space counts as exhausted. Plans that differ only in removed sites are
# equal, so the number of distinct plans is unknown.
_MAX_DUPLICATES = 2000

_SPACE_EXHAUSTED = Done("every plan has been tried")


class TpeStrategy:
    def __init__(self, space: Space, config: SearchConfig) -> None:
        self._space = space
        self._config = config
        categories = {site: [_UNCHANGED, *options] for site, options in space.options.items()}
        self._distributions: dict[str, BaseDistribution] = {
            str(site): CategoricalDistribution(site_categories) for site, site_categories in categories.items()
        }
        self._max_plan_count = math.prod(map(len, categories.values())) - 1
        requested_trials = config.trials or (config.rounds * _ROUND_SIZE if config.rounds else DEFAULT_TRIALS)
        self._max_trials = min(requested_trials, self._max_plan_count)

    def propose(self, history: History) -> Proposal | Done:
        trials = history.trials
        if len(trials) == self._max_plan_count:
            return _SPACE_EXHAUSTED
        if done := find_reached_limit(
            len(history.rounds), len(trials), max_rounds=self._config.rounds, max_trials=self._max_trials
        ):
            return done
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        if history.measured:
            study = self._create_multi_objective_study(history)
        else:
            study = self._create_scalarized_study(history)
        if not history.rounds:
            for plan in self._create_initial_plans(history):
                study.enqueue_trial(self._convert_to_params(plan))
        plans = self._sample_plans(study, trials)
        return Proposal(plans) if plans else _SPACE_EXHAUSTED

    def estimate_round_sizes(self) -> list[int]:
        remaining_counts = range(self._max_trials, 0, -_ROUND_SIZE)
        return [min(remaining_count, _ROUND_SIZE) for remaining_count in remaining_counts][: self._config.rounds]

    def _sample_plans(self, study: optuna.Study, trials: list[TrialRecord]) -> list[Plan]:
        """Return a round of plans from `study` that are not among `trials`."""
        seed = self._config.seed + len(trials)  # the samplers are new in each round, and would repeat their draws
        tpe_sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_ROUND_SIZE)
        random_sampler = optuna.samplers.RandomSampler(seed)
        round_size = min(_ROUND_SIZE, self._max_trials - len(trials))
        seen_plans = {str(Plan()), *(trial.plan for trial in trials)}
        plans: list[Plan] = []
        duplicate_count = 0
        while len(plans) < round_size and duplicate_count < _MAX_DUPLICATES:
            study.sampler = tpe_sampler if duplicate_count < _MAX_TPE_DUPLICATES else random_sampler
            optuna_trial = study.ask(self._distributions)
            plan = self._convert_to_plan(optuna_trial.params)
            if str(plan) in seen_plans:
                study.tell(optuna_trial, state=TrialState.FAIL)
                duplicate_count += 1
            else:
                seen_plans.add(str(plan))
                plans.append(plan)
                duplicate_count = 0
        return plans

    def _create_initial_plans(self, history: History) -> list[Plan]:
        """Return the first round's plans, which are more informative than random ones."""
        if history.measured:
            return generate_plans(
                self._space, self._config, history.measured, max_cost=1, min_cost=0, budget_count=_ROUND_SIZE
            )
        return self._create_nested_plans()

    def _create_nested_plans(self) -> list[Plan]:
        """Return plans with ever more sites, the largest savings first.

        The options that add cost get one plan together, or TPE would sample them only by chance.
        """
        cost_model = CostModel.from_size(self._space, self._config.objective)
        costs = {choice: cost_model(Plan((choice,))) for choice in self._space.choices}
        cheaper_options: dict[Site, str] = {}
        costlier_options: dict[Site, str] = {}
        for site, option in sorted(costs, key=costs.__getitem__):
            if costs[site, option] < 1:
                cheaper_options.setdefault(site, option)
            else:
                costlier_options[site] = option
        costlier_plans = [Plan.from_choices(costlier_options)] if costlier_options else []
        plan_count = _ROUND_SIZE - len(costlier_plans)
        site_counts = {math.ceil(len(cheaper_options) * number / plan_count) for number in range(1, plan_count + 1)}
        cheaper_plans = [
            Plan.from_choices(dict(islice(cheaper_options.items(), site_count)))
            for site_count in sorted(site_counts - {0})
        ]
        return cheaper_plans + costlier_plans

    def _create_scalarized_study(self, history: History) -> optuna.Study:
        """A trial that was stopped early is added as pruned at its rung, so TPE compares it only within that rung."""
        trials = history.trials
        highest_rung = max((trial.rung for trial in trials), default=0)
        older_trials = [
            trial for trial in trials[:-_MAX_RECENT_TRIALS] if trial.rung == highest_rung and trial.score is not None
        ]
        best_older_trials = heapq.nlargest(
            _MAX_OLDER_TRIALS, older_trials, key=lambda trial: self._compute_value(trial, history.baseline) or 0
        )
        study = optuna.create_study(direction="maximize")
        for trial in [*reversed(best_older_trials), *trials[-_MAX_RECENT_TRIALS:]]:
            value = self._compute_value(trial, history.baseline)
            if value is not None and trial.rung == highest_rung:
                study.add_trial(self._freeze_trial(trial, value=value))
            else:
                reported_values = {} if value is None else {trial.rung: value}  # without one, a failure ranks last
                study.add_trial(
                    self._freeze_trial(trial, state=TrialState.PRUNED, value=value, intermediate_values=reported_values)
                )
        return study

    def _create_multi_objective_study(self, history: History) -> optuna.Study:
        """Optuna cannot prune trials with two objectives, so the study holds rung 0, which every plan has."""

        def get_cost(trial: TrialRecord) -> float:
            return compute_cost_ratio(self._config, trial, history.baseline)

        trials = [trial for complete_round in history.rounds for trial in complete_round.first_rung_trials]
        older_front = find_non_dominated(sorted(trials[:-_MAX_RECENT_TRIALS], key=get_cost))
        study = optuna.create_study(directions=["maximize", "minimize"])
        for trial in [*sample_evenly(older_front, _MAX_OLDER_TRIALS), *trials[-_MAX_RECENT_TRIALS:]]:
            study.add_trial(self._freeze_trial(trial, values=[get_map50_95(trial), get_cost(trial)]))
        return study

    def _compute_value(self, trial: TrialRecord, baseline: TrialRecord) -> float | None:
        """Return the score minus any loss beyond `max_drop`, which steers TPE to plans that can be delivered."""
        excess_drop = max(compute_drop(trial, baseline) - self._config.max_drop, 0) / 100
        return None if trial.score is None else trial.score - excess_drop

    def _freeze_trial(self, trial: TrialRecord, **result_fields: Any) -> FrozenTrial:
        params = self._convert_to_params(Plan.parse(trial.plan))
        return create_trial(params=params, distributions=self._distributions, **result_fields)

    def _convert_to_params(self, plan: Plan) -> dict[str, str]:
        return dict.fromkeys(self._distributions, _UNCHANGED) | {str(site): option for site, option in plan}

    def _convert_to_plan(self, params: dict[str, Any]) -> Plan:
        text = ",".join(f"{site}={option}" for site, option in params.items() if option != _UNCHANGED)
        return self._space.normalize_plan(Plan.parse(text))
