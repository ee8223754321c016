"""Read access to a stored run: its manifest, tables, weights and result. `run_writer` changes its state."""

from pathlib import Path
from typing import Any

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.storage.delivery import Delivery, SelectionRecord
from ghostgraft.orchestrator.storage.manifest import (
    INITIAL_WEIGHTS_FILE,
    ComparisonManifest,
    Manifest,
    RunResult,
    SearchManifest,
    read_manifest,
)
from ghostgraft.orchestrator.storage.migrations import migrate_auxiliary_job_row, migrate_trial_row
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, ModelRecord, RoundRecord, TrialRecord
from ghostgraft.orchestrator.storage.run_directory import RunDirectory, RunState, read_optional_text
from ghostgraft.orchestrator.storage.table import Table
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import InputShape


class _BaseRun[ManifestType: Manifest]:
    """A snapshot of a run at the time it was opened, plus everything that this process has added since.

    Attributes:
        result: None unless the run is finished.
        last_result: That of the last time the run finished. A resumed run keeps its model until it finishes again.
    """

    def __init__(self, directory: RunDirectory, state: RunState, manifest: ManifestType) -> None:
        self.directory = directory
        self.path = directory.path
        self.manifest = manifest
        self.state = state
        # A live writer appends a row before anything refers to it. So each file is read before those it refers to.
        result = _read_result(directory.result_file)
        self.result = result if state == "finished" else None
        self.last_result = result or _read_result(directory.previous_result_file)
        self.failure = read_optional_text(directory.failure_file) if state == "failed" else ""
        if state == "finished" and not self.result:  # it was resumed after `state` was read
            self.state = "running"
        self.rounds = Table(self.path / "rounds", RoundRecord)
        self.trials = Table(self.path / "trials", TrialRecord, migrate_trial_row)
        self.auxiliary_jobs = Table(self.path / "stages", AuxiliaryJobRecord, migrate_auxiliary_job_row)

    @property
    def model_file(self) -> Path:
        return self.path / "best.pt"

    def get_weights_path(self, file_name: str | None) -> Path:
        """Return the path of a file in weights/.

        Raises:
            InputError: `file_name` leads out of that directory. A resume deletes the files that rows name.
        """
        assert file_name, "this job left no weights"
        if file_name != Path(file_name).name:
            raise InputError(f"{self.path} names weights outside its own directory: {file_name!r}.")
        return self.path / "weights" / file_name

    def get_imgsz(self, record: ModelRecord) -> int:
        """Return the input size of the model in `record`, which its plan may have reduced."""
        return Plan.parse(record.plan).get_imgsz(self.manifest.imgsz)

    def get_input_shape(self, record: ModelRecord) -> InputShape:
        """Return the height and width at which the model in `record` is timed and exported."""
        return self.manifest.get_input_shape(self.get_imgsz(record))


class SearchRun(_BaseRun[SearchManifest]):
    """A search.

    Attributes:
        selection: What the next delivery follows. It is that of the last delivery, until `select` replaces it.
    """

    def __init__(self, directory: RunDirectory, state: RunState, manifest: SearchManifest) -> None:
        super().__init__(directory, state, manifest)
        if self.delivery and not self.auxiliary_jobs.rows:
            raise InputError(f"The store is damaged at {self.path / 'stages'}: a finished search has no rows there.")
        self.selection = self.delivery.selection if self.delivery else SelectionRecord()

    @property
    def delivery(self) -> Delivery | None:
        """The decisions of `last_result`. A run that was finished by format 1 to 3 has none."""
        return self.last_result.delivery if self.last_result else None

    @property
    def delivery_config(self) -> SearchConfig:
        """The config with the limits of `selection`."""
        return self.manifest.config.model_copy(update=self.selection.limits)

    def get_score_offsets(self, record: ModelRecord) -> tuple[float, ...]:
        """Return what the verified file of the trial `record` adds to each class's logit. It may be empty."""
        file = self.delivery.find_file(record.name) if self.delivery else None
        return file.score_offsets if file else ()

    @property
    def baseline(self) -> TrialRecord:
        """The unchanged teacher, which is always the first trial."""
        return self.trials.rows[0]

    def get_trial(self, name: str) -> TrialRecord:
        """Return the trial whose job name is `name`, of the form `<trial_id>-<rung>` for a candidate. It must exist."""
        return next(trial for trial in self.trials.rows if trial.name == name)

    def get_highest_rung(self, name: str) -> TrialRecord:
        """Return the furthest successful continuation of the trial whose job name is `name`, or that trial itself."""
        trial_id = self.get_trial(name).trial_id
        trials = [trial for trial in self.trials.rows if trial.trial_id == trial_id and trial.artifact]
        return max(trials, key=lambda trial: trial.rung)

    def get_teacher_weights(self) -> Path:
        artifacts = [job.artifact for job in self.auxiliary_jobs.rows if job.kind == "teacher"]
        return self.get_weights_path(artifacts[-1] if artifacts else INITIAL_WEIGHTS_FILE)

    def get_model_spec(self, record: ModelRecord) -> dict[str, Any]:
        """Return the model that the plan of `record` applies to, which is the same for all trials."""
        return self.manifest.model_spec

    def get_model_weights(self, record: ModelRecord) -> tuple[Path, ...]:
        """Return the teacher's weights file, followed by that of the trial `record`, whose tensors override it."""
        assert isinstance(record, TrialRecord)
        if record.round == 0:
            return (self.get_teacher_weights(),)
        return (self.get_teacher_weights(), self.get_weights_path(record.artifact))


class ComparisonRun(_BaseRun[ComparisonManifest]):
    """All of its jobs are in `auxiliary_jobs`; `trials` and `rounds` are empty."""

    def get_model_spec(self, record: ModelRecord) -> dict[str, Any]:
        """Return the model that the plan of the training `record` applies to."""
        assert isinstance(record, AuxiliaryJobRecord)
        return next(entry.model_spec for entry in self.manifest.entries if entry.label == record.contender)

    def get_model_weights(self, record: ModelRecord) -> tuple[Path, ...]:
        """Return the one weights file of the training `record`."""
        return (self.get_weights_path(record.artifact),)


Run = SearchRun | ComparisonRun


def _read_result(path: Path) -> RunResult | None:
    content = read_optional_text(path)
    try:
        return RunResult.model_validate_json(content) if content else None
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def open_run(path: Path) -> Run:
    """Read the run in the directory `path`, of any stored format. Another process may be writing to it.

    Raises:
        InputError: There is no run, or it is damaged.
    """
    directory = RunDirectory(path)
    state = directory.state if directory.has_run else "interrupted"  # probing the lock would create its file
    manifest = read_manifest(directory)
    if isinstance(manifest, ComparisonManifest):
        return ComparisonRun(directory, state, manifest)
    return SearchRun(directory, state, manifest)
