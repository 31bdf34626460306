"""A file of forecasts: which columns hold what, and which options it takes."""

import re
from collections.abc import Collection
from dataclasses import replace

from conformal_cli import limits
from conformal_cli import names as known
from conformal_cli.columns.finder import NO_KEY, Finder, Wanted, joined_list
from conformal_cli.columns.selection import flagged_time
from conformal_cli.columns.times import ISO_TIME, ORDINAL, TimeColumn, has_zone
from conformal_cli.errors import pasted, quoted
from conformal_cli.kinds.forecasts.history import cell_name, check_history, scored_cells
from conformal_cli.kinds.forecasts.reader import Forecasts, time_column
from conformal_cli.kinds.forecasts.scoring import FORECAST_METHODS, ForecastScoring
from conformal_cli.kinds.intervals.columns import (
    any_interval,
    check_predictions,
    checked_columns,
    implied_method,
    interval_columns,
    locate_intervals,
)
from conformal_cli.kinds.kind import Discovery, locate_label, quantiles_note
from conformal_cli.kinds.options import Accepted, refusing, untestable
from conformal_cli.layout import LOWER, PRED, SCORE, SIGMA, Clock, Layout, converted
from conformal_cli.options import PROBABILITY_FLAGS, CalibrateOptions, ColumnOptions, flag_name, require
from conformal_cli.schema.calibration import Calibration, Recipe
from conformal_cli.schema.strict import must

_NO_ARRAYS = "totals need all the rows of a forecast. Use conformal_cli.predict, which also takes a mapping of arrays"


def forecast_options(recipe: Recipe) -> Accepted:
    return any_interval(recipe) | {
        **refusing(
            ("--above",) if recipe.columns.quantiles else ("--quantiles", "--above"),
            "for forecasts, --quantiles needs a threshold made with --quantile-columns, and there is no --above",
        ),
        **untestable("forecasts are not independent, so their coverage follows no known distribution"),
        "--online": None,
        "--cumulative": None,
        "intervals()": _NO_ARRAYS if recipe.cumulative else None,
        "--delay": "a backtest takes each label at its own time, so --delay has no meaning for it",
        "adapt": "this threshold follows its history when it is calibrated again. Run calibrate",
        "drift": "drift cannot watch forecasts, whose rows are not independent. Use report --fail-under",
    }


