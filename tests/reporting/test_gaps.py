"""`report --gaps`."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import calibrate, classified, covered, forecast_panel, read_json, save, text_table

import conformal_cli
from conformal_cli import DataError, UsageError
from conformal_cli.reporting import gap_sample

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")


def scores(rows=3000, seed=0, hard="size >= 90"):
    """Errors are four times as large where `hard`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"id": np.arange(rows), "pred": rng.uniform(0, 9, rows).astype(np.float32)})
    frame["size"] = rng.uniform(0, 100, rows).round(2)
    frame["shop"] = rng.choice(["a", "b", "c", "d", None], rows, p=[0.4, 0.2, 0.2, 0.1, 0.1])
    frame["code"] = rng.integers(0, 8, rows)
    return frame.assign(y=frame.pred + rng.normal(size=rows) * np.where(frame.eval(hard), 4, 1))


def results(rows=3000, **options):
    frame = scores(rows, **options)
    return frame.assign(interval_lower=frame.pred - 2, interval_upper=frame.pred + 2)


def searched(data, threshold=None, **options):
    content = conformal_cli.report(data, threshold, gaps=True, **options).to_dict()
    return content["levels"][0]["gaps"], content["gap_search"]


def inside(frame, gap):
    def holds(column, op, value):
        return frame[column].isna() if value is None else frame.eval(f"`{column}` {op} {value!r}")

    return np.logical_and.reduce([holds(**condition) for condition in gap["where"]])


@pytest.mark.parametrize(
    ("hard", "flag"),
    [
        ("size >= 90", "--by size:"),
        ("shop == 'd'", "--by shop"),
        ("shop.isna()", "--by shop"),
        ("code == 4", "--by code"),
        ("pred <= 1.8", "--by pred:"),
        ("shop == 'b' and size <= 50", "--by shop"),
        ("shop == 'd' or size >= 90", "--each shop"),
    ],
)
def test_a_gap_is_found_and_the_last_line_mends_it(conformal, hard, flag):
    conformal(f"calibrate {save(scores(hard=hard), 'old.parquet')} -o t.json")
    rows, new = scores(seed=1, hard=hard), scores(20000, 2, hard)
    (gap, *_), _ = searched(rows, "t.json")
    assert rows.eval(hard)[inside(rows, gap)].mean() > 0.85
    assert gap["share"] == pytest.approx(inside(rows, gap).mean())
    before = covered(conformal_cli.predict(new, "t.json"))[inside(new, gap)].mean()
    assert gap["coverage_low"] - 0.03 < before < gap["coverage_high"] + 0.03 < 0.85

    flags = conformal(f"report {save(rows, 'rows.csv')} -t t.json --gaps").out.splitlines()[-1].split(": ")[1]
    assert flag in flags
    conformal(f"calibrate old.parquet -o mended.json {flags}")
    assert covered(conformal_cli.predict(new, "mended.json"))[inside(new, gap)].mean() > 0.83


@pytest.mark.parametrize(
    "made_with", ["--by code", "--each code", "--delta 0.1", "--half-life 900", "--method signed --alpha 0.1,0.2"]
)
def test_the_advice_goes_with_the_threshold_and_keeps_its_groups(conformal, made_with):
    hard = "shop == 'd' or size >= 90"
    conformal(f"calibrate {save(scores(1500, hard=hard), 'old.parquet')} -o t.json {made_with}")
    flags = searched(scores(seed=1, hard=hard), "t.json")[1]["mend"]
    assert flags and ("code" in flags) == ("code" in made_with)
    conformal(f"calibrate old.parquet -o t.json {made_with} {shlex.join(flags)}")


def noise(rng, rows, columns, keyed):
    values = {f"x{place}": rng.normal(size=rows) if keyed else rng.integers(3, size=rows) for place in range(columns)}
    ends = {"interval_lower": 0, "interval_upper": 1, "y": (rng.random(rows) < 0.1) * 2}
    return pd.DataFrame(values | ends | ({"id": np.arange(rows)} if keyed else {}))


@pytest.mark.parametrize(("columns", "keyed"), [(20, True), (2, False)], ids=["many columns", "rows that repeat"])
def test_chance_makes_no_gaps_and_flatters_no_figure(columns, keyed):
    rng = np.random.default_rng(0)
    found = [searched(noise(rng, 1000, columns, keyed), alpha=0.1, level=0.2)[0] for _ in range(40)]
    # Judged on the searched rows, nearly every run would have a gap at this level.
    assert sum(map(bool, found)) <= 12


def test_the_figures_are_of_half_the_rows_and_exact():
    rows = results()
    (gap, *_), search = searched(rows, alpha=0.2)
    assert search["searched"] + search["tested"] == 3000
    assert 0.4 < gap["rows"] / inside(rows, gap).sum() < 0.6
    exact = stats.binomtest(gap["covered"], gap["rows"], 0.8, alternative="less")
    assert gap["p_value"] == pytest.approx(exact.pvalue, rel=1e-3)
    low, high = stats.binomtest(gap["covered"], gap["rows"]).proportion_ci()
    assert (gap["coverage_low"], gap["coverage_high"]) == pytest.approx((low, high))


