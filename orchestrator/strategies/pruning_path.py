"""The best plan for each cost, from the baseline's down to the lowest in the space."""

import math

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.strategies.base import Measurements
from ghostgraft.orchestrator.strategies.knapsack import Budget, Knapsack, create_params_budgets
from ghostgraft.search_spaces.plan import ACTIVATION, REG_MAX, Plan, is_pruning
from ghostgraft.search_spaces.space import Space

_MAX_COST_RATIO = 0.99
_MAX_BASE_PLAN_DEPTH = 0.85  # of a base plan's own range of log costs; its last layers cost the most accuracy
_MAX_UNCONVERTED_SAVING = 0.15  # of the cost; up to here, pruning alone loses less than a conversion
_MAX_FREE_BINS = 4  # up to here, the box branch has its minimum width


class PruningPath:
    """A position on the path is a cost on a logarithmic scale: 0 is the baseline's, and 1 the lowest.

    Args:
        space: The search space.
        config: Its `max_params` and `max_latency` constrain every plan.
        measurements: The base plans, the sensitivities and the cost model.

    Attributes:
        min_position: The first position within `max_latency`.
    """

    def __init__(self, space: Space, config: SearchConfig, measurements: Measurements) -> None:
        self._space = space
        self._measurements = measurements
        self._cost_model = measurements.cost_model
        self._params_budgets = create_params_budgets(space, config.max_params)
        self._lowest_costs = {
            plan: self._cost_model(Knapsack(space, measurements, self._convert_plan(plan)).cheapest_plan)
            for plan in measurements.base_plans
        }
        self._lowest_cost = min(*self._lowest_costs.values(), _MAX_COST_RATIO)
        self._max_cost = 1.0
        if config.max_latency and self._cost_model.baseline_ms:
            self._max_cost = min(config.max_latency / self._cost_model.baseline_ms, 1)
        self.min_position = min(self.get_position(self._max_cost), 1)

    def get_position(self, cost_ratio: float) -> float:
        """Return the position of a cost, which `cost_ratio` gives relative to the baseline's."""
        return math.log(cost_ratio) / math.log(self._lowest_cost)

    def is_within_limits(self, plan: Plan) -> bool:
        """Return whether `plan` is estimated to meet `max_latency` and `max_params`."""
        budgets = [Budget(self._cost_model, self._max_cost), *self._params_budgets]
        return all(budget.compute_cost(plan) <= budget.max_cost for budget in budgets)

    def find_plan(self, position: float, parent_plan: Plan | None = None) -> Plan:
        """Return the plan with the least sensitivity at `position`, which prunes any `parent_plan` further."""
        max_cost = min(self._lowest_cost**position, self._max_cost)
        base_plan = self._select_base_plan(max_cost)
        space = self._space
        if parent_plan:
            space = space.restrict_to(
                set(filter(is_pruning, space.choices))
            )  # a block is fitted to the teacher's layer
            base_plan = self._merge_plans(base_plan, parent_plan)
        base_plan = self._convert_plan(base_plan, max_cost)
        knapsack = Knapsack(space, self._measurements, base_plan)
        return knapsack.find_plan([Budget(self._cost_model, max_cost), *self._params_budgets], base_plan)

    def _select_base_plan(self, max_cost: float) -> Plan:
        """Return the most conservative base plan that reaches `max_cost` without pruning every layer to its minimum."""
        for plan, lowest_cost in self._lowest_costs.items():
            highest_cost = self._cost_model(plan)
            if max_cost >= highest_cost * (lowest_cost / highest_cost) ** _MAX_BASE_PLAN_DEPTH:
                return plan
        return min(self._lowest_costs, key=self._lowest_costs.__getitem__)

    def _merge_plans(self, base_plan: Plan, parent_plan: Plan) -> Plan:
        """Add `base_plan` to `parent_plan`, unless it needs a layer that the parent no longer has."""
        merged_plan = Plan.from_choices(dict([*parent_plan, *base_plan]))
        if set(self._space.get_removed_sites(merged_plan)).issuperset(self._space.get_removed_sites(parent_plan)):
            return min(parent_plan, self._space.normalize_plan(merged_plan), key=self._cost_model)
        return parent_plan

    def _convert_plan(self, plan: Plan, max_cost: float = 0) -> Plan:
        """Add the activation, and then the `reg_max`, if it lowers the cost and that is still well above `max_cost`.

        Their sensitivity would mislead the knapsack: it is high before distillation, and little of it remains.
        """
        choices = [(ACTIVATION, name) for name in self._space.activations]
        bin_counts = [bin_count for bin_count in self._space.reg_max if bin_count <= _MAX_FREE_BINS]
        if bin_counts:
            choices.append((REG_MAX, str(max(bin_counts))))
        for site, option in choices:
            if site not in plan.sites and max_cost < (1 - _MAX_UNCONVERTED_SAVING) * self._cost_model(plan):
                plan = min(plan, plan.with_choice(site, option), key=self._cost_model)
        return plan
