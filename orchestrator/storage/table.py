"""An append-only table, stored as a directory of Parquet files that pandas can read directly."""

import fnmatch
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import BaseModel

from ghostgraft.atomic_write import write_atomically
from ghostgraft.errors import InputError

RowMigration = Callable[[dict[str, Any]], dict[str, Any]]

_ROWS_PER_FILE = 256


class Table[Row: BaseModel]:
    """A table whose rows are held in memory. An append atomically replaces the last file with a longer one.

    This keeps the file count low without compaction. No row ever moves to another file, so no reader sees one twice.

    Args:
        directory: Holds the files. It need not exist yet.
        row_type: Its fields are the columns.
        migrate_row: Converts each stored row to the current columns before it is validated.

    Raises:
        InputError: A file is damaged or missing.
    """

    def __init__(self, directory: Path, row_type: type[Row], migrate_row: RowMigration = dict) -> None:
        self._directory = directory
        self._row_type = row_type
        self.rows: list[Row] = []
        for path in map(Path, list_part_files(directory)):
            try:
                rows = _import_parquet().decode_rows(path.read_bytes(), row_type, migrate_row)
                if path != self._get_part_path(len(self.rows)) or len(self.rows) % _ROWS_PER_FILE:
                    raise ValueError("rows before it are missing")
                self.rows += rows
            except (OSError, ValueError) as error:
                raise InputError(f"The store is damaged at {path}: {error}") from error

    def initialize_files(self) -> None:
        """Give every file the current columns, since pandas takes them from the first. An empty table gets a file."""
        self._directory.mkdir(exist_ok=True)
        if not self.rows:
            self._write_part(0, [])
        columns = list(self._row_type.model_fields)
        for start in range(0, len(self.rows), _ROWS_PER_FILE):
            if _import_parquet().read_column_names(self._get_part_path(start)) != columns:
                self._write_part(start, self.rows[start : start + _ROWS_PER_FILE])

    def append(self, *rows: Row) -> None:
        while rows:
            start = len(self.rows) // _ROWS_PER_FILE * _ROWS_PER_FILE
            capacity = start + _ROWS_PER_FILE - len(self.rows)
            self._write_part(start, [*self.rows[start:], *rows[:capacity]])
            self.rows += rows[:capacity]
            rows = rows[capacity:]

    def _write_part(self, start: int, rows: list[Row]) -> None:
        write_atomically(self._get_part_path(start), _import_parquet().encode_rows(rows, self._row_type))

    def _get_part_path(self, row_index: int) -> Path:
        return self._directory / f"part-{row_index // _ROWS_PER_FILE:06}.parquet"


def list_part_files(directory: Path | str) -> list[str]:
    """Return the files of the table in `directory`, sorted.

    They are strings, because creating `Path`s would dominate the cost of polling many runs.
    """
    try:
        names = os.listdir(directory)  # noqa: PTH208
    except FileNotFoundError:
        return []
    return [f"{directory}/{name}" for name in sorted(fnmatch.filter(names, "part-*.parquet"))]


def _import_parquet() -> ModuleType:
    """Import on first use: pyarrow would be a quarter of the start-up time of a client, which opens no table."""
    from ghostgraft.orchestrator.storage import parquet

    return parquet
