"""The registry of strategies. A new one needs a module in this package, an entry here, and its name in the config."""

from collections.abc import Callable

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.strategies.base import Strategy
from ghostgraft.orchestrator.strategies.greedy import GreedyStrategy
from ghostgraft.orchestrator.strategies.ladder import LadderStrategy
from ghostgraft.orchestrator.strategies.progressive import ProgressiveStrategy
from ghostgraft.orchestrator.strategies.tpe import TpeStrategy
from ghostgraft.search_spaces.space import Space

STRATEGIES: dict[str, Callable[[Space, SearchConfig], Strategy]] = {
    "greedy": GreedyStrategy,
    "ladder": LadderStrategy,
    "optuna": TpeStrategy,
    "progressive": ProgressiveStrategy,
}
