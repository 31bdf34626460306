"""`compare` and `--method auto` advise only what works."""

import shlex

import numpy as np
import pandas as pd
import pytest
from support import calibrate, regressed, save

from conformal_cli import limits
from conformal_cli.commands import compare


def test_the_command_that_compare_prints_works(conformal):
    frame = regressed(300).astype({"pred": object})
    frame.loc[7, "pred"] = "oops"
    save(frame, "-x.csv")
    command = conformal("compare --repeats 2 --rejects bad.csv --json -- -x.csv").json["command"]
    conformal(shlex.join(shlex.split(command)[1:]), says="1 bad row")


def test_one_zero_prediction_outside_the_sample_rules_out_relative(conformal, monkeypatch):
    frame = regressed(3000)[["id", "y", "pred"]]
    monkeypatch.setattr(compare, "_MOST_ROWS", 300)
    assert "relative" in calibrate(frame, method="auto").provenance.choice
    for row in range(4):
        zero = frame.assign(pred=frame.pred.where(frame.id != row, 0))
        assert "relative" not in calibrate(zero, method="auto").provenance.choice
        assert "relative" not in conformal(f"compare {save(zero, 'all.csv')} --repeats 2").out


@pytest.mark.parametrize("options", [{"half_life": 10}, {"delta": 1e-30}])
def test_auto_passes_over_two_sides_where_they_would_be_unbounded(options):
    frame = pd.DataFrame({"y": np.random.default_rng(0).normal(2.5, 1, 1200), "pred": 0.0})
    assert calibrate(frame, method="auto").method == "signed"
    assert np.isfinite(calibrate(frame, method="auto", **options).thresholds[0].threshold)


def test_compare_refuses_an_id_as_a_group(conformal, monkeypatch, small_chunks):
    line = f"compare {save(regressed(500), 'all.csv')} --by id"
    conformal(line, 3, "500 groups of at most 1")
    small_chunks(size=2000)
    monkeypatch.setattr(limits, "CELLS", 100)
    conformal(line, 3, "past the limit of 100")
