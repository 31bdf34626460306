"""What risk control promises, and what a finished calibration of it is checked for."""

import math

import numpy as np

from conformal_cli.core.ranks import numbered
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError, abridged, counted
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import describe
from conformal_cli.kinds.out_of_reach import Reach, counts_as_miss
from conformal_cli.kinds.promise import Calibrating, Promise
from conformal_cli.kinds.risk.cuts import example_keys
from conformal_cli.kinds.risk.left_out import LEFT_OUT, warn_of_left_out
from conformal_cli.kinds.risk.task import RiskTask, has_single_items
from conformal_cli.schema.calibration import Calibration


class RiskPromise(Promise):
    task: RiskTask

    def __init__(self, task: RiskTask) -> None:
        super().__init__(task)
        self._unit = "row" if self.recipe.columns.example is None else "example"
        self._controlled = task.method.controlled
        self.units = f"{self._unit}s with a positive" if self._controlled == "recall" else f"{self._unit}s"
        if task.unseen_limit < 0:
            self.unseen_effect = "everything kept"
            self.starved_effect = "Everything is kept or flagged there"

    def claim(self, levels: str, bound: str) -> str:
        method = self.task.method
        for_rows = method.claim_for_rows if has_single_items(self.recipe.columns) else None
        return (for_rows or method.claim).format(levels=levels, unit=self._unit)

    def further_claim(self, threshold: Calibration, adapting: bool) -> str | None:
        if self._controlled != "recall" or has_single_items(threshold.columns) or not threshold.columns.by:
            return None
        return counts_as_miss("A positive with no score", threshold, f"{self._unit}s")

    def review(self, calibrating: Calibrating, run: Run) -> None:
        if self._controlled == "recall":
            _review_unscored_positives(calibrating, run)
        if self.task.method.default_delta is None:
            self.check_enough_rows(calibrating, run)
        else:
            self._review_certified(calibrating, run)
        if self._controlled in LEFT_OUT and not has_single_items(self.recipe.columns):
            self._warn_of_left_out(calibrating, run)

    def _review_certified(self, calibrating: Calibrating, run: Run) -> None:
        threshold = calibrating.fitted.threshold
        for alpha in threshold.alphas:
            level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
            failed = [describe(entry) for entry in level if entry.threshold == math.inf]
            problem = (
                f"no threshold can be certified for a {self._controlled} of {1 - alpha:g} at delta {threshold.delta:g}"
            )
            if len(failed) == len(level):
                reachable = [fit.limits[alpha, None].reachable_alpha for fit in calibrating.fits]
                best = min(filter(None, reachable), default=None)
                advice = (
                    f"The best that can be is {1 - best:g}: pass --alpha {best:g}" if best else "None can be: add rows"
                )
                raise DataError(f"{calibrating.name}: {problem}. {advice}")
            if failed:
                run.warn(f"{problem} for {abridged(failed)}. Nothing is kept there")

    def _warn_of_left_out(self, calibrating: Calibrating, run: Run) -> None:
        arrays = calibrating.scored.scores
        if self._controlled == "recall":
            counts = arrays["marks"].any(axis=0)
            if "unlisted" in arrays:
                counts |= arrays["unlisted"] > 0
        else:
            cells = None if calibrating.scored.groups is None else calibrating.row_cells
            rows = Rows(calibrating.scored.count, probs=arrays["probs"], first_cells=cells)
            counts = calibrating.fitted.region(rows, calibrating.fitted.alphas[-1]).any(axis=0)
        keys = example_keys(arrays)
        examples = len(numbered(keys)[1])
        included = len(numbered(keys[counts])[1])
        may_be_cut_short = "example" in arrays and not calibrating.has_truth_file
        warn_of_left_out(self._controlled, examples - included, examples, may_be_cut_short, run)


def _review_unscored_positives(calibrating: Calibrating, run: Run) -> None:
    """Where positives with no score use up alpha, even keeping everything breaks the promise."""
    arrays = calibrating.scored.scores
    if "unlisted" in arrays and arrays["unlisted"].any():
        problem = f"{arrays['unlisted'].sum():,} true labels have no score column"
        remedy = "Add the columns, or check --label"
    elif calibrating.has_truth_file and (lacking := int(np.isneginf(arrays["probs"]).sum())):
        problem = f"--truth has {counted(lacking, 'positive')} that the input lacks"
        remedy = "Score more items"
    else:
        return
    problem += ", so they can never be recalled"
    Reach(problem + ". That is {share} of the recall", remedy, from_lists=False).review(calibrating, run)
    run.warn(problem)
