"""Methods and models, ranked by backtest."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, forecast_panel, read_json, save

import conformal_cli

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")
ROWS = forecast_panel(20, 30)


@pytest.mark.parametrize("cumulative", [False, True])
def test_the_figures_are_those_of_the_backtests_later_half(cumulative):
    result = conformal_cli.compare(ROWS, series="unique_id", cumulative=cumulative)
    assert (result["origins"], result["rows"], len(result["methods"])) == (15, 900, 2)
    for figures in result["methods"]:
        threshold = calibrate(ROWS, series="unique_id", method=figures["method"], cumulative=cumulative)
        later = conformal_cli.predict(ROWS, threshold, online=True)[ROWS.cutoff >= "2024-01-16"]
        overall = conformal_cli.report(later, threshold).to_dict()["levels"][0]["overall"]
        for name in ("coverage", "mean_width", "winkler"):
            assert figures[name] == pytest.approx(overall[name], rel=1e-5)


@pytest.mark.parametrize("flags", ["", "--side upper --cumulative", "--alpha 0.1,0.2"])
def test_the_better_model_wins_and_its_command_runs(conformal, flags):
    noise = np.random.default_rng(0).normal(size=len(ROWS))
    save(ROWS.assign(Worse=ROWS.Model * (1 + 0.5 * noise)), "rows.csv")
    line = f"compare rows.csv --series unique_id --pred Worse,Model {flags}"
    result = conformal(f"{line} --json").json
    assert result["best_model"] == "Model"
    conformal(result["command"].removeprefix("conformal "))
    assert read_json("threshold.json")["columns"]["pred"] == "Model"
    assert "A backtest at 15 later origins" in conformal(line).out
    assert "<svg" in conformal(f"{line} --to html").out


def test_a_models_quantiles_are_tried_too():
    rows = ROWS.assign(lo=ROWS.y - 0.01, hi=ROWS.y + 0.01, h=(ROWS.ds - ROWS.cutoff).dt.days).drop(columns="cutoff")
    result = conformal_cli.compare(
        rows, series="unique_id", step="h", pred="Model", lower="lo", upper="hi", allow="too-good"
    )
    assert (result["best"], len(result["methods"])) == ("cqr", 3)
    assert "--lower lo --upper hi" in result["command"]


def test_what_a_backtest_cannot_do_is_refused(conformal):
    line = f"compare {save(ROWS, 'rows.csv')} --series unique_id"
    conformal(f"{line} --against rows.csv", 2, "--pred A,B")
    conformal(f"{line} --repeats 5", 2, "no --repeats")
    save(ROWS[ROWS.cutoff == pd.Timestamp("2024-01-01")], "rows.csv")
    conformal(line, 3, "too few origins (1)")