# Whole numbers that spell a date, as in 202401 or 20240131, would be counted as if no month had an end.
_DATES_AS_NUMBERS = {r"(19|20)\d\d(0[1-9]|1[0-2])": "%Y%m", r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d": "%Y%m%d"}
_INTERVAL_END = r"-(lo|hi)-[\d.]+$|^interval_(lower|upper)|^cumulative_pred$"


def find_forecasts(finder: Finder, shared: Layout, options: CalibrateOptions) -> Discovery[Forecasts]:
    flags, method = finder.flags, options.method
    require(
        method is None or method in FORECAST_METHODS,
        f"forecasts take --method {' or '.join(FORECAST_METHODS)}; got {method}",
    )
    for name in (*PROBABILITY_FLAGS, "positive", "example", "features", SIGMA.name, SCORE.name):
        require(not getattr(flags, name), f"{flag_name(name)} has no meaning for forecasts. Leave it out")
    layout = placed(finder, shared.with_label(finder.role("label")))
    finder = _with_prediction(finder, layout)
    method = method or implied_method(finder)
    if options.cumulative:
        require(method != "cqr", "quantiles do not add up, so --cumulative needs a point forecast. Name it with --pred")
        require(
            options.max is None and (options.min or 0) >= 0,
            "a total can pass a bound that each value keeps, so --cumulative takes no --max and no --min below 0",
        )
    return Discovery(method, checked_columns(interval_columns(finder, layout, method)))


def locate_forecasts(finder: Finder, threshold: Calibration, layout: Forecasts) -> Forecasts:
    layout = placed(finder, locate_intervals(finder, threshold, layout))
    require(
        layout.origin is None or layout.origin_at is None,
        f"--origin-at is for a file with no origins, and this has {quoted(layout.origin)}",
    )
    _require_steps(threshold, layout)
    return layout


def with_given_columns(threshold: Calibration, layout: Layout, given: Collection[str]) -> Forecasts:
    """For arrays, which may come without the origin or the step."""
    absent = [part for part in ("origin", "step") if layout.column(part) not in given]
    forecasts = converted(layout, Forecasts, fixed_step=None, **dict.fromkeys(absent))
    _require_steps(threshold, forecasts)
    return forecasts


def _require_steps(threshold: Calibration, layout: Forecasts) -> None:
    assert threshold.series_history is not None
    require(
        threshold.series_history.period_gives_steps or layout.is_told_steps,
        "calibration was told its steps, and they cannot be counted from the times. Name them with --step",
    )


def locate_actual_values(finder: Finder, threshold: Calibration, calibrated: Forecasts) -> Forecasts:
    return placed(finder, locate_label(finder, threshold, calibrated))


def check_forecasts(file: Calibration) -> None:
    check_predictions(file, FORECAST_METHODS[file.method])
    must(file.series_history is not None and file.columns.time is not None, "forecasts need their history and times")
    assert file.series_history is not None
    check_history(file.series_history)
    must(all(entry.step for entry in file.thresholds), "a threshold has no step")
    name = ForecastScoring(file, FORECAST_METHODS[file.method]).intervals.score_name
    cells = {cell_name(one.group, one.step, one.history, name(one.alpha, one.side)) for one in file.thresholds}
    must(cells == set(scored_cells(file.series_history, file.columns.by)), "the thresholds do not fit the history")


def placed(finder: Finder, without_times: Layout) -> Forecasts:
    """With this file's series, time, origin and step."""
    flags = finder.flags
    series, time = _series_columns(finder), _time_of_value(finder)
    layout = converted(without_times, Forecasts, series=series, time=time, step=None, fixed_step=None)
    if flags.step is not None and flags.step.isdecimal() and finder.lookup(flags.step) is None:
        require(1 <= int(flags.step) <= limits.CELLS, f"--step counts from 1; got {flags.step}")
        layout = replace(layout, fixed_step=int(flags.step))
    else:
        layout = replace(layout, step=finder.role("step"))
    layout = replace(layout, origin=finder.role("origin", known.ORIGINS))
    roles = [*layout.forecast_columns, *layout.truth_columns]
    require(len(set(roles)) == len(roles), "--series, --time, --origin, --step and --label must be different columns")
    if not isinstance(finder.remembered, Forecasts):
        layout = _with_clock(finder, layout)
    elif flags.time_format != finder.remembered.time_format:
        layout = replace(layout, time_format=_with_clock(finder, layout).time_format)
    if flags.origin_at is None:
        return layout
    return replace(layout, origin_at=flagged_time("--origin-at", flags.origin_at, time_column(layout, time)))


def _with_clock(finder: Finder, layout: Forecasts) -> Forecasts:
    """How the times are written, which the origins and every later file must follow."""
    time = TimeColumn.find(finder.with_flags(time=layout.time), calendar=False)
    assert time is not None
    if finder.flags.time_format is not None:
        clock: Clock = "numbers" if time.spelling == ORDINAL else "local"
        return replace(layout, time_format=time.unit or time.spelling, clock=clock)
    if time.spelling != ORDINAL:
        zoned = time.zoned or has_zone(finder.sample(layout.time).type)
        return replace(layout, clock="zoned" if zoned else "local")
    for pattern, spelling in _DATES_AS_NUMBERS.items():
        if all(re.fullmatch(pattern, value) for value in finder.distinct(layout.time)):
            raise finder.error(
                f"{quoted(layout.time)} holds numbers that also spell dates. Choose with --time-format {spelling} or, "
                f"for plain numbers, --time-format {ORDINAL}"
            )
    return replace(layout, clock="numbers")


_WITHOUT_ORIGINS = (
    "If all forecasts were made at once, as in a hold-out, give the time of the last value that the model knew with "
    "--origin-at WHEN. If each was made one period before its time, pass --step 1"
)


def _with_prediction(finder: Finder, layout: Forecasts) -> Finder:
    """Forecasting libraries name the column for the model, and its quantiles `MODEL-lo-90`."""
    wanted = _wanted_origin(finder)
    note = _WITHOUT_ORIGINS if wanted else ""
    if not (finder.flags.quantile_columns or finder.role(PRED.name) or finder.role(LOWER.name)):
        taken = {*layout.taken, *layout.by}
        models = finder.numeric([name for name in finder.spare(taken) if not re.search(_INTERVAL_END, name)])
        if len(models) == 1 and layout.label is not None:
            finder = finder.with_flags(pred=models[0])
        elif not models and layout.label is not None and not wanted:
            raise finder.error(
                f"no column holds the forecast. If {quoted(layout.label)} does, pass --pred {pasted(layout.label)} "
                f"--label {pasted(layout.label)} --truth FILE with the actual values"
            )
        else:
            wanted |= finder.wanted(PRED.name, "the forecast")
            note = note or quantiles_note(finder, taken)
    if wanted:
        raise finder.missing(finder.wanted_label() | wanted, note)
    return finder


def _series_columns(finder: Finder) -> tuple[str, ...]:
    """Empty for a file of one series."""
    given = finder.flags.series
    if given == NO_KEY and finder.lookup(NO_KEY) is None:
        return ()
    if given is not None:
        return tuple(finder.matching(given, "--series"))
    if isinstance(finder.remembered, Forecasts):
        return tuple(finder.column(name, "--series") for name in finder.remembered.series)
    return tuple(finder.named(known.SERIES))


def _time_of_value(finder: Finder) -> str:
    if (column := finder.role("time", known.TIMES)) is not None:
        return column
    if sum(bool(re.match(ISO_TIME, name)) for name in finder.names) > 1:
        raise finder.error(
            "it has a column for each time or origin. Give each forecast a row of its own, as pandas' melt does, and "
            "name the columns ds and cutoff"
        )
    time = finder.wanted("time", "the time at which each value falls")
    raise finder.missing(time | _wanted_origin(finder) | finder.wanted_label())


def _wanted_origin(finder: Finder) -> Wanted:
    """Empty if something says how far ahead each forecast was made, or if a threshold can count that."""
    is_told = finder.flags.step or finder.flags.origin_at
    if isinstance(finder.remembered, Forecasts) or is_told or finder.role("origin", known.ORIGINS):
        return {}
    return {"how far ahead each forecast was made": ["--origin COL", "--step COL"]}


def with_forecast_flags(finder: Finder) -> ColumnOptions:
    """The flags, with what --since and --truth need to know of forecasts."""
    flags = finder.flags
    time = _time_of_value(finder)
    flags = replace(flags, time=time)
    if isinstance(finder.remembered, Forecasts):
        flags = replace(flags, time_format=flags.time_format or finder.remembered.time_format)
    if flags.truth is None:
        return flags
    require(
        flags.until is not None or (flags.missing_label or finder.remembered.missing_label) is None,
        "--missing-label would also label the times that are still to come. Say where the actual values end with "
        "--until WHEN",
    )
    if not flags.id and finder.remembered.truth_id:
        return flags
    key = [*_series_columns(finder), time]
    named = [name for name, _ in finder.key_pairs()]
    if flags.id and not set(key) & set(named):
        # Another key, or none.
        return flags
    return replace(flags, id=(*(joined_list([name]) for name in key if name not in named), *flags.id))
