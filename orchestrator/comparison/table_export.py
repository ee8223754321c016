"""A comparison as CSV and as Markdown. Model names come from the user, and are escaped in both."""

import csv
import io
import re

from ghostgraft.atomic_write import write_atomically
from ghostgraft.orchestrator.comparison.results import Comparison, ComparisonRow, SeedStatistics, build_comparison
from ghostgraft.orchestrator.storage.run import ComparisonRun

CSV_FILE = "comparison.csv"
MARKDOWN_FILE = "comparison.md"

_FORMULA_START = re.compile(r"\s*[=+\-@]")  # a spreadsheet evaluates a cell that starts like this
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|~&$!:@]")


def write_tables(run: ComparisonRun) -> None:
    """Write `CSV_FILE` and `MARKDOWN_FILE` to the directory of `run`."""
    comparison = build_comparison(run)
    write_atomically(run.path / CSV_FILE, format_csv(comparison).encode())
    write_atomically(run.path / MARKDOWN_FILE, format_markdown(comparison).encode())


def format_csv(comparison: Comparison) -> str:
    """Return the table unrounded, with accuracy as fractions."""
    records = [_flatten_row(row) for row in comparison.rows]
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return buffer.getvalue()


def format_markdown(comparison: Comparison) -> str:
    header, *rows = comparison.format_cells()
    alignments = ["---", "---", *["---:"] * (len(header) - 2)]
    escaped_rows = [[label, _escape_markdown(name), *metrics] for label, name, *metrics in rows]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [header, alignments, *escaped_rows])
    return f"{table}\n{_escape_markdown(comparison.caption)}\n"


def _flatten_row(row: ComparisonRow) -> dict[str, object]:
    record: dict[str, object] = {}
    for column, value in row:
        if ComparisonRow.model_fields[column].annotation == SeedStatistics | None:
            record[column] = value and value.mean
            record[f"{column}_sd"] = value and value.sd
        elif isinstance(value, str) and _FORMULA_START.match(value):
            record[column] = f"'{value}"
        else:
            record[column] = value
    record["seeds"] = len(row.map50.values) if row.map50 else 0
    return record


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split()))
