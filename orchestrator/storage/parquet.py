"""Conversion between rows and the bytes of a Parquet file."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

import pyarrow
from pyarrow import parquet
from pydantic import BaseModel

from ghostgraft.workers.jobs import FileTiming

_ARROW_TYPES = {
    int: pyarrow.int64(),
    float: pyarrow.float64(),
    tuple[float | None, ...]: pyarrow.list_(pyarrow.float64()),
    tuple[float, ...]: pyarrow.list_(pyarrow.float64()),
    tuple[FileTiming, ...]: pyarrow.list_(pyarrow.struct(dict.fromkeys(FileTiming.model_fields, pyarrow.float64()))),
}


def encode_rows(rows: Sequence[BaseModel], row_type: type[BaseModel]) -> bytes:
    """Return a checksummed Parquet file of `rows`, with one column for each field of `row_type`."""
    schema = pyarrow.schema({name: _get_arrow_type(field.annotation) for name, field in row_type.model_fields.items()})
    table = pyarrow.Table.from_pylist([row.model_dump() for row in rows], schema)
    buffer = pyarrow.BufferOutputStream()
    parquet.write_table(table, buffer, write_page_checksum=True)
    return buffer.getvalue().to_pybytes()


@lru_cache(256)
def decode_rows(
    content: bytes, row_type: type[BaseModel], migrate_row: Callable[[dict[str, Any]], dict[str, Any]]
) -> tuple[Any, ...]:
    """Parse a Parquet file. The cache is keyed by content, so reopening a live run parses only its last file.

    Args:
        content: The file's bytes.
        row_type: The model that each row is validated as.
        migrate_row: Is applied to each row first.
    """
    file = parquet.ParquetFile(pyarrow.BufferReader(content), page_checksum_verification=True)
    rows = file.read(use_threads=False).to_pylist()
    return tuple(row_type.model_validate(migrate_row(row)) for row in rows)


def read_column_names(path: Path) -> list[str]:
    return parquet.read_schema(path).names


def _get_arrow_type(annotation: Any) -> pyarrow.DataType:
    """An optional type is stored as its first member. Whatever is not a number or a tuple is a string."""
    members = get_args(annotation)
    return _ARROW_TYPES.get(members[0] if members else annotation, pyarrow.string())
