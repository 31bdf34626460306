"""`calibrate`: make a plan, let the kind calibrate, and record what holds for every kind."""

from msgspec.structs import asdict

from conformal_cli.calibration.planning import plan_calibration
from conformal_cli.columns.models import model_column
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Source
from conformal_cli.kinds.accepted import REPORT_EACH
from conformal_cli.kinds.steps.checking import check_groups
from conformal_cli.kinds.steps.models import with_models
from conformal_cli.kinds.table import kind_of, takes
from conformal_cli.options import CalibrateOptions, ColumnOptions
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
    if takes(threshold, REPORT_EACH) and threshold.columns.fold is None:
        warning += ". Name related rows with --example COL"
    if flags.truth is None:
        warning += ". If the rows are independent, pass --id none"
    run.warn(warning)
