"""A server's runs, as `list` prints them."""

from collections.abc import Sequence

from rich.console import RenderableType

from ghostgraft.dashboard.terminal.layout import create_table, group_lines
from ghostgraft.dashboard.terminal.metrics import format_latency_cells
from ghostgraft.dashboard.terminal.summary import get_activity
from ghostgraft.orchestrator.reporting.run_index import RunEntry
from ghostgraft.text import escape_unprintable


def render_run_list(entries: Sequence[RunEntry]) -> RenderableType:
    if not entries:
        return "The server has no runs yet."
    rows = [_format_run_cells(entry) for entry in entries]
    has_latency = any("Latency" in row for row in rows)
    metric_titles = [*(["Speed-up", "Latency"] if has_latency else ["Trials"]), "Parameters", "mAP50-95"]
    titles = ["Run", "State", *metric_titles, "Now"]
    table = create_table(*titles, left_aligned=titles, compact=has_latency)
    for column in table.columns:
        column.no_wrap = column.header in metric_titles
    for row in rows:
        table.add_row(*(escape_unprintable(row.get(title, "")) for title in titles))
    notes = ["mAP50-95 is the change in points, on the test split or, until that is read, on validation."]
    if has_latency:
        notes.append("Each run is timed under its own conditions, which ghostgraft show names.")
    return group_lines(table, *notes)


def _format_run_cells(entry: RunEntry) -> dict[str, str]:
    summary = entry.summary
    if not summary:
        return {"Run": entry.name, "State": "damaged"}
    cells = {
        "Run": entry.name,
        "State": "stopped" if summary.stopped else summary.state,
        "Trials": str(summary.trials),
        "Now": get_activity(summary) or summary.verdict or "",
    }
    if summary.best and summary.baseline:
        cells["Parameters"] = f"{summary.best.params / summary.baseline.params - 1:+.1%}"
        if summary.test:
            cells["mAP50-95"] = f"{100 * summary.test.difference:+z.1f} test"
        else:
            cells["mAP50-95"] = f"{100 * (summary.best.map50_95 - summary.baseline.map50_95):+z.1f} val"
        cells |= format_latency_cells(summary.best, is_measured=bool(summary.test))
    return cells
