"""The state changes of a run, for the one process that holds its lock: create or reopen, mark running, finish."""

import errno
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import Interrupted, SearchError
from ghostgraft.orchestrator.config.schema import Config
from ghostgraft.orchestrator.storage.manifest import Manifest, RunResult, read_manifest, write_manifest
from ghostgraft.orchestrator.storage.migrations import FORMAT_VERSION
from ghostgraft.orchestrator.storage.run import Run, open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory

PublishCallback = Callable[[Run], None]


@contextmanager
def create_run(manifest: Manifest, files: Mapping[str, bytes] | None = None) -> Iterator[Run]:
    """Create a run in `manifest.config.out`, and hold its lock.

    Args:
        manifest: Is written last, since it is what makes the directory a run.
        files: The content of further files, by their paths relative to the run's directory.

    Raises:
        InputError: The directory is in use.
    """
    directory = RunDirectory(manifest.config.out)
    directory.reserve_path()
    with directory.lock_for_writing():
        directory.check_available()  # another process may have created a run before we took the lock
        for relative_path, content in (files or {}).items():
            write_atomically(directory.path / relative_path, content)
        write_manifest(directory, manifest)
        yield open_run(directory.path)


@contextmanager
def reopen_run(path: Path) -> Iterator[Run]:
    """Open the existing run in the directory `path`, and hold its lock."""
    directory = RunDirectory(path)
    read_manifest(directory)  # fails before a lock file is left in a directory that is not a run
    with directory.lock_for_writing():
        yield open_run(path)


@contextmanager
def mark_running(run: Run, config: Config) -> Iterator[None]:
    """Mark a run as unfinished and upgrade it to the current format. Record an exception in the block as its failure.

    Args:
        run: From `create_run` or `reopen_run`.
        config: Replaces the stored config, since a resume may raise the budget.

    Raises:
        SearchError: The disk is full.
    """
    try:
        run.directory.record_start()
        run.state = "running"
        run.result = None
        run.failure = ""
        upgrade_run(run, config)
        yield
    except Interrupted:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"The disk is full at {run.path}. No finished work is lost: free disk space, and resume."
            run.directory.record_end(message)
            raise SearchError(message) from error
        run.directory.record_end(str(error) or repr(error))
        raise
    finally:
        run.directory.record_end()


def upgrade_run(run: Run, config: Config) -> None:
    """Rewrite the manifest and the tables of `run` in the current format. `config` replaces the stored config."""
    run.manifest = run.manifest.model_copy(update={"config": config, "format_version": FORMAT_VERSION})
    write_manifest(run.directory, run.manifest)
    for table in (run.trials, run.auxiliary_jobs, run.rounds):
        table.initialize_files()


def finish_run(run: Run, result: RunResult, publish: PublishCallback | None = None) -> None:
    """Record that a run has finished.

    Args:
        run: A run inside `mark_running`.
        result: Is written to result.json.
        publish: Is called with the finished run before other processes can see that it has finished.
    """
    run.state = "finished"
    run.result = run.last_result = result
    if publish:
        publish(run)
    write_atomically(run.directory.result_file, result.model_dump_json(indent=1).encode())
    run.directory.previous_result_file.unlink(missing_ok=True)
    if result.delivery:
        _delete_superseded_files(run.path / result.delivery.deployment.path)


def _delete_superseded_files(deployment_path: Path) -> None:
    if deployment_path.parent.is_symlink():  # in a foreign run, it could lead to any directory
        return
    for path in deployment_path.parent.glob("best-*"):
        if path == deployment_path:
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
