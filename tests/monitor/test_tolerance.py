"""`drift --tolerance`, and the order that drift takes its rows in."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, errors, regressed, save

from conformal_cli import DataError, drift, limits, predict, report
from conformal_cli.core import bets
from conformal_cli.core.bets import loss_evidence
from conformal_cli.monitor import sequence

BY_DAY = {"time": "ts", "every": "day", "tolerance": 0.05}


def days(noises, rows=100):
    frames = [regressed(rows, day + 1, noise, day * rows) for day, noise in enumerate(noises)]
    return pd.concat(frames, ignore_index=True).assign(
        ts=np.repeat(pd.date_range("2026-01-01", periods=len(noises)), rows)
    )


def test_the_evidence_is_the_sum_of_every_bet_from_every_start(monkeypatch):
    monkeypatch.setattr(bets, "_PART", 7)
    rates = np.random.default_rng(0).random(30) * 0.4
    expected = []
    for now in range(1, 31):
        wealth = 365 / (365 + now)
        for stake, share in zip(bets._STAKES, bets._SHARES, strict=True):
            for start in range(1, now + 1):
                gains = 1 + stake * (rates[start - 1 : now] / 0.15 - 1)
                wealth += share * 365 / ((start + 364) * (start + 365)) * gains.prod()
        expected.append(wealth)
    np.testing.assert_allclose(np.exp(loss_evidence(rates, 0.15, 99).log_wealth), expected, rtol=1e-5)


@pytest.mark.parametrize("rows_of_a_day", ["all alike", "correlated"])
def test_false_alarms_stay_within_the_level_when_a_days_rows_depend_on_each_other(rows_of_a_day):
    rng = np.random.default_rng(0)
    shape = (400, 1500)
    # The miss rate is right at the bound, the hardest case.
    streams = rng.random(shape) < 0.15 if rows_of_a_day == "all alike" else rng.beta(0.6, 3.4, shape)
    alarms = [loss_evidence(rates, 0.15, np.log(1 / 0.1)).raised is not None for rates in streams]
    assert 0 < np.mean(alarms) <= 0.1


def test_a_small_loss_is_tolerated_and_a_large_one_is_dated():
    threshold = calibrate(regressed(3000))
    assert not drift(predict(days([1.08] * 120), threshold), threshold, **BY_DAY).alarm
    rows = days([1] * 100 + [2] * 20)
    result = drift(predict(rows, threshold), threshold, **BY_DAY)
    alarm = result.findings[0].alarm
    assert (alarm.began.time, alarm.began.row) == ("2026-04-11", 10_001)
    assert alarm.raised.time < "2026-04-28"
    assert "below 85%" in result.advice
    assert drift(rows, threshold, **BY_DAY).to_dict() == result.to_dict()


def test_it_judges_what_was_issued_and_not_the_threshold():
    threshold = calibrate(regressed(3000))
    rows = days([2] * 40)
    assert not drift(predict(rows, threshold, online=True), threshold, **BY_DAY).alarm


def test_with_no_period_each_row_is_an_observation():
    threshold = calibrate(classified(2000), alpha=[0.2, 0.1])
    calm = classified(5000, 1)
    sorted_by_miss = predict(calm, threshold).assign(p=calm.p_cat).sort_values(["label", "p"])
    assert not drift(sorted_by_miss, threshold, tolerance=0.02).alarm
    broken = drift(calm.assign(label=np.roll(calm.label, 1)), threshold, tolerance=0.02).to_dict()
    assert [(monitor["alpha"], monitor["alarm"]["raised"]["row"] < 100) for monitor in broken["monitors"]] == [
        (0.2, True),
        (0.1, True),
    ]
    with pytest.raises(DataError, match="--every"):
        drift(calm.assign(id=calm.id // 10), threshold, tolerance=0.02)


def test_a_state_gives_what_the_whole_history_gives(conformal):
    threshold = calibrate(regressed(3000), output="t.json")
    issued = predict(days([1] * 10 + [3] * 12), threshold)
    for start in [*range(0, 2200, 150), 0]:
        result = drift(issued[start : start + 250], threshold, state="s.json", **BY_DAY)
    assert result.findings[0].alarm == drift(issued, threshold, **BY_DAY).findings[0].alarm is not None
    assert result.findings[0].rows == 2200
    line = f"drift {save(issued, 'sets.csv')} -t t.json --time ts"
    conformal(f"{line} --state s.json --every day --tolerance 0.1", 2, "--tolerance 0.05")
    conformal(f"{line} --state s.json", 2, "started with --tolerance")
    assert "No labels" not in conformal(f"{line} --every day --tolerance 0.05", 4, "Coverage fell below 85%").out
    conformal(f"{line} --every day --tolerance 0.05 -o drift.html", 4)
    assert "<svg" in Path("drift.html").read_text()


@pytest.mark.parametrize("time", [None, "ts"])
def test_the_evidence_does_not_depend_on_how_rows_are_held(time, small_chunks, monkeypatch):
    threshold = calibrate(regressed(500))
    rows = days([1] * 20 + [2] * 10)
    expected = drift(rows, threshold, time=time).findings
    small_chunks(rows=170)
    monkeypatch.setattr(sequence, "_SLAB_ROWS", 320)
    monkeypatch.setattr(sequence, "_SAMPLE_STRIDE", 16)
    for whole, in_parts in zip(
        expected, drift(rows.sample(frac=1, random_state=0), threshold, time=time).findings, strict=True
    ):
        assert (in_parts.rows, in_parts.alarm) == (whole.rows, whole.alarm)
        assert in_parts.log10_evidence == pytest.approx(whole.log10_evidence, abs=1e-4)


def test_a_report_refuses_one_period_past_the_limit():
    rows = errors(np.ones(limits.PERIODS + 1)).assign(ts=np.arange(limits.PERIODS + 1).astype("M8[h]").astype("M8[s]"))
    with pytest.raises(DataError, match="more than 100,000 periods"):
        report(save(rows, "hours.parquet"), threshold=calibrate(errors(range(1, 20))), time="ts", every="hour")


def test_low_coverage_that_rests_on_one_busy_day_is_given_with_no_alarm():
    threshold = calibrate(regressed(2000), method="absolute")
    sale = regressed(3000, 99, noise=3, first_id=10**6).assign(ts=pd.Timestamp("2026-01-11"))
    history = predict(pd.concat([days([1] * 10), sale]), threshold)
    coverage = history.y.between(history.interval_lower, history.interval_upper).mean()
    found = drift(history, threshold, **BY_DAY)
    assert not found.alarm
    assert f"Coverage so far is {coverage:.1%}" in found.advice
    assert drift(days([1] * 10), threshold, **BY_DAY).advice == "Nothing to do."
