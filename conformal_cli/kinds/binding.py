"""Finding, in a later file, the columns that a threshold needs or the predictions that it made."""

from collections.abc import Sequence
from dataclasses import replace

from conformal_cli import names as known
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import Keys, count_repeats, dependent_rows, if_independent
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.source import Source
from conformal_cli.kinds.level_columns import SET, LevelColumns
from conformal_cli.kinds.options import OUTPUT_COLUMNS, given_flags
from conformal_cli.kinds.table import is_offered, is_ready_made, kind_of, require_taken
from conformal_cli.layout import WEIGHT, Layout, converted
from conformal_cli.schema.calibration import Calibrated, Calibration


def bind(threshold: Calibrated, finder: Finder, labelled: bool) -> tuple[Calibrated, Layout]:
    """Where this file has the model's output. Ready-made scores also take their method and classes from it."""
    kind, ready_made = kind_of(threshold), is_ready_made(threshold)
    calibrated = converted(threshold.columns, kind.spec)
    if not ready_made:
        require_taken(threshold, *(flag for flag in given_flags(finder.flags) if flag in OUTPUT_COLUMNS))
    layout = kind.locate_labels(finder, threshold, calibrated) if labelled else _with_unread_label(finder, calibrated)
    draws_follow_ids = threshold.randomised and threshold.draws == "id"
    if draws_follow_ids or (threshold.breaks_ties and calibrated.example is None):
        layout = layout.with_key(_key_for_draws(finder, calibrated))
    if calibrated.weight is not None:
        layout = replace(layout, weight=finder.needed(WEIGHT.name, WEIGHT.meaning))
    if calibrated.example is not None:
        layout = replace(layout, example=finder.role("example"))
        if threshold.breaks_ties:
            finder.needed("example", "the example, which the draws for ties follow")
    layout = replace(layout, by=group_columns(finder, threshold))
    if ready_made:
        from conformal_cli.kinds.ready_made import bind_ready_made

        threshold, layout = bind_ready_made(threshold, finder, layout)
    else:
        layout = kind.locate(finder, threshold, layout)
    if labelled:
        finder.refuse_output_as_label(layout)
    return threshold, layout


def bind_labels(threshold: Calibration, finder: Finder) -> Layout:
    """For predictions that are read back, which need not have the model's output."""
    kind = kind_of(threshold)
    return kind.locate_labels(finder, threshold, converted(threshold.columns, kind.spec)).without_model_output()


def group_columns(finder: Finder, threshold: Calibration) -> tuple[str, ...]:
    return tuple(finder.column(name, "the groups that the threshold was made with") for name in threshold.columns.by)


def _with_unread_label(finder: Finder, calibrated: Layout) -> Layout:
    """The label is not needed, but knowing it keeps it from being taken for the model's output."""
    labels = finder.present([*finder.remembered.truth_columns, *known.ROLES["label"]])
    return calibrated.with_label(labels[0] if labels else None).with_key(finder.key())


def _key_for_draws(finder: Finder, calibrated: Layout) -> tuple[str, ...]:
    key = finder.key()
    if calibrated.key and not key and not finder.flags.id:
        raise finder.error(
            f"the random draws follow {listed(calibrated.key)}, which is missing. Name a key that tells rows apart "
            "with --id COL, or pass --id none for larger sets with no draws"
        )
    return key


def read_back(finder: Finder, threshold: Calibrated) -> tuple[Calibrated, list[LevelColumns]]:
    """The threshold as `predict` used it, and the columns of each level; none in a file of raw scores."""
    levels = kind_of(threshold).written(finder, threshold)
    if not levels or is_offered(threshold):
        return threshold, levels
    # Ready-made scores with no method left it to the predicted file whether they make sets or intervals.
    from conformal_cli.kinds.ready_made import as_intervals, as_sets

    return as_sets(threshold) if levels[0].kind == SET else as_intervals(threshold), levels


def refuse_repeats(ids: Sequence[Keys], source: Source, key: Sequence[str], needed_by: str) -> None:
    if repeats := count_repeats(ids):
        raise dependent_rows(source.name, key, repeats, needed_by, joined=bool(source.join.key))


def refuse_dependent_calibration(finder: Finder, threshold: Calibration, needed_by: str) -> None:
    repeats = threshold.provenance.repeated_ids
    has_id_none = finder.flags.id and not finder.key()
    if repeats and not has_id_none:
        raise DataError(
            f"{counted(repeats, 'calibration row')} had the {listed(threshold.columns.key)} of another, and "
            f"{needed_by} needs independent rows. Calibrate on one row for each id or, "
            + if_independent(joined=bool(finder.source.join.key))
        )
