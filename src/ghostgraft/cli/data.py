"""Commands that check and prepare data sets."""

from pathlib import Path
from typing import Annotated

import typer

from ghostgraft.api import data as api
from ghostgraft.cli.common import JsonOption, app, exit_on_error, run_command
from ghostgraft.dashboard.terminal.data_report import render_check_report, render_prepare_report
from ghostgraft.errors import InputError
from ghostgraft.workers.data.core.report import format_errors

_MAX_PROBLEMS_PER_CAUSE = 20

data_app = typer.Typer(help="Check a data set, or convert it to YOLO format.", no_args_is_help=True)
app.add_typer(data_app, name="data")

DatasetArgument = Annotated[
    Path, typer.Argument(help="A data set's directory or zip, or the file that describes it.", readable=False)
]


@data_app.command("check")
def check_data(
    path: DatasetArgument,
    sheet: Annotated[
        Path | None,
        typer.Option(help="A .jpg or .png for the contact sheet of labelled images. Default: in the cache."),
    ] = None,
    imgsz: Annotated[int, typer.Option(help="The image size at which box sizes are reported.")] = 640,
    list_all: Annotated[
        bool, typer.Option("--all", help=f"List every problem, not {_MAX_PROBLEMS_PER_CAUSE} of each kind.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Read a data set as a search would, and list its problems. Exits with 2 if one of them would stop a search."""
    with exit_on_error():
        report = api.check_data(path, sheet=sheet, imgsz=imgsz)
        if json or report.format:
            max_problems = None if list_all else _MAX_PROBLEMS_PER_CAUSE
            run_command(lambda: report, lambda _: render_check_report(report, max_problems), json)
        if not report.usable:
            raise InputError(format_errors(report.path, [problem for problem in report.problems if problem.stops]))


@data_app.command("prepare")
def prepare_data(
    path: DatasetArgument,
    out: Annotated[Path, typer.Option(help="A new directory for the copy.")],
    preprocess: Annotated[str, typer.Option(help="ring: convert to grey, crop to the ring, and invert.")] = "none",
    json: JsonOption = False,
) -> None:
    """Write a clean copy in YOLO format, with train, val and test splits."""
    run_command(lambda: api.prepare_data(path, out, preprocess=preprocess), render_prepare_report, json)
