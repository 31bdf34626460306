from collections.abc import Sequence
from typing import Any

from conformal_cli.commands.keywords import INSPECT, InspectFiles
from conformal_cli.commands.results import result_format, write_json, write_text, write_view
from conformal_cli.commands.session import Data, Path, Session, paths_in
from conformal_cli.inspection.scores import inspect_scores
from conformal_cli.inspection.thresholds import compare_thresholds, inspect_threshold
from conformal_cli.options import CalibrateOptions, RunOptions, as_flags, require
from conformal_cli.render.summaries import inspection_view
from conformal_cli.render.view import printable
from conformal_cli.schema.document import is_document
from conformal_cli.threshold import Threshold


def inspect(
    data: "Data | Threshold | Sequence[Threshold]", threshold: Threshold | Path | None = None, **options: Any
) -> dict[str, Any]:
    """How scores are read, what a threshold promises, or how two differ. Returns what `--json` prints.

    >>> [column["part"] for column in inspect({"yhat": [1.5, 2.5], "y": [1.0, 3.1], "note": ["a", "b"]})["columns"]]
    ['pred', 'label', None]
    """
    with Session(INSPECT, data, options) as session:
        files, chosen = session.take(InspectFiles), session.take(CalibrateOptions)
        kind = result_format(files.output, None, files.json, ("table", "json"))
        output = session.open(files.output)
        inputs = data if isinstance(data, list | tuple) else [data]
        if any(map(_is_threshold, inputs)):
            flags = [*as_flags(chosen), *as_flags(session.columns), *as_flags(session.reading)]
            require(not flags and threshold is None, "a threshold file is inspected with no flags but --json and -o")
            result = _thresholds(session, inputs)
        else:
            require(threshold is None or not as_flags(chosen), "with -t, the threshold sets the method and groups")
            result = _scores(session, None if threshold is None else session.threshold(threshold), chosen)
        if output is not None and kind == "json":
            write_json(output, result)
        elif output is not None:
            write_view(output, inspection_view(result))
            if "command" in result:
                # Apart from the table, so that a narrow terminal does not break it.
                write_text(output, f"\n{printable(result['command'])}\n")
    return result


def _is_threshold(item: object) -> bool:
    return isinstance(item, Threshold) or any(map(is_document, paths_in(item) or ()))


def _thresholds(session: Session, inputs: Sequence[Any]) -> dict[str, Any]:
    require(len(inputs) <= 2, "inspect takes one threshold file, or two to compare")
    thresholds = [session.threshold(item) for item in inputs]
    return inspect_threshold(*thresholds) if len(thresholds) == 1 else compare_thresholds(*thresholds)


def _scores(session: Session, threshold: Threshold | None, chosen: CalibrateOptions) -> dict[str, Any]:
    source, flags = session.source(threshold, rereadable=True)
    result = inspect_scores(source, threshold, flags, session.columns, chosen, session.run)
    if (words := result.pop("flags")) is not None:
        result["command"] = session.calibrate_line(
            [*words, *as_flags(RunOptions(allow=session.running.allow))], session.paths
        )
    return result
