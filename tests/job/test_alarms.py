import shutil
from pathlib import Path

import pandas as pd
import pytest
from nights import dated, day, deliver, job, level, morning_after, rows_of, threshold
from support import calibrate, classified, write

import conformal_cli


def message(status, name):
    (line,) = status.to_dict()["messages"][name]
    return line


def nights(numbers, **options):
    for night in numbers:
        deliver(night, rows_of(night, **options))
    return morning_after(night)


def test_no_scores_needs_no_new_file_to_be_raised():
    threshold(), job(), nights([0])
    write("scores/stray.csv", "id,pred,ts\n1,2,2099-01-01\n")
    assert morning_after(2).alarms == []
    status = morning_after(3)
    assert (status.alarms, status.exit_code) == (["no_scores"], 4)
    assert f"no rows for 3 days, since {day(1)}" in message(status, "no_scores")
    write("scores/bad.csv", "")
    assert morning_after(3).exit_code == 3
    assert nights([4]).alarms == []


def test_a_job_that_never_gets_a_row_says_so():
    threshold(), job()
    assert [morning_after(night).alarms for night in (0, 2, 3)] == [[], [], ["no_scores"]]


def test_no_labels_counts_from_when_one_last_came():
    threshold(), job("[alarms]\nno_scores = false\nno_labels = 4")
    deliver(0, labels=None)
    assert [morning_after(night).alarms for night in (0, 3, 4)] == [[], [], ["no_labels"]]
    deliver(0)
    assert morning_after(30).alarms == []
    # Neither a copy nor a label of no row is news.
    shutil.copy(f"labels/{day(0)}.csv", "labels/copy.csv")
    write("labels/other.csv", "id,y\n1,2\n")
    assert f"for 4 days, since {day(31)}" in message(morning_after(34), "no_labels")
    job(f"[alarms]\nno_scores = false\nno_labels = 4\nsince = {day(33)}")
    assert morning_after(34).alarms == []


def test_a_job_that_expects_no_labels_misses_none():
    threshold(), job("[alarms]\nno_scores = false", truth=None), deliver(0, labels=None)
    assert [morning_after(night).exit_code for night in (0, 40)] == [0, 0]


def test_adapting_does_not_hide_a_broken_model_and_clearing_keeps_the_adaptation():
    threshold(), job(adapt=True)
    for night in range(7):
        status = nights([night], count=100, noise=4)
    assert status.alarms[0] == "broken_model"
    assert f"from {day(0)} to {day(6)}, where 90% was the aim" in message(status, "broken_model")
    adapted = Path("out/thresholds/t.json").read_bytes()
    issued = pd.read_json("out/report.json", typ="series").levels[0]["periods"]
    assert issued[-1]["coverage"] > 0.7
    job(f"[alarms]\nsince = {day(7)}", adapt=True)
    assert morning_after(6).alarms == []
    assert Path("out/thresholds/t.json").read_bytes() == adapted


@pytest.mark.parametrize(("count", "alarms"), [(5, []), (7, ["broken_model"])])
def test_one_night_is_enough_if_it_has_the_labels_to_rule_out_chance(count, alarms):
    threshold(), job()
    rows = rows_of(0, count)
    deliver(0, rows.assign(pred=rows.pred + 120))
    assert morning_after(0).alarms == alarms


def test_one_missed_positive_among_many_rows_is_no_broken_model():
    rows = pd.DataFrame(
        {"id": range(200), "p": [place / 200 for place in range(200)], "label": [0, 0, 0, 1] * 25 + [1, 1, 1, 0] * 25}
    )
    write("t.json", calibrate(rows, method="recall").to_json()), job()
    deliver(0, dated(rows.assign(label=[1] + [0] * 199), 0), labels=("id", "label"))
    assert morning_after(0).alarms == []


def test_flags_that_were_cut_by_fdr_are_judged_by_their_scores():
    normal = pd.DataFrame({"id": range(200), "score": range(200)})
    write("t.json", calibrate(normal, method="outlier", score_column="score").to_json()), job("[predict]\nfdr = 0.1")
    for shift, alarms in ((0, []), (500, ["broken_model"])):
        deliver(0, dated(normal.assign(score=normal.score + shift, label=0), 0), labels=("id", "label"))
        assert morning_after(0).alarms == alarms


def test_a_class_with_a_looser_alpha_of_its_own_may_fill_a_night():
    write("t.json", calibrate(classified(2000), class_alpha="cat=0.9").to_json()), job()
    rows = classified(600, 1)
    deliver(0, dated(rows[rows.label == "cat"], 0), labels=("id", "label"))
    assert morning_after(0).exit_code == 0
    assert level()["overall"]["coverage"] < 0.2


def test_tolerance_is_raised_when_drift_would_raise_it():
    threshold(), job("[alarms]\nbroken_model = false")
    raised = []
    for night in range(8):
        status = nights([night], count=100, noise=10)
        own = conformal_cli.drift("out/predictions", "t.json", truth="labels", time="ts", every="day", tolerance=0.05)
        assert status.alarms == ["tolerance"] * own.alarm
        raised.append(own.alarm)
    assert (raised[0], raised[-1]) == (False, True)
    assert f"under 85% of the labelled rows since about {day(0)}" in message(status, "tolerance")
    job("[alarms]\nbroken_model = false\ntolerance = false")
    assert morning_after(7).alarms == []


def test_a_model_that_was_replaced_raises_no_more_alarms():
    threshold("t/a.json", "a"), threshold("t/b.json", "b"), job(threshold="t/")
    deliver(0, rows_of(0, noise=100).assign(model_version="a"))
    assert message(morning_after(0), "broken_model").startswith("t/a.json")
    deliver(1, rows_of(1).assign(model_version="b"))
    assert morning_after(1).alarms == []


def test_a_gate_of_the_report_waits_for_labels():
    threshold(), job("[report]\nfail_under = 0.999"), deliver(0, labels=None)
    assert morning_after(0).alarms == []
    assert nights([0, 1, 2]).alarms == ["failed_gate"]
