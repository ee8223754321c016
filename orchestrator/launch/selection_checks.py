"""The checks of a `select` that need neither torch nor the data, so that a server can make them too."""

from ghostgraft.errors import Conflict, InputError
from ghostgraft.orchestrator.config.selection import Selection
from ghostgraft.orchestrator.delivery.reselection import create_selection
from ghostgraft.orchestrator.storage.run import Run, SearchRun


def prepare_selection(run: Run, selection: Selection) -> SearchRun:
    """Validate `selection`, and return `run` with it as its in-memory `selection`. Nothing is written.

    Raises:
        InputError: `run` is not a finished search, or `selection` is invalid for it.
    """
    if not isinstance(run, SearchRun):
        raise InputError(f"{run.path.name} is a comparison, and only a search has a model to select.")
    if not run.directory.result_file.exists() or run.directory.failure_file.exists():
        raise Conflict(f"{run.path.name} has not finished. `ghostgraft resume` finishes it.")
    if run.manifest.selection_policy == "finetune":
        raise InputError(f"{run.path.name} is a fine-tuning, which has only one model. Select on the search instead.")
    selection.check_limits(run.delivery_config)
    run.selection = create_selection(run, selection.limits, selection.point)
    return run
