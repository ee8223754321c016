"""The runs in one directory, by name. A run's summary is cached until its files change."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from ghostgraft.errors import InputError, NotFound
from ghostgraft.orchestrator.config.schema import Config, SearchConfig
from ghostgraft.orchestrator.reporting.summary import Summary, summarize_request, summarize_run
from ghostgraft.orchestrator.storage.run import Run, open_run
from ghostgraft.orchestrator.storage.run_directory import RunDirectory
from ghostgraft.orchestrator.storage.run_request import read_request
from ghostgraft.orchestrator.storage.table import list_part_files
from ghostgraft.search_spaces.model_names import get_display_name
from ghostgraft.text import replace_surrogates

_MAX_MODEL_NAME_LENGTH = 40


class RunEntry(BaseModel, frozen=True):
    """A row in the list of runs."""

    name: str
    changed: float  # Unix time
    version: str = ""  # changes whenever the run does
    about: str = ""  # its model and method
    summary: Summary | None
    damage: str | None = None  # why there is no summary


class RunIndex:
    """The runs in the subdirectories of `root`. A method that takes a `name` raises NotFound if no run has it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._cached_entries: dict[str, RunEntry] = {}

    def list_directories(self) -> list[RunDirectory]:
        names = sorted(entry.name for entry in os.scandir(self.root) if not entry.name.startswith("."))
        directories = (RunDirectory(self.root / name) for name in names)
        return [directory for directory in directories if os.access(directory.path, os.X_OK) and directory.has_run]

    def get_directory(self, name: str) -> RunDirectory:
        """Resolve an untrusted `name`. No other code turns one into a path."""
        with suppress(OSError, ValueError):
            if name and name == Path(name).name and not name.startswith("."):
                directory = RunDirectory(self.root / name)
                if directory.has_run:
                    return directory
        raise NotFound(f"There is no run named {name!r}.")

    def open_run(self, name: str) -> Run:
        """Open the run in the subdirectory `name` of the root. Raise NotFound if there is none."""
        with _convert_read_errors():
            return open_run(self.get_directory(name).path)

    def get_summary(self, name: str) -> Summary:
        """Return the summary of the run in the subdirectory `name`. Raise InputError if the run is damaged."""
        entry = self.get_entry(name)
        if not entry.summary:
            raise InputError(str(entry.damage))
        return entry.summary

    def get_entry(self, name: str) -> RunEntry:
        """Return the entry of the run in the subdirectory `name` of the root. Raise NotFound if there is none."""
        return self._load_entry(self.get_directory(name))

    def list_entries(self) -> list[RunEntry]:
        """Return every run, the most recently changed first."""
        return sorted(map(self._load_entry, self.list_directories()), key=lambda entry: -entry.changed)

    def _load_entry(self, directory: RunDirectory) -> RunEntry:
        name = replace_surrogates(directory.path.name)
        changed = 0.0
        try:
            with _convert_read_errors():
                # The version is read first, so that the content is never older than its version.
                version, changed = _read_version(directory)
                if name != directory.path.name:
                    raise InputError("The name of the run directory is not UTF-8. Rename it.")
                entry = self._cached_entries.get(name)
                if not entry or entry.version != version:
                    config, summary = _read_run(directory)
                    about = _describe_config(config)
                    entry = RunEntry(name=name, changed=changed, version=version, about=about, summary=summary)
                    self._cached_entries[name] = entry
                return entry
        except InputError as error:
            return RunEntry(name=name, changed=changed, summary=None, damage=replace_surrogates(str(error)))


def compute_digest(*values: object) -> str:
    """Return a short hash of the `repr` of `values`."""
    return hashlib.blake2b(repr(values).encode(), digest_size=8).hexdigest()


def _read_version(directory: RunDirectory) -> tuple[str, float]:
    """Return the run's version, and the time of its last change.

    Modification times may have a resolution of one second, so the version also covers each file's size and inode.
    """
    state = directory.state
    status_files = (
        directory.manifest_file,
        directory.request_file,
        directory.queue_marker,
        directory.progress_file,
        directory.stop_marker,
        directory.result_file,
        directory.selection_failure_file,
    )
    paths = list(map(str, status_files))
    for table_name in ("rounds", "trials", "stages"):
        paths += list_part_files(f"{directory.path}/{table_name}")
    signatures = []
    for path in paths:
        with suppress(FileNotFoundError):
            status = os.stat(path)  # noqa: PTH116
            signatures.append((status.st_mtime, status.st_ino, status.st_size))
    return compute_digest(state, signatures), max(signatures)[0]


def _read_run(directory: RunDirectory) -> tuple[Config, Summary]:
    if not directory.manifest_file.exists():
        return read_request(directory).config, summarize_request(directory)
    run = open_run(directory.path)
    return run.manifest.config, summarize_run(run)


def _describe_config(config: Config) -> str:
    method = f"{config.strategy}, {config.protocol}" if isinstance(config, SearchConfig) else "comparison"
    return f"{get_display_name(config.model)[-_MAX_MODEL_NAME_LENGTH:]}, {config.preset or method}"


@contextmanager
def _convert_read_errors() -> Iterator[None]:
    """Truncated, edited or partly copied files can make a reader raise anything. That must affect only their run."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The run is damaged: {type(error).__name__}: {error}".removesuffix(": ")) from error
