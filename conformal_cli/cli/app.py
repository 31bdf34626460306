"""The `conformal` command and its subcommands."""

import sys
from importlib import import_module
from typing import Annotated

import typer

from conformal_cli import __version__
from conformal_cli.cli.flags import register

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


def build(only: str | None = None) -> typer.Typer:
    """Typer spends milliseconds on every flag, so a run builds `only` the command that it needs."""
    app = typer.Typer(
        help=_ABOUT,
        epilog=_EXAMPLES,
        no_args_is_help=True,
        add_completion=only is None,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )

    def root(
        version: Annotated[
            bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
        ] = False,
    ) -> None:
        pass

    app.callback()(root)
    for name in [only] if only else COMMANDS:
        register(app, name, import_module(f"conformal_cli.cli.{name}").COMMAND)
    return app


def run(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        sys.stdout.write(f"conformal {__version__}\n")
        return 0
    build(arguments[0] if arguments and arguments[0] in COMMANDS else None)(arguments, prog_name="conformal")
    return 0
