from dataclasses import replace
from functools import partial
from typing import Any, get_args

from conformal_cli.commands.keywords import DRIFT, DriftFiles, DriftFormat
from conformal_cli.commands.results import (
    check_document_name,
    result_format,
    write_document,
    write_json,
    write_metrics,
    write_text,
    write_view,
)
from conformal_cli.commands.session import Data, Path, Session
from conformal_cli.errors import counted
from conformal_cli.io.locations import exists
from conformal_cli.io.outputs import Output
from conformal_cli.kinds.steps.checking import check_later
from conformal_cli.monitor.drift import watch_for_drift
from conformal_cli.monitor.verdict import Drift
from conformal_cli.options import DriftOptions
from conformal_cli.render.summaries import drift_view
from conformal_cli.render.view import Note, View
from conformal_cli.schema.drift_state import DriftState
from conformal_cli.threshold import Threshold


def drift(data: Data, threshold: Threshold | Path, **options: Any) -> Drift:
    """Test whether new rows still look like those of calibration.

    >>> import numpy as np
    >>> import conformal_cli
    >>> pred, noise = np.random.default_rng(0).normal(size=(2, 500))
    >>> threshold = conformal_cli.calibrate({"pred": pred, "label": pred + noise})
    >>> drift({"pred": pred + 3}, threshold).alarm
    True
    """
    with Session(DRIFT, data, options) as session:
        files, chosen = session.take(DriftFiles), session.take(DriftOptions)
        kind = result_format(files.output, files.to, files.json, get_args(DriftFormat))
        check_document_name(files.state, "--state")
        threshold = session.threshold(threshold)
        # Opened before it is read, which locks out a second run.
        next_state = session.open(files.state)
        state = DriftState.load(files.state) if files.state is not None and exists(files.state) else None
        output = session.open(files.output)
        source, flags = session.source(threshold)
        result = watch_for_drift(source, threshold, flags, chosen, state, session.run, kept=next_state is not None)
        if failure := check_later(source.name, threshold, session.run):
            session.outputs.withdraw(next_state)
            result = replace(result, advice=f"{failure}.")
        else:
            write_document(next_state, result.state)
        if output is not None:
            _write(output, kind, result)
    if failure:
        raise failure
    in_view = kind == "table" and output is not None and output.on_terminal
    if not in_view:
        session.listener.summary(lambda: _summary(result.to_dict()))
    if result.alarm and not in_view:
        session.listener.alert("drift found", result.advice)
    return result


def _summary(result: dict[str, Any]) -> View:
    verdict = "Drift found" if result["drift"] else "No drift found"
    watched = [f"{own['watches']} in {counted(own['new_rows'], 'new row')}" for own in result["monitors"]]
    return [Note(f"{verdict}. Watched {', '.join(watched) or 'no rows'}.")]


def _write(output: Output, kind: str, result: Drift) -> None:
    if kind == "json":
        write_json(output, result.to_dict())
    elif kind == "html":
        from conformal_cli.render.html import drift_html

        write_text(output, drift_html(result))
    elif kind == "prometheus":
        from conformal_cli.render.prometheus import drift_metrics

        write_metrics(output, partial(drift_metrics, result.to_dict()))
    else:
        write_view(output, drift_view(result.to_dict()))
