"""The Pareto front as a table."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from ghostgraft.dashboard.messages import get_recommended_point
from ghostgraft.dashboard.terminal.layout import create_table
from ghostgraft.dashboard.terminal.metrics import format_latency_cells
from ghostgraft.orchestrator.reporting.summary import Summary
from ghostgraft.orchestrator.storage.delivery import FrontPoint
from ghostgraft.text import escape_unprintable


def render_front(summary: Summary, statuses: Sequence[str]) -> Iterator[RenderableType]:
    """Yield the table, then the plans. Inside the table, a plan would be wrapped and could not be copied.

    Args:
        summary: Its `front` is not empty.
        statuses: For each point, that it is recommended or why not.
    """
    rows = [
        {**_format_point_cells(point, summary), "Status": escape_unprintable(status)}
        for point, status in zip(summary.front, statuses, strict=True)
    ]
    titles = list(rows[0])
    table = create_table(*titles, left_aligned=["Status"], compact=True)
    for column in table.columns:
        column.no_wrap = column.header != "Status"
    recommended = get_recommended_point(summary)
    for point, row in zip(summary.front, rows, strict=True):
        table.add_row(*(row[title] for title in titles), style="bold" if point is recommended else None)
    heading = "The Pareto front" if summary.test else "The Pareto front so far"
    yield f"{heading}. Points are the change in validation mAP50-95, times 100."
    yield table
    if any(point.stopped_early for point in summary.front):
        yield "* Stopped early: more training may raise its accuracy."
    for point in summary.front:
        yield f"{point.number}: {point.plan}"


def _format_point_cells(point: FrontPoint, summary: Summary) -> dict[str, str]:
    cells = format_latency_cells(point, is_measured=bool(point.spread)) or {"GFLOPs": f"{point.gflops:.3g}"}
    if point.spread:
        low, high = point.spread
        cells["Speed-up"] += f" ({low:.2f}-{high:.2f})"
    if summary.deployment:
        cells["Latency"] += f" {point.precision}"
    number = f"{'*' if point.stopped_early else ''}{point.number}"
    return {"#": number, **cells, "Parameters": f"{point.params:,}", "Points": f"{-point.drop:+z.2f}"}
