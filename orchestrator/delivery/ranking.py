"""The verified front: one timed file for each trial, its rejection, and the order in which files may be delivered."""

from collections.abc import Sequence
from dataclasses import dataclass

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.delivery.file_checks import CheckedFile
from ghostgraft.orchestrator.delivery.file_jobs import CandidateFile
from ghostgraft.orchestrator.objectives.acceptance import Rejection, find_gain_violation, find_violated_limit
from ghostgraft.orchestrator.objectives.front import create_front_point
from ghostgraft.orchestrator.storage.delivery import FrontPoint, VerifiedFile
from ghostgraft.orchestrator.storage.manifest import SearchManifest
from ghostgraft.workers.jobs import FileTiming


@dataclass(frozen=True)
class TimedFile:
    """A file that was built and evaluated, with its timing in the job that timed all of the front."""

    checked: CheckedFile
    timing: FileTiming

    def find_violated_limit(self, config: SearchConfig) -> Rejection | None:
        """Return its violation of `max_params` or `max_latency` in `config`, or None."""
        return find_violated_limit(config, self.checked.file.trial.params, self.timing.latency_ms)

    def create_record(self) -> VerifiedFile:
        file, build, comparison = self.checked.file, self.checked.build, self.checked.comparison
        assert comparison
        assert build.artifact
        return VerifiedFile(
            name=file.name,
            trial_name=file.trial.name,
            precision=file.precision,
            float_level=file.float_level,
            artifact=build.artifact,
            score_offsets=build.score_offsets or (),
            map50=comparison.map50.candidate,
            map50_95=comparison.map50_95.candidate,
            **self.timing.model_dump(include={"latency_ms", "speedup", "speedup_over_reference"}),
        )

    def create_point(self, manifest: SearchManifest, rejection: Rejection | None) -> FrontPoint:
        """Return its row of the front of the run that has `manifest`, with `rejection` and no number yet."""
        assert self.checked.comparison
        return create_front_point(
            manifest.schedule,
            self.checked.file.trial,
            rejection,
            precision=self.checked.file.precision,
            map50_95=self.checked.map50_95,
            drop=self.checked.comparison.map50_95.drop,
            spread=(self.timing.speedup_low, self.timing.speedup_high),
            **self.timing.model_dump(include={"latency_ms", "speedup", "speedup_over_reference"}),
        )


def select_files_to_time(files: Sequence[CheckedFile]) -> list[CheckedFile]:
    """Return the accepted ones among the `files` of one trial, or else the most accurate, unless all have failed."""
    accepted_files = [checked for checked in files if not checked.rejection]
    most_accurate = max(files, key=lambda checked: checked.map50_95)
    return accepted_files or ([most_accurate] if most_accurate.comparison else [])


def select_fastest_file(files: Sequence[TimedFile]) -> CandidateFile:
    """Return the fastest of one trial's `files`, but the fp32 one if that is not significantly slower."""
    fastest = min(files, key=lambda file: file.timing.latency_ms)
    for file in files:
        if file.checked.file.precision == "fp32" and file.timing.speedup_high >= fastest.timing.speedup_low:
            return file.checked.file
    return fastest.checked.file


def find_rejection(
    file: TimedFile, reference: TimedFile, config: SearchConfig, requires_gain: bool
) -> Rejection | None:
    """Return why a student's file cannot be delivered, or None.

    Args:
        file: The student's file.
        reference: The reference, from the same timing job.
        config: Supplies the limits and the objective.
        requires_gain: Whether it must beat the reference under the objective. It need not if that violates a limit.
    """
    rejection = file.checked.rejection or file.find_violated_limit(config)
    if rejection or not requires_gain or reference.find_violated_limit(config):
        return rejection
    if config.objective != "latency":
        return find_gain_violation(config, file.checked.file.trial, reference.checked.file.trial)
    timing = file.timing
    if timing.speedup_over_reference_low > 1:
        return None
    return Rejection(
        "no_gain",
        f"{timing.speedup_over_reference:.2f}x the reference's speed, 95% interval "
        f"{timing.speedup_over_reference_low:.2f}x to {timing.speedup_over_reference_high:.2f}x: not faster",
    )
