"""The only use of the test split: it vetoes files along an order that is already fixed, and gives the verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from ghostgraft.orchestrator.config.schema import SearchConfig
from ghostgraft.orchestrator.delivery.file_jobs import CandidateFile, FileJobs
from ghostgraft.orchestrator.objectives.accuracy_rules import Judgement, judge_test_accuracy
from ghostgraft.orchestrator.objectives.selection import count_test_reads, pair_class_metrics
from ghostgraft.orchestrator.storage.delivery import (
    Accuracy,
    ClassErrors,
    ErrorCounts,
    OperatingPoint,
    TestResult,
    Veto,
)
from ghostgraft.workers.tasks.accuracy_comparison import AccuracyComparison, compare_accuracy


class TestedFile(NamedTuple):
    """The first `file` of the fallback order that was not vetoed."""

    file: CandidateFile
    judgement: Judgement
    result: TestResult


def find_first_unvetoed(
    jobs: FileJobs, config: SearchConfig, baseline: CandidateFile, fallback_order: Sequence[CandidateFile]
) -> TestedFile:
    """Evaluate files on the test split, one at a time, until one is not beyond the budget.

    Args:
        jobs: Runs the evaluations.
        config: Supplies `max_drop` and the confidence.
        baseline: The file that the others are compared with.
        fallback_order: Its last file is never vetoed, though its verdict may be `fail`.
    """
    class_names = jobs.run.manifest.classes
    vetoes = []
    for file in fallback_order:
        baseline_record, record = jobs.evaluate_on_test_split(baseline, file)
        baseline_matches, matches = map(jobs.read_matches, (baseline_record, record))
        comparison = compare_accuracy(baseline_matches, matches, config.confidence, config.seed)
        judgement = judge_test_accuracy(comparison, config.max_drop, class_names)
        if not judgement.violation or file == fallback_order[-1]:
            break
        vetoes.append(
            Veto(
                name=file.trial.name,
                plan=file.trial.plan,
                precision=file.precision,
                difference=comparison.map50_95.difference,
                reason=judgement.violation.reason,
            )
        )
    result = TestResult(
        images=jobs.run.manifest.data.images["test"],
        baseline=Accuracy(map50=comparison.map50.baseline, map50_95=comparison.map50_95.baseline),
        best=Accuracy(map50=comparison.map50.candidate, map50_95=comparison.map50_95.candidate),
        difference=comparison.map50_95.difference,
        interval=comparison.map50_95.interval,
        classes=pair_class_metrics(class_names, baseline_record, record),
        operating_point=_summarize_operating_point(comparison, class_names),
        reads=count_test_reads(jobs.run, baseline.name),
        vetoes=vetoes,
    )
    return TestedFile(file, judgement, result)


def _summarize_operating_point(comparison: AccuracyComparison, class_names: Sequence[str]) -> OperatingPoint | None:
    point = comparison.operating_point
    if not point:
        return None
    metrics = {name: getattr(point, name) for name in ErrorCounts.model_fields}
    classes = [
        ClassErrors(
            name=name,
            objects=row.object_count,
            misses=(round(row.misses.baseline), round(row.misses.candidate)),
            false_alarms=(round(row.false_alarms.baseline), round(row.false_alarms.candidate)),
            intervals={"misses": row.misses.interval, "false_alarms": row.false_alarms.interval},
        )
        for name, row in zip(class_names, comparison.classes, strict=False)
        if row.misses and row.false_alarms
    ]
    return OperatingPoint(
        confidence=point.confidence,
        baseline=ErrorCounts(**{name: round(metric.baseline) for name, metric in metrics.items()}),
        best=ErrorCounts(**{name: round(metric.candidate) for name, metric in metrics.items()}),
        intervals={name: metric.interval for name, metric in metrics.items()},
        classes=classes,
    )
