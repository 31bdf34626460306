"""The columns that `predict` adds for outliers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.certify import discovery_cut
from conformal_cli.core.rows import ScoreRows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.first_pass import FirstPass, WholeInput
from conformal_cli.kinds.fitted import SplitPredictor, cells_of_rows
from conformal_cli.kinds.level_columns import OUTLIER, P_VALUE, suffixes_for
from conformal_cli.kinds.outliers.task import OutlierTask
from conformal_cli.kinds.outputs import Column, Job, Outputs
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import to_arrow

# Distinct p-values, and how many rows have each.
Counted: TypeAlias = tuple[Array, Array]


class OutlierOutputs:
    def __init__(self, predictor: SplitPredictor[OutlierTask], job: Job) -> None:
        self._predictor = predictor
        self._suffixes = suffixes_for(predictor.alphas)

    def columns(self, rows: ScoreRows, regions: Sequence[Array], tally: Counter[str]) -> Iterator[Column]:
        yield P_VALUE, to_arrow(_p_values(self._predictor, rows))
        for suffix, flags in zip(self._suffixes, regions, strict=True):
            yield OUTLIER + suffix, to_arrow(flags)

    def warn(self, tally: Counter[str], run: Run) -> None:
        """Any share of the rows may be outliers."""


def _p_values(predictor: SplitPredictor[OutlierTask], rows: ScoreRows) -> Array:
    cells = np.broadcast_to(cells_of_rows(rows), rows.count)
    return predictor.scores(None).p_values(cells, predictor.task.least_oddness(rows), 1.0)


class Discoveries:
    """Under --fdr, both the predictor and its outputs: one cut on the p-values, which follows from them all."""

    def __init__(self, predictor: SplitPredictor[OutlierTask], whole: WholeInput, fdr: float) -> None:
        self.threshold, self.alphas = predictor.threshold, predictor.alphas
        self.cells, self.task = predictor.cells, predictor.task
        self._predictor = predictor

        def counted(rows: ScoreRows) -> Counted:
            """There are only as many p-values as calibration rows."""
            return np.unique(_p_values(predictor, predictor.cells.placed(rows)), return_counts=True)

        self._cut = discovery_cut(*whole.folded(counted, _merged), fdr)

    def predict(self, rows: ScoreRows) -> list[Array]:
        return [_p_values(self._predictor, rows)]

    def columns(self, rows: ScoreRows, regions: Sequence[Array], tally: Counter[str]) -> Iterator[Column]:
        (p_values,) = regions
        yield P_VALUE, to_arrow(p_values)
        yield OUTLIER, to_arrow(p_values <= self._cut)

    def warn(self, tally: Counter[str], run: Run) -> None:
        """Any share of the rows may be outliers."""


def _merged(first: Counted, second: Counted) -> Counted:
    values, places = np.unique(np.append(first[0], second[0]), return_inverse=True)
    return values, np.bincount(places, np.append(first[1], second[1]), len(values))


def outlier_first_pass(threshold: Calibration, options: PredictOptions) -> FirstPass | None:
    return partial(Discoveries, fdr=options.fdr) if options.fdr else None


def outlier_outputs(predictor: SplitPredictor[OutlierTask] | Discoveries, job: Job) -> Outputs:
    return predictor if isinstance(predictor, Discoveries) else OutlierOutputs(predictor, job)
