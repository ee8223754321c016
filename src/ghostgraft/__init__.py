"""Architecture search for YOLO detectors.

Each export is imported on first use, so that a command loads only what it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ghostgraft.api.compare import compare
    from ghostgraft.api.data import DataReport, Problem, check_data, prepare_data
    from ghostgraft.api.delivery import finetune, select
    from ghostgraft.api.predict import predict
    from ghostgraft.api.runs import demo, export, inspect, resume, search, show, trust
    from ghostgraft.client import Client
    from ghostgraft.errors import InputError, SearchError
    from ghostgraft.orchestrator.inference.predictions import Predictions
    from ghostgraft.orchestrator.progress import Progress, Watcher
    from ghostgraft.orchestrator.reporting.summary import Summary

_EXPORTS_BY_MODULE = {
    "api.compare": ["compare"],
    "api.data": ["DataReport", "Problem", "check_data", "prepare_data"],
    "api.delivery": ["finetune", "select"],
    "api.predict": ["predict"],
    "api.runs": ["demo", "export", "inspect", "resume", "search", "show", "trust"],
    "client": ["Client"],
    "errors": ["InputError", "SearchError"],
    "orchestrator.inference.predictions": ["Predictions"],
    "orchestrator.progress": ["Progress", "Watcher"],
    "orchestrator.reporting.summary": ["Summary"],
}
__all__ = [name for names in _EXPORTS_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"ghostgraft.{module_name}"), name)
    raise AttributeError(f"module 'ghostgraft' has no attribute {name!r}")
