"""The accuracy of deployable files on the validation images, and which precisions of a trial are worth building."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ghostgraft.errors import SearchError
from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.delivery.file_jobs import CandidateFile, FileJobs
from ghostgraft.orchestrator.objectives.acceptance import Rejection, find_class_violation
from ghostgraft.orchestrator.objectives.accuracy_rules import find_accuracy_violation
from ghostgraft.orchestrator.objectives.scoring import compute_drop
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, TrialRecord
from ghostgraft.workers.jobs import MAX_FLOAT_LEVEL, Precision
from ghostgraft.workers.tasks.accuracy_comparison import AccuracyComparison, compare_accuracy

# The trials that are built in more than one precision. The others are only shown on the front.
_MAX_ACCEPTED_CONTENDERS = 2
_MAX_REJECTED_CONTENDERS = 3
_DROP_SLACK = 0.5  # points beyond max_drop, within which a trial's float file may still be accepted


@dataclass(frozen=True)
class CheckedFile:
    """A file, with the outcome of the accuracy rules.

    Attributes:
        file: What was built.
        build: The record of its `BuildFile`.
        evaluation: The record of its evaluation on the held-out images, or None if either job failed.
        comparison: With the baseline on those images, or None if either job failed.
        rejection: None if it passes the accuracy rules.
    """

    file: CandidateFile
    build: AuxiliaryJobRecord
    evaluation: AuxiliaryJobRecord | None
    comparison: AccuracyComparison | None
    rejection: Rejection | None

    @property
    def map50_95(self) -> float:
        """Its mAP50-95 on the held-out images, or -1 if it has none."""
        return self.comparison.map50_95.candidate if self.comparison else -1


class FileChecker:
    """Builds and evaluates files, and applies the accuracy rules to them.

    Args:
        jobs: Runs the jobs.
        config: Supplies the limits, the confidence and the precisions.
        baseline: The file that the others are compared with.
    """

    def __init__(self, jobs: FileJobs, config: SearchConfig, baseline: CandidateFile) -> None:
        self.baseline = baseline
        self.config = config
        self._jobs = jobs
        self._manifest = jobs.run.manifest
        self._checked_files: dict[CandidateFile, CheckedFile] = {}

    def get_file(self, file: CandidateFile) -> CheckedFile:
        """Return the outcome of `file`, which must have been checked."""
        return self._checked_files[file]

    def list_files(self, trial: TrialRecord) -> list[CheckedFile]:
        """Return the checked files of `trial`, in the order in which they were requested."""
        return [checked for file, checked in self._checked_files.items() if file.trial.name == trial.name]

    def create_student_file(self, trial: TrialRecord, precision: Precision, float_level: int = 0) -> CandidateFile:
        """Return the file of `trial` whose scores are calibrated at the config's confidence."""
        return CandidateFile(trial, precision, float_level, self.config.confidence)

    def check_files(self, subject: str, files: Iterable[CandidateFile]) -> None:
        """Check the baseline and `files` concurrently, unless they have been. `subject` names them for the user.

        Raises:
            SearchError: The baseline's file could not be built or evaluated.
        """
        new_files = [file for file in dict.fromkeys([self.baseline, *files]) if file not in self._checked_files]
        builds = dict(zip(new_files, self._jobs.build_files(f"Building {subject}", new_files), strict=True))
        built_files = [file for file in new_files if not builds[file].error]
        records = self._jobs.evaluate_on_holdout(f"Checking {subject}", built_files)
        evaluations = dict(zip(built_files, records, strict=True))
        for file, build in builds.items():
            self._checked_files[file] = self._apply_rules(file, build, evaluations.get(file))

    def retry_with_float_layers(self, files: Iterable[CandidateFile]) -> None:
        """Keep ever more layers of each rejected INT8 file among the checked `files` in float, until it passes."""
        while files := [
            replace(file, float_level=file.float_level + 1)
            for file in files
            if file.precision == "int8" and file.float_level < MAX_FLOAT_LEVEL and self._is_inaccurate(file)
        ]:
            self.check_files("INT8 with sensitive layers in float", files)

    def check_students(
        self, trials: Sequence[TrialRecord], precision: Precision, chosen_file: CandidateFile | None
    ) -> None:
        """Check each trial in one precision, and then the few that may be delivered in the others.

        Args:
            trials: The preferred first.
            precision: The one to begin with.
            chosen_file: The user's choice, which is the only file of its trial.

        Raises:
            SearchError: Every file failed, or `chosen_file` did. Another attempt retries them.
        """
        first_files = [
            chosen_file if chosen_file and chosen_file.trial == trial else self.create_student_file(trial, precision)
            for trial in trials
        ]
        self.check_files("the candidates' files", first_files)
        if chosen_file and not (checked := self.get_file(chosen_file)).comparison:
            assert checked.rejection
            raise SearchError(f"The chosen point has no usable file: {checked.rejection.reason}")
        contenders = self._select_contenders([file for file in first_files if file != chosen_file])
        other_files = [replace(file, precision=other) for file in contenders for other in self.config.precisions]
        self.check_files("the best candidates in other precisions", other_files)
        self.retry_with_float_layers(file for file in other_files if self._may_pass_in_float(file.trial))
        self.require_usable_file(trials)

    def require_usable_file(self, trials: Sequence[TrialRecord]) -> None:
        """Raise SearchError if every file of `trials` failed. The cause is then not in their plans."""
        checked_files = [checked for trial in trials for checked in self.list_files(trial)]
        if checked_files and not any(checked.comparison for checked in checked_files):
            assert checked_files[0].rejection
            raise SearchError(f"No candidate has a usable file: {checked_files[0].rejection.reason}")

    def _select_contenders(self, files: Sequence[CandidateFile]) -> list[CandidateFile]:
        """A rejected fp32 file is no contender: a lower precision could pass only by chance."""
        accepted_files: list[CandidateFile] = []
        rejected_files: list[CandidateFile] = []
        for file in files:
            if len(accepted_files) == _MAX_ACCEPTED_CONTENDERS:
                break
            if not self.config.is_within_max_params(file.trial.params):
                continue
            if not self.get_file(file).rejection:
                accepted_files.append(file)
            elif file.precision != "fp32" and self._is_near_max_drop(file.trial):
                rejected_files.append(file)
        return rejected_files[:_MAX_REJECTED_CONTENDERS] + accepted_files

    def _may_pass_in_float(self, trial: TrialRecord) -> bool:
        """With precision=int8 a trial has no float file, so its accuracy in torch stands in for one."""
        float_files = [checked for checked in self.list_files(trial) if checked.file.precision != "int8"]
        return any(not checked.rejection for checked in float_files) if float_files else self._is_near_max_drop(trial)

    def _is_near_max_drop(self, trial: TrialRecord) -> bool:
        drop = compute_drop(trial, self.baseline.trial)
        return drop <= self.config.max_drop + _DROP_SLACK and not self._find_lost_class(trial)

    def _find_lost_class(self, trial: TrialRecord) -> Rejection | None:
        """The accuracy rules allow for noise, and so can overlook a rare class that is lost entirely."""
        return find_class_violation(self.config, self._manifest.classes, trial, self.baseline.trial)

    def _is_inaccurate(self, file: CandidateFile) -> bool:
        checked = self.get_file(file)
        return bool(checked.comparison and checked.rejection)

    def _apply_rules(
        self, file: CandidateFile, build: AuxiliaryJobRecord, evaluation: AuxiliaryJobRecord | None
    ) -> CheckedFile:
        if not evaluation or evaluation.error:
            step, error = ("evaluation", evaluation.error) if evaluation else ("export", build.error)
            if file == self.baseline:
                raise SearchError(f"The {step} of the baseline's {file.precision} file failed: {error}")
            reason = f"{file.precision} {step} failed: {str(error).splitlines()[0]}"
            return CheckedFile(file, build, None, None, Rejection("failed", reason))
        baseline_evaluation = evaluation if file == self.baseline else self.get_file(self.baseline).evaluation
        assert baseline_evaluation
        baseline_matches, matches = map(self._jobs.read_matches, (baseline_evaluation, evaluation))
        comparison = compare_accuracy(baseline_matches, matches, self.config.confidence, self.config.seed)
        rejection = find_accuracy_violation(
            comparison,
            self.config.max_drop,
            self._manifest.classes,
            test_image_count=self._manifest.data.images["test"],
            is_ranked=file.calibration_confidence is not None,  # a student; on a holdout, the fallback order ranks it
        )
        return CheckedFile(file, build, evaluation, comparison, rejection or self._find_lost_class(file.trial))
