"""Training and comparing models."""

from pathlib import Path
from typing import Any

from ghostgraft.api.runs import search
from ghostgraft.extras import require_search_extra
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.reporting.summary import Summary


def compare(config: str | Path | None = None, *, watcher: Watcher | None = None, **settings: Any) -> Summary:
    """Train models and plans with several seeds. `resume` and `show` work on the run as they do on a search.

    Args:
        config: A YAML file of settings.
        watcher: Receives progress and messages. By default they go to standard error.
        settings: The flags of `ghostgraft compare`, which override `config`. `model` is one model or a list, whose
            first item is the baseline. `plan` is one plan for the baseline, or a list.

    Returns:
        A summary whose `comparison` is the table of results.
    """
    require_search_extra("compare")
    return search(config, watcher=watcher, **settings | {"task": "compare"})
