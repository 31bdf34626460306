"""Forecasts as a table."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from conformal_cli import limits
from conformal_cli import names as known
from conformal_cli.columns.finder import Finder
from conformal_cli.columns.quantiles import quantiles_note
from conformal_cli.columns.series import series_columns, time_of_value, wanted_origin
from conformal_cli.columns.times import ORDINAL, TimeColumn, has_zone
from conformal_cli.columns.window import flagged_time
from conformal_cli.errors import pasted, quoted
from conformal_cli.kinds.columns import Discovery
from conformal_cli.kinds.forecasts.methods import FORECAST_METHODS, TASK_NAME
from conformal_cli.kinds.forecasts.reader import time_column
from conformal_cli.kinds.forecasts.stored import check_history
from conformal_cli.kinds.intervals.columns import IntervalColumns, checked_columns, implied_method, interval_columns
from conformal_cli.layout import Clock, Layout
from conformal_cli.options import PROBABILITY_FLAGS, flag_name, require
from conformal_cli.roles import LOWER, PRED, SCORE, SIGMA
from conformal_cli.schema.calibration import Calibration
from conformal_cli.schema.strict import must

# Whole numbers that spell a date, as in 202401 or 20240131, would be counted as if no month had an end.
_DATES_AS_NUMBERS = {r"(19|20)\d\d(0[1-9]|1[0-2])": "%Y%m", r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d": "%Y%m%d"}
_INTERVAL_END = r"-(lo|hi)-[\d.]+$|^interval_(lower|upper)"


def placed(finder: Finder, layout: Layout) -> Layout:
    """`layout` with this file's series, time, origin and step."""
    flags = finder.flags
    layout = replace(layout, series=series_columns(finder), time=time_of_value(finder), step=None, fixed_step=None)
    if flags.step is not None and flags.step.isdecimal() and finder.lookup(flags.step) is None:
        require(1 <= int(flags.step) <= limits.CELLS, f"--step counts from 1; got {flags.step}")
        layout = replace(layout, fixed_step=int(flags.step))
    else:
        layout = replace(layout, step=finder.role("step"))
    layout = replace(layout, origin=finder.role("origin", known.ORIGINS))
    roles = [*layout.forecast_columns, *layout.truth_columns]
    require(len(set(roles)) == len(roles), "--series, --time, --origin, --step and --label must be different columns")
    if finder.remembered.time is None:
        return _with_clock(finder, layout)
    if flags.time_format == finder.remembered.time_format:
        return layout
    return replace(layout, time_format=_with_clock(finder, layout).time_format)


def _with_clock(finder: Finder, layout: Layout) -> Layout:
    """How the times are written, which the origins and every later file must follow."""
    assert layout.time is not None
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


def _with_prediction(finder: Finder, layout: Layout) -> Finder:
    """Forecasting libraries name the column for the model, and its quantiles `MODEL-lo-90`."""
    wanted = wanted_origin(finder)
    note = "If all forecasts are of one step, give that, as in --step 1" if wanted else ""
    if not (finder.flags.quantile_columns or finder.role(PRED.name) or finder.role(LOWER.name)):
        taken = {*layout.forecast_columns, *layout.taken, *layout.by}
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


class ForecastColumns(IntervalColumns):
    @classmethod
    def find(cls, finder: Finder, layout: Layout, method: str | None) -> Discovery:
        flags = finder.flags
        require(
            method is None or method in FORECAST_METHODS,
            f"forecasts take --method {' or '.join(FORECAST_METHODS)}; got {method}",
        )
        for name in (*PROBABILITY_FLAGS, "positive", "example", "features", SIGMA.name, SCORE.name):
            require(not getattr(flags, name), f"{flag_name(name)} has no meaning for forecasts. Leave it out")
        label = finder.role("label")
        layout = placed(finder, replace(layout, label=label))
        finder = _with_prediction(finder, layout)
        method = method or implied_method(finder)
        return Discovery(TASK_NAME, method, checked_columns(finder, interval_columns(finder, layout, method)))

    def locate(self, finder: Finder, layout: Layout) -> Layout:
        layout = placed(finder, super().locate(finder, layout))
        if (when := finder.flags.origin_at) is not None:
            require(
                layout.origin is None,
                f"--origin-at is for a file with no origins, and this has {quoted(layout.origin)}",
            )
            layout = replace(
                layout, origin_at=flagged_time("--origin-at", when, time_column(layout, layout.time or ""))
            )
        self.require_steps(layout)
        return layout

    def require_steps(self, layout: Layout) -> None:
        assert self.recipe.series_history is not None
        require(
            self.recipe.series_history.period_gives_steps or layout.is_told_steps,
            "calibration was told its steps, and they cannot be counted from the times. Name them with --step",
        )

    def with_truth(self, finder: Finder) -> Layout:
        return placed(finder, super().with_truth(finder))

    def layout_for_columns(self, layout: Layout, given: Collection[str]) -> Layout:
        absent = [role for role in ("origin", "step") if getattr(layout, role) not in given]
        changes: dict[str, Any] = dict.fromkeys([*absent, "fixed_step"])
        layout = replace(layout, **changes)
        self.require_steps(layout)
        return layout

    def check_file(self, file: Calibration) -> None:
        super().check_file(file)
        must(
            file.series_history is not None and file.columns.time is not None, "forecasts need their history and times"
        )
        assert file.series_history is not None
        check_history(file.series_history)
        must(all(entry.step for entry in file.thresholds), "a threshold has no step")
        name = self.task.score_name
        cells = {(str(one.group), one.step, one.history, name(one.alpha, one.side)) for one in file.thresholds}
        scored = {(str(one.group), one.step, one.history, one.scores) for one in file.series_history.scores}
        must(cells == scored, "the thresholds do not fit the history")

    def cell_count(self, file: Calibration, groups: int) -> int:
        return len({(str(entry.group), entry.step, entry.history) for entry in file.thresholds})
