"""Starts, resumes or reselects a run: loads its inputs, connects to the cluster, runs jobs and records the outcome."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ghostgraft.orchestrator.config.schema import Config, SearchConfig
from ghostgraft.orchestrator.launch.comparison_launch import NewComparison, execute_comparison
from ghostgraft.orchestrator.launch.fine_tuning_launch import NewFineTuning, execute_fine_tuning
from ghostgraft.orchestrator.launch.pools import connect_to_cluster
from ghostgraft.orchestrator.launch.preparation import Workload, reload_workload
from ghostgraft.orchestrator.launch.resource_planner import ResourcePlanner
from ghostgraft.orchestrator.launch.search_launch import NewSearch, execute_search
from ghostgraft.orchestrator.launch.selection_launch import commit_selection, execute_selection
from ghostgraft.orchestrator.progress import Progress, Watcher
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.run import Run, SearchRun
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.orchestrator.storage.run_writer import PublishCallback, create_run, finish_run, mark_running


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """The driver runs models only briefly. On a busy machine, synchronizing threads would make that slow."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@_use_one_thread()
def start_run(
    config: Config, watcher: Watcher, publish: PublishCallback, allowed_directories: Sequence[Path] = ()
) -> Run:
    """Create a run and execute it to its end. Nothing is written to `config.out` until every input is checked.

    Args:
        config: The run's settings.
        watcher: Receives its progress and messages.
        publish: Is called with the finished run before other processes can see that it has finished.
        allowed_directories: If not empty, the data set must be inside one of these.
    """
    run_log = RunLog(RunDirectory(config.out), watcher)
    run_log.progress(Progress("Reading the data and the model", 0, 1, None))
    return _create_and_execute_run(_prepare_run(config, allowed_directories, run_log), config, run_log, publish)


@_use_one_thread()
def start_fine_tuning(config: SearchConfig, source: SearchRun, watcher: Watcher, publish: PublishCallback) -> Run:
    """As `start_run`, for a fine-tuning of the delivered model of `source`."""
    run_log = RunLog(RunDirectory(config.out), watcher)
    run_log.progress(Progress("Reading the data and the model", 0, 1, None))
    return _create_and_execute_run(NewFineTuning(config, source, run_log), config, run_log, publish)


def _create_and_execute_run(
    new_run: NewSearch | NewComparison | NewFineTuning, config: Config, run_log: RunLog, publish: PublishCallback
) -> Run:
    dataset = new_run.inputs.dataset
    with connect_to_cluster(config, new_run.workload, run_log) as planner:
        manifest = new_run.create_manifest(planner)
        with create_run(manifest, new_run.get_weight_files() | {"splits.json": dataset.dump_membership()}) as run:
            for note in dataset.notes:
                run_log.say(note)
            with mark_running(run, config):
                finish_run(run, _execute_run(run, new_run.workload, planner, run_log), publish)
    return run


@_use_one_thread()
def resume_run(
    run: Run, config: Config, watcher: Watcher, publish: PublishCallback, allowed_directories: Sequence[Path] = ()
) -> None:
    """Execute a stored run to its end, repeating no recorded job. Its state changes only once its inputs are checked.

    Args:
        run: From `reopen_run`.
        config: From `apply_resume_settings`.
        watcher: Receives its progress and messages.
        publish: Is called with the finished run before other processes can see that it has finished.
        allowed_directories: If not empty, the data set must be inside one of these.
    """
    run_log = RunLog(run.directory, watcher)
    run_log.progress(Progress("Reading the data", 0, 1, None))
    workload = reload_workload(run.manifest, config.data, allowed_directories)
    with connect_to_cluster(config, workload, run_log, run) as planner, mark_running(run, config):
        finish_run(run, _execute_run(run, workload, planner, run_log), publish)


@_use_one_thread()
def reselect_model(
    run: SearchRun, config: Config, watcher: Watcher, publish: PublishCallback, allowed_directories: Sequence[Path] = ()
) -> None:
    """Deliver a finished search again. It stays finished, and after any error it keeps its earlier model.

    Args:
        run: From `prepare_selection`, and held for writing.
        config: Its config, with the data's current path and the resources to use.
        watcher: Receives its progress and messages.
        publish: Is called with the run once it has the new result.
        allowed_directories: If not empty, the data set must be inside one of these.
    """
    run_log = RunLog(run.directory, watcher)
    run_log.progress(Progress("Reading the data", 0, 1, None))
    workload = reload_workload(run.manifest, config.data, allowed_directories)
    with connect_to_cluster(config, workload, run_log, run) as planner:
        result = execute_selection(run, config, workload, planner, run_log)
    commit_selection(run, result, workload, publish)


def _prepare_run(config: Config, allowed_directories: Sequence[Path], watcher: Watcher) -> NewSearch | NewComparison:
    if isinstance(config, SearchConfig):
        return NewSearch(config, allowed_directories, watcher)
    return NewComparison(config, allowed_directories, watcher)


def _execute_run(run: Run, workload: Workload, planner: ResourcePlanner, run_log: RunLog) -> RunResult:
    if not isinstance(run, SearchRun):
        return execute_comparison(run, workload, planner, run_log)
    execute = execute_fine_tuning if run.manifest.selection_policy == "finetune" else execute_search
    return execute(run, workload, planner, run_log)
