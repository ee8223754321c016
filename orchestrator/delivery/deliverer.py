"""Delivery from start to end. Like the search, it is a replay: a job that is in the store does not run again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.delivery.deployment import describe_deployment
from ghostgraft.orchestrator.delivery.file_checks import FileChecker
from ghostgraft.orchestrator.delivery.file_jobs import CandidateFile, FileJobs
from ghostgraft.orchestrator.delivery.ranking import (
    TimedFile,
    find_rejection,
    select_fastest_file,
    select_files_to_time,
)
from ghostgraft.orchestrator.delivery.reference import TeacherFiles, find_reference
from ghostgraft.orchestrator.delivery.verdict import decide_verdict
from ghostgraft.orchestrator.delivery.veto import find_first_unvetoed
from ghostgraft.orchestrator.delivery.zoom import ZOOMS, measure_zooms
from ghostgraft.orchestrator.execution.job_runner import JobRunner
from ghostgraft.orchestrator.objectives.acceptance import Rejection
from ghostgraft.orchestrator.objectives.front import arrange_front
from ghostgraft.orchestrator.objectives.policy import MAX_TESTED_STUDENTS
from ghostgraft.orchestrator.objectives.selection import get_run_policy
from ghostgraft.orchestrator.storage.delivery import Delivery, FrontPoint, Reference, Veto
from ghostgraft.orchestrator.storage.records import AuxiliaryJobRecord, TrialRecord
from ghostgraft.orchestrator.storage.run import SearchRun
from ghostgraft.workers.jobs import Pool


@dataclass(frozen=True)
class Verification:
    """Everything that is known before the test split is read.

    Attributes:
        checker: Holds the accuracy of every file, and the config that was applied.
        timing_record: Of the one job that timed all `files`.
        files: The baseline, the reference, and the students' files that were timed.
        reference: One of `files`.
        rejections: One file for each student, the preferred first, with why it cannot be delivered or None.
        front: The points of those files that no other dominates. Empty if the selection policy has no front.
        fallback_order: The files to test. The first that is not vetoed is delivered, and the last never is vetoed.
    """

    checker: FileChecker
    timing_record: AuxiliaryJobRecord
    files: dict[CandidateFile, TimedFile]
    reference: CandidateFile
    rejections: dict[CandidateFile, Rejection | None]
    front: list[FrontPoint]
    fallback_order: list[CandidateFile]

    def check_limits_reachable(self) -> None:
        """Raise InputError if no file that passes the accuracy rules meets `max_latency` and `max_params`."""
        config = self.checker.config
        accurate_files = [file for file in self.files.values() if not file.checked.rejection]
        if any(not file.find_violated_limit(config) for file in accurate_files):
            return
        limits = config.model_dump(include={"max_latency", "max_params"}, exclude_none=True)
        min_latency_ms = min(file.timing.latency_ms for file in accurate_files)
        min_params = min(file.checked.file.trial.params for file in accurate_files)
        raise InputError(
            f"{' with '.join(f'{name}={value}' for name, value in limits.items())} is out of reach. Within "
            f"max_drop={config.max_drop:g}, the fastest model takes {min_latency_ms:.3g} ms and the smallest has "
            f"{min_params:,} parameters. At any accuracy, the fastest takes "
            f"{min(file.timing.latency_ms for file in self.files.values()):.3g} ms."
        )


class Deliverer:
    """Chooses the file to deliver. Each method may be called again, for example after more trials.

    Args:
        run: A search whose baseline has been scored.
        job_runner: Records the jobs.
        pool: Builds and evaluates files.
        latency_pool: Times them.
    """

    def __init__(self, run: SearchRun, job_runner: JobRunner, pool: Pool, latency_pool: Pool) -> None:
        self._run = run
        self._job_runner = job_runner
        self._jobs = FileJobs(run, job_runner, pool, latency_pool)
        self._checkers: dict[str, FileChecker] = {}

    def find_reference(self) -> TeacherFiles:
        """Check and time the teacher's files, under the run's config and not the limits of a `select`."""
        return find_reference(self._jobs, self._get_checker(self._run.manifest.config))

    def verify_candidates(self, trials: Sequence[TrialRecord] | None = None) -> Verification:
        """Build, check and time the files of some trials, under the run's selection. The test split is not read.

        Args:
            trials: At most one of each plan, the preferred first. By default, the selection policy's candidates.
        """
        checker = self._get_checker(self._run.delivery_config)
        config, selection = checker.config, self._run.selection
        if trials is None:
            trials = get_run_policy(self._run).list_delivery_candidates(self._run)
        chosen_file = None
        if selection.chosen_trial:
            trial = self._run.get_highest_rung(selection.chosen_trial)
            chosen_file = checker.create_student_file(trial, selection.chosen_precision, selection.chosen_float_level)
            trials = [trial, *(other for other in trials if other.plan != trial.plan)]
        self._set_remaining_jobs(2 * len(trials) + 2 + 2 * len(ZOOMS))

        reference = find_reference(self._jobs, checker, selection.number).reference
        first_precision = reference.precision if config.precision == "auto" else config.precision
        checker.check_students(trials, first_precision, chosen_file)
        verification = self._rank_files(checker, reference, trials, chosen_file)
        return replace(verification, fallback_order=[chosen_file]) if chosen_file else verification

    def verify_fine_tuned(self, trial: TrialRecord, float_level: int = 0) -> Verification:
        """Build, check and time a fine-tuned model against the run's teacher, which is the model it started from.

        Both have the config's precision. The new model need not be faster, and its scores are not calibrated.

        Args:
            trial: The fine-tuned model.
            float_level: That of the starting model's file, if it is INT8.
        """
        config = self._run.delivery_config
        baseline = CandidateFile(self._run.baseline, config.precisions[0], float_level)
        checker = FileChecker(self._jobs, config, baseline)
        self._set_remaining_jobs(4 + 2 + 2 * len(ZOOMS))
        file = replace(baseline, trial=trial)
        checker.check_files("the files of both models", [file])
        checker.retry_with_float_layers([file])
        checker.require_usable_file([trial])
        return self._rank_files(checker, baseline, [trial], None)

    def deliver_file(self, verification: Verification) -> Delivery:
        """Test the fallback order of `verification`, and return all that is stored about the file that remains."""
        checker, selection = verification.checker, self._run.selection
        config = checker.config
        self._set_remaining_jobs(2 + 2 * len(ZOOMS))
        tested = find_first_unvetoed(self._jobs, config, checker.baseline, verification.fallback_order)
        baseline, best = verification.files[checker.baseline], verification.files[tested.file]
        self._set_remaining_jobs(len(ZOOMS))
        zoom_results = measure_zooms(self._jobs, baseline.checked, best.checked, config.confidence)

        verdict, verdict_reason = decide_verdict(
            best, tested, config, is_chosen=selection.chosen_trial is not None, is_baseline=best is baseline
        )
        records = {file.trial.name: verification.files[file].create_record() for file in verification.rejections}
        best_record = best.create_record()
        assert baseline.checked.comparison
        return Delivery(
            selection=selection,
            verdict=verdict,
            verdict_reason=verdict_reason,
            deployment=describe_deployment(self._run, best_record, verification.timing_record),
            reference=Reference(**dict(verification.files[verification.reference].create_record())),
            baseline_file=baseline.create_record(),
            best_file=best_record,
            front=[_mark_veto(point, tested.result.vetoes) for point in verification.front],
            front_files=[records[point.name] for point in verification.front],
            test=tested.result,
            zoom=zoom_results,
            weak_classes=[
                self._run.manifest.classes[index] for index in baseline.checked.comparison.find_weak_classes()
            ],
        )

    def _get_checker(self, config: SearchConfig) -> FileChecker:
        key = config.model_dump_json()
        return self._checkers.setdefault(
            key, FileChecker(self._jobs, config, CandidateFile(self._run.baseline, "fp32"))
        )

    def _rank_files(
        self,
        checker: FileChecker,
        reference: CandidateFile,
        trials: Sequence[TrialRecord],
        chosen_file: CandidateFile | None,
    ) -> Verification:
        """Time the checked files of `trials` in one job, keep the fastest of each, and fix the fallback order."""
        config = checker.config
        files_by_trial = [
            [checked.file for checked in select_files_to_time(checker.list_files(trial))] for trial in trials
        ]
        timings = self._jobs.time_files(
            "Timing the files",
            [checker.baseline, reference, *chain(*files_by_trial)],
            reference,
            max_latency=config.max_latency,
            selection_number=self._run.selection.number,
        )
        files = {file: TimedFile(checker.get_file(file), timing) for file, timing in timings.by_file.items()}
        students = [select_fastest_file([files[file] for file in group]) for group in files_by_trial if group]

        has_front = get_run_policy(self._run).build_front(self._run) is not None
        rejections = {file: find_rejection(files[file], files[reference], config, has_front) for file in students}
        front = []
        if has_front:
            points = [files[file].create_point(self._run.manifest, rejections[file]) for file in students]
            front = arrange_front(points, self._run, chosen_file.trial.name if chosen_file else None)
            files_by_name = {file.trial.name: file for file in students}
            students = [files_by_name[point.name] for point in front]
        accepted_files = [file for file in students if not rejections[file]][:MAX_TESTED_STUDENTS]
        fallback_order = list(dict.fromkeys([*accepted_files, reference, checker.baseline]))
        return Verification(checker, timings.record, files, reference, rejections, front, fallback_order)

    def _set_remaining_jobs(self, job_count: int) -> None:
        self._job_runner.eta.remaining_work = job_count * self._job_runner.estimate_work(0)


def _mark_veto(point: FrontPoint, vetoes: Sequence[Veto]) -> FrontPoint:
    for veto in vetoes:
        if veto.name == point.name:
            return point.model_copy(update={"rejection_code": "vetoed", "objection": f"on test: {veto.reason}"})
    return point
