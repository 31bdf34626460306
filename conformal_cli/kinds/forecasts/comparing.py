"""`compare --series`: each method on each model's columns, judged by the later half of a backtest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from conformal_cli.columns.finder import Finder, listed_columns
from conformal_cli.core import Array, Side
from conformal_cli.core.evidence import clear_winner
from conformal_cli.core.ranks import numbered
from conformal_cli.errors import DataError
from conformal_cli.io.scan import Run, scan
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.binding import bind
from conformal_cli.kinds.forecasts.predicting import Backtest
from conformal_cli.kinds.forecasts.reader import ForecastRows
from conformal_cli.kinds.intervals.bands import Intervals
from conformal_cli.kinds.predictor import WholeInput
from conformal_cli.kinds.table import predictor_for, reader_of, spec_of
from conformal_cli.layout import LOWER, PRED
from conformal_cli.options import CalibrateOptions, ColumnOptions, PredictOptions
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.document import FORMAT_VERSION

Calibrate: TypeAlias = Callable[[Source, ColumnOptions, CalibrateOptions, Run], Calibration]

# What is summed over each origin's labelled rows. All but the first are of those with a finite interval.
_SUMS = _LABELLED, _BOUNDED, _COVERED, _WIDTH, _LOSS = range(5)


@dataclass(frozen=True)
class Entrant:
    method: str
    flags: ColumnOptions
    # Empty unless several are compared.
    model: str = ""

    @property
    def name(self) -> str:
        return self.method + (f" on {self.model}" if self.model else "")


def compare_by_backtest(
    calibrate: Calibrate, source: Source, flags: ColumnOptions, options: CalibrateOptions, run: Run
) -> tuple[dict[str, Any], Entrant]:
    """What `--json` prints, and the entrant to use."""
    default, *rivals = _entrants(Finder(source, flags), options)
    backtests = {default: _backtest(calibrate, source, default, options, run)}
    not_tried = []
    for entrant in rivals:
        try:
            backtests[entrant] = _backtest(calibrate, source, entrant, options, run.preliminary())
        except DataError as error:
            if entrant.method == default.method:
                raise
            not_tried.append(f"{entrant.name} was left out: {error}.")
    entrants = list(backtests)
    sums = _judged(source.name, list(backtests.values()))
    costs = sums[:, :, _LOSS].mean(axis=1) / sums[0, 0, _BOUNDED].mean()
    best, best_first = clear_winner(costs), np.argsort(costs.mean(axis=1), kind="stable")
    levels = [
        {"alpha": alpha, "methods": [_figures(entrants[place], sums[place, level]) for place in best_first]}
        for level, alpha in enumerate(sorted(options.alpha, reverse=True))
    ]
    content = {
        "format_version": FORMAT_VERSION,
        "rows": int(sums[0, 0, _BOUNDED].sum()),
        "origins": costs.shape[1],
        **levels[0],
        "best": entrants[best].method,
        "why": " ".join([_reason(entrants, costs, best, "loss" if options.side else "Winkler score"), *not_tried]),
    }
    if default.model:
        content["best_model"] = entrants[best].model
    if len(levels) > 1:
        content["levels"] = levels
    return content, entrants[best]


def _entrants(finder: Finder, options: CalibrateOptions) -> Iterator[Entrant]:
    """The first model's default method comes first."""
    flags = finder.flags
    models: list[str | None] = [*dict.fromkeys(listed_columns(finder, PRED.name))]
    has_quantiles = finder.role(LOWER.name) is not None and not options.cumulative
    if not models and (finder.role(PRED.name) or not has_quantiles):
        models = [None]
    several = len(models) > 1
    for model in models:
        own = replace(flags, pred=model, lower=None, upper=None)
        # With one side, the two methods are the same.
        for method in ("absolute",) if options.side else ("absolute", "signed"):
            yield Entrant(method, own, model if model and several else "")
    if has_quantiles:
        yield Entrant("cqr", replace(flags, pred=None), "the quantiles" if several else "")


