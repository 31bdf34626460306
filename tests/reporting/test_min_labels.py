import pytest
from support import calibrate, classified, read_json, regressed, save


def test_the_gate_counts_rows_with_a_label(conformal):
    calibrate(regressed(100), output="t.json")
    rows = regressed(10, seed=1)
    save(rows.assign(y=rows.y.where(rows.id < 3)), "new.csv")
    conformal("report new.csv -t t.json --min-labels 3")
    conformal("report new.csv -t t.json --min-labels 4 -o r.json", code=4, says="labels for 3 of 10 rows")
    assert len(read_json("r.json")["failures"]) == 1


@pytest.mark.parametrize("rows", [regressed(9).assign(y=None), regressed(9).drop(columns="y"), regressed(0)])
def test_no_labels_fail_the_gate(conformal, rows):
    calibrate(regressed(100), output="t.json")
    conformal(f"report {save(rows, 'new.csv')} -t t.json --min-labels 1", code=4, says="labels for 0 of")


@pytest.mark.parametrize(
    ("make", "label", "gate", "name"),
    [(regressed, "y", "--fail-under 0.5", "new.csv"), (classified, "label", "--check", "predicted.csv")],
)
def test_a_dead_feed_fails_the_gate_rather_than_the_run(conformal, make, label, gate, name):
    calibrate(make(100), output="t.json")
    rows = make(20, seed=1)
    bare = rows.drop(columns=label)
    save(rows[["id", label]][:0], "header.csv")
    save(rows[["id", label]][:0], "header.parquet")
    save(rows[[label]][:0], "keyless.csv")
    save(make(20, first_id=500)[["id", label]], "others.csv")
    truths = ["header.csv", "header.parquet", "keyless.csv --id none", "others.csv"]
    cases = [(bare.assign(**{label: None}), ""), (bare, ""), (rows[:0], ""), (bare[:0], "--truth others.csv")]
    cases += [(bare, f"--truth {truth}") for truth in truths]
    for place, (new, truth) in enumerate(cases):
        conformal(f"predict {save(new, 'new.csv')} -t t.json -o predicted.csv")
        line = f"report {name} -t t.json {truth} {gate} -o {place}.json"
        conformal(line, code=3)
        conformal(f"{line} --min-labels 1 --strict", code=4, says="--min-labels")
        assert read_json(f"{place}.json")["levels"][0]["overall"]["coverage"] is None
