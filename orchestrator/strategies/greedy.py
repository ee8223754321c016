"""Greedy forward selection: each round adds every remaining choice to the previous winner's plan."""

from collections import Counter

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.objectives.scoring import is_below_baseline
from ghostgraft.orchestrator.strategies.base import Done, History, Proposal, find_reached_limit
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.search_spaces.space import Space


class GreedyStrategy:
    def __init__(self, space: Space, config: SearchConfig) -> None:
        self._space = space
        self._config = config

    def propose(self, history: History) -> Proposal | Done:
        parent = history.rounds[-1].winner if history.rounds else history.baseline
        if parent is None:
            return Done("every candidate of the last round failed")
        if is_below_baseline(parent, history.baseline):
            return Done(f"the winner of round {parent.round} scored below the baseline")
        parent_plan = Plan.parse(parent.plan)
        used_sites = {*parent_plan.sites, *self._space.get_removed_sites(parent_plan)}
        plans = [
            self._space.normalize_plan(parent_plan.with_choice(site, option))
            for site, option in self._space.choices
            if site not in used_sites
        ]
        if not plans:
            return Done("every site is replaced")
        if done := self._find_reached_limit(len(history.rounds), len(history.trials)):
            return done
        return Proposal(plans, parent if parent_plan else None)

    def estimate_round_sizes(self) -> list[int]:
        # In the worst case, the sites with the fewest options win first.
        option_counts = sorted(Counter(site for site, _ in self._space.choices).values())
        round_sizes: list[int] = []
        for round_index in range(len(option_counts)):
            if self._find_reached_limit(round_index, sum(round_sizes)):
                break
            round_sizes.append(sum(option_counts[round_index:]))
        return round_sizes

    def _find_reached_limit(self, round_count: int, trial_count: int) -> Done | None:
        config = self._config
        return find_reached_limit(round_count, trial_count, max_rounds=config.rounds, max_trials=config.trials)
