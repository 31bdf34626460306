"""`calibrate`: plan, and hand the plan to its kind."""

from typing import Any

from msgspec.structs import asdict

from conformal_cli.columns.selection import model_column
from conformal_cli.commands.keywords import CALIBRATE, CalibrateFiles
from conformal_cli.commands.planning import check_options, plan_calibration
from conformal_cli.commands.results import check_document_name, write_document
from conformal_cli.commands.session import Data, Session
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.options import REPORT_EACH
from conformal_cli.kinds.steps.checking import check_groups
from conformal_cli.kinds.steps.provenance import with_models
from conformal_cli.kinds.table import kind_of, takes
from conformal_cli.options import CalibrateOptions, ColumnOptions
from conformal_cli.render.summaries import threshold_view
from conformal_cli.threshold import Threshold
from conformal_cli.threshold.guarantee import guarantee


def calibrate_source(source: Source, flags: ColumnOptions, options: CalibrateOptions, run: Run) -> Threshold:
    if not len(source.sample(source.schema.names[:1])):
        raise DataError(f"{source.name} has a header but no rows to calibrate on. Check the step that wrote it")
    plan = plan_calibration(source, flags, options, run)
    model = model_column(plan.finder)
    threshold = Threshold(**asdict(kind_of(plan.recipe).calibrate(plan, options, run)))
    if model is not None:
        threshold = threshold.changed(columns=with_models(threshold.columns, model, run.tally, source.name))
    check_groups(source.name, (entry.group for entry in threshold.thresholds), run)
    _warn_of_repeated_ids(threshold, source.name, flags, run)
    threshold = threshold.changed(provenance=threshold.provenance.changed(allowed=sorted(run.allowed)))
    if unlabelled := threshold.provenance.unlabelled_rows:
        where = "" if flags.truth is None else " in --truth"
        run.warn(f"left out {counted(unlabelled, 'row')} of {source.name} that had no label{where}")
    return threshold.changed(guarantee=guarantee(threshold))


def _warn_of_repeated_ids(threshold: Threshold, name: str, flags: ColumnOptions, run: Run) -> None:
    if not (repeats := threshold.provenance.repeated_ids):
        return
    warning = (
        f"{counted(repeats, 'row')} of {name} repeat the {listed(threshold.columns.key)} of another, and copies or "
        "related rows skew the threshold. Remove any copies"
    )
    if takes(threshold, REPORT_EACH) and takes(threshold, "--example"):
        warning += ". Name related rows with --example COL"
    if flags.truth is None:
        warning += ". If the rows are independent, pass --id none"
    run.warn(warning)


def calibrate(data: Data, **options: Any) -> Threshold:
    """Learn a threshold from labelled scores that the model never trained on.

    >>> threshold = calibrate({"pred": [10.5, 20.5] * 10, "label": [12.5, 19.5] * 10}, alpha=0.1)
    >>> threshold.method, threshold.thresholds[0].threshold
    ('absolute', 2.0)
    """
    with Session(CALIBRATE, data, options) as session:
        files, chosen = session.take(CalibrateFiles), session.take(CalibrateOptions)
        check_document_name(files.output, "-o")
        check_options(chosen, session.columns)
        output = session.open(files.output)
        source, flags = session.source(rereadable=True)
        threshold = calibrate_source(source, flags, chosen, session.run)
        write_document(output, threshold)
    session.listener.summary(lambda: threshold_view(threshold))
    return threshold
