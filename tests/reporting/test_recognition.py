"""A report on the calibration rows says that it is no test; and what `report` takes a file's columns for."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import calibrate, classified, regressed, save, shell, write

import conformal_cli

CASES = {
    "sets": (lambda seed: classified(300, seed), ""),
    "tuned sets": (lambda seed: classified(300, seed), "--method aps --param temperature=fit"),
    "intervals": (lambda seed: regressed(300, seed), ""),
    "intervals with no id": (lambda seed: regressed(300, seed).drop(columns="id"), ""),
    "recall": (lambda seed: classified(300, seed, ("0", "1")), "--method recall"),
    "outliers": (lambda seed: regressed(300, seed)[["id"]].assign(score=regressed(300, seed).y), "--method outlier"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_calibration_rows_are_known_in_any_order_and_no_others_are(conformal, case):
    rows, flags = CASES[case]
    conformal(f"calibrate {save(rows(0), 'cal.csv')} {flags} -o t.json")
    for seed in (0, 1):
        conformal(f"predict {save(rows(seed)[::-1], 'new.parquet')} -t t.json -o out.jsonl")
        for name in ("new.parquet", "out.jsonl"):
            result = conformal(f"report {name} -t t.json --json")
            assert ("no_test" in result.json) == ("this is no test" in result.err) == (seed == 0)


def test_the_same_ids_and_labels_with_other_outputs_are_other_rows(conformal):
    old = classified(300).assign(label=["cat", "dog", "fox"] * 100)
    conformal(f"calibrate {save(old, 'cal.csv')} --method aps -o t.json")
    save(classified(300, 1).assign(label=old.label), "new.csv")
    assert "no_test" not in conformal("report new.csv -t t.json --json").json


def test_every_format_says_so(conformal):
    conformal(f"calibrate {save(classified(300), 'cal.csv')} -o t.json")
    for kind in ("table", "json", "csv", "markdown", "html"):
        out = conformal(f"report cal.csv -t t.json --check -q --to {kind}", 4).out
        assert "this is no test" in out
        assert "verified" not in out.lower()
        assert "Check passed" not in out


def test_they_are_known_in_a_pipe_in_memory_and_by_a_file_with_no_digests(conformal):
    frame = classified(300, sharp=6)
    conformal(f"calibrate {save(frame, 'cal.csv')} -o t.json")
    save(frame[::-1], "copy.csv")
    assert "no test" in shell("conformal predict copy.csv -t t.json --non-empty | conformal report -t t.json").stdout
    threshold = calibrate(frame)
    with pytest.warns(conformal_cli.ConformalWarning, match="no test"):
        conformal_cli.report(frame[::-1], threshold)
    threshold.changed(provenance=threshold.provenance.changed(digests={})).save("t.json")
    assert "digests" not in Path("t.json").read_text()
    conformal("report cal.csv -t t.json", says="no test")


def test_keep_and_route_are_known_by_their_place_and_checked_on_every_row(conformal):
    write("own.csv", "label,keep,route,decision,prediction_set,set_size\n" + "1,true,auto,1,1,1\n" * 9)
    report = conformal("report own.csv --json")
    assert (report.json["kind"], "auto_rate" in report.overall) == ("sets", False)
    write("late.csv", "label,prediction_set,set_size,keep\n" + "1,1,1,true\n" * 30_000 + "1,1,1,false\n")
    conformal("report late.csv", 3, ["row 30001", "does not agree with set_size"])
    write("late.csv", "label,prediction_set,route,decision\n" + "a,a,auto,a\n" * 30_000 + "a,a,A7,a\n")
    conformal("report late.csv", 3, ["row 30001", "is not auto or review"])


def test_bins_need_numbers_in_any_row(conformal):
    frame = pd.DataFrame({"y": 1, "interval_lower": 0, "interval_upper": 2, "x": np.arange(40).astype(str)})
    conformal(f"report {save(frame.assign(x='a'), 'out.csv')} --by x:2", 3, "does not hold numbers")
    save(frame.assign(x=frame.x.where(frame.index >= 30, "a")), "out.csv")
    conformal("report out.csv --by x:2", 3, "row 1")
    groups = conformal("report out.csv --by x:2 --rejects bad.csv --max-rejects 1 --json").json["levels"][0]["groups"]
    assert [own["rows"] for own in groups] == [5, 5]
