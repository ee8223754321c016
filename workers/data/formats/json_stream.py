"""Decoding JSON one item at a time. Each item gets a line number, and a 450 MB file is never all in objects at once."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ghostgraft.workers.data.core.diagnostics import DatasetError, SourceLocation

MAX_JSON_BYTES = 2**31

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()


def iterate_json_object(path: Path, text: str) -> Iterator[tuple[str, SourceLocation, Any]]:
    """Yield the key, location and value of each member of the top-level object in `text`, the content of `path`.

    A list value is yielded as its items, each with the list's key. A top-level list yields nothing.
    """
    with _open_cursor(path, text) as cursor:
        if cursor.accept_token("["):  # such as predictions, which can be huge
            return
        if not cursor.accept_token("{"):
            raise cursor.create_error("Expecting '{'")
        for _ in cursor.iterate_items("}"):
            key = cursor.decode_value()
            if not isinstance(key, str) or not cursor.accept_token(":"):
                raise cursor.create_error("Expecting a name and ':'")
            items = cursor.iterate_items("]") if cursor.accept_token("[") else [None]
            for _ in items:
                yield key, SourceLocation(path, cursor.get_line_number()), cursor.decode_value()
        cursor.expect_end()


def iterate_json_list(path: Path, text: str) -> Iterator[tuple[SourceLocation, Any]]:
    """Yield the location and value of each item of the top-level list in `text`, the content of `path`."""
    with _open_cursor(path, text) as cursor:
        if not cursor.accept_token("["):
            raise cursor.create_error("Expecting '['")
        for _ in cursor.iterate_items("]"):
            yield SourceLocation(path, cursor.get_line_number()), cursor.decode_value()
        cursor.expect_end()


@contextmanager
def _open_cursor(path: Path, text: str) -> Iterator["_Cursor"]:
    """Converts a syntax error into a DatasetError."""
    cursor = _Cursor(text)
    try:
        yield cursor
    except json.JSONDecodeError as error:
        location = SourceLocation(path, error.lineno)
        raise DatasetError(location, f"not valid JSON: {error.msg} (column {error.colno}).") from error
    except (RecursionError, ValueError) as error:
        location = SourceLocation(path, cursor.get_line_number())
        raise DatasetError(location, "not valid JSON: nested too deeply, or a number too long.") from error


class _Cursor:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._line_number = 1
        self._line_position = 0  # the position that `_line_number` is up to date for

    def skip_whitespace(self) -> int:
        self._position = _WHITESPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
        return self._position

    def accept_token(self, character: str) -> bool:
        """Consume `character` if it comes next, and return whether it did."""
        is_next = self._text.startswith(character, self.skip_whitespace())
        self._position += is_next
        return is_next

    def decode_value(self) -> Any:
        value, self._position = _DECODER.raw_decode(self._text, self.skip_whitespace())
        return value

    def iterate_items(self, closing_token: str) -> Iterator[None]:
        """Yield before each comma-separated item, which the caller must consume."""
        if not self.accept_token(closing_token):
            yield
            while self.accept_token(","):
                yield
            if not self.accept_token(closing_token):
                raise self.create_error(f"Expecting ',' or '{closing_token}'")

    def expect_end(self) -> None:
        if self.skip_whitespace() < len(self._text):
            raise self.create_error("Extra data")

    def get_line_number(self) -> int:
        """The line of the next token."""
        self._line_number += self._text.count("\n", self._line_position, self.skip_whitespace())
        self._line_position = self._position
        return self._line_number

    def create_error(self, message: str) -> json.JSONDecodeError:
        return json.JSONDecodeError(message, self._text, self._position)