def _backtest(
    calibrate: Calibrate, source: Source, entrant: Entrant, options: CalibrateOptions, run: Run
) -> tuple[Array, Array]:
    """The origins, and their sums, of shape (levels, sums, origins)."""
    threshold = calibrate(source, entrant.flags, replace(options, method=entrant.method), run)
    quietly = run.preliminary()
    _, layout = bind(threshold, Finder(source, entrant.flags, spec_of(threshold)), labelled=True)
    whole = WholeInput.of(source, reader_of(threshold, layout, "optional"), quietly)
    backtest = predictor_for(threshold, PredictOptions(online=True), whole)
    assert isinstance(backtest, Backtest)

    def summed(chunk: Chunk) -> tuple[Array, Array]:
        rows = backtest.cells.placed(chunk.checked(whole.reader.extract))
        assert isinstance(rows, ForecastRows)
        codes, origins = numbered(rows.date_codes.spread(backtest.with_origins(rows.dates).origins))
        levels = zip(backtest.predict(rows), backtest.alphas, strict=True)
        amounts = [_amounts(intervals, rows, alpha, options.side) for intervals, alpha in levels]
        return origins, np.array([[np.bincount(codes, line, len(origins)) for line in level] for level in amounts])

    origins, sums = zip(*scan(source, whole.reader.request(), summed, quietly), strict=True)
    codes, distinct = numbered(np.concatenate(origins))
    return distinct, np.apply_along_axis(lambda line: np.bincount(codes, line), -1, np.concatenate(sums, axis=-1))


def _amounts(intervals: Intervals, rows: ForecastRows, alpha: float, side: Side | None) -> list[Array]:
    """With one side, the loss is the pinball loss over alpha."""
    y = rows.label
    with np.errstate(invalid="ignore"):
        if side is None:
            loss = intervals.winkler(y, rows.output, alpha)
        else:
            slack = intervals.upper - y if side == "upper" else y - intervals.lower
            loss = slack + np.maximum(-slack, 0) / alpha
    bounded = rows.labelled & np.isfinite(loss)
    return [rows.labelled, bounded, *(np.where(bounded, own, 0) for own in (intervals.hold(y), intervals.widths, loss))]


def _judged(name: str, backtests: Sequence[tuple[Array, Array]]) -> Array:
    """Of shape (entrants, levels, sums, origins): the later origins, at which all bound the same number of rows."""
    origins, first = backtests[0]
    if not all(np.array_equal(own[0, _LABELLED], first[0, _LABELLED]) for _, own in backtests):
        raise DataError(f"{name}: some rows have a forecast of only some of the models. Fill them in, or remove them")
    sums = np.array([own for _, own in backtests])[..., first[0, _LABELLED] > 0]
    bounded = sums[:, :, _BOUNDED]
    fair = (bounded == bounded[0, 0]).all(axis=(0, 1)) & (bounded[0, 0] > 0)
    fair[: len(fair) // 2] = False
    if not fair.any():
        raise DataError(
            f"{name} has too few origins ({len(origins):,}) for every method to give finite intervals in a backtest. "
            "Add origins or series, or raise --alpha"
        )
    return sums[..., fair]


def _figures(entrant: Entrant, sums: Array) -> dict[str, Any]:
    means = sums.sum(axis=1) / sums[_BOUNDED].sum()
    figures = {"coverage": means[_COVERED], "mean_width": means[_WIDTH], "winkler": means[_LOSS]}
    rounded = {name: float(f"{value:.6g}") if np.isfinite(value) else None for name, value in figures.items()}
    return {"method": entrant.method, **({"model": entrant.model} if entrant.model else {}), **rounded}


def _reason(entrants: Sequence[Entrant], costs: Array, best: int, cost_name: str) -> str:
    means = costs.mean(axis=1)
    lowest, default = int(np.argmin(means)), entrants[0].name
    if not lowest:
        return f"The default, {default}, has the lowest {cost_name}."
    margin = (
        f"{entrants[lowest].name} has a {cost_name} {1 - means[lowest] / means[0]:.1%} lower than {default}, and wins "
        f"at {np.count_nonzero(costs[lowest] < costs[0])} of {costs.shape[1]} origins"
    )
    return f"{margin}." if best else f"The default stays: {margin}, which is no clear gain."
