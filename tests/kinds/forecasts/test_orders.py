"""Orders in which libraries write forecasts are read by shortcuts, which must change no result and hide no repeat."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, forecast_panel

import conformal_cli
from conformal_cli import DataError
from conformal_cli.kinds.forecasts.scales import RULE, Scales, SeriesErrors

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
ORDERS = {
    "by series": lambda rows: rows,
    "by origin": lambda rows: rows.sort_values("cutoff", kind="stable"),
    "by time": lambda rows: rows.sort_values("ds", kind="stable"),
    "shuffled": lambda rows: rows.sample(frac=1, random_state=0),
}


@pytest.fixture(scope="module")
def rows():
    return forecast_panel(60, 12, 7)


@pytest.mark.parametrize("flaw", ["none", "a row is missing", "a label is missing"])
@pytest.mark.parametrize("order", ["by series", "by origin", "by time"])
def test_an_order_gives_what_shuffled_rows_give(rows, small_chunks, order, flaw):
    if flaw == "a row is missing":
        rows = rows.drop(index=1400)
    if flaw == "a label is missing":
        rows = rows.assign(y=rows.y.mask(rows.index == 1400))
    small_chunks(rows=1500)

    def results(given):
        threshold = calibrate(given, series="unique_id")
        backtest = conformal_cli.predict(given, threshold, online=True)
        report = conformal_cli.report(backtest, threshold).to_dict()["levels"][0]
        return threshold, backtest.sort_index(), pd.DataFrame(report["series"] + report["steps"] + report["origins"])

    threshold, backtest, report = results(ORDERS[order](rows))
    expected_threshold, expected_backtest, expected_report = results(ORDERS["shuffled"](rows))
    assert threshold.thresholds == expected_threshold.thresholds
    assert threshold.series_history.series == expected_threshold.series_history.series
    pd.testing.assert_frame_equal(backtest, expected_backtest)
    pd.testing.assert_frame_equal(report, expected_report)


@pytest.mark.parametrize("place", [0, 1499, 5039])
@pytest.mark.parametrize("order", ORDERS)
def test_a_row_that_follows_itself_is_found_at_any_edge_of_a_chunk(rows, small_chunks, order, place):
    small_chunks(rows=1500)
    twice = ORDERS[order](rows).iloc[np.insert(np.arange(len(rows)), place, place)]
    with pytest.raises(DataError, match=f"more than one forecast of the series '{twice.unique_id.iloc[place]}'"):
        calibrate(twice, series="unique_id")
    with pytest.raises(DataError, match="origin and time of 1 row repeat"):
        conformal_cli.report(twice.assign(interval_lower=0.0, interval_upper=1.0), series="unique_id")


def test_the_latest_known_entry_is_found_across_gaps():
    has_entry = np.random.default_rng(0).random((9, 12)) < np.array([0, 1, 0.5, 0, 0.2, 0.9, 1, 0.5, 0])[:, None]
    keys = np.flatnonzero(has_entry)
    scales = Scales(SeriesErrors.of(np.arange(12), keys, *np.ones((3, len(keys)))), RULE)
    for series in range(-1, 11):
        own = [(entry, key % 12) for entry, key in enumerate(keys) if key // 12 == series]
        expected = [max((entry for entry, time in own if time < moment), default=-1) for moment in range(13)]
        assert scales.latest_entries(np.full(13, series), np.arange(13)).tolist() == expected
