"""From option fields to typer flags, so that each flag is declared once."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import Field, fields
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from conformal_cli.cli.running import Invocation, guarded
from conformal_cli.options import COLUMNS, COMMON, INPUT, RUNNING, Reading, Running, flag, flag_name
from conformal_cli.records import record

RowFormat = Literal["csv", "tsv", "parquet", "jsonl"]
MODEL_OUTPUT = ("probs", "classes", "positive", "logits", "pred", "sigma", "lower", "upper", "score_column")
LABELS, TIME = ("label", "id", "truth"), ("time", "time_format")
CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_SHORT = {"output": "-o", "threshold": "-t", "quiet": "-q"}


@record
class Terminal:
    quiet: bool = flag(False, "Drop warnings and the summary.", group=RUNNING)
    debug: bool = flag(False, "Show the traceback of an error.", group=RUNNING)


@record
class Command:
    """`options` are dataclasses of flags, each with the fields to offer (None for all)."""

    run: Callable[[Invocation], int]
    about: str
    inputs: str
    options: Sequence[tuple[type, Collection[str] | None]]
    examples: Sequence[str]
    notes: str = ""

    def flags(self) -> Iterator[Field[Any]]:
        for kind, chosen in (*self.options, (Reading, None), (Running, None), (Terminal, None)):
            yield from (spec for spec in fields(kind) if chosen is None or spec.name in chosen)


class _Subcommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Values stay text, for `options.take` to check. Typer's own checks would load pydantic: 0.1 s a run."""
        given = self.make_parser(ctx).parse_args(list(args))[0]
        lacking = any(parameter.required and parameter.name not in given for parameter in self.params)
        if ctx.resilient_parsing or "help" in given or lacking:
            return super().parse_args(ctx, args)
        ctx.params.update(given)
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Plain text in sections. Typer's own panels lose square brackets and split long words."""
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                record = ("INPUT...", record[1]) if parameter.name == "inputs" else record
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or RUNNING, []).append(record)
        last = [COLUMNS, INPUT, RUNNING]
        for title in sorted(
            groups, key=lambda title: -2 if title == COMMON else last.index(title) if title in last else -1
        ):
            with formatter.section(title):
                formatter.write_dl(groups[title], col_max=24)


def described(spec: Field[Any]) -> tuple[list[str], str | None, str]:
    """A flag's names, what its value is called, and its help."""
    about, name, default = spec.metadata, flag_name(spec.name), spec.default
    choices = [choice for part in get_args(spec.type) if get_origin(part) is Literal for choice in get_args(part)]
    shown = ", ".join(map(str, default)) if isinstance(default, tuple) else None if spec.type is bool else default
    names = [f"{name}/--no-{name[2:]}" if about.get("negatable") else name, *filter(None, [_SHORT.get(spec.name)])]
    return (
        names,
        "|".join(choices) or about["metavar"],
        about["help"] + f" Default: {shown}." * (shown not in (None, "")),
    )


def _parameter(spec: Field[Any]) -> inspect.Parameter:
    about, (names, value, meaning) = spec.metadata, described(spec)
    kind, default = (list[str] | None, None) if get_origin(spec.type) is tuple else (spec.type, spec.default)
    option = typer.Option(*names, help=meaning, metavar=value, rich_help_panel=about["group"], show_default=False)
    default = inspect.Parameter.empty if about.get("required") else default
    return inspect.Parameter(
        spec.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def register(app: typer.Typer, name: str, command: Command) -> None:
    def call(**values: Any) -> None:
        raise typer.Exit(guarded(command.run, values))

    # Strings rather than paths, which would mangle s3:// and refuse "-".
    inputs = typer.Argument(
        metavar="INPUT",
        help=f"{command.inputs} Files, folders, globs, s3:// or gs://; none or - is standard input.",
        show_default=False,
        rich_help_panel=COMMON,
    )
    first = inspect.Parameter(
        "inputs", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, inputs]
    )
    parameters = [first, *map(_parameter, command.flags())]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    examples = "\n".join(["\b", "Examples:", *(f"  conformal {name} {example}" for example in command.examples)])
    app.command(
        name,
        cls=_Subcommand,
        context_settings=CONTEXT,
        help=command.about,
        epilog="\n\n".join(filter(None, [command.notes, examples])),
    )(call)
