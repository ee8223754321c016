"""The errors, warnings and notes that reading a data set produces."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ghostgraft.errors import InputError
from ghostgraft.text import escape_unprintable
from ghostgraft.workers.data.core.report import Problem


class SourceLocation(NamedTuple):
    file: Path
    line: int | None = None
    item: str | None = None  # such as "annotation 17", since a JSON file is often one line


class DatasetError(InputError):
    """A defect at a known location that would give a wrong result."""

    def __init__(self, location: Path | SourceLocation, cause: str) -> None:
        self.location = _coerce_location(location)
        self.cause = cause
        super().__init__(str(_create_problem(str(self.location.file), self.location, cause, stops=True)))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return InputError, self.args


class Diagnostics:
    """Collects problems and notes. Paths are relative to `root`, because a run keeps its notes when the data moves."""

    def __init__(self, root: Path) -> None:
        self.problems: list[Problem] = []
        self._root_prefix = f"{root}{os.sep}"
        self._event_counts: Counter[str] = Counter()
        self._first_examples: dict[str, str | None] = {}  # by event; None for a note from `add_note`

    @property
    def errors(self) -> list[Problem]:
        """The problems that stop a search."""
        return [problem for problem in self.problems if problem.stops]

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the root, with forward slashes and with control characters escaped."""
        relative_path = f"{path}{os.sep}".removeprefix(self._root_prefix)[:-1]
        return escape_unprintable(relative_path.replace(os.sep, "/") or ".")

    def add_error(self, location: Path | SourceLocation, cause: str) -> None:
        """Record a problem at `location` that stops a search. `cause` is its message, without the location."""
        self.problems.append(self._create_problem(location, cause, stops=True))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record a DatasetError instead of propagating it, so that one check reports all errors."""
        try:
            yield
        except DatasetError as error:
            self.add_error(error.location, error.cause)

    def add_warning(self, event: str, location: Path | SourceLocation) -> None:
        """Record a correction or a guess at `location`. Each is a problem, and those of one `event` share a note."""
        self.problems.append(self._create_problem(location, event))
        self.count_event(event, location)

    def count_event(self, event: str, example: Path | SourceLocation | str) -> None:
        """Count an `event` that is not a problem. Its note quotes the first `example`."""
        if event not in self._first_examples:
            if isinstance(example, str):
                self._first_examples[event] = escape_unprintable(example)
            else:
                self._first_examples[event] = self._create_problem(example, event).location
        self._event_counts[event] += 1

    def add_note(self, sentence: str) -> None:
        """Record `sentence` as a note, with no count or location. A repeated `sentence` is recorded once."""
        self._first_examples[escape_unprintable(sentence)] = None

    def format_notes(self) -> tuple[str, ...]:
        """Return one sentence for each note and each kind of event, in the order of first occurrence."""
        return tuple(map(self._format_note, self._first_examples))

    def format_warning_notes(self) -> tuple[str, ...]:
        """Return those of `format_notes` that count warnings, which `problems` lists one by one."""
        warning_events = {problem.cause for problem in self.problems if not problem.stops}
        return tuple(self._format_note(event) for event in self._first_examples if event in warning_events)

    def _format_note(self, text: str) -> str:
        example = self._first_examples[text]
        if example is None:
            return text
        count = self._event_counts[text]
        prefix = "first: " if count > 1 else ""
        return f"{text}: {count} ({prefix}{example})."

    def _create_problem(self, location: Path | SourceLocation, cause: str, *, stops: bool = False) -> Problem:
        location = _coerce_location(location)
        return _create_problem(self.format_path(location.file), location, cause, stops=stops)


def _coerce_location(location: Path | SourceLocation) -> SourceLocation:
    return location if isinstance(location, SourceLocation) else SourceLocation(location)


def _create_problem(file_name: str, location: SourceLocation, cause: str, *, stops: bool) -> Problem:
    item = location.item and escape_unprintable(location.item)
    return Problem(escape_unprintable(file_name), location.line, item, escape_unprintable(cause), stops)
