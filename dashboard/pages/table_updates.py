"""Incremental transfer of a run's append-only tables: the page sends a position, and gets the rows after it."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from ghostgraft.orchestrator.reporting.run_index import compute_digest

CLASS_METRIC_FIELDS = {"class_ap", "class_recall"}
_TRIAL_PAGE_FIELDS = {*CLASS_METRIC_FIELDS, "log", "artifact", "device", "status"}  # requested one trial at a time
_TIMING_FIELDS = {"fps", "latency_ms", "speedup_low", "speedup_high", "timings", "repetitions", "threads", "host"}
_UNUSED_FIELDS = {*_TIMING_FIELDS, "precision", "recall", "noise", "trial_name", "file_name", "score_offsets"}
_MAX_ERROR_LENGTH = 300


class TableUpdate(BaseModel):
    """A table's rows from the index `start` on, by column."""

    start: int
    columns: dict[str, list[Any]]


def encode_position(rows: Sequence[BaseModel], row_count: int) -> str:
    """Return the position after the first `row_count` of `rows`.

    It includes a digest of the last of them, which detects a run that was deleted and replaced under the same name.
    """
    return f"{row_count}-{compute_digest(rows[row_count - 1 : row_count])}"


def build_table_update(row_type: type[BaseModel], rows: Sequence[BaseModel], position: str) -> TableUpdate:
    """Return the rows that the page lacks.

    Args:
        row_type: Gives the columns, even if there are no rows.
        rows: The whole table.
        position: From `encode_position`. One that does not match `rows` gets the whole table.
    """
    start = _decode_position(rows, position)
    new_rows = [vars(row) for row in rows[start:]]
    omitted_fields = _TRIAL_PAGE_FIELDS | _UNUSED_FIELDS
    columns = {name: [row[name] for row in new_rows] for name in row_type.model_fields if name not in omitted_fields}
    if "error" in columns:
        columns["error"] = list(map(truncate_error, columns["error"]))
    return TableUpdate(start=start, columns=columns)


def truncate_error(error: str | None) -> str | None:
    """Return the start of the first line of `error`."""
    return error and error.partition("\n")[0][:_MAX_ERROR_LENGTH]


def _decode_position(rows: Sequence[BaseModel], position: str) -> int:
    count_text = position.partition("-")[0]
    if not count_text.isdecimal():
        return 0
    row_count = int(count_text)
    is_valid = row_count <= len(rows) and position == encode_position(rows, row_count)
    return row_count if is_valid else 0
