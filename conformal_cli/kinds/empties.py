"""A test that needs no labels: an empty result is a miss whatever the label, so too many break the promise."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.evidence import coverage_p_value
from conformal_cli.core.rows import Rows
from conformal_cli.io.scan import Run
from conformal_cli.kinds.cells import Cells, describe
from conformal_cli.kinds.fitted import Predictor
from conformal_cli.kinds.outputs import as_calibrated
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Cell

# Nobody asked for this test, and it runs on every input, so a false warning must be very rare.
_LEVEL = 1e-6
# Groups are counted apart up to this many; more of them share counts, which keeps the counting cheap.
_POOLS = 64


class EmptyResults:
    def __init__(self, predictor: Predictor, options: PredictOptions, noun: str) -> None:
        threshold = predictor.threshold
        ranked = threshold.thresholds[0].rank is not None and not threshold.provenance.repeated_ids
        self._has_test = ranked and as_calibrated(threshold, options) and not threshold.pool_rare
        self._predictor, self._noun = predictor, noun

    def count(self, rows: Rows, empties: Iterable[Array], tally: Counter[str]) -> None:
        """`empties` marks, for each level, the rows whose result is empty."""
        if not self._has_test:
            return
        if rows.first_cells is None:
            tally["rows of pool 0"] += rows.count
            for level, empty in enumerate(empties):
                tally[f"empty at {level} of pool 0"] += int(np.count_nonzero(empty))
            return
        cells = self._predictor.cells
        _count_by_pool(cells, "rows", rows.first_cells, tally)
        for level, empty in enumerate(empties):
            _count_by_pool(cells, f"empty at {level}", rows.first_cells[empty], tally)

    def warn(self, tally: Counter[str], run: Run) -> None:
        predictor = self._predictor
        pools = min(len(predictor.cells.groups), _POOLS)
        for level, alpha in enumerate(predictor.alphas):
            for pool in range(pools):
                rows = tally[f"rows of pool {pool}"]
                empty = tally[f"empty at {level} of pool {pool}"]
                test_level = _LEVEL / (len(predictor.alphas) * pools)
                if empty > alpha * rows and _beyond_chance(predictor, alpha, pool, empty, rows, test_level):
                    run.warn(
                        f"the promise fails on this input: {empty:,} of {rows:,} {self._noun}"
                        f"{_where(predictor.cells, pool)} are empty ({empty / rows:.1%}), but at most {alpha * 100:g}% "
                        "may miss. The rows are not like those of calibration: check the model, or calibrate on recent "
                        "rows"
                    )
                    return


def _count_by_pool(cells: Cells, name: str, first_cells: Array, tally: Counter[str]) -> None:
    by_group = np.bincount(first_cells, minlength=cells.known)[: cells.known : cells.width]
    by_pool = np.bincount(np.arange(len(by_group)) % _POOLS, by_group)
    for pool in np.flatnonzero(by_pool):
        tally[f"{name} of pool {pool}"] += int(by_pool[pool])


def _beyond_chance(predictor: Predictor, alpha: float, pool: int, empty: int, rows: int, test_level: float) -> bool:
    """No mixture of cells misses more than its worst one, so the sum of their p-values bounds the pool's."""
    cells = predictor.cells
    ranks = Counter(
        (entry.n, entry.rank)
        for entry in predictor.threshold.thresholds
        if entry.alpha == alpha and cells.index(entry) // cells.width % _POOLS == pool
    )
    # With a threshold for each side, one of the two has half of the misses or more.
    covered = rows - math.ceil(empty / len(predictor.task.sides))
    p_value = 0.0
    for (n, rank), count in ranks.items():
        if rank is not None and rank <= n:
            p_value += count * coverage_p_value(covered, rows, rank, n)
        if p_value > test_level:
            return False
    return True


def _where(cells: Cells, pool: int) -> str:
    if len(cells.groups) > _POOLS:
        return " in some of the groups"
    group = cells.naming(pool * cells.width)["group"]
    return f" of {describe(Cell(group=group))}" if group else ""
