"""The zoom report: how the baseline and the delivered model cope with smaller and larger objects."""

from ghostgraft.orchestrator.delivery.file_checks import CheckedFile
from ghostgraft.orchestrator.delivery.file_jobs import FileJobs
from ghostgraft.orchestrator.storage.delivery import ZoomMetrics, ZoomResult
from ghostgraft.workers.tasks.metrics import Matches
from ghostgraft.workers.tasks.operating_point import count_errors

ZOOMS = (0.67, 1.5)


def measure_zooms(jobs: FileJobs, baseline: CheckedFile, best: CheckedFile, confidence: float) -> list[ZoomResult]:
    """Return a result for each of `ZOOMS` and for a zoom of 1, in ascending order. One whose job failed is omitted.

    Args:
        jobs: Runs the evaluations, on the held-out validation images.
        baseline: The baseline's file.
        best: The delivered file.
        confidence: The threshold at which errors are counted.
    """
    records = jobs.evaluate_zooms([baseline.file, best.file], ZOOMS)
    records |= {(checked.file, 1.0): checked.evaluation for checked in (baseline, best) if checked.evaluation}
    results = []
    for zoom in sorted([1.0, *ZOOMS]):
        pair = (records[baseline.file, zoom], records[best.file, zoom])
        if any(record.error for record in pair):
            continue
        baseline_matches, best_matches = map(jobs.read_matches, pair)
        results.append(
            ZoomResult(
                zoom=zoom,
                objects=int(baseline_matches.objects.sum()),
                baseline=_summarize_matches(baseline_matches, confidence),
                best=_summarize_matches(best_matches, confidence),
            )
        )
    return results


def _summarize_matches(matches: Matches, confidence: float) -> ZoomMetrics:
    errors = count_errors(matches, confidence)
    assert errors
    _, map50_95 = matches.compute_map()
    return ZoomMetrics(map50_95=map50_95, misses=int(errors.misses.sum()), false_alarms=int(errors.false_alarms.sum()))
