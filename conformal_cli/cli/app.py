"""The `conformal` command and its subcommands."""

from importlib import import_module
from typing import Annotated

import typer

from conformal_cli import __version__
from conformal_cli.cli.flags import CONTEXT, register

COMMANDS = ("calibrate", "predict", "report", "split", "compare", "drift", "adapt")
_ABOUT = """Turn a model's scores into prediction sets and intervals with a coverage guarantee.

calibrate, predict and report do the job; the other commands serve them."""
_EXAMPLES = """\b
Examples:
  conformal calibrate calibration.csv --alpha 0.1 -o threshold.json
  conformal predict test.csv -t threshold.json -o sets.csv
  conformal report sets.csv -t threshold.json"""


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"conformal {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def run(arguments: list[str]) -> None:
    """Typer spends milliseconds on every flag, so a run builds only the command that it names."""
    alone = bool(arguments) and arguments[0] in COMMANDS
    app = typer.Typer(
        add_completion=not alone,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings=CONTEXT,
    )
    for name in arguments[:1] if alone else COMMANDS:
        register(app, name, import_module(f"conformal_cli.cli.{name}").COMMAND)
    if alone:
        app(arguments[1:], prog_name=f"conformal {arguments[0]}")
    else:
        app.callback(help=_ABOUT, epilog=_EXAMPLES, no_args_is_help=True)(_root)
        app(arguments, prog_name="conformal")
