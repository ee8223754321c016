"""A run's summary, as `search`, `resume` and `show` print it."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from ghostgraft.dashboard.delivery_messages import DeliveryMessages, is_fine_tuning
from ghostgraft.dashboard.messages import RunMessages, build_messages, format_export_command, get_recommended_point
from ghostgraft.dashboard.terminal.comparison import render_comparison
from ghostgraft.dashboard.terminal.delivery import build_error_table, build_zoom_table, render_verdict
from ghostgraft.dashboard.terminal.front import render_front
from ghostgraft.dashboard.terminal.glossary import RUNG_DEFINITION, explain_plans, explain_score
from ghostgraft.dashboard.terminal.layout import create_table, group_lines
from ghostgraft.dashboard.terminal.metrics import build_class_table, build_metrics_table, format_points
from ghostgraft.orchestrator.progress import format_duration
from ghostgraft.orchestrator.reporting.summary import ModelMetrics, Summary
from ghostgraft.search_spaces.plan import Plan


def render_summary(summary: Summary, server: str | None = None) -> RenderableType:
    """Render a run's state and results, and the command to run next.

    Args:
        summary: Of a search or a comparison.
        server: The URL for the suggested commands. None for a local run, and empty if GHOSTGRAFT_SERVER names it.
    """
    messages = build_messages(summary)
    if summary.comparison:
        results = [_describe_state(summary), *render_comparison(summary)]
    elif messages.delivery:
        results = [*_render_delivery(summary, messages, messages.delivery, server), _describe_state(summary)]
    else:
        results = [_describe_state(summary), *_render_search(summary, messages, server)]
    return group_lines(
        *results,
        *([f"The last select failed: {summary.selection_failure}"] if summary.selection_failure else []),
        *summary.notes,
        *([f"Warning: {summary.warning}"] if summary.warning else []),
        _describe_cost(summary),
        *_suggest_next_step(summary, server),
    )


def get_activity(summary: Summary) -> str:
    """Return what a running run is doing or waiting for. For any other run it is empty."""
    if not summary.progress:
        return ""
    return summary.progress.waiting or summary.progress.activity


def _describe_state(summary: Summary) -> str:
    state = f"{summary.run} is {summary.state}"
    detail = (summary.reason or get_activity(summary)).rstrip(".")
    if not detail:
        return f"{state}."
    return f"{state}. Stop reason: {detail}." if summary.state == "finished" else f"{state}: {detail}."


def _render_delivery(
    summary: Summary, messages: RunMessages, delivery: DeliveryMessages, server: str | None
) -> Iterator[RenderableType]:
    """Render a search that has a verdict: the decision first, then its evidence, then the alternatives."""
    baseline, best, test = summary.baseline, summary.best, summary.test
    assert baseline
    assert best
    assert test
    yield from render_verdict(summary, delivery, _format_pull_hint(summary, server))
    yield build_metrics_table(summary, baseline, best)
    if best != baseline:
        if test.operating_point:
            yield build_error_table(test.operating_point)
        if test.classes:
            yield build_class_table(test)
        if summary.zoom:
            yield build_zoom_table(summary.zoom)
    yield from filter(None, [delivery.weak_classes, messages.test_reads, *delivery.vetoes, messages.no_recommendation])
    if summary.front:
        yield ""
        yield from render_front(summary, messages.point_statuses)
        yield from explain_plans(point.plan for point in summary.front)
        yield from filter(None, [messages.holdout, messages.latency])
        yield from _suggest_export(summary, server)
        yield f"Or deliver another: ghostgraft select {_format_run_arguments(summary, server)} --point N"
    elif summary.rounds and not is_fine_tuning(summary):
        yield _build_rounds_table(summary)
        yield from [explain_score(summary.score_formula)] if summary.score_formula else []
        yield from [f"Best plan: {best.plan}"] if best.plan else []
        yield from explain_plans([best.plan, *(record.plan or "" for record in summary.rounds)])


def _render_search(summary: Summary, messages: RunMessages, server: str | None) -> Iterator[RenderableType]:
    """Render a search that has no verdict: it is unfinished, or of format 1 to 3."""
    if summary.front:
        yield from render_front(summary, messages.point_statuses)
        yield from explain_plans(point.plan for point in summary.front)
        yield from _suggest_export(summary, server)
    elif summary.rounds:
        yield _build_rounds_table(summary)
    if summary.baseline and summary.best:
        yield build_metrics_table(summary, summary.baseline, summary.best)
        if summary.score_formula and not summary.front and not is_fine_tuning(summary):
            yield explain_score(summary.score_formula)
        if summary.best.plan and summary.test and summary.test.classes:
            yield build_class_table(summary.test)
        yield from _describe_best_model(summary, summary.best, messages)
        if not summary.front:
            yield from explain_plans([summary.best.plan, *(record.plan or "" for record in summary.rounds)])
        yield from filter(None, [messages.holdout, messages.latency, messages.rank_correlation])
        if messages.rank_correlation:
            yield RUNG_DEFINITION


def _build_rounds_table(summary: Summary) -> Table:
    table = create_table("Round", "Score", "Winner", left_aligned=["Winner"])
    for record in summary.rounds:
        table.add_row(str(record.round), f"{record.score:.4f}", Plan.parse(record.plan or "").format_summary())
    return table


def _describe_best_model(summary: Summary, best: ModelMetrics, messages: RunMessages) -> Iterator[str]:
    test = summary.test
    if best.plan and test:
        low, high = test.interval
        yield f"Best plan: {best.plan}"
        yield (
            f"On {test.images} test images, mAP50-95 changes by {format_points(test.difference)} "
            f"(95% interval {100 * low:+.1f} to {100 * high:+.1f})."
        )
    elif best.plan:
        yield f"Best plan so far: {best.plan}"
    elif test:
        reason = messages.no_recommendation or (
            f"No plan scored as well as the baseline while losing at most {summary.max_drop:g} points of mAP50-95."
        )
        yield f"{reason} The delivered model is the baseline, unchanged."
    elif messages.no_recommendation:
        yield messages.no_recommendation


def _describe_cost(summary: Summary) -> str:
    cost = summary.cost
    text = f"{format_duration(cost.search_seconds)} summed over workers"
    if not summary.comparison:
        failures = f" ({summary.failed_trials} failed)" if summary.failed_trials else ""
        noun = "trial" if summary.trials == 1 else "trials"
        text = f"{summary.trials} {noun}{failures} in {text}"
    if cost.baseline_seconds:
        text += f", after {format_duration(cost.baseline_seconds)} for the teacher"
    return f"Cost: {text}."


def _format_run_arguments(summary: Summary, server: str | None) -> str:
    return shlex.quote(str(summary.run)) + (f" --server {shlex.quote(server)}" if server else "")


def _format_pull_hint(summary: Summary, server: str | None) -> str:
    return "" if server is None else f", after: ghostgraft pull {_format_run_arguments(summary, server)}"


def _suggest_export(summary: Summary, server: str | None) -> Iterator[str]:
    point = get_recommended_point(summary) or summary.front[-1]
    yield f"Export any of these models{_format_pull_hint(summary, server)}:"
    yield format_export_command(str(summary.run), summary, point)


def _suggest_next_step(summary: Summary, server: str | None) -> Iterator[str]:
    arguments = _format_run_arguments(summary, server)
    if summary.model:
        yield f"Model: {summary.model}{_format_pull_hint(summary, server)}"
    if summary.state in ("failed", "interrupted") and not summary.resumes_automatically:
        yield f"Resume with: ghostgraft resume {arguments}"
