"""`--method hit`, and TREC's files."""

import re

import numpy as np
import pandas as pd
import pytest
from support import calibrate, read_json, save, shell, text_table, write

import conformal_cli
from conformal_cli import Threshold, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")

SCORES = ("raw", "relative", "rank")
HIT = "--method hit --example query"


def retrieved(queries, seed, spread=3.0, items=8):
    """Each query's scores have a level of their own, some below 0, and ties. About a twentieth have no positive."""
    rng = np.random.default_rng(seed)
    positive = rng.random((queries, items)) < 0.3
    scores = rng.normal(0, spread, (queries, 1)) + rng.normal(positive * 1.0)
    query = np.repeat(np.arange(queries), items) + seed * 10_000
    columns = {"query": query, "doc": np.tile(np.arange(items), queries), "site": query % 2}
    return pd.DataFrame(columns | {"score": (scores.ravel() * 4).round() / 4, "label": positive.ravel().astype(int)})


def merits(rows, score):
    by_query = rows.groupby("query").score
    if score == "rank":
        return -by_query.rank(method="min", ascending=False)
    return rows.score - by_query.transform("max") if score == "relative" else rows.score


def hit_rate(rows, kept):
    return (kept & (rows.label == 1)).groupby(rows["query"]).any().mean()


@pytest.mark.parametrize("score", SCORES)
def test_the_kept_items_are_those_of_the_formula_wherever_their_rows_lie(conformal, small_chunks, score):
    small_chunks(rows=100, size=1500)
    old, new = (retrieved(99, seed).sample(frac=1, random_state=0) for seed in (0, 1))
    old.loc[old.doc == 0, "label"] = 1
    conformal(f"calibrate {save(old, 'old.csv')} {HIT} --param score={score} --alpha 0.3,0.15 -o t.json")
    conformal(f"predict {save(new, 'new.parquet')} -t t.json -o out.csv")
    best = merits(old, score).where(old.label == 1, -np.inf).groupby(old["query"]).max().sort_values(ascending=False)
    reports = [conformal(f"report {name} -t t.json --check --json").json for name in ("new.parquet", "out.csv")]
    assert reports[0] == reports[1]
    for level, rank in zip(reports[0]["levels"], (70, 85), strict=True):
        kept = merits(new, score) >= best.iloc[rank - 1]
        assert pd.read_csv("out.csv")[f"keep_{rank}"].tolist() == kept.tolist()
        assert level["overall"]["coverage"] == pytest.approx(hit_rate(new, kept))
        assert level["overall"]["mean_set_size"] == pytest.approx(kept.sum() / 99)
        assert level["overall"]["unlisted"] == (new.groupby("query").label.sum() == 0).sum()


@pytest.mark.parametrize("best", SCORES)
def test_auto_takes_the_score_that_keeps_fewest(best):
    rows = retrieved(1000, 0)
    query, doc = rows["query"], rows.doc
    # In each case the positive stands at one value of the best score, and at many of the others.
    place = 1 if best == "rank" else query % 8
    scores = {
        "raw": place - doc,
        "relative": query * 100 - 10 * (doc > place) - doc / 64,
        "rank": query * 1000 - doc * (1 + query % 7) ** 3,
    }
    rows = rows.assign(label=(doc == place).astype(int), score=scores[best] * 1.0)
    assert calibrate(rows, method="hit", example="query", alpha=0.2).params["score"] == best


def test_too_few_items_are_refused_with_the_alpha_that_does(conformal):
    rows = retrieved(200, 0, items=4)
    lacking = (rows.groupby("query").label.sum() == 0).sum()
    line = f"calibrate {save(rows, 'rows.csv')} {HIT} --param score=raw"
    refusal = conformal(line, 3, [f"no positive item is listed in {lacking} of 200 examples", "Retrieve more"])
    conformal(f"{line} {re.search(r'--alpha [0-9.]+', refusal.err)[0]}")


def test_a_pipe_is_read_twice():
    calibrate(retrieved(99, 0), method="hit", example="query", alpha=0.2).save("t.json")
    rows = retrieved(50, 1)
    result = shell(f"cat {save(rows, 'new.csv')} | conformal predict - -t t.json")
    assert (text_table(result.stdout).keep == "true").tolist() == conformal_cli.predict(rows, "t.json").keep.tolist()


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [
        ("calibrate rows.csv --method hit", 2, "needs --example"),
        (f"calibrate rows.csv {HIT} --per-class", 2, "no meaning for hit"),
        (f"calibrate rows.csv {HIT} --param score=best", 2, "raw or relative or rank or auto"),
        (f"calibrate rows.csv {HIT} --by doc", 3, "varies within"),
        (f"inspect rows.csv {HIT}", 0, ()),
        ("inspect t.json", 0, ()),
        ("split rows.csv --example query --calibration a.csv --test b.csv", 0, ()),
        ("compare rows.csv --example query", 2, "--example"),
        ("predict rows.csv -t t.json --route", 2, "is for prediction sets"),
        ("predict rows.csv -t t.json --hardest 3", 2, "is for prediction sets"),
        ("predict rows.csv -t t.json --online", 2, "only set and interval methods"),
        ("predict bare.csv -t t.json", 3, "the others of its 'query'"),
        ("adapt kept.csv -t t.json -o next.json", 2, "only set and interval methods"),
        ("drift rows.csv -t t.json", 2, "cannot watch a long table"),
        ("report rows.csv -t t.json --by site -o report.html", 0, ()),
        ("report rows.csv -t t.json -o report.prom", 0, ()),
    ],
)
def test_every_command_works_or_refuses(conformal, line, code, says):
    rows = retrieved(60, 1)
    save(rows, "rows.csv")
    save(rows.drop(columns="query"), "bare.csv")
    save(rows.assign(keep=True), "kept.csv")
    calibrate(retrieved(60, 0), method="hit", example="query", alpha=0.3).save("t.json")
    conformal(line, code, says)


