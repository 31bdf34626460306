"""A threshold made ready to apply: its limits as arrays, any first pass, and the columns that `predict` adds."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
import pyarrow as pa

from conformal_cli.core import Array, Side
from conformal_cli.core.calibrators import RESIDUALS
from conformal_cli.core.conformal import LevelLimits, Scoring, fixed_levels
from conformal_cli.core.draws import Purpose, uniform
from conformal_cli.core.evidence import coverage_p_value
from conformal_cli.core.limits import DrawnLimits, LimitTables, WeightedLimits, limit_tables, nested
from conformal_cli.core.rows import Rows
from conformal_cli.core.stored import StoredScores
from conformal_cli.core.ties import below_ties
from conformal_cli.io.scan import Run, fold
from conformal_cli.io.source import Source
from conformal_cli.kinds.cells import Cells, describe
from conformal_cli.kinds.reader import Reader
from conformal_cli.layout import Layout
from conformal_cli.options import PredictOptions
from conformal_cli.schema.calibration import Calibration, Cell, Entry, ScoreList

Scorer = TypeVar("Scorer", bound=Scoring[Any], covariant=True)

# The test for too many empty results runs unasked on every input, so a false warning must be very rare.
_EMPTY_TEST_LEVEL = 1e-6
# Groups are counted apart up to this many; more of them share counts, which keeps the counting cheap.
_POOLS = 64


class Predictor(Protocol):
    """It holds nothing of an input, so that it can be sent to another machine."""

    threshold: Calibration
    alphas: list[float]
    cells: Cells

    @property
    def scoring(self) -> Any:
        """The kind's arithmetic."""

    def predict(self, rows: Any) -> Sequence[Any]:
        """A region for each level, for rows that `cells` has placed."""


class SplitPredictor(Generic[Scorer]):
    """Split conformal prediction. `tables[alpha][side]` has each cell's limit."""

    def __init__(self, threshold: Calibration, scoring: Scorer, limits: Sequence[float] = ()) -> None:
        """`limits` stand in for the entries' thresholds, where scores are held in another form than the file shows."""
        self.threshold, self.alphas, self.scoring = threshold, threshold.alphas, scoring
        self.cells = Cells.of(threshold)
        entries = threshold.thresholds
        tables = self._tables(limits or [entry.threshold for entry in entries], scoring.unseen_limit)
        if threshold.breaks_ties:
            self._highest_draws = self._tables((1 if entry.draw is None else entry.draw for entry in entries), 1.0)
        # The levels of an adapted file may have crossed, each following its own misses.
        self.tables = nested(tables) if threshold.adapted else tables
        self._fixed = fixed_levels(self.tables)
        self._stored: dict[tuple[str | None, bool], StoredScores] = {}

    def _tables(self, values: Iterable[float], unseen: float) -> LimitTables:
        """From a value for each entry of the file."""
        pairs = zip(self.threshold.thresholds, values, strict=True)
        placed = ((entry.alpha, entry.side, self.cells.index(entry), value) for entry, value in pairs)
        tables = limit_tables(placed, self.cells.count, unseen)
        if (owners := self.cells.owners) is None:
            return tables
        return {alpha: {side: table[owners] for side, table in level.items()} for alpha, level in tables.items()}

    def predict(self, rows: Rows) -> Sequence[Any]:
        return self.scoring.regions(rows, {alpha: self.limits(rows, alpha) for alpha in self.tables})

    def region(self, rows: Rows, alpha: float) -> Any:
        """One level alone. Where each level has a score of its own, only `predict` makes them nest."""
        return self.scoring.regions(rows, {alpha: self.limits(rows, alpha)})[0]

    def limits(self, rows: Rows, alpha: float) -> LevelLimits:
        if rows.tie_keys is not None:
            return self._drawn_limits(rows.tie_keys, alpha)
        if rows.weights is None:
            return self._fixed[alpha]
        share = alpha / len(self.scoring.sides)
        return {side: WeightedLimits.of(self.scores(side), share, rows.weights) for side in self.scoring.sides}

    def _drawn_limits(self, tie_keys: Array, alpha: float) -> LevelLimits:
        draws = uniform(self.threshold.seed, Purpose.PREDICTION_TIES, tie_keys)
        return {
            side: DrawnLimits(
                table, below_ties(table, self.scoring.slack_unit), self._highest_draws[alpha][side], draws
            )
            for side, table in self.tables[alpha].items()
        }

    def scores(self, side: str | None, mirrored: bool = False) -> StoredScores:
        """The stored scores of one side, or the RESIDUALS. `mirrored` turns each into its negative."""
        if (side, mirrored) not in self._stored:
            if side == RESIDUALS:
                lists = self.threshold.residuals
            else:
                lists = [stored for stored in self.threshold.scores if stored.side == side]
            self._stored[side, mirrored] = self._as_arrays(lists, mirrored)
        return self._stored[side, mirrored]

    def _as_arrays(self, lists: Sequence[ScoreList], mirrored: bool) -> StoredScores:
        values: list[Array] = [np.empty(0)] * self.cells.count
        weights: list[Array | None] = [None] * self.cells.count
        step = -1 if mirrored else 1
        for stored in lists:
            cell = self.cells.index(stored)
            values[cell] = step * np.array(stored.values)[::step]
            if stored.weights is not None:
                weights[cell] = np.array(stored.weights)[::step]
        return StoredScores(values, weights)


