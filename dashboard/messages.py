"""Sentences about a run that the terminal and the pages both show."""

import shlex
from collections.abc import Sequence

from pydantic import BaseModel

from ghostgraft.dashboard.delivery_messages import RUNTIME_LABELS, DeliveryMessages, build_delivery_messages
from ghostgraft.orchestrator.reporting.rank_correlation import RankCorrelation
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.delivery import FrontPoint, TestResult

_MIN_RELIABLE_PAIRS = 10


class RunMessages(BaseModel, frozen=True):
    """They refer to the points of the Pareto front by number, from 1. A message that does not apply is None."""

    delivery: DeliveryMessages | None
    test_reads: str | None  # how often the test split was read
    point_statuses: list[str]  # for each point: that it is recommended, or why not
    no_recommendation: str | None  # why no point is recommended
    holdout: str | None  # on which images max_drop is checked
    latency: str | None  # which latencies are measured, and which are estimates
    rank_correlation: str | None


def build_messages(summary: Summary) -> RunMessages:
    front = summary.front
    recommended = get_recommended_point(summary)
    return RunMessages(
        delivery=build_delivery_messages(summary),
        test_reads=_describe_test_reads(summary.test) if summary.test else None,
        point_statuses=[_describe_point_status(summary, point, recommended) for point in front],
        no_recommendation=_explain_no_recommendation(summary) if front and not recommended else None,
        holdout=_describe_holdout(summary) if front else None,
        latency=_describe_latency(summary) if any(point.speedup for point in front) else None,
        rank_correlation=_describe_rank_correlation(summary.agreement) if summary.agreement else None,
    )


def get_recommended_point(summary: Summary) -> FrontPoint | None:
    """Return the best model's point on the Pareto front, or None if there is no front or the baseline is best."""
    if not summary.best:
        return None
    return next((point for point in summary.front if point.plan == summary.best.plan), None)


def format_export_command(run_directory: str, summary: Summary, point: FrontPoint) -> str:
    """Return a shell command that exports one model of a Pareto front.

    Args:
        run_directory: As the command should name it.
        summary: The run's summary. Until the run has finished, numbers change, so the command names the plan.
        point: One of `summary.front`.
    """
    selector = ["--point", str(point.number)] if summary.state == "finished" else ["--plan", point.plan]
    output_file = f"point-{point.number}.onnx"
    return shlex.join(["ghostgraft", "export", run_directory, "--format", "onnx", "--out", output_file, *selector])


def _describe_test_reads(test: TestResult) -> str:
    if test.reads == 1:
        return "The test split was read once."
    return f"The test split was read {test.reads} times. Each further read makes its result more optimistic."


def _describe_point_status(summary: Summary, point: FrontPoint, recommended: FrontPoint | None) -> str:
    if point is recommended and summary.is_chosen:
        return f"Chosen, although rejected: {point.objection}" if point.objection else "Chosen"
    if point is recommended:
        return "Recommended"
    if point.rejection_code == "vetoed":
        return f"Vetoed {point.objection}"
    if point.objection:
        return point.objection[0].upper() + point.objection[1:]
    if recommended and point.number > recommended.number:
        is_slower = point.speedup and recommended.speedup and point.speedup < recommended.speedup
        return f"Within the budgets, but {'slower' if is_slower else 'larger'}"
    if recommended and not summary.verdict:
        return "Within the budgets, but trained less: its accuracy may be noise"
    return "Within the budgets"


def _explain_no_recommendation(summary: Summary) -> str:
    opening = "No model met every budget." if summary.test else "So far, no model meets every budget."
    point_by_number = dict(enumerate(summary.front, start=1))
    within_max_drop = {number: point for number, point in point_by_number.items() if point.drop <= summary.max_drop}
    if not within_max_drop:
        number = min(point_by_number, key=lambda number: point_by_number[number].drop)
        limits = {"--max-latency": summary.max_latency, "--max-params": summary.max_params}
        limit_flags = " and ".join(f"{flag} {limit:.10g}" for flag, limit in limits.items() if limit)
        subject = f"Of the plans generated for {limit_flags}, even" if limit_flags else "Even"
        return (
            f"{opening} {subject} the most accurate, number {number}, loses {point_by_number[number].drop:.2f} points "
            f"of mAP50-95, and --max-drop is {summary.max_drop:g}."
        )
    # One example of each rejection reason: its cheapest point.
    example_by_code: dict[str | None, str] = {}
    for number, point in within_max_drop.items():
        objection = point.objection or "not tested, because cheaper points were vetoed"
        example_by_code.setdefault(point.rejection_code, f"Number {number}: {objection}.")
    return f"{opening} Those within --max-drop are rejected for other reasons. {' '.join(example_by_code.values())}"


def _describe_holdout(summary: Summary) -> str:
    if not summary.held_out:
        return (
            "The validation split is too small to hold images out, so --max-drop is checked on the images that "
            "ranked the plans. The Pareto front's accuracy is therefore optimistic."
        )
    images = f"{summary.held_out:,} held-out validation images, which were not used to rank plans"
    if summary.test:
        return f"The Pareto front was evaluated on {images}."
    return f"At the end, the Pareto front is evaluated on {images}."


def _describe_latency(summary: Summary) -> str:
    front = summary.front
    if summary.deployment:
        return "Speed-ups are over the baseline in fp32, with their 95% intervals."
    runtime = f"Latency is for one image, with {RUNTIME_LABELS[summary.runtime]}. " if summary.runtime else ""
    if not any(point.spread for point in front):
        return (
            f"{runtime}Values marked ≈ are estimates from a cost model fitted to a few measured plans, over "
            "the baseline in its fastest precision. "
            "Each model on the Pareto front is measured at the end."
        )
    method = (
        f"{runtime}Each model was timed in fp32 on a square input, in alternation with the baseline, so its speed-up "
        "is more stable than its latency. "
        "A speed-up's range is the 10th to the 90th percentile of the repetitions."
    )
    return method if all(point.spread for point in front) else f"{method} Values marked ≈ are estimates."


def _describe_rank_correlation(correlations: Sequence[RankCorrelation]) -> str:
    last_rung = len(correlations)
    pair_count = correlations[0].pairs
    taus = " and ".join(f"{correlation.tau:.2f} for rung {correlation.rung}" for correlation in correlations)
    message = (
        f"Rank correlation of mAP50-95 with rung {last_rung} (Kendall's tau; 1 is the same order): {taus}, "
        f"over {pair_count:,} {'pair' if pair_count == 1 else 'pairs'} of trials that reached it in the same round."
    )
    if pair_count < _MIN_RELIABLE_PAIRS:
        return f"{message} That is too few for a reliable estimate."
    return message
