"""Building blocks of terminal output."""

from collections.abc import Collection

from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from ghostgraft.text import escape_unprintable_lines


def group_lines(*parts: RenderableType) -> Group:
    """Stack tables and lines of text. The terminal wraps the text, so that a plan or a path can be copied whole."""
    return Group(*(_create_unwrapped_text(part) if isinstance(part, str) else part for part in parts))


def create_table(*titles: str, left_aligned: Collection[str] = (), compact: bool = False) -> Table:
    """Return a table without rows.

    Args:
        titles: The columns' titles.
        left_aligned: The titles of the left-aligned columns. The others are right-aligned.
        compact: Use less padding, to fit in 80 columns.
    """
    columns = (Column(title, justify="left" if title in left_aligned else "right") for title in titles)
    return Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 0 if compact else 1, 0, 1))


def _create_unwrapped_text(text: str) -> Text:
    return Text(escape_unprintable_lines(text), no_wrap=True, overflow="ignore")
