"""Commands that search from this machine, and read runs."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ghostgraft.api import runs as api
from ghostgraft.cli.common import (
    ConfigArgument,
    JsonOption,
    PlanOption,
    PointOption,
    RunDirectoryArgument,
    ServerOption,
    add_setting_flags,
    app,
    create_client,
    exit_on_error,
    run_command,
)
from ghostgraft.dashboard.terminal.inspection import render_inspection
from ghostgraft.dashboard.terminal.summary import render_summary
from ghostgraft.orchestrator.config.loading import RESUME_SETTINGS
from ghostgraft.orchestrator.config.schema import DEFAULT_IMGSZ, SETTING_FIELDS

LocalOrRemoteRunArgument = Annotated[
    str, typer.Argument(help="The run's directory, or its name on a server.", metavar="RUN")
]


@app.command("demo")
def run_demo(
    out: Annotated[Path | None, typer.Option(help="A new directory for the run. Default: runs/demo.")] = None,
    json: JsonOption = False,
) -> None:
    """Run a small search on synthetic O-rings."""
    run_command(lambda: api.demo(out), render_summary, json)


@app.command("search")
@add_setting_flags(SETTING_FIELDS)
def run_search(config: ConfigArgument = None, json: JsonOption = False, **settings: Any) -> None:
    """Search for a faster, smaller model.

    A candidate is a plan: a list of changes to the model, such as 7=ghost,9=w50, which replaces layer 7 with a Ghost
    block and prunes layer 9 to 50% of its channels. `ghostgraft inspect MODEL` lists the options. By default, each
    candidate is distilled from the teacher, which is the unchanged model.
    """
    run_command(lambda: api.search(config, **settings), render_summary, json)


@app.command("resume")
@add_setting_flags(RESUME_SETTINGS, show_defaults=False)
def resume_run(
    run: LocalOrRemoteRunArgument, server: ServerOption = None, json: JsonOption = False, **settings: Any
) -> None:
    """Resume an interrupted run, or extend a finished one with a larger budget."""
    if is_remote_run(run, server):
        render = partial(render_summary, server=server or "")
        run_command(lambda: create_client(server).resume(run, **settings), render, json)
    else:
        run_command(lambda: api.resume(run, **settings), render_summary, json)


@app.command("show")
def show_run(run: LocalOrRemoteRunArgument, server: ServerOption = None, json: JsonOption = False) -> None:
    """Show a run's state and results."""
    if is_remote_run(run, server):
        run_command(lambda: create_client(server).show(run), partial(render_summary, server=server or ""), json)
    else:
        run_command(lambda: api.show(run), render_summary, json)


def is_remote_run(run: str, server: str | None) -> bool:
    """With GHOSTGRAFT_SERVER set, `run` is a local directory only if it contains a slash, as ./run-1 does."""
    if server:
        return True
    return bool(os.environ.get("GHOSTGRAFT_SERVER")) and run == Path(run).name


@app.command("inspect")
def inspect_model(
    model: Annotated[str, typer.Argument(help=SETTING_FIELDS["model"].description)],
    classes: Annotated[int | None, typer.Option(help="The number of classes. Default: that of the model.")] = None,
    plan: Annotated[str, typer.Option(help="Changes to apply, as site=option pairs: 7=ghost,9=w50.")] = "",
    imgsz: Annotated[
        str, typer.Option(help="The input for which FLOPs are counted: a square, or HEIGHT,WIDTH.", metavar="N|H,W")
    ] = str(DEFAULT_IMGSZ),
    block: Annotated[Path | None, typer.Option(help=SETTING_FIELDS["block"].description)] = None,
    json: JsonOption = False,
) -> None:
    """List a model's layers, the options that a search has for each, and its size under a plan."""
    run_command(
        lambda: api.inspect(model, classes=classes, plan=plan, imgsz=imgsz, block=block), render_inspection, json
    )


@app.command("export")
def export_model(
    run: RunDirectoryArgument,
    out: Annotated[Path, typer.Option(help="A new path that ends in .pt, .onnx or _openvino_model.")],
    format: Annotated[str, typer.Option(help="pt, onnx or openvino. Stock ultralytics loads each.")] = "pt",
    plan: PlanOption = None,
    point: PointOption = None,
    precision: Annotated[
        str | None,
        typer.Option(help="fp32, fp16, int8, or auto for that of the verified file. Default: fp32, or fp16 for a pt."),
    ] = None,
    batch: Annotated[int | None, typer.Option(help="The number of images in the input. Default: 1.")] = None,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Let the input take any number of images.")] = False,
    data: Annotated[
        Path | None, typer.Option(help="A data set that calibrates int8. Default: images that the run holds.")
    ] = None,
) -> None:
    """Write a run's best model to a file."""
    with exit_on_error():
        path = api.export(
            run,
            out,
            format=format,
            plan=plan,
            point=point,
            precision=precision,
            batch=batch,
            dynamic=dynamic,
            data=data,
        )
        typer.echo(f"Wrote {path}")
        if api.show(run).preprocess == "ring":
            from ghostgraft.workers.ring import PREPROCESSING_NOTICE

            typer.echo(PREPROCESSING_NOTICE)


@app.command("trust")
def trust_run(run: RunDirectoryArgument) -> None:
    """Allow the code in a run from another machine. Read it first: `block` and `benchmark_command` in run.json."""
    with exit_on_error():
        api.trust(run)
