from typing import Any, get_args

from conformal_cli.calibration.compare import compare_methods
from conformal_cli.commands.keywords import COMPARE, CompareFiles, CompareFormat
from conformal_cli.commands.results import result_format, write_json, write_text, write_view
from conformal_cli.commands.session import Data, Session, paths_in
from conformal_cli.io.outputs import Output
from conformal_cli.kinds.sample import Candidate
from conformal_cli.kinds.table import spec_of
from conformal_cli.options import CalibrateOptions, CompareOptions, as_flags, require
from conformal_cli.render.summaries import comparison_view
from conformal_cli.render.view import printable
from conformal_cli.roles import NUMBER_ROLES


def compare(data: Data, **options: Any) -> dict[str, Any]:
    """Try every method that the columns allow, over repeated random splits. Returns what `--json` prints.

    >>> import numpy as np
    >>> pred = np.linspace(10, 100, 2000)
    >>> noise = np.random.default_rng(0).normal(size=2000)
    >>> compare({"pred": pred, "label": pred + noise})["best"]
    'absolute'
    """
    against = options.pop("against", None)
    with Session(COMPARE, data, options) as session:
        files, chosen = session.take(CompareFiles), session.take(CalibrateOptions)
        comparing = session.take(CompareOptions)
        kind = result_format(files.output, files.to, files.json, get_args(CompareFormat))
        output = session.open(files.output)
        models = [data] if against is None else [data, against]
        require(
            against is None or session.running.rejects is None, "--rejects takes one input. Leave it or --against out"
        )
        inputs = [session.source(rereadable=True, data=model) for model in models]
        if against is not None and inputs[0][0].name == inputs[1][0].name:
            inputs[1][0].name = "the other model"
        comparison = compare_methods(inputs, chosen, comparing, session.run)
        best = comparison.best
        result = comparison.content | {"command": _command(session, models[best.model], best.candidate, chosen)}
        if output is not None:
            _write(output, kind, result)
    return result


def _write(output: Output, kind: str, result: dict[str, Any]) -> None:
    if kind == "json":
        write_json(output, result)
    elif kind == "html":
        from conformal_cli.render.html import comparison_html

        write_text(output, comparison_html(result))
    else:
        write_view(output, comparison_view(result))
        # Apart from the table, so that a narrow terminal does not break it.
        write_text(output, printable(result["command"]) + "\n")


def _command(session: Session, data: Data, best: Candidate, chosen: CalibrateOptions) -> str:
    parts = spec_of(best.recipe).parts
    unused = [part for part in (*(role.name for role in NUMBER_ROLES), "features") if not parts.get(part)]
    flags = ["--method", *best.name.split(), *as_flags(chosen), *as_flags(session.columns, without=unused)]
    return session.calibrate_line([*flags, *as_flags(session.running, without=("strict", "threads"))], paths_in(data))