def test_arrays_take_only_raw_scores():
    options = {"method": "hit", "example": "query", "alpha": 0.2}
    rows = retrieved(99, 0)
    raw = calibrate(rows, param="score=raw", **options)
    assert raw.sets(rows.score.to_numpy())[:, 0].tolist() == conformal_cli.predict(rows, raw).keep.tolist()
    with pytest.raises(UsageError, match=r"Use conformal_cli\.predict"):
        calibrate(rows, param="score=rank", **options).sets(rows.score.to_numpy())


def trec_files(rows, gap=" ", end="\n"):
    """The qrels have grades, and judge a document that the run lacks."""
    run = [(f"q{row.query}", "Q0", f'd"{row.doc}', row.doc + 1, row.score, "bm25") for row in rows.itertuples()]
    judged = rows[(rows.label == 1) | (rows.doc < 2)]
    grades = [(f"q{row.query}", 0, f'd"{row.doc}', row.label * 2 - row.doc % 2) for row in judged.itertuples()]
    for name, records in {"bm25.txt": run, "qrels.test.txt": [*grades, ("q0", 0, "other", 1)]}.items():
        write(name, "".join(gap.join(map(str, record)) + end for record in records))


@pytest.mark.parametrize(("gap", "end"), [(" ", "\n"), ("\t", "\r\n"), ("  \t", " \n ")])
def test_trec_files_are_read_as_they_are(conformal, small_chunks, gap, end):
    small_chunks(size=900)
    rows = retrieved(80, 0)
    trec_files(rows, gap, end)
    conformal("calibrate bm25.txt --truth qrels.test.txt --method hit --param score=raw --alpha 0.2 --strict -o t.json")
    expected = calibrate(rows, method="hit", example="query", param="score=raw", alpha=0.2)
    assert Threshold.load("t.json").thresholds == expected.thresholds
    conformal("predict bm25.txt -t t.json -o out.csv")
    overall = conformal("report out.csv -t t.json --truth qrels.test.txt --json").overall
    assert overall["coverage"] == pytest.approx(hit_rate(rows, conformal_cli.predict(rows, expected).keep))


def test_a_run_is_split_by_query_and_every_line_is_checked(conformal):
    trec_files(retrieved(80, 0))
    conformal("split bm25.txt --calibration a.run --test b.run")
    assert set(pd.read_csv("a.run")["query"]).isdisjoint(pd.read_csv("b.run")["query"])
    conformal("calibrate a.run --truth qrels.test.txt --method recall --alpha 0.3 -o t.json")
    assert read_json("t.json")["columns"]["example"] == "query"
    with open("bm25.txt", "a") as run:
        run.write("q1 Q0 d9 9 1.0\n")
    conformal("predict bm25.txt -t t.json", 3, "line 641")


def test_flags_that_name_columns_by_position_come_first(conformal):
    write("a.run", "q1 Q0 d1 1 2.5 bm25\nq2 Q0 d1 1 0.5 bm25\n")
    conformal("split a.run --example column_1 --calibration a.csv --test b.csv")
    assert pd.read_csv("a.csv", header=None).shape == (1, 6)
    write("a.qrels", "q1 0 d1 1\nq2 0 d1 1\n")
    flags = "--example column_1 --id column_1,column_3 --probs column_5 --label column_4 --missing-label 0"
    threshold = conformal(f"calibrate a.run --truth a.qrels {flags} --method hit --param score=raw --alpha 0.4").json
    assert threshold["thresholds"][0]["threshold"] == 0.5


def test_two_runs_in_one_file_are_refused(conformal):
    lines = [f"q{query} Q0 d1 1 {query}.5 {run}\n" for run in ("bm25", "dense") for query in range(20)]
    write("a.qrels", "".join(f"q{query} 0 d1 1\n" for query in range(20)))
    write("a.run", "".join(lines))
    conformal("calibrate a.run --truth a.qrels --method hit", 3, "20 rows repeat the 'query', 'doc'")
    conformal("calibrate a.run", 2, "--method hit")
