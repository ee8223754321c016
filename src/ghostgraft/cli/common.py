"""What all commands share: flags, output and exit statuses."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import BaseModel
from rich.console import Console, RenderableType

from ghostgraft.errors import InputError, SearchError
from ghostgraft.orchestrator.config.schema import SETTING_FIELDS
from ghostgraft.text import escape_unprintable_lines

if TYPE_CHECKING:
    from ghostgraft.client import Client

app = typer.Typer(
    help="Search for a faster, smaller YOLO detector that is just as accurate.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# These flags are text, which is parsed later: the config holds the content of --space's file, and one or two sides.
_TEXT_FLAG_METAVARS = {"space": None, "imgsz": "N|H,W"}

Command = Callable[..., None]
RunDirectoryArgument = Annotated[Path, typer.Argument(help="The run's directory.", metavar="RUN")]
ConfigArgument = Annotated[Path | None, typer.Argument(help="A YAML file with the same keys as the flags.")]
ServerOption = Annotated[str | None, typer.Option(help="The server's URL. Default: GHOSTGRAFT_SERVER.", metavar="URL")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value. Progress goes to standard error.")]
PlanOption = Annotated[
    str | None, typer.Option(help="Use this plan's model, as `show` prints the plan. Default: the best model.")
]
PointOption = Annotated[
    int | None, typer.Option(help="Use this point of the Pareto front, as `show` numbers it.", metavar="N")
]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"ghostgraft {version('ghostgraft')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def add_setting_flags(names: Iterable[str], *, show_defaults: bool = True) -> Callable[[Command], Command]:
    """Replace a command's `**settings` with flags generated from the config, so that flags and YAML keys stay in sync.

    Args:
        names: The settings, as keys of SETTING_FIELDS.
        show_defaults: Whether each flag's help states its default.
    """

    def decorate_command(command: Any) -> Command:
        *declared_parameters, _ = signature(command).parameters.values()
        flags = [_build_flag(name, show_defaults) for name in names]
        command.__signature__ = signature(command).replace(parameters=[*declared_parameters, *flags])
        return command

    return decorate_command


def _build_flag(name: str, show_default: bool) -> Parameter:
    field = SETTING_FIELDS[name]
    help_text = field.description
    if show_default and not field.is_required() and field.default is not None:
        help_text = f"{help_text} Default: {field.default}."
    value_type: Any = str if name in _TEXT_FLAG_METAVARS else field.annotation
    annotation = Annotated[value_type | None, typer.Option(help=help_text, metavar=_TEXT_FLAG_METAVARS.get(name))]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def create_client(server: str | None) -> "Client":
    from ghostgraft.client import Client  # imports httpx, which local commands do not need

    return Client(server)


def run_command[Result: BaseModel](
    action: Callable[[], Result], render: Callable[[Result], RenderableType], as_json: bool
) -> None:
    """Call `action`, and print its result or its error.

    Args:
        action: Produces the result. Whatever it prints goes to standard error.
        render: Formats the result for the terminal.
        as_json: Print the result as JSON instead of calling `render`.
    """
    with exit_on_error(), redirect_stdout(sys.stderr):
        result = action()
    if as_json:
        typer.echo(result.model_dump_json(indent=2).encode())  # JSON is UTF-8, whatever the system's code page
    else:
        output = render(result)
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(output, crop=False, soft_wrap=isinstance(output, str))


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an expected error or Ctrl-C into a message without a traceback, and an exit status."""
    try:
        yield
    except (InputError, SearchError, OSError) as error:
        typer.echo(escape_unprintable_lines(f"Error: {error}"), err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        message = "Interrupted. If the run had started, `ghostgraft resume RUN` continues from its finished work."
        typer.echo(message, err=True)
        raise typer.Exit(1) from None
