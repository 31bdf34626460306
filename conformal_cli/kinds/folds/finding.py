"""The columns of CV+: a prediction and a fold to calibrate on, and a prediction from each fold's model afterwards."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from conformal_cli import limits
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.target_lists import asks_for_targets
from conformal_cli.core.ranks import at_rank, conformal_rank, exact
from conformal_cli.errors import listed, quoted
from conformal_cli.kinds.accepted import enforce, given_flags
from conformal_cli.kinds.finding import (
    Discovery,
)
from conformal_cli.kinds.folds.options import NOT_WITH_FOLDS
from conformal_cli.kinds.folds.spec import Folds
from conformal_cli.kinds.folds.task import FOLD_METHODS
from conformal_cli.kinds.intervals.finding import check_predictions, checked_columns
from conformal_cli.layout import Layout, converted
from conformal_cli.options import CalibrateOptions, require
from conformal_cli.roles import PRED
from conformal_cli.schema.calibration import Calibration, Cell
from conformal_cli.schema.strict import must
from conformal_cli.values.keys import natural_order


def find_folds(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery:
    enforce(NOT_WITH_FOLDS, given_flags(finder.flags))
    require(not asks_for_targets(finder), "cv+ takes one target. Calibrate each --label with its own --pred")
    finder = finder.with_flags(fold=finder.role("fold", ["fold"]))
    fold, pred = finder.require_roles(
        {"fold": "each row's fold", PRED.name: "the out-of-fold prediction (cv+ is for numbers, not classes)"}
    )
    label = finder.role("label")
    require(fold not in (pred, label), "--fold names the label or the prediction. Name the column of folds")
    layout = converted(shared, Folds, label=label, pred=pred, fold=fold, folds=_fold_names(finder, fold))
    return Discovery(next(iter(FOLD_METHODS)), checked_columns(layout))


def locate_folds(finder: Finder, threshold: Calibration, layout: Folds) -> Folds:
    require(finder.flags.fold is None, "new rows belong to no fold. Leave --fold out")
    stem = finder.flags.pred or layout.pred
    wanted = [_column_of_fold(finder, stem, fold) for fold in layout.folds]
    if missing := [name for name in wanted if finder.lookup(name) is None]:
        raise finder.error(
            f"cv+ needs a prediction from each fold's model, and there is no column {listed(missing)}. One "
            "refitted model cannot stand in for them. If their names start otherwise, pass that start as --pred"
        )
    _refuse_further_fold(finder, stem, layout.folds)
    return replace(layout, pred=None, fold=None, fold_preds=tuple(finder.present(wanted)))


def check_folds(file: Calibration) -> None:
    check_predictions(file, FOLD_METHODS[file.method])
    folds = file.columns.folds
    must(file.columns.fold and len(set(folds)) == len(folds) > 1, "cv+ needs two folds or more, each listed once")
    must(not file.columns.fold_preds, "the columns of new rows follow from the folds, and are not to be listed")
    must(not (file.adapted or file.delta or file.pool_rare or file.columns.weight), "a setting does not fit cv+")
    must({stored.fold for stored in file.scores} == set(folds), "the stored errors do not fit the folds")
    must(all(stored.side == file.side for stored in file.scores), "a side does not fit the method")
    must(all(map(math.isfinite, chain(*(stored.values for stored in file.scores)))), "an error is not finite")
    _check_against_thresholds(file)


def _column_of_fold(finder: Finder, stem: str | None, fold: str) -> str:
    """As in pred_1 or pred_fold1. A fold that was the float 1.0 is known as 1, but a script writes pred_1.0."""
    spellings = [f"{stem}{separator}{fold}{fraction}" for separator in ("_", "") for fraction in ("", ".0")]
    return next(iter(finder.present(spellings)), spellings[0])


def _refuse_further_fold(finder: Finder, stem: str | None, folds: Sequence[str]) -> None:
    if not all(map(str.isdecimal, folds)):
        return
    if further := finder.lookup(_column_of_fold(finder, stem, str(max(map(int, folds)) + 1))):
        raise finder.error(
            f"{quoted(further)} is of a fold that calibration did not have, so these may be the models of another "
            "cross-validation. Calibrate on its errors or, if the column is something else, rename it"
        )


def _fold_names(finder: Finder, column: str) -> tuple[str, ...]:
    names = finder.survey.distinct(column, enough=limits.FOLDS + 1)
    if len(names) > limits.FOLDS:
        raise finder.error(f"{quoted(column)} names more than {limits.FOLDS:,} folds, which is the limit. Check --fold")
    if len(names) < 2:
        raise finder.error(f"cv+ needs two folds or more, and {quoted(column)} names {len(names)}. Check --fold")
    # Columns are found in any letter case, so two such folds would get the same predictions.
    spellings = Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        raise finder.error(f"the folds {listed(alike)} differ only in letter case. Spell them alike, or number them")
    return tuple(sorted(names, key=natural_order))


def _group_of(cell: Cell) -> frozenset[tuple[str, str | None]]:
    return frozenset((cell.group or {}).items())


def _check_against_thresholds(file: Calibration) -> None:
    """Predictions rest on the errors alone, so they must be the ones that the thresholds describe."""
    distinct = {(_group_of(stored), stored.fold) for stored in file.scores}
    must(len(distinct) == len(file.scores), "a fold's errors are listed twice")
    errors: dict[object, list[float]] = defaultdict(list)
    for stored in file.scores:
        errors[_group_of(stored)] += stored.values
    ordered = {group: np.sort(values) for group, values in errors.items()}
    for entry in file.thresholds:
        own = ordered.get(_group_of(entry), np.empty(0))
        rank = conformal_rank(len(own), exact(entry.alpha))
        agrees = (entry.n, entry.rank, entry.threshold) == (len(own), rank, at_rank(own, rank))
        must(agrees, "a threshold does not follow from the stored errors")
