"""A multiple-choice knapsack: the plan with the lowest total sensitivity within cost budgets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from ghostgraft.orchestrator.strategies.base import Measurements
from ghostgraft.search_spaces.plan import Choice, Plan
from ghostgraft.search_spaces.space import Space

_MAX_LINEARIZATIONS = 3
_MIN_SENSITIVITY = 1e-6  # or noise could give an option a negative one


class Budget(NamedTuple):
    compute_cost: Callable[[Plan], float]
    max_cost: float


def create_params_budgets(space: Space, max_params: int | None) -> list[Budget]:
    """Return the budget that holds a plan of `space` to `max_params`, if that is set."""
    return [Budget(lambda plan: space.compute_cost(plan)[0], max_params)] if max_params else []


class Knapsack:
    """Selects among the measured choices, whose sensitivities are assumed to be additive.

    Args:
        space: The search space.
        measurements: The sensitivities and the cost model.
        base_plan: Every solution extends it. The sites that it removes are excluded, and a layer that it
            prunes can only be pruned further.

    Attributes:
        cheapest_plan: The plan with the cheapest option at every site.
    """

    def __init__(self, space: Space, measurements: Measurements, base_plan: Plan) -> None:
        self.base_plan = base_plan
        removed_sites = space.get_removed_sites(base_plan)
        sensitivities: dict[Choice, float] = {}
        for choice in space.choices:
            parts = space.split_choice(choice)
            is_measured = measurements.sensitivity.keys() >= set(parts)
            if is_measured and choice[0] not in removed_sites and _extends_plan(space, base_plan, choice):
                sensitivities[choice] = sum(max(measurements.sensitivity[part], _MIN_SENSITIVITY) for part in parts)
        self._choices = list(sensitivities)
        self._sensitivities = np.array(list(sensitivities.values()))
        self._sites = list(dict.fromkeys(site for site, _ in self._choices))
        self.cheapest_plan = base_plan
        for choice in self._choices:
            extended_plan = self.cheapest_plan.with_choice(*choice)
            self.cheapest_plan = min(self.cheapest_plan, extended_plan, key=measurements.cost_model)

    def find_plan(self, budgets: Sequence[Budget], initial_plan: Plan) -> Plan:
        """Return the best plan within `budgets`, or the cheapest plan if none is within them.

        Savings are not additive, since a narrower layer also shrinks its consumers. So the costs are linearized at
        `initial_plan`, and then at each solution.
        """
        plan = initial_plan
        for _ in range(_MAX_LINEARIZATIONS if self._choices else 0):
            solution = self._solve_linearized(budgets, plan)
            if solution == plan:
                break
            plan = solution
        return plan

    def _solve_linearized(self, budgets: Sequence[Budget], reference_plan: Plan) -> Plan:
        site_membership = [[site == choice_site for choice_site, _ in self._choices] for site in self._sites]
        constraints = [LinearConstraint(site_membership, [site in self.base_plan.sites for site in self._sites], 1)]
        constraints += [self._linearize_budget(budget, reference_plan) for budget in budgets]
        objective = self._sensitivities / np.median(self._sensitivities)
        solution = milp(objective, constraints=constraints, integrality=np.ones(len(objective)), bounds=Bounds(0, 1))
        if solution.x is None:
            return self.cheapest_plan
        selected_choices = [choice for choice, value in zip(self._choices, solution.x, strict=True) if value > 0.5]
        return Plan.from_choices(dict([*self.base_plan, *selected_choices]))

    def _linearize_budget(self, budget: Budget, reference_plan: Plan) -> LinearConstraint:
        compute_cost, max_cost = budget
        plans_without_site = {
            site: Plan(tuple(choice for choice in reference_plan if choice[0] != site)) for site in self._sites
        }
        costs_without_site = {site: compute_cost(plan) for site, plan in plans_without_site.items()}
        marginal_costs = [
            compute_cost(plans_without_site[site].with_choice(site, option)) - costs_without_site[site]
            for site, option in self._choices
        ]
        reference_cost = compute_cost(reference_plan)
        reference_marginal_cost = sum(reference_cost - cost for cost in costs_without_site.values())
        upper_bound = (max_cost - reference_cost + reference_marginal_cost) / max_cost
        return LinearConstraint([np.array(marginal_costs) / max_cost], ub=upper_bound)


def _extends_plan(space: Space, plan: Plan, choice: Choice) -> bool:
    """Whether a model with `choice` can be pruned from that of `plan`."""
    site, option = choice
    if site not in plan.sites:
        return True
    if isinstance(site, str):
        return False
    new, old = (space.layers[site].options[name] for name in (option, plan.pruning[site]))
    return new.params <= old.params and new.convs <= old.convs and (new.width or 0) <= (old.width or 0)
