"""Changing the delivered model without another search."""

from pathlib import Path
from typing import Any

from ghostgraft.dashboard.report import write_report
from ghostgraft.dashboard.terminal.progress import open_watcher
from ghostgraft.errors import Conflict
from ghostgraft.extras import require_search_extra
from ghostgraft.orchestrator.config.loading import apply_resume_settings
from ghostgraft.orchestrator.config.selection import parse_select_settings
from ghostgraft.orchestrator.launch.selection_checks import prepare_selection
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.reporting.summary import Summary, summarize_run
from ghostgraft.orchestrator.storage.run import SearchRun, open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_writer import reopen_run
from ghostgraft.orchestrator.storage.trust import check_address_trusted, mark_trusted
from ghostgraft.paths import expand_user


def select(run: str | Path, *, watcher: Watcher | None = None, **settings: Any) -> Summary:
    """Choose the model of a finished search again, and deliver it. After any error the run keeps its earlier model.

    Args:
        run: The run's directory.
        watcher: Receives progress and messages. By default they go to standard error.
        settings: Another `max_drop`, `max_latency`, `max_params` or `confidence`, or the `point` of the Pareto front
            to deliver. Also the new location of `data`, and resources such as `address` and `workers`.
    """
    require_search_extra("select")
    selection, execution_settings = parse_select_settings(settings)
    with reopen_run(expand_user(run).resolve()) as stored_run:
        if stored_run.directory.queue_marker.exists():
            raise Conflict(f"{stored_run.path} is queued on a server. Stop it there first.")
        search_run = prepare_selection(stored_run, selection)
        config = apply_resume_settings(search_run.manifest.config, execution_settings)
        mark_trusted(execution_settings.get("address"))
        check_address_trusted(config.address)
        search_run.directory.stop_marker.unlink(missing_ok=True)
        with open_watcher(watcher) as active_watcher:
            from ghostgraft.orchestrator.launch.lifecycle import reselect_model

            reselect_model(search_run, config, active_watcher, write_report)
        return summarize_run(search_run)


def finetune(run: str | Path, *, watcher: Watcher | None = None, **settings: Any) -> Summary:
    """Train a run's delivered model on new data, and judge it against the model that it started from.

    Args:
        run: The directory of a finished search or fine-tuning. It is only read.
        watcher: Receives progress and messages. By default they go to standard error.
        settings: `data` and `out`, and optionally `epochs`, `max_drop`, `confidence`, augmentation and resources.
    """
    require_search_extra("finetune")
    source = open_run(expand_user(run).resolve())
    with open_watcher(watcher) as active_watcher:
        from ghostgraft.orchestrator.launch.fine_tuning_launch import create_fine_tuning_config
        from ghostgraft.orchestrator.launch.lifecycle import start_fine_tuning

        config = create_fine_tuning_config(source, settings)
        assert isinstance(source, SearchRun)
        RunDirectory(config.out).check_available()
        return summarize_run(start_fine_tuning(config, source, active_watcher, write_report))
