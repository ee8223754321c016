"""Delivers a finished search again. Its result and its output files change only once the new ones are complete."""

import shutil
from pathlib import Path

from ghostgraft.orchestrator.config.schema import Config
from ghostgraft.orchestrator.launch.pools import PoolFactory
from ghostgraft.orchestrator.launch.preparation import Workload
from ghostgraft.orchestrator.launch.resource_planner import ResourcePlanner
from ghostgraft.orchestrator.launch.search_launch import write_outputs
from ghostgraft.orchestrator.search.reselection import select_model
from ghostgraft.orchestrator.storage.manifest import RunResult
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.orchestrator.storage.run_log import RunLog
from ghostgraft.orchestrator.storage.run_writer import PublishCallback, finish_run, upgrade_run

_STAGING_DIRECTORY = ".staging"
_MAX_WORKERS = 4  # a selection has few jobs, so more workers would only add start-up time


def execute_selection(
    run: SearchRun, config: Config, workload: Workload, planner: ResourcePlanner, run_log: RunLog
) -> RunResult:
    """Run the jobs of `run.selection`, which only adds rows and weights to the run, and return the new result.

    Args:
        run: From `prepare_selection`, and held for writing.
        config: Its config, with the data's current path and the resources to use.
        workload: Its model and images.
        planner: Fits it to the connected cluster.
        run_log: Receives its progress.
    """
    upgrade_run(run, config)
    worker_slots = planner.plan_worker_slots(run.manifest.batch, _MAX_WORKERS)
    pools = PoolFactory(run, workload, run_log, run.manifest.uses_holdout)
    with pools.open_search_pools(planner, worker_slots) as (worker_pool, latency_pool):
        return select_model(run, run_log, worker_pool, latency_pool)


def commit_selection(run: SearchRun, result: RunResult, workload: Workload, publish: PublishCallback) -> None:
    """Write the files of `result` to a staging directory, and then replace those of `run` by renaming them.

    Args:
        run: Is held for writing.
        result: From `execute_selection`.
        workload: Supplies the sample images.
        publish: Is called with the run once it has `result`.
    """
    staging_directory = run.path / _STAGING_DIRECTORY
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir()
    try:
        write_outputs(run, result, workload, staging_directory)
        try:
            _replace_outputs(run, result, staging_directory, publish)
        except KeyboardInterrupt:  # some files may have been replaced, so the commit must complete
            _replace_outputs(run, result, staging_directory, publish)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _replace_outputs(run: SearchRun, result: RunResult, staging_directory: Path, publish: PublishCallback) -> None:
    """This is idempotent. best.pt is renamed last, directly before result.json is written."""
    staged_files = [path.relative_to(staging_directory) for path in staging_directory.rglob("*") if path.is_file()]
    for relative_path in sorted(staged_files, key=lambda path: len(path.parts), reverse=True):
        (run.path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (staging_directory / relative_path).replace(run.path / relative_path)
    finish_run(run, result)
    run.directory.selection_failure_file.unlink(missing_ok=True)
    publish(run)
