"""Commands that change the delivered model without another search."""

from functools import partial
from typing import Annotated, Any

import typer

from ghostgraft.api import delivery as api
from ghostgraft.cli.common import (
    JsonOption,
    PointOption,
    RunDirectoryArgument,
    ServerOption,
    add_setting_flags,
    app,
    create_client,
    run_command,
)
from ghostgraft.cli.runs import LocalOrRemoteRunArgument, is_remote_run
from ghostgraft.dashboard.terminal.summary import render_summary
from ghostgraft.errors import Interrupted
from ghostgraft.orchestrator.config.fine_tuning import FINE_TUNING_SETTINGS, MIN_DEFAULT_EPOCHS, MIN_DEFAULT_STEPS
from ghostgraft.orchestrator.config.selection import EXECUTION_SETTINGS, LIMIT_SETTINGS
from ghostgraft.orchestrator.reporting.summary import Summary

EpochsOption = Annotated[
    int | None,
    typer.Option(help=f"Epochs of training. Default: {MIN_DEFAULT_EPOCHS}, or enough for {MIN_DEFAULT_STEPS} steps."),
]


@app.command("select")
@add_setting_flags((*LIMIT_SETTINGS, *EXECUTION_SETTINGS), show_defaults=False)
def select_model(
    run: LocalOrRemoteRunArgument,
    point: PointOption = None,
    server: ServerOption = None,
    json: JsonOption = False,
    **settings: Any,
) -> None:
    """Choose a finished search's model again, by other limits or by its point on the Pareto front.

    The files are timed again, a plan that was stopped early is trained to the end, and the choice is tested and
    delivered. A limit that is not given keeps its value. After any error the run keeps its earlier model.
    """
    is_remote = is_remote_run(run, server)

    def run_selection() -> Summary:
        try:
            return (create_client(server) if is_remote else api).select(run, point=point, **settings)
        except KeyboardInterrupt:
            outcome = "The server continues; `ghostgraft stop` cancels it" if is_remote else "The run keeps its model"
            raise Interrupted(f"Interrupted. {outcome}.") from None

    run_command(run_selection, partial(render_summary, server=server or "") if is_remote else render_summary, json)


@app.command("finetune")
@add_setting_flags([name for name in FINE_TUNING_SETTINGS if name != "epochs"], show_defaults=False)
def fine_tune_model(
    run: RunDirectoryArgument, epochs: EpochsOption = None, json: JsonOption = False, **settings: Any
) -> None:
    """Train a run's delivered model on the new images of --data, as a new run in --out.

    It keeps its architecture, input shape, runtime and precision, and is judged against the model that it started
    from. If it is beyond --max-drop, the starting model is delivered.
    """
    run_command(lambda: api.finetune(run, epochs=epochs, **settings), render_summary, json)
