"""The reference: the fastest file of the unchanged teacher that passes the accuracy rules."""

from dataclasses import dataclass

from ghostgraft.errors import InputError
from ghostgraft.orchestrator.delivery.file_checks import FileChecker
from ghostgraft.orchestrator.delivery.file_jobs import CandidateFile, FileJobs
from ghostgraft.workers.jobs import FileTiming, Precision

# The smallest plan is timed briefly and in one precision, so a max_latency somewhat below its latency may be met.
_REACHABLE_LATENCY_RATIO = 0.8


@dataclass(frozen=True)
class TeacherFiles:
    """What the teacher's files have shown.

    Attributes:
        reference: The fp32 baseline, unless another file passes the rules and is faster or is the required precision.
        fastest_precision: Among those that the config allows, whether or not its file passes.
        timings: Of the files that could be built and evaluated. Empty if the baseline is the only one.
    """

    reference: CandidateFile
    fastest_precision: Precision
    timings: dict[CandidateFile, FileTiming]


def find_reference(jobs: FileJobs, checker: FileChecker, selection_number: int = 0) -> TeacherFiles:
    """Check the teacher in each precision that the config allows, and time those files.

    Args:
        jobs: Times the files.
        checker: Builds and evaluates them, and supplies the config.
        selection_number: As in `FileJobs.time_files`. A `select` may run on a machine with another fastest precision.
    """
    baseline, config = checker.baseline, checker.config
    first_files = [CandidateFile(baseline.trial, precision) for precision in config.precisions]
    checker.check_files("the teacher's files", first_files)
    checker.retry_with_float_layers(first_files)
    usable_files = [checked.file for checked in checker.list_files(baseline.trial) if checked.comparison]
    if usable_files == [baseline]:
        return TeacherFiles(baseline, config.precisions[0], {})

    activity = "Timing the teacher's files"
    timings = jobs.time_files(activity, usable_files, baseline, selection_number=selection_number).by_file
    eligible_files = [
        file
        for file in usable_files
        if file != baseline and (config.precision != "auto" or timings[file].speedup_low > 1)
    ]
    eligible_files.sort(key=lambda file: timings[file].latency_ms)
    accepted_files = [file for file in eligible_files if not checker.get_file(file).rejection]
    return TeacherFiles([*accepted_files, baseline][0], [*eligible_files, baseline][0].precision, timings)


def check_latency_reachable(max_latency: float | None, min_latency_ms: float, teacher_files: TeacherFiles) -> None:
    """Raise InputError if no model of the search space can meet `max_latency`.

    Args:
        max_latency: The setting of that name.
        min_latency_ms: The measured latency of the smallest plan.
        teacher_files: One of them may be faster still, in another precision.
    """
    fastest_ms = min([min_latency_ms, *(timing.latency_ms for timing in teacher_files.timings.values())])
    if max_latency and max_latency < _REACHABLE_LATENCY_RATIO * fastest_ms:
        raise InputError(
            f"max_latency={max_latency:g} is out of reach: the fastest model of the search space takes "
            f"{fastest_ms:.3g} ms, whatever its accuracy. Resume with a higher --max-latency, or search again with "
            "a lower --imgsz or --min-imgsz, another --runtime or more --threads."
        )
