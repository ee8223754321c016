"""Command-line and formatting helpers of the benchmarks. They import only the standard library."""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

TESTS_DIRECTORY = Path(__file__).resolve().parents[1] / "tests"
GHOSTGRAFT_COMMAND = (sys.executable, "-m", "ghostgraft")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help keeps the line breaks of `description`."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> None:
    """Print a Markdown table, and an empty line after it."""
    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
    print(flush=True)


def print_records(records: Iterable[Mapping[str, object]]) -> None:
    """Print a Markdown table whose header is the first record's keys. Each row is printed as soon as it is produced."""
    for index, record in enumerate(records):
        if index == 0:
            print_row(record)
            print_row(["---"] * len(record))
        print_row(record.values())


def format_map_difference(difference: float, interval: Sequence[float]) -> str:
    """Format a difference in mAP and its confidence interval, both given as fractions, in points."""
    low, high = interval
    return f"{100 * difference:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
