"""What `predict` warns of with no labels."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, errors, regressed, save, write

import conformal_cli


@pytest.mark.parametrize("flags", ["", "--online", "--hardest 1"])
def test_empty_and_crossed_intervals_are_counted(conformal, flags):
    save(pd.DataFrame({"y": [-1, 1] * 20, "pred_lo": -5, "pred_hi": 5}), "cal.csv")
    conformal("calibrate cal.csv --method cqr -o t.json")
    write("new.csv", "y,pred_lo,pred_hi\n0,-5,5\n0,-1,1\n0,2,-2\n")
    conformal(f"predict new.csv -t t.json {flags}", says=["2 rows got an empty interval", "1 row had crossed"])
    assert conformal("report new.csv -t t.json --json").overall["mean_width"] == 2


@pytest.mark.parametrize("flags", ["", "--side upper", "--side lower"])
def test_unbounded_intervals_are_counted_unless_asked_for(conformal, flags):
    conformal(f"calibrate {save(errors(range(40)).assign(w=1), 'cal.csv')} --weight w {flags} -o t.json")
    write("new.csv", "pred,w\n0,1\n0,50\n0,1\n")
    conformal("predict new.csv -t t.json", says="1 row got an unbounded interval")
    write("new.csv", "pred,w\n0,1\n")
    conformal("predict new.csv -t t.json --strict")


@pytest.mark.parametrize("flags", ["", "--per-class", "--by site", "--alpha 0.2,0.1", "--delta 0.1"])
def test_too_many_empty_sets_prove_that_the_promise_fails(conformal, small_chunks, flags):
    conformal(f"calibrate {save(classified(2000, sharp=12), 'cal.csv')} {flags} -o t.json")
    save(classified(500, 1, sharp=1).drop(columns="label"), "new.csv")
    small_chunks(size=5000)
    conformal("predict new.csv -t t.json", says=["the promise fails on this input", "sets"])
    conformal("predict new.csv -t t.json --non-empty --strict")


def test_the_failing_group_is_named(conformal):
    conformal(f"calibrate {save(classified(2000, sharp=12), 'cal.csv')} --by site -o t.json")
    new = pd.concat(
        [classified(2000, 1, sharp=12).assign(site="north"), classified(60, 2, sharp=1).assign(site="south")]
    )
    conformal(f"predict {save(new, 'new.csv')} -t t.json", says="of 60 sets of site='south' are empty")


def test_too_many_empty_intervals_prove_it_too(conformal):
    frame = regressed(500, noise=0.2)
    conformal(f"calibrate {save(frame, 'cal.csv')} --method cqr -o t.json")
    save(frame.assign(pred_lo=frame.pred, pred_hi=frame.pred), "new.csv")
    conformal("predict new.csv -t t.json", says="500 of 500 intervals are empty")


@pytest.mark.parametrize(("rows", "options"), [(20, {}), (300, {"per_class": True}), (1900, {"by": "g"})])
def test_calm_rows_get_no_warning_even_when_every_miss_is_empty(rows, options):
    def sure(count, seed):
        frame = classified(count, seed, sharp=3)
        top = frame.filter(like="p_").idxmax(axis=1).str[2:]
        return frame.assign(label=top, g=np.arange(count) % 100)

    new, shares = sure(5000, 999), []
    for seed in range(20):
        result = conformal_cli.predict(new, calibrate(sure(rows, seed), allow="too-good", **options), strict=True)
        shares.append((result.set_size == 0).mean())
    assert max(shares) > 0.1


def test_a_report_does_not_say_what_written_rows_of_a_new_group_got(conformal):
    conformal(f"calibrate {save(regressed(200), 'cal.csv')} --by site -o t.json")
    conformal(f"predict {save(regressed(50, 1), 'new.csv')} -t t.json --keep '*' -o out.csv")
    save(pd.read_csv("out.csv").assign(site="west"), "out.csv")
    assert " got " not in conformal("report out.csv -t t.json --check", 4, ["50 rows", "never saw"]).err
