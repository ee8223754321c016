"""A comparison's table."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from ghostgraft.dashboard.terminal.glossary import explain_plans
from ghostgraft.orchestrator.comparison.table_export import CSV_FILE, MARKDOWN_FILE
from ghostgraft.orchestrator.reporting.summary import Summary


def render_comparison(summary: Summary) -> Iterator[RenderableType]:
    """Yield the table, then the models' names, which would not fit inside it in 80 columns."""
    comparison = summary.comparison
    assert comparison
    titles, *cell_rows = ([label, *metrics] for label, _name, *metrics in comparison.format_cells())
    columns = (Column(title.replace(" ", "\n"), justify="right") for title in titles)
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False)
    for cells in cell_rows:
        table.add_row(*cells)
    yield table
    for row in comparison.rows:
        tested_seed_count = len(row.map50.values) if row.map50 else 0
        is_incomplete = 0 < tested_seed_count < comparison.seeds
        yield f"{row.label}: {row.name}" + (f" (seeds tested: {tested_seed_count})" if is_incomplete else "")
    yield from explain_plans(row.plan for row in comparison.rows)
    yield comparison.caption
    if summary.state == "finished":
        yield f"Tables: {summary.run / CSV_FILE} and {MARKDOWN_FILE}"
