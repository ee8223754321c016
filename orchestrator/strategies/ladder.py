"""Each round has one whole plan for each of a geometric series of cost budgets.

A later round narrows the series to the interval in which the Pareto front crosses `max_drop`.
"""

import numpy as np

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.pareto import sample_evenly
from ghostgraft.orchestrator.objectives.promotion import RECOVERY_PER_RUNG
from ghostgraft.orchestrator.objectives.scoring import compute_cost_ratio, compute_drop
from ghostgraft.orchestrator.strategies.base import Done, History, Measurements, Proposal, find_reached_limit
from ghostgraft.orchestrator.strategies.knapsack import Budget, Knapsack, create_params_budgets
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space

_FIRST_ROUND_SIZE = 16
_LATER_ROUND_SIZE = 8
_DEFAULT_MAX_ROUNDS = 3
_MAX_COST_RATIO = 0.99
_BUDGET_TOLERANCE = 1.001
# Plans whose costs differ by a smaller factor differ in accuracy by less than a validation split can resolve.
_COST_RESOLUTION = {"latency": 1.5, "flops": 2.0, "params": 2.5}


class LadderStrategy:
    def __init__(self, space: Space, config: SearchConfig) -> None:
        self._space = space
        self._config = config

    def propose(self, history: History) -> Proposal | Done:
        assert history.measured
        config = self._config
        trials = history.trials
        has_user_limit = bool(config.rounds or config.trials)
        max_rounds = config.rounds if has_user_limit else _DEFAULT_MAX_ROUNDS
        if done := find_reached_limit(
            len(history.rounds), len(trials), max_rounds=max_rounds, max_trials=config.trials
        ):
            return done
        max_cost, min_cost = self._bracket_max_drop(history)
        if not has_user_limit and max_cost < min(_COST_RESOLUTION[config.objective] * min_cost, 1):
            return Done(
                f"every {'faster' if config.objective == 'latency' else 'smaller'} candidate lost more than "
                f"max_drop={config.max_drop} points of mAP50-95 at the last rung, or did not reach it"
            )
        round_size = _LATER_ROUND_SIZE if history.rounds else _FIRST_ROUND_SIZE
        plans = generate_plans(self._space, config, history.measured, max_cost, min_cost, round_size)
        tried_plans = {trial.plan for trial in trials}
        untried_plans = [plan for plan in plans if str(plan) not in tried_plans]
        if not untried_plans:
            return Done("no untried plan lowers the cost within the budgets")
        plan_count = min(round_size, config.trials - len(trials)) if config.trials else round_size
        return Proposal(sample_evenly(untried_plans, plan_count))

    def estimate_round_sizes(self) -> list[int]:
        """Assume one round, which is the usual case, unless the config asks for more."""
        config = self._config
        trial_count = config.trials or _FIRST_ROUND_SIZE + _LATER_ROUND_SIZE * ((config.rounds or 1) - 1)
        remaining_counts = range(trial_count - _FIRST_ROUND_SIZE, 0, -_LATER_ROUND_SIZE)
        later_sizes = [min(remaining_count, _LATER_ROUND_SIZE) for remaining_count in remaining_counts]
        return [min(trial_count, _FIRST_ROUND_SIZE), *later_sizes][: config.rounds]

    def _bracket_max_drop(self, history: History) -> tuple[float, float]:
        """Return the lowest cost that is expected to end within `max_drop`, and the next lower distilled cost."""
        costs = {
            trial: compute_cost_ratio(self._config, trial, history.baseline)
            for trial in history.trials
            if trial.steps and not trial.error
        }
        highest_rung = max((trial.rung for trial in costs), default=0)
        max_drop = self._config.max_drop + RECOVERY_PER_RUNG / 2
        feasible_costs = [
            cost
            for trial, cost in costs.items()
            if trial.rung == highest_rung and compute_drop(trial, history.baseline) <= max_drop
        ]
        feasible_cost = min(feasible_costs, default=1.0)
        infeasible_cost = max((cost for cost in costs.values() if cost < feasible_cost), default=0.0)
        return feasible_cost, infeasible_cost


def generate_plans(
    space: Space, config: SearchConfig, measurements: Measurements, max_cost: float, min_cost: float, budget_count: int
) -> list[Plan]:
    """Return the distinct best plans of a geometric series of budgets, the costliest first.

    Args:
        space: The search space.
        config: Its `max_params` and `max_latency` constrain every plan.
        measurements: The budgets are assigned to its base plans round-robin.
        max_cost: The first budget, relative to the baseline's cost.
        min_cost: The last budget. It is raised to the cost of the cheapest plan.
        budget_count: The length of the series.
    """
    cost_model = measurements.cost_model
    knapsacks = [Knapsack(space, measurements, base_plan) for base_plan in measurements.base_plans]
    params_budgets = create_params_budgets(space, config.max_params)
    if config.max_latency and cost_model.baseline_ms:
        max_cost = min(max_cost, config.max_latency / cost_model.baseline_ms)
    if max_cost >= 1:  # the conservative base plan's saving costs no accuracy
        max_cost = min(cost_model(measurements.base_plans[0]), _MAX_COST_RATIO)
    lowest_costs = {knapsack: cost_model(knapsack.cheapest_plan) for knapsack in knapsacks}
    min_cost = min(max(min_cost, min(lowest_costs.values())), max_cost)

    latest_plans = {knapsack: knapsack.base_plan for knapsack in knapsacks}
    plans = []
    for index, cost in enumerate(np.geomspace(max_cost, min_cost, budget_count).tolist()):
        feasible_knapsacks = [knapsack for knapsack in knapsacks if lowest_costs[knapsack] <= cost * _BUDGET_TOLERANCE]
        usable_knapsacks = feasible_knapsacks or knapsacks
        knapsack = usable_knapsacks[index % len(usable_knapsacks)]
        plan = knapsack.find_plan([Budget(cost_model, cost), *params_budgets], latest_plans[knapsack])
        latest_plans[knapsack] = plan
        if plan and plan not in plans:
            plans.append(plan)
    return sorted(plans, key=cost_model, reverse=True)
