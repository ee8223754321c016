"""The command that trains and compares models."""

from typing import Annotated, Any

import typer

from ghostgraft.api import compare as api
from ghostgraft.cli.common import ConfigArgument, JsonOption, add_setting_flags, app, run_command
from ghostgraft.dashboard.terminal.summary import render_summary
from ghostgraft.orchestrator.config.schema import SETTING_FIELDS, ComparisonConfig

# The command implies `task`, and its repeatable --model covers both `model` and `against`.
_FLAG_NAMES = [
    name
    for name in SETTING_FIELDS
    if name in ComparisonConfig.model_fields and name not in ("task", "model", "against")
]


@app.command("compare")
@add_setting_flags(_FLAG_NAMES)
def compare_models(
    config: ConfigArgument = None,
    model: Annotated[
        list[str] | None, typer.Option(help="An architecture, a YAML or a .pt. Repeatable; the first is the baseline.")
    ] = None,
    json: JsonOption = False,
    **settings: Any,
) -> None:
    """Train models and plans with several seeds, and tabulate their accuracy, size and speed."""
    run_command(lambda: api.compare(config, model=model, **settings), render_summary, json)
