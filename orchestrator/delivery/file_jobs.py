"""The jobs that build, evaluate and time deployable files."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from ghostgraft.orchestrator.execution.job_names import (
    BUILD_PREFIX,
    HOLDOUT_PREFIX,
    LATENCY_PREFIX,
    TEST_PREFIX,
    ZOOM_PREFIX,
)
from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.storage.records import AuxiliaryJobKind, AuxiliaryJobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.search_spaces.plan import Plan
from ghostgraft.workers.jobs import BuildFile, EvaluateFile, FileTiming, Job, Pool, Precision, TimeFiles
from ghostgraft.workers.tasks.metrics import Matches


@dataclass(frozen=True)
class CandidateFile:
    """One way to build the deployable file of a trial.

    Attributes:
        trial: The baseline, or a student.
        precision: Of the file.
        float_level: As in `BuildFile`.
        calibration_confidence: The operating point at which its scores are calibrated, or None if they are not.
    """

    trial: TrialRecord
    precision: Precision
    float_level: int = 0
    calibration_confidence: float | None = None

    @property
    def name(self) -> str:
        """Differs between any two files of a run whose contents may differ. Job names are derived from it."""
        level_suffix = f"-f{self.float_level}" if self.float_level else ""
        confidence_suffix = f"-c{self.calibration_confidence}" if self.calibration_confidence else ""
        return f"{self.trial.name}-{self.precision}{level_suffix}{confidence_suffix}"


class Timings(NamedTuple):
    """The `record` of one `TimeFiles` job, and its timings by file."""

    record: AuxiliaryJobRecord
    by_file: dict[CandidateFile, FileTiming]


class FileJobs:
    """Runs each job once. A file must be built through this object before it is evaluated or timed.

    Args:
        run: A search whose baseline has been scored.
        job_runner: Records the jobs.
        pool: Builds and evaluates.
        latency_pool: Times.
    """

    def __init__(self, run: SearchRun, job_runner: JobRunner, pool: Pool, latency_pool: Pool) -> None:
        self.run = run
        self._job_runner = job_runner
        self._pool = pool
        self._latency_pool = latency_pool
        self._artifacts: dict[CandidateFile, str | None] = {}

    def build_files(self, activity: str, files: Sequence[CandidateFile]) -> list[AuxiliaryJobRecord]:
        """Build `files` concurrently, and return their records, which may have errors. `activity` is displayed."""
        jobs: dict[Job, CandidateFile] = {
            BuildFile(
                name=f"{BUILD_PREFIX}-{file.name}",
                plan=Plan.parse(file.trial.plan),
                weights=self.run.get_model_weights(file.trial),
                seed=self.run.manifest.config.seed,
                is_composed=True,
                precision=file.precision,
                float_level=file.float_level,
                calibrate_scores=file.calibration_confidence is not None,
            ): file
            for file in files
        }
        records = self._run_jobs(activity, "build", jobs)
        self._artifacts.update((file, record.artifact) for file, record in zip(files, records, strict=True))
        return records

    def evaluate_on_holdout(self, activity: str, files: Sequence[CandidateFile]) -> list[AuxiliaryJobRecord]:
        """Evaluate `files` concurrently, and return their records, which may have errors. `activity` is displayed."""
        jobs = {self._create_evaluation(f"{HOLDOUT_PREFIX}-{file.name}", file, "holdout"): file for file in files}
        return self._run_jobs(activity, "check", jobs)

    def evaluate_on_test_split(
        self, baseline: CandidateFile, file: CandidateFile
    ) -> tuple[AuxiliaryJobRecord, AuxiliaryJobRecord]:
        """Return the records of `baseline` and `file`. Each `select` evaluates `file` again, and so counts a read."""
        names = {file: f"{file.name}-s{self.run.selection.number}", baseline: baseline.name}
        jobs = {self._create_evaluation(f"{TEST_PREFIX}-{name}", key, "test"): key for key, name in names.items()}
        records = self._run_jobs("Scoring on the test split", "test", jobs, required=True)
        return records[-1], records[0]

    def evaluate_zooms(
        self, files: Sequence[CandidateFile], zooms: Sequence[float]
    ) -> dict[tuple[CandidateFile, float], AuxiliaryJobRecord]:
        """Evaluate each of `files` on the held-out images at each of `zooms`. The records may have errors."""
        keys = list(dict.fromkeys((file, zoom) for file in files for zoom in zooms))
        jobs = {
            self._create_evaluation(f"{ZOOM_PREFIX}-{file.name}-x{zoom}", file, "holdout", zoom): file
            for file, zoom in keys
        }
        return dict(zip(keys, self._run_jobs("Scoring on zoomed images", "zoom", jobs), strict=True))

    def time_files(
        self,
        activity: str,
        files: Sequence[CandidateFile],
        reference: CandidateFile,
        *,
        max_latency: float | None = None,
        selection_number: int = 0,
    ) -> Timings:
        """Time distinct files in one job.

        Args:
            activity: What the job is for, as shown to the user.
            files: The baseline first. Duplicates are timed once.
            reference: One of `files`.
            max_latency: Repetitions are added until each file is clearly above or below it.
            selection_number: A job with another number is not answered from the store.
        """
        files = list(dict.fromkeys(files))
        identity = repr(([file.name for file in files], reference.name, max_latency, selection_number))
        job = TimeFiles(
            name=f"{LATENCY_PREFIX}-files-{hashlib.blake2b(identity.encode(), digest_size=6).hexdigest()}",
            plan=Plan(),
            weights=tuple(map(self._get_artifact_path, files)),
            reference_index=files.index(reference),
            max_latency=max_latency,
        )
        [record] = self._job_runner.run_auxiliary_jobs(activity, "speed", [job], self._latency_pool, required=True)
        return Timings(record, dict(zip(files, record.timings or (), strict=True)))

    def read_matches(self, record: AuxiliaryJobRecord) -> Matches:
        """Return the artifact of the completed evaluation `record`."""
        return Matches.from_bytes(self.run.get_weights_path(record.artifact).read_bytes())

    def _get_artifact_path(self, file: CandidateFile) -> Path:
        return self.run.get_weights_path(self._artifacts[file])

    def _create_evaluation(
        self, name: str, file: CandidateFile, split: Literal["holdout", "test"], zoom: float = 1.0
    ) -> Job:
        weights = (self._get_artifact_path(file),)
        return EvaluateFile(name=name, plan=Plan.parse(file.trial.plan), weights=weights, split=split, zoom=zoom)

    def _run_jobs(
        self, activity: str, kind: AuxiliaryJobKind, files_by_job: Mapping[Job, CandidateFile], required: bool = False
    ) -> list[AuxiliaryJobRecord]:
        def get_columns(job: Job) -> dict[str, str]:
            return {"trial_name": files_by_job[job].trial.name, "file_name": files_by_job[job].name}

        return self._job_runner.run_auxiliary_jobs(
            activity, kind, list(files_by_job), self._pool, get_columns=get_columns, required=required
        )
