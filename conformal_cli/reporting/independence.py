"""Tests whose level holds only for independent rows refuse rows that share an id."""

from collections.abc import Sequence

from conformal_cli.columns.finder import Finder
from conformal_cli.columns.ids import Keys, count_repeats, dependent_rows, if_independent
from conformal_cli.errors import DataError, counted, listed
from conformal_cli.io.source import Source
from conformal_cli.threshold import Threshold


def refuse_repeats(ids: Sequence[Keys], source: Source, key: Sequence[str], needed_by: str) -> None:
    if repeats := count_repeats(ids):
        raise dependent_rows(source.name, key, repeats, needed_by, joined=bool(source.join.key))


def refuse_dependent_calibration(finder: Finder, threshold: Threshold, needed_by: str) -> None:
    repeats = threshold.provenance.repeated_ids
    has_id_none = finder.flags.id and not finder.key()
    if repeats and not has_id_none:
        raise DataError(
            f"{counted(repeats, 'calibration row')} had the {listed(threshold.columns.key)} of another, and "
            f"{needed_by} needs independent rows. Calibrate on one row for each id or, "
            + if_independent(joined=bool(finder.source.join.key))
        )