@pytest.mark.parametrize("dropped", [[], ["id"], ["id", "pred", "size", "code"]])
def test_order_format_and_chunks_change_nothing(monkeypatch, small_chunks, dropped):
    monkeypatch.setattr(gap_sample, "MOST_ROWS", 1200)
    rows = results(4000, hard="size >= 80 or shop == 'b'").assign(new=lambda own: own.code > 5).drop(columns=dropped)
    expected = searched(rows)
    assert expected[0]
    assert expected[1]["searched"] + expected[1]["tested"] == (1200 if "size" in rows else 4000)
    small_chunks(300, 20_000)
    for seed, name in enumerate(["rows.parquet", "rows.csv", "rows.jsonl"]):
        shuffled = rows.sample(frac=1, random_state=seed).iloc[:, ::-1]
        assert searched(save(shuffled, name)) == expected


def test_nothing_that_follows_the_label_is_searched():
    rows = results(hard="size < 0")
    error = rows.y - rows.pred
    rows = rows.assign(residual=error, abs_error=error.abs(), is_correct=error.abs() < 2, twice=2 * rows.y)
    rows = rows.assign(a=-error, b=error.abs().round(2), c=error**2)
    gaps, search = searched(rows.assign(band=rows.y // 3, day="2024-01-01", unlike=[[1]] * len(rows)))
    assert (gaps, search["columns"]) == ([], ["code", "pred", "shop", "size"])
    assert searched(rows, search="s*")[1]["columns"] == ["shop", "size"]
    with pytest.raises(UsageError, match="label, id or result"):
        searched(rows, search="y")

    threshold = calibrate(classified(500), keep_scores=True)
    pets = classified(1000, 1).assign(family=lambda own: own.label.map({"cat": "x", "dog": "y", "fox": "x"}))
    written = conformal_cli.predict(pets, threshold, p_values=True, route=True)
    assert searched(written, threshold)[1]["columns"] == searched(pets, threshold)[1]["columns"] == ["site"]


def test_the_advice_says_what_to_do_about_a_column_made_from_the_label(conformal):
    rows = results(hard="shop == 'b'")
    save(rows.assign(ape=(rows.y - rows.pred).abs() / (rows.pred + 20)), "rows.csv")
    *_, caution, advice = filter(None, conformal("report rows.csv --gaps").out.splitlines())
    assert "--by ape" in advice and "known when predicting" in caution and "--search COLS" in caution
    assert conformal("report rows.csv --gaps --search shop,size").out.endswith("--by shop\n")


def pets(seed):
    rows = classified(2000, seed, sharp=4)
    return rows.assign(label=rows.label.where((rows.site == "north") | (rows.id % 3 > 0), "cat"))


@pytest.mark.parametrize(
    ("rows", "made_with", "class_", "needed"),
    [
        (pets, "--class-alpha dog=0.0025", "dog", 399),
        (pets, "--class-alpha dog=0.0025 --pool-rare", "dog", 399),
        (pets, "--class-alpha dog=0.05", None, None),
        (lambda seed: scores(3000 if seed else 250, seed, "shop == 'b'"), "--delta 0.1", None, 38),
    ],
)
def test_the_advice_says_when_it_leaves_a_cell_too_few_rows(conformal, rows, made_with, class_, needed):
    if rows is pets:
        calibration, later = pets(0), pets(1).assign(label=lambda own: own.label.where(own.site == "north", "cat"))
    else:
        calibration, later = rows(0), rows(1)
    conformal(f"calibrate {save(calibration, 'old.csv')} -o t.json {made_with}")
    search = searched(later, "t.json", search="s*")[1]
    short = search["short_cell"]
    conformal(f"calibrate old.csv -o mended.json {made_with} {shlex.join(search['mend'])}")
    unbounded = [entry for entry in read_json("mended.json")["thresholds"] if entry["rank"] > entry["n"] > 0]
    assert bool(unbounded) == bool(short) == bool(needed)
    if short:
        assert (short["class"], short["needed"]) == (class_, needed)
        assert short["rows"] == pytest.approx(min(entry["n"] for entry in unbounded), rel=0.25, abs=8)
        assert short["calibration_rows"] == pytest.approx(len(calibration) * needed / short["rows"], rel=0.2)
        shown = conformal(f"report {save(later, 'new.csv')} -t t.json --gaps --search 's*'").out
        assert f"where {needed} are needed" in shown and f"{short['calibration_rows']:,} rows" in shown


def listed_pets(seed):
    rows = pets(seed)
    lists = {"labels": [["cat", "dog", "fox"]] * len(rows), "scores": rows.filter(like="p_").to_numpy().tolist()}
    return rows[["id", "label", "site"]].assign(**lists)


def two_targets(seed):
    rows = scores(seed=seed, hard="shop == 'b'")
    return rows.assign(z=np.random.default_rng(seed).normal(size=len(rows)), pred_z=0.0)


@pytest.mark.parametrize(
    ("rows", "options", "value"),
    [
        (pets, {}, "south"),
        (listed_pets, {"partial": True}, "south"),
        (two_targets, {"label": "z,y", "pred": "pred_z,pred"}, "b"),
    ],
)
def test_sets_lists_and_targets_raw_or_written(rows, options, value):
    threshold = calibrate(rows(0), **options)
    gaps, search = searched(rows(1), threshold)
    assert gaps[0]["where"][0]["value"] == value
    assert searched(conformal_cli.predict(rows(1), threshold), threshold) == (gaps, search)


def test_a_long_text_is_no_category():
    rows = results(hard="shop == 'b'")[["id", "y", "shop", "interval_lower", "interval_upper"]]
    for length, found in [(199, True), (500, False)]:
        assert bool(searched(rows.replace({"shop": {"b": "é" * length}}))[0]) == found


def test_an_example_counts_once():
    rows = results(600, hard="size < 0").assign(patient=lambda own: own.id)
    copies = pd.concat([rows] * 20, ignore_index=True).drop(columns="id")
    gaps, search = searched(copies, example="patient")
    assert (gaps, search["unit"], search["searched"] + search["tested"]) == ([], "example", 600)
    twice = pd.concat([results()] * 2).assign(patient=lambda own: own.id)
    assert searched(twice, example="patient")[0][0]["where"][0]["column"] == "size"


def test_dependent_rows_and_other_kinds_are_refused():
    with pytest.raises(DataError, match="--gaps needs independent rows"):
        searched(pd.concat([results(100)] * 2))
    panel = forecast_panel()
    with pytest.raises(UsageError, match="forecasts are not"):
        searched(panel, calibrate(panel, series="unique_id"))
    with pytest.raises(UsageError, match="forecasts are not"):
        searched(panel.assign(interval_lower=0, interval_upper=9))
    flags = pd.DataFrame({"score": np.arange(100.0), "label": 0})
    with pytest.raises(UsageError, match="--gaps is for sets and intervals"):
        searched(flags, calibrate(flags, method="outlier"))
    with pytest.raises(DataError, match="no predictions"):
        searched(classified(100))


@pytest.mark.parametrize("to", ["table", "markdown", "csv", "html"])
def test_it_says_when_there_is_nothing(conformal, to):
    even = results(400, hard="size < 0")
    for rows, sentence in [
        (even, "No gap was found"),
        (even.head(3), "with 3 labelled rows, every slice has too few"),
        (even.head(50), "with 50 labelled rows, every slice has too few"),
        (even.assign(y=np.nan), "no row has a label"),
        (even.drop(columns="y"), "no row has a label"),
        (even[["id", "y", "interval_lower", "interval_upper"]], "no column to search"),
    ]:
        assert sentence in conformal(f"report {save(rows, 'rows.parquet')} --gaps --to {to}").out


@pytest.mark.parametrize(("rows", "label"), [(scores, "y"), (classified, "label")])
def test_a_night_with_no_label_column_is_not_refused(conformal, rows, label):
    conformal(f"calibrate {save(rows(300), 'old.csv')} -o t.json")
    night = save(rows(300, 1).drop(columns=label), "night.csv")
    assert "No gaps were sought: no row has a label" in conformal(f"report {night} -t t.json --gaps").out


def test_bad_rows_are_left_out(conformal):
    rows = results()
    bad = pd.concat([rows, rows.head(5).assign(interval_lower=99, id=-1)])
    found = conformal(f"report {save(bad, 'bad.csv')} --gaps --json --rejects rejects.csv").json
    assert found["levels"][0]["gaps"] == searched(rows)[0]


def test_every_format_has_the_gap_and_keeps_names_as_text(conformal):
    name, value = "=$(touch x) <b>", "<script>*\x1b[2J$a$"
    rows = results(hard="shop == 'b'")
    save(rows.assign(shop=rows.shop.replace("b", value)).rename(columns={"shop": name}), "rows.parquet")
    shown = {
        to: conformal(f"report rows.parquet --gaps --alpha 0.1 --to {to}").out
        for to in ("table", "markdown", "csv", "html", "prometheus")
    }
    assert re.search(r"2J\$a\$: \d\d\.\d% of the rows, covered \d\d\.\d% \(", shown["table"])
    assert shown["table"].endswith(f"--by '{name}'\n")
    assert not any("\x1b" in shown[to] for to in ("table", "markdown", "csv", "html"))
    assert not any(tag in shown[to] for to in ("markdown", "html") for tag in ("<script", "<b>"))
    assert "Each gap&#39;s coverage" in shown["html"]
    line = text_table(shown["csv"]).set_index("slice").loc["gap"]
    assert line["name"].startswith("'=$(") and float(line["share"]) == pytest.approx((rows.shop == "b").mean())
    assert re.search(r"conformal_gaps\{.*\} 1.0", shown["prometheus"])
    assert re.search(r'conformal_controlled_ratio\{.*slice="gap"', shown["prometheus"])
