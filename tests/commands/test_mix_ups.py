"""Honest mix-ups that would otherwise end in a wrong answer without a word."""

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, covered, errors, regressed, save, shell

import conformal_cli


def test_anomalies_marked_minus_one_need_the_flag(conformal):
    save(pd.DataFrame({"score": np.arange(100), "label": [1] * 90 + [-1] * 10}), "a.csv")
    line = "calibrate a.csv --method outlier"
    conformal(line, 3, "--positive=-1")
    assert conformal(f"{line} --positive=-1 --strict").json["thresholds"][0]["n"] == 90
    conformal(f"{line} --positive=1", 3, "that --positive names the anomalies")


def test_claims_cannot_be_grouped_within_an_answer(conformal):
    rows = np.arange(600)
    save(
        pd.DataFrame({"ex": rows // 3, "g": rows % 2, "h": rows // 300, "label": rows % 5 > 0, "p": rows / 600}),
        "a.csv",
    )
    conformal("calibrate a.csv --method claims --example ex --by g", 3, "varies within an answer")
    conformal("calibrate a.csv --method claims --example ex --by h")


def test_an_id_that_is_a_series_name_does_not_key_the_draws(conformal):
    old, new = (classified(3000, seed).assign(id=lambda own: own.id % 2) for seed in (0, 1))
    for seed in range(4):
        result = conformal_cli.predict(new, calibrate(old, method="aps", alpha=0.5, seed=seed))
        assert covered(result).mean() == pytest.approx(0.5, abs=0.04)
    assert calibrate(old, method="pas").provenance.tuning_rows == pytest.approx(600, abs=70)
    conformal(f"split {save(old, 'a.csv')} --fraction 0.2 --id none --calibration b.csv --test c.csv")
    assert len(pd.read_csv("b.csv")) == 600
    conformal(f"calibrate {save(classified(20), 'a.csv')} --method pas --alpha 0.3", says="little was learned")


def test_columns_in_the_wrong_part_are_refused(conformal):
    save(frame := regressed(50), "a.csv")
    conformal("calibrate a.csv --pred y", 2, "names the label")
    conformal("calibrate a.csv --lower pred_hi --upper pred_lo", 3, "Swap")
    conformal(f"calibrate {save(frame.assign(y=pd.to_timedelta(frame.y, 's')), 'a.parquet')}", 3, ["'y'", "duration"])


def test_a_check_that_tested_nothing_is_no_pass(conformal):
    conformal(f"calibrate {save(regressed(200), 'cal.csv')} --by site -o t.json")
    save(regressed(50).assign(site="west"), "new.csv")
    result = conformal("report new.csv -t t.json --check", 4, ["50 rows had a group", "could test nothing"])
    assert "passed" not in result.out


def test_hardest_follows_the_bounded_end():
    frame = regressed(200)
    result = conformal_cli.predict(frame, calibrate(frame, sigma="sigma", side="upper", min=-30), hardest=3)
    assert list(result.id) == list(frame.nlargest(3, "sigma").id)


def test_keywords_are_checked_and_a_computed_alpha_is_rounded():
    threshold = calibrate(errors(range(1, 20)), alpha=[1 - 0.9, 1 - 0.95])
    assert [(entry.alpha, entry.rank) for entry in threshold.thresholds] == [(0.1, 18), (0.05, 19)]
    with pytest.raises(conformal_cli.UsageError, match="True or False"):
        calibrate(classified(50), per_class="false")


def test_sets_saved_by_pandas_are_read(conformal):
    frame = classified(300, classes=("it's", "a|b", "c, d"))
    result = conformal_cli.predict(frame, calibrate(frame, alpha=0.2))
    arrays = pd.read_parquet(save(result, "out.parquet"))
    for each in (result, arrays):
        assert conformal(f"report {save(each, 'out.csv')} --json").overall["covered"] == covered(result).sum()


@pytest.mark.parametrize("times", [["2026-01-01", "2026-01-02"], ["2026-01-01 00:00", "2026-01-01 08:30"]])
def test_times_as_groups_match_across_formats(conformal, times):
    frame = regressed(100).assign(day=pd.to_datetime(times * 50))
    conformal(f"calibrate {save(frame, 'cal.parquet')} --by day -o t.json")
    assert "inf" not in conformal(f"predict {save(frame, 'new.csv')} -t t.json --strict").out


@pytest.mark.parametrize("to", ["csv", "parquet", "jsonl"])
def test_the_calibration_file_is_known_through_a_pipe(conformal, to):
    conformal(f"calibrate {save(regressed(3000), 'cal.csv')} -o t.json")
    result = shell(f"conformal predict cal.csv -t t.json --to {to} | conformal report -t t.json")
    assert (result.returncode, "no test" in result.stderr) == (0, True)


def test_rows_that_share_an_id_get_a_warning(conformal):
    rows = classified(300)
    line = f"calibrate {save(pd.concat([rows, rows[:40]]), 'a.csv')} --strict"
    conformal(line, 3, "40 rows of a.csv repeat the 'id'")
    conformal(f"{line} --id none")
    conformal(f"{line} --example id")


@pytest.mark.parametrize(("method", "takes_examples"), [("lac", True), ("venn-abers", False)])
def test_example_is_advised_only_where_it_is_taken(conformal, method, takes_examples):
    rows = pd.DataFrame({"id": range(200), "p": [0.2, 0.4, 0.6, 0.8] * 50, "label": [0, 1, 0, 1, 1, 0, 0, 1] * 25})
    line = f"calibrate {save(pd.concat([rows, rows[:40]]), 'a.csv')} --probs p --method {method}"
    warning = conformal(line).err
    assert "repeat the 'id'" in warning
    assert ("--example" in warning) == takes_examples


@pytest.mark.parametrize(("yes", "no"), [("cat", "other"), ("1", "0")])
def test_a_cut_is_not_applied_to_the_other_classs_score(conformal, yes, no):
    rows = classified(500)
    labels = rows.label.eq("cat").map({True: yes, False: no})
    save(pd.DataFrame({"label": labels, f"p_{yes}": rows.p_cat}), "a.csv")
    save(pd.DataFrame({f"p_{no}": 1 - rows.p_cat, "renamed": rows.p_cat}), "b.csv")
    conformal("calibrate a.csv --method recall -o t.json")
    conformal(f"predict b.csv -t t.json --probs p_{no}", 3, f"speaks of the class '{no}'")
    conformal(f"predict b.csv -t t.json --probs renamed --positive {no}", 2, "Leave --positive out")
    conformal(f"predict b.csv -t t.json --probs renamed --positive {yes}")


@pytest.mark.parametrize(("then", "now"), [((1, -1), (0, 1)), ((0, 1), (1, -1)), (("ok", "fraud"), ("ok", "theft"))])
def test_a_later_file_may_mark_its_anomalies_otherwise(conformal, then, now):
    for name, labels in (("a.csv", then), ("b.csv", now)):
        save(pd.DataFrame({"score": np.arange(100), "label": np.repeat(labels, [90, 10])}), name)
    conformal(f"calibrate a.csv --method outlier --positive={then[1]} -o t.json")
    overall = conformal(f"report b.csv -t t.json --positive={now[1]} --json").json["levels"][0]["overall"]
    assert (overall["anomalies"], overall["found"]) == (10, 10)


def test_one_missing_label_column_is_named(conformal):
    rows = classified(300)
    rows = rows.join(pd.get_dummies(rows.label, prefix="y", dtype=int)).drop(columns="label")
    conformal(f"calibrate {save(rows, 'a.csv')} --method recall --positive 0", 2, "Leave --positive out")
    conformal("calibrate a.csv --method recall -o t.json")
    conformal(f"report {save(rows.drop(columns='y_cat'), 'b.csv')} -t t.json", 3, "no column 'y_cat'")


def test_a_feature_with_no_known_value_gets_a_warning(conformal):
    rows = regressed(3000)
    rows["y"] = rows.pred + (rows.y - rows.pred) * np.where(rows.site == "north", 5, 1)
    conformal(f"calibrate {save(rows, 'a.csv')} --pred pred --features site -o t.json")
    conformal("predict a.csv -t t.json --strict")
    save(rows.assign(site=rows.site.str.upper()), "b.csv")
    conformal("predict b.csv -t t.json", says="no row has a value of the feature 'site'")
