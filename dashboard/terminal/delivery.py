"""A search's verdict, its deployment file, and the errors at the operating point."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ghostgraft.dashboard.delivery_messages import DeliveryMessages
from ghostgraft.dashboard.terminal.layout import create_table
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.delivery import Interval, OperatingPoint, Verdict, ZoomResult

_VERDICT_STYLES: dict[Verdict, str] = {"pass": "bold green", "inconclusive": "bold yellow", "fail": "bold red"}
_ERROR_LABELS = {
    "misses": "Misses (objects)",
    "false_alarms": "False alarms (detections)",
    "escapes": "Escapes (defective images)",
    "false_rejects": "False rejects (clean images)",
}


def render_verdict(summary: Summary, messages: DeliveryMessages, pull_hint: str) -> Iterator[RenderableType]:
    """Yield the first lines of a summary.

    Args:
        summary: It has a verdict and a deployment.
        messages: Built from it.
        pull_hint: Follows the file's path, if the run is on a server.
    """
    assert summary.verdict
    label = "Verdict" if summary.state == "finished" else "Verdict when the run last finished"
    yield Text.assemble((f"{label}: {summary.verdict}.", _VERDICT_STYLES[summary.verdict]), " ", messages.verdict)
    yield summary.verdict_reason or ""
    yield ""
    yield f"Deployment file: {summary.run / messages.file}{pull_hint}"
    yield messages.model
    yield messages.conditions


def format_count_change(before: int, after: int, interval: Interval | None = None) -> str:
    """Format the counts `before` and `after`, and the `interval` of their difference if there is one."""
    return f"{before:,} → {after:,}" + (" ({:+z.0f} to {:+z.0f})".format(*interval) if interval else "")


def build_error_table(point: OperatingPoint) -> Table:
    title = f"On test, at confidence {point.confidence:g}"
    table = create_table(title, "Baseline → best (95% interval of the change)", left_aligned=[title])
    for field, label in _ERROR_LABELS.items():
        counts = getattr(point.baseline, field), getattr(point.best, field)
        table.add_row(label, format_count_change(*counts, point.intervals.get(field)))
    return table


def build_zoom_table(results: Sequence[ZoomResult]) -> Table:
    title = "Zoom, on validation"
    table = create_table(title, "mAP50-95", "Misses", "False alarms", left_aligned=[title])
    for result in results:
        baseline, best = result.baseline, result.best
        table.add_row(
            f"{result.zoom:g}x",
            f"{baseline.map50_95:.3f} → {best.map50_95:.3f}",
            format_count_change(baseline.misses, best.misses),
            format_count_change(baseline.false_alarms, best.false_alarms),
        )
    return table
