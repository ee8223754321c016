"""The entry point of the Ray job of a queued search or selection: `python -m ghostgraft.driver RUN_DIRECTORY`."""

import os
import sys
import traceback
from pathlib import Path

from ghostgraft.cli import set_up_process
from ghostgraft.dashboard.report import write_report
from ghostgraft.dashboard.server.submissions import reject_command_runtime
from ghostgraft.errors import InputError, Interrupted, SearchError
from ghostgraft.orchestrator.config.selection import Selection
from ghostgraft.orchestrator.launch.selection_checks import prepare_selection
from ghostgraft.orchestrator.progress import Watcher
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_request import RunRequest, read_request
from ghostgraft.orchestrator.storage.run_writer import finish_run, reopen_run
from ghostgraft.orchestrator.storage.selection_queue import read_queued_selection, record_queued_failure
from ghostgraft.workers.cluster.connection import connect_to_ray


def run_driver(directory: RunDirectory) -> None:
    """Execute the run's request. A failure is recorded in the run, but an interruption fails the Ray job."""
    request = read_request(directory)
    selection = read_queued_selection(directory)
    os.chdir("/")  # so that a model name cannot resolve to a file in the head's working directory
    with connect_to_ray("auto"):
        try:
            reject_command_runtime(request.config)
            if selection:
                _select_model(directory, request, selection)
            else:
                _start_or_resume_run(directory, request)
        except Interrupted:
            raise
        except Exception as error:
            if not isinstance(error, InputError | SearchError):
                directory.append_log(traceback.format_exc())
            # A run that has started records its own failure.
            if directory.queue_marker.exists() and not directory.has_writer():
                record_queued_failure(directory, str(error) or repr(error))


def _start_or_resume_run(directory: RunDirectory, request: RunRequest) -> None:
    # Imported here, so that a failure to load torch is recorded in the run.
    from ghostgraft.orchestrator.launch.lifecycle import resume_run, start_run

    config = request.config.model_copy(update={"out": directory.path})
    if directory.manifest_file.exists():
        with reopen_run(directory.path) as run:
            reject_command_runtime(run.manifest.config)
            resume_run(run, config, Watcher(), write_report, request.allowed_directories)
    else:
        start_run(config, Watcher(), write_report, request.allowed_directories)


def _select_model(directory: RunDirectory, request: RunRequest, selection: Selection) -> None:
    from ghostgraft.orchestrator.launch.lifecycle import reselect_model

    config = request.config.model_copy(update={"out": directory.path})
    with reopen_run(directory.path) as run:
        reject_command_runtime(run.manifest.config)
        if directory.result_file.stat().st_mtime_ns > directory.request_file.stat().st_mtime_ns:
            # An earlier driver stored the result and then died. `selection.point` refers to the previous front.
            assert run.last_result
            finish_run(run, run.last_result, write_report)
        else:
            reselect_model(
                prepare_selection(run, selection), config, Watcher(), write_report, request.allowed_directories
            )
        directory.record_end()


if __name__ == "__main__":
    set_up_process()
    run_driver(RunDirectory(Path(sys.argv[1])))
