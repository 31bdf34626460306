"""All that the labels have shown, by time: each series' errors, the typical error, and each cell's scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.codes import Tallier
from conformal_cli.core.limits import LimitTables
from conformal_cli.core.ranks import exact, numbered
from conformal_cli.kinds.forecasts.grid import HISTORIES, StepGrid, histories_of
from conformal_cli.kinds.forecasts.past import Part, Past
from conformal_cli.kinds.forecasts.pools import BINS, Pool, bins_of
from conformal_cli.kinds.forecasts.scales import Scales, SeriesErrors
from conformal_cli.kinds.forecasts.typical import TypicalErrors, scale_from_level
from conformal_cli.kinds.intervals.task import IntervalTask


@dataclass(frozen=True)
class History:
    errors: SeriesErrors
    scales: Scales
    typical: TypicalErrors
    pools: dict[str | None, Pool]

    @classmethod
    def of(
        cls,
        past: Past,
        grid: StepGrid,
        names: Sequence[str | None],
        summed_until: int,
        earlier: "History | None" = None,
    ) -> "History":
        """`past` has labelled rows alone. Scores up to `summed_until` are counted as of that time."""
        errors, typical = _errors(past), _typical_errors(past)
        if earlier is not None:
            errors = earlier.errors.joined(errors)
            typical = earlier.typical.joined(typical)
        scales = Scales(errors, summed_until, past.threads)
        pools = _pools(past, grid, names, scales, typical, summed_until)
        if earlier is not None:
            pools = {name: earlier.pools[name].joined(pools[name]) for name in names}
        return cls(errors, scales, typical, pools)

    def limits(
        self, task: IntervalTask, cells: Array, times: Array, alphas: Sequence[float]
    ) -> tuple[Array, LimitTables]:
        """How many scores each cell had at each time, and its limits. The sides share alpha equally."""
        tables: LimitTables = {alpha: {} for alpha in alphas}
        for side in task.sides:
            for name, same_scores in groupby(alphas, partial(task.score_name, side=side)):
                levels = list(same_scores)
                sizes, lines = self.pools[name].limits(
                    cells, times, [exact(alpha) / len(task.sides) for alpha in levels]
                )
                for alpha, line in zip(levels, lines, strict=True):
                    tables[alpha][side] = line
        return sizes, tables


def _errors(past: Past) -> SeriesErrors:
    time_of_date, times = numbered(past.dates.times)
    first_keys = np.arange(len(past.names)) * len(times)

    def squares(part: Part) -> tuple[Array, Array]:
        return part.summed(first_keys, time_of_date), np.square(part.errors, dtype=np.float64)

    tallier = Tallier(len(past.names) * len(times), past.rows)
    for keys, amounts in past.each(squares):
        tallier.add(keys, amounts)
    tally = tallier.tally()
    return SeriesErrors.of(times, tally.keys, tally.sums, tally.counts)


def _typical_errors(past: Past) -> TypicalErrors:
    roots = past.sums_by_date(lambda part: np.sqrt(np.sqrt(part.errors)))
    rows_with_errors = past.sums_by_date(lambda part: part.errors > 0)
    labelled = past.rows_of_dates > 0
    return TypicalErrors.of(past.dates.times[labelled], roots[labelled], rows_with_errors[labelled])


def _pools(
    past: Past, grid: StepGrid, names: Sequence[str | None], scales: Scales, typical: TypicalErrors, summed_until: int
) -> dict[str | None, Pool]:
    """Each forecast is scored by the scale that its series had at its own origin."""
    dates = past.dates
    moment_of_date = scales.moments(dates.origins).astype(np.int32)
    # As of the label's time, since at the very first origin there has been no error yet.
    typical_of_date = typical.at(dates.times)
    time_of_date, times = numbered(np.maximum(dates.times, summed_until))

    keys_of_cell = len(times) * BINS
    keys_of_block = len(HISTORIES) * keys_of_cell
    key_of_date = grid.blocks_of(None, dates.steps) * keys_of_block + time_of_date * BINS

    def keys(part: Part) -> list[Array]:
        row_scales = scales.of_rows(part.series_codes.each(), part.series_of_code, part.of_dates(moment_of_date))
        first_keys = part.of_dates(key_of_date)
        if (groups := grid.groups.first_cells(part.groups)) is not None:
            first_keys += grid.blocks_of(groups, np.zeros(1, int)) * keys_of_block
        short = np.flatnonzero(~(row_scales > 0))
        first_keys[short] += histories_of(row_scales[short]).astype(np.int64) * keys_of_cell
        row_scales[short] = scale_from_level(part.levels(short), part.of_dates(typical_of_date)[short])
        with np.errstate(over="ignore"):
            return [first_keys + bins_of(part.gaps[name] / row_scales) for name in names]

    talliers = {name: Tallier(grid.count * len(times) * BINS, past.rows) for name in names}
    for of_part in past.each(keys):
        for name, own_keys in zip(names, of_part, strict=True):
            talliers[name].add(own_keys)

    pools = {}
    for name in names:
        tally = talliers[name].tally()
        cells, places = np.divmod(tally.keys // BINS, max(len(times), 1))
        pools[name] = Pool(cells, times[places], tally.keys % BINS, tally.counts)
    return pools
