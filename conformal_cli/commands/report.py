from functools import partial
from typing import Any, get_args

from conformal_cli.commands.keywords import REPORT, ReportFiles, ReportFormat
from conformal_cli.commands.results import result_format, write_json, write_metrics, write_text, write_view
from conformal_cli.commands.session import Data, Path, Session
from conformal_cli.errors import counted
from conformal_cli.io.outputs import Output
from conformal_cli.kinds.measure import Draws
from conformal_cli.kinds.table import first_pass_of
from conformal_cli.options import PredictOptions, ReportOptions
from conformal_cli.render.report import gap_notes, headline, mending_notes, report_csv, report_view
from conformal_cli.render.view import Note, View, markdown
from conformal_cli.reporting.run import Report, report_on
from conformal_cli.threshold import Threshold


def report(data: Data, threshold: Threshold | Path | None = None, **options: Any) -> Report:
    """Coverage and size of what `predict` returned or, given the threshold, of raw scores.

    >>> rows = {"label": [1, 2, 3, 9], "interval_lower": [0, 0, 0, 0], "interval_upper": [4, 4, 4, 4]}
    >>> result = report(rows, fail_under=0.9)
    >>> result.to_dict()["levels"][0]["overall"]["coverage"], result.passed
    (0.75, False)
    """
    with Session(REPORT, data, options) as session:
        files, chosen = session.take(ReportFiles), session.take(ReportOptions)
        kind = result_format(files.output, files.to, files.json, get_args(ReportFormat))
        loaded = None if threshold is None else session.threshold(threshold)
        output = session.open(files.output)
        # Bins are found, and a page's checksums taken, in a pass of their own.
        rereadable = kind == "html" or any(":" in name for name in (*chosen.by, *chosen.each))
        rereadable |= loaded is not None and first_pass_of(loaded, PredictOptions()) is not None
        source, flags = session.source(loaded, rereadable)
        content, measure = report_on(source, loaded, flags, chosen, session.run)
        if output is not None and kind == "html":
            from conformal_cli.render.html import report_html

            sketches = measure.sketches(source, content["levels"][0], session.run) if isinstance(measure, Draws) else []
            write_text(output, report_html(content, loaded, session.digests(), sketches))
        elif output is not None:
            _write(output, kind, content)
    in_view = kind == "table" and output is not None and output.on_terminal
    if not in_view:
        session.listener.summary(lambda: _summary(content))
        for failure in content["failures"]:
            session.listener.alert("check failed", failure)
    return Report(content)


def _summary(content: dict[str, Any]) -> View:
    overall = content["levels"][0]["overall"]
    rows = counted(overall["rows"], content.get("unit", "row"))
    headlines = "; ".join(headline(content, level) for level in content["levels"])
    totals = Note(f"{headlines}. Labels for {overall['rows'] - overall['unlabelled']:,} of {rows}.")
    gaps = [note for level in content["levels"] for note in gap_notes(content, level)]
    return [totals, *gaps, *mending_notes(content)]


def _write(output: Output, kind: str, content: dict[str, Any]) -> None:
    if kind == "json":
        write_json(output, content)
    elif kind == "csv":
        write_text(output, report_csv(content))
    elif kind == "markdown":
        write_text(output, markdown(report_view(content)))
    elif kind == "prometheus":
        from conformal_cli.render.prometheus import report_metrics

        write_metrics(output, partial(report_metrics, content))
    else:
        write_view(output, report_view(content))
