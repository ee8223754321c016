"""The output of `data check` and `data prepare`."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import RenderableType
from rich.table import Column, Table

from ghostgraft.dashboard.terminal.layout import group_lines
from ghostgraft.text import escape_unprintable
from ghostgraft.workers.data.core.report import DataReport, Problem


def render_check_report(report: DataReport, max_problems: int | None) -> RenderableType:
    """Render a data set's counts and problems.

    Args:
        report: From `check_data`.
        max_problems: How many problems to list under each heading. None lists them all.
    """
    parts: list[RenderableType] = [
        f"{report.path}: {report.format}, {report.images:,} images, {report.boxes:,} boxes.",
        _build_class_count_table(report),
    ]
    problems_by_heading = defaultdict(list)
    for problem in report.problems:
        problems_by_heading["Problems that stop a search" if problem.stops else problem.cause].append(problem)
    for heading, problems in problems_by_heading.items():
        parts += _list_problems(heading, problems, max_problems)
    parts += [note for note in report.notes if note not in report.problem_notes]  # those would repeat the lists
    if report.box_sizes:
        prefix = "Warning: " if report.box_sizes.has_many_tiny_boxes else ""
        parts.append(prefix + report.box_sizes.format_summary())
    if report.sheet:
        parts.append(f"Contact sheet: {report.sheet}")
    if report.usable:
        parts.append("Nothing stops a search.")
    return group_lines(*parts)


def render_prepare_report(report: DataReport) -> RenderableType:
    lines = [*report.notes, f"Wrote {sum(report.splits.values()):,} images to {report.path}."]
    if not report.usable:
        return group_lines(*lines)
    check_hint = f"See them with: ghostgraft data check {shlex.quote(str(report.path))}"
    return group_lines(_build_class_count_table(report), *lines, check_hint)


def _list_problems(heading: str, problems: Sequence[Problem], max_problems: int | None) -> Iterator[str]:
    yield f"{heading}: {len(problems):,}"
    for problem in problems[:max_problems]:
        yield f"  {problem if problem.stops else problem.location}"
    if max_problems and len(problems) > max_problems:
        yield f"  and {len(problems) - max_problems:,} more, which --all lists"


def _build_class_count_table(report: DataReport) -> Table:
    columns = (Column(split, f"{image_count:,}", justify="right") for split, image_count in report.splits.items())
    table = Table(Column("Boxes", "Images"), *columns, box=box.SIMPLE, show_footer=True)
    for class_name, count_by_split in report.class_counts.items():
        table.add_row(escape_unprintable(class_name), *(f"{count:,}" for count in count_by_split.values()))
    return table
