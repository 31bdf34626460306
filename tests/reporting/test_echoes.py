"""A prediction that is named as the target must never be judged against itself."""

from pathlib import Path

import pandas as pd
import pytest
from support import covered, regressed, save, text_table

TARGETS = "--label y,z --pred pred,pred_z"


def rows_of(seed):
    rows = regressed(400, seed)[["id", "y", "pred"]]
    return rows.assign(z=rows.y * 3, pred_z=rows.pred * 3)


@pytest.fixture(autouse=True)
def files():
    new = rows_of(1)
    save(rows_of(0), "cal.csv")
    save(new[["id", "y", "z"]], "truth.csv")
    save(new[["id"]].assign(y=new.pred, z=new.pred_z), "new.csv")


@pytest.mark.parametrize("options", ["", "--max 112", "--method signed", "--side upper", "--by half"])
def test_written_intervals_need_the_true_values(conformal, options):
    for name in ("cal.csv", "new.csv"):
        rows = text_table(Path(name).read_text())
        save(rows.assign(half=rows.id.astype(int) % 2), name)
    conformal(f"calibrate cal.csv --pred pred {options} -o t.json")
    conformal("predict new.csv -t t.json --pred y -o out.csv")
    for line in ("report out.csv", "report out.csv -t t.json", "adapt out.csv -t t.json"):
        conformal(line, 3, "as a prediction would")
    overall = conformal("report out.csv -t t.json --truth truth.csv --json").json["levels"][0]["overall"]
    assert overall["covered"] == covered(pd.read_csv("out.csv").assign(y=rows_of(1).y)).sum() < 400


def test_raw_predictions_are_no_labels(conformal):
    conformal("calibrate cal.csv --pred pred -o t.json")
    line = "report new.csv -t t.json --pred y"
    assert conformal(f"{line} --json").json["levels"][0]["overall"]["unlabelled"] == 400
    conformal(f"{line} --check", 3, "no column holds the labels")
    conformal(f"{line} --label y", 3, "is the model's output")
    conformal("predict new.csv -t t.json --pred y --online", 3, "no column holds the labels")


def test_several_targets_are_no_exception(conformal):
    conformal(f"calibrate cal.csv {TARGETS} -o t.json")
    conformal("predict new.csv -t t.json --pred y,z -o out.csv")
    conformal("report new.csv -t t.json --pred y,z", 3, "is the model's output")
    conformal("report out.csv -t t.json", 3, "as a prediction would")
    conformal("report out.csv", 3, "as a prediction would")
    lines = (f"report out.csv --truth truth.csv --json {options}" for options in ("", "-t t.json"))
    without, with_threshold = (conformal(line).json["levels"][0] for line in lines)
    assert without["targets"] == with_threshold["targets"]
    assert without["overall"]["covered"] == with_threshold["overall"]["covered"] < 400


def test_a_copy_of_the_prediction_is_no_label(conformal, small_chunks):
    small_chunks(rows=50, size=2000)
    conformal("calibrate cal.csv --pred pred -o t.json")
    rows = rows_of(1)
    save(rows.assign(y=rows.pred), "copy.csv")
    conformal("calibrate copy.csv --pred pred -o perfect.json", says="Check that it is no copy")
    conformal("report copy.csv -t perfect.json")
    lines = ["predict copy.csv -t t.json --online --save next.json -o out.csv"]
    lines += [f"{command} copy.csv -t t.json" for command in ("report", "drift")]
    for line in lines:
        conformal(line, 3, "equals the prediction on every row")
    assert not Path("next.json").exists()
    save(rows.assign(y=rows.pred + (rows.id == 399)), "nearly.csv")
    conformal("report nearly.csv -t t.json")