class PlainForm:
    """For adapting limits that a file shows as they are held, and that have no slack for ties."""

    def limit(self, entry: Entry) -> float:
        return entry.threshold

    def shown(self, limit: float) -> dict[str, Any]:
        """An entry's fields for this limit: the inverse of `limit`."""
        return {"threshold": limit}

    def with_slack(self, values: Array) -> Array:
        """Limits as regions compare scores with them."""
        return values

    def as_compared(self, scores: Array) -> Array:
        """Lowering a score by the slack for ties is the same as raising its limit."""
        return scores


def highest_covered(limits: Array) -> Array:
    """By cell, with one more entry for labels that have no cell."""
    return np.append(limits, -np.inf)


def scores_covered(scores: Array, highest: Array) -> Array:
    """Whether the region would hold the truth that has this score. No region reaches an infinite score."""
    return (scores <= highest) & (scores < np.inf)


def bounds_on(threshold: Calibration, side: Side | None) -> Calibration:
    """The corrections of the quantiles on one side, as a threshold of their own."""
    return threshold.changed(side=side, thresholds=[entry for entry in threshold.quantile_bounds if entry.side == side])


def cells_of_rows(rows: Rows) -> Array:
    """`first_cells`, or one cell that broadcasts over all rows."""
    return np.zeros(1, int) if rows.first_cells is None else rows.first_cells


Partial = TypeVar("Partial")


@runtime_checkable
class ReadsAhead(Protocol):
    """A reader whose rows depend on the input's other rows."""

    def for_input(self, source: Source, run: Run) -> Reader[Any]: ...


class WholeInput(NamedTuple):
    source: Source
    reader: Reader[Any]
    run: Run

    @classmethod
    def of(cls, source: Source, reader: Reader[Any], run: Run) -> "WholeInput":
        return cls(source, reader.for_input(source, run) if isinstance(reader, ReadsAhead) else reader, run)

    def folded(self, work: Callable[[Any], Partial], merge: Callable[[Partial, Partial], Partial]) -> Partial:
        """`work` is given each chunk's rows, and may run on another machine."""
        extract = self.reader.extract
        request = self.reader.request()
        return fold(self.source, request, lambda chunk: work(chunk.checked(extract)), merge, self.run.preliminary())


# From the threshold's own predictor to one for this input alone.
FirstPass: TypeAlias = Callable[[Any, WholeInput], Predictor]


Column: TypeAlias = tuple[str, pa.Array]


class Job(NamedTuple):
    """What `predict` was asked for, and the columns of its input."""

    options: PredictOptions
    layout: Layout
    schema: pa.Schema


class Outputs(Protocol):
    """It holds nothing of the source, so that it can be sent to another machine."""

    def columns(self, rows: Any, regions: Sequence[Any], tally: Counter[str]) -> Iterator[Column]:
        """What `warn` is to speak of is counted on the way."""

    def warn(self, tally: Counter[str], run: Run) -> None:
        """After a whole pass."""


class RanksRows(Protocol):
    """The outputs of a kind that takes --hardest."""

    def ease(self, rows: Any, strictest: Any) -> Array:
        """Lowest for the rows most worth labelling."""


def as_calibrated(threshold: Calibration, options: PredictOptions) -> bool:
    """Whether the results are the threshold's own: neither adapted, nor filled."""
    return not (options.online or options.non_empty or threshold.adapted)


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
                test_level = _EMPTY_TEST_LEVEL / (len(predictor.alphas) * pools)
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
    covered = rows - math.ceil(empty / len(predictor.scoring.sides))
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
