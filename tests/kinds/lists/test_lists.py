"""Sets from lists of candidates."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import advice, calibrate, classified, covered, probabilities, read_json, save, text_table, write

import conformal_cli
from conformal_cli import DataError, Threshold, UsageError
from conformal_cli.kinds.lists import kind as regions
from conformal_cli.kinds.lists.kind import LIST_METHODS

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")

NAMES = tuple("abcdefgh")


def as_lists(wide, lengths=None, names=NAMES):
    """Each row's likeliest classes, best first. Ties stand in reverse class order."""
    probs = probabilities(wide)
    order = np.argsort(probs, axis=1, kind="stable")[:, ::-1]
    ends = np.broadcast_to(len(names) if lengths is None else lengths, len(wide))
    kept = [row[:end] for row, end in zip(order, ends, strict=True)]
    labels = [[names[place] for place in row] for row in kept]
    scores = [own[row].tolist() for own, row in zip(probs, kept, strict=True)]
    return wide[["id", "label", "site"]].assign(labels=labels, scores=scores)


def truncated(rows, seed, first_id=0):
    """Lists of 2 to 4, which lack about an eighth of the truths."""
    lengths = np.random.default_rng(seed + 1000).integers(2, 5, rows)
    return as_lists(classified(rows, seed, NAMES, first_id=first_id), lengths)


def unlisted(rows):
    return sum(label not in names for label, names in zip(rows.label, rows.labels, strict=True))


def lines(name, rows):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


def at_least(probability, **options):
    """A threshold that keeps the candidates with this probability."""
    rows = pd.DataFrame({"label": "a", "labels": [["a"]] * 20, "scores": [[probability]] * 20})
    return calibrate(rows, partial=True, **options)


def sets_of(threshold, labels, scores, **options):
    result = conformal_cli.predict(pa.table({"labels": labels, "scores": scores}), threshold, **options)
    return result["prediction_set"].to_pylist()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("method", LIST_METHODS)
def test_a_list_of_every_class_gives_the_sets_of_the_wide_table(monkeypatch, method, tied):
    monkeypatch.setattr(regions, "_BLOCK_ENTRIES", 500)
    old, new = classified(400, 0, NAMES), classified(200, 1, NAMES)
    if tied:
        for wide in (old, new):
            wide[[f"p_{name}" for name in NAMES]] = np.random.default_rng(0).multinomial(8, probabilities(wide)) / 8
    options = {"method": method, "alpha": [0.4, 0.2], "by": "site"}
    wide, listed = calibrate(old, **options), calibrate(as_lists(old), partial=True, **options)
    assert listed.thresholds == wide.thresholds
    expected = conformal_cli.predict(new, wide, non_empty=True, route=True)
    found = conformal_cli.predict(as_lists(new), listed, non_empty=True, route=True)
    for name in ("prediction_set_60", "prediction_set_80"):
        assert found[name].map(sorted).tolist() == expected[name].map(list).tolist()
    pd.testing.assert_frame_equal(found[["route", "decision"]], expected[["route", "decision"]])


@pytest.mark.parametrize("flags", ["", "--by site", "--delta 0.1"])
def test_lists_that_are_too_short_are_refused_with_the_lowest_alpha_that_does(conformal, flags):
    rows = truncated(600, 0)
    line = f"calibrate {save(rows, 'rows.parquet')} --partial {flags}"
    refusal = conformal(f"{line} --alpha 0.05", 3, ["the truth is not listed", "longer lists"])
    assert flags == "--by site" or f"{unlisted(rows)} of 600 rows" in refusal.err
    alpha = float(re.search(r"--alpha (\S+)", refusal.err)[1])
    conformal(f"{line} --alpha {alpha}")
    # Beside a group that has a threshold, one that may just lack the rows to tell is only named.
    conformal(f"{line} --alpha {alpha - 0.01:.2f}", 0 if flags == "--by site" else 3, "no threshold is sure to reach")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("shape", ["text", "numbers", "pairs"])
def test_report_counts_the_unlisted_truths_from_any_format(conformal, small_chunks, kind, shape):
    small_chunks(rows=50, size=4000)
    old, new = truncated(200, 0), truncated(150, 1, first_id=200)
    new.loc[0, "labels"].clear()
    new.loc[0, "scores"].clear()
    expected = conformal_cli.predict(new, calibrate(old, partial=True, alpha=0.3))

    def shaped(rows):
        if shape == "numbers":
            ids = {name: 10**6 * place for place, name in enumerate(NAMES)}
            return rows.assign(label=rows.label.map(ids), labels=rows.labels.map(lambda own: [*map(ids.get, own)]))
        if shape == "pairs":
            both = (zip(*row, strict=True) for row in zip(rows.labels, rows.scores, strict=True))
            pairs = [[{"token": name, "logprob": float(np.log(p))} for name, p in row] for row in both]
            return rows.drop(columns="labels").assign(scores=pairs)
        return rows

    names = "" if shape == "pairs" else "--candidates labels"
    conformal(f"calibrate {save(shaped(old), f'old.{kind}')} --partial {names} --alpha 0.3 -o t.json")
    conformal(f"predict {save(shaped(new), f'new.{kind}')} -t t.json -o out.{kind}")
    for name in ("new", "out"):
        overall = conformal(f"report {name}.{kind} -t t.json --check --json").overall
        assert (overall["unlisted"], overall["covered"]) == (unlisted(new), covered(expected).sum())
        assert overall["mean_set_size"] == pytest.approx(expected.set_size.mean())


def test_report_says_how_many_misses_were_unlisted_only_where_it_can_tell(conformal):
    rows = truncated(300, 1, first_id=300)
    calibrate(truncated(300, 0), partial=True, alpha=0.3).save("t.json")
    conformal(f"predict {save(rows.drop(columns='label'), 'new.parquet')} -t t.json -o out.csv")
    table = conformal(f"report out.csv -t t.json --truth {save(rows[['id', 'label']], 'late.csv')}").out
    assert re.search(rf"In {unlisted(rows)} of the \d+ misses nothing right was listed", table)
    conformal("predict new.parquet -t t.json --keep id -o bare.csv")
    assert "unlisted" not in conformal("report bare.csv -t t.json --truth late.csv --json").overall


@pytest.mark.parametrize("names", [["A", "B", " A"], [7, 8, 7], [2**40, -1, 2**40], ["1", "é", "1.0"]])
@pytest.mark.parametrize("other", [1, 3])
def test_tokens_that_name_one_class_add_up(names, other):
    sets = sets_of(at_least(0.5), [names, names[:other]], [[0.3, 0.4, 0.25], [0.1] * other])
    assert sets == [[str(names[0])], []]


@pytest.mark.parametrize("token", ["[]", "['x']", "},", "},{", "a|b", "\\[", '"', "it's", "😀"])
def test_a_token_of_code_survives_csv(conformal, token):
    pairs = [{"token": token, "logprob": -0.1}, {"token": "b", "logprob": -3.0}]
    threshold = at_least(0.5)
    threshold.changed(columns=replace(threshold.columns, candidates=None)).save("t.json")
    conformal(f"predict {lines('new.jsonl', [{'label': token, 'scores': pairs}])} -t t.json -o out.csv")
    overall = conformal("report out.csv -t t.json --json").overall
    assert (overall["covered"], overall["unlisted"], overall["mean_set_size"]) == (1, 0, 1)


def test_the_path_to_a_chat_replys_tokens_is_advised(conformal):
    token = {"token": "A", "logprob": -0.1}
    row = {"label": "A", "choices": [{"logprobs": {"content": [token | {"top_logprobs": [token]}]}}]}
    line = f"calibrate {lines('chat.jsonl', [row] * 20)} --partial"
    flags = advice(conformal(line, 3))[-1]
    assert conformal(f"{line} {flags}").json["columns"]["probs"] == ["choices.0.logprobs.content.0.top_logprobs"]


def test_a_list_is_never_renormalised_and_a_blank_token_is_no_class():
    assert sets_of(at_least(0.5), [["a"], ["\n", "b"], []], [[0.2], [0.6, 0.1], []]) == [[], [], []]
    assert sets_of(at_least(0.5), [["\n", "b"], []], [[0.6, 0.1], []], non_empty=True) == [["b"], []]


def test_classes_leave_out_every_other_token(conformal):
    threshold = at_least(0.2, classes="a,b")
    assert sets_of(threshold, [[":", " b", "a"]], [[0.5, 0.3, 0.1]]) == [["b"]]
    threshold.save("t.json")
    row = {"label": "b", "labels": ["b"], "scores": [0.5]}
    level = conformal(f"report {lines('rows.jsonl', [row])} -t t.json --json").json["levels"][0]
    assert [figures["class"] for figures in level["classes"]] == ["b"]
    conformal("report rows.jsonl -t t.json --classes a,c", 2, "--classes differs")
    conformal(f"report {lines('rows.jsonl', [row | {'label': 'B'}])} -t t.json", says="only by case")


def test_one_long_list_is_not_padded_to(monkeypatch):
    monkeypatch.setattr(regions, "_BLOCK_ENTRIES", 100)
    long = list(range(40_000))
    sets = sets_of(at_least(0.5), [[1]] * 30_000 + [long], [[0.1]] * 30_000 + [[0.0] * 39_999 + [0.6]])
    assert sets[-2:] == [[], ["39999"]]
    with pytest.raises(DataError, match="more than 50,000 candidates"):
        sets_of(at_least(0.5), [list(range(50_001))], [[0.0] * 50_001])


def test_log_probabilities_are_told_by_their_field_or_by_the_flag(conformal):
    rows = truncated(200, 0)
    logs = rows.assign(scores=rows.scores.map(lambda own: np.log(own).tolist()))
    line = f"calibrate {save(logs, 'logs.parquet')} --partial --alpha 0.3"
    conformal(line, 3, "pass --logits")
    (entry,) = conformal(f"{line} --logits").json["thresholds"]
    assert entry["probability"] == pytest.approx(calibrate(rows, partial=True, alpha=0.3).thresholds[0].probability)
    conformal(f"calibrate {save(rows, 'rows.parquet')} --partial --logits", 3, "is no log-probability")
    pairs = [{"token": "a", "logprob": np.log(0.75)}, {"token": "b", "logprob": np.log(0.25)}]
    lines("pairs.jsonl", [{"label": "a", "top_logprobs": pairs}] * 20)
    for flags in ("", "--logits", "--partial", "--partial --logits"):
        (entry,) = conformal(f"calibrate pairs.jsonl {flags}").json["thresholds"]
        assert entry["probability"] == pytest.approx(0.75)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_lists_with_no_names_go_by_position(conformal, output):
    rows = [{"target": 1, "scores": ["0.2", "0.6"]}, {"target": 2, "scores": ["0.3", "0.1", "0.6"]}] * 10
    conformal(f"calibrate {lines('rows.jsonl', rows)} --probs scores --partial -o t.json")
    conformal(f"predict {lines('new.jsonl', [*rows[:2], rows[0] | {'target': 2}])} -t t.json -o {output}")
    overall = conformal(f"report {output} -t t.json --json").overall
    assert (overall["covered"], overall["unlisted"], overall["mean_set_size"]) == (2, 1, 1)
    conformal(f"report {lines('new.jsonl', [rows[0] | {'target': 'b'}])} -t t.json", 3, "is not a position")


def test_lists_whose_labels_are_names_need_their_candidates(conformal):
    rows = as_lists(classified(50, 0, NAMES), 3).rename(columns={"labels": "top_names"})
    line = f"calibrate {save(rows, 'rows.parquet')} --partial --alpha 0.4"
    conformal(line, 3, "--candidates COL")
    conformal(f"{line} --candidates top_names -o t.json")
    bare = save(rows.drop(columns="top_names"), "bare.parquet")
    conformal(f"calibrate {bare} --partial", 3, "is not a position")
    conformal(f"predict {bare} -t t.json", 3, "'top_names' at calibration")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"scores": [0.5]}, "is not as long as"),
        ({"scores": None, "labels": None}, "stands where a list is needed"),
        ({"scores": [0.5, None]}, "lacks a number"),
        ({"scores": [0.5, 1.5]}, "from 0 to 1"),
    ],
)
def test_a_bad_list_is_a_bad_row(conformal, change, says):
    at_least(0.5, method="aps").save("t.json")
    row = {"labels": ["a", "b"], "scores": [0.6, 0.1]}
    line = f"predict {lines('new.jsonl', [row, row | change, row])} -t t.json"
    conformal(line, 3, ["row 2", says])
    assert len(text_table(conformal(f"{line} --rejects bad.csv").out)) == 2


@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet"])
@pytest.mark.parametrize("label", ["1,092", "n/a"])
def test_among_ids_a_label_that_is_none_is_a_bad_row(conformal, name, label):
    rows = pd.DataFrame({"label": ["1092"] * 29 + [label], "ids": [[7, 1092]] * 30, "scores": [[0.6, 0.3]] * 30})
    conformal(f"calibrate {save(rows, name)} --partial --candidates ids", 3, ["row 30", "not a plain whole number"])


def test_scores_of_independent_classes_take_the_same_flag(conformal):
    rows = classified(300, 0)
    rows[["p_cat", "p_dog", "p_fox"]] **= 0.5
    rows.loc[:4, "label"] = "owl"
    line = f"calibrate {save(rows, 'rows.csv')} --per-class -o t.json"
    conformal(line, 3, "--partial")
    conformal(f"{line} --partial")
    threshold = Threshold.load("t.json")
    cuts = [entry.probability for entry in threshold.thresholds]
    assert (threshold.sets(probabilities(rows)) == (probabilities(rows) >= np.array(cuts) * (1 - 1e-6))).all()
    assert conformal("report rows.csv -t t.json --json").overall["unlisted"] == 5
    conformal(f"{line} --partial --param temperature=fit", 2, "sum to 1")
    assert "temperature" not in conformal("compare rows.csv --partial --repeats 2").out


@pytest.fixture
def calibrated(conformal):
    save(truncated(900, 0), "old.parquet")
    save(truncated(900, 1, first_id=900), "new.parquet")
    conformal("calibrate old.parquet --partial --alpha 0.3 -o t.json")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        *(
            (f"calibrate old.parquet --partial {flags}", "the same classes in every row")
            for flags in ("--per-class", "--clustered", "--keep-scores", "--method pas")
        ),
        ("calibrate old.parquet --partial --half-life 99", "a partial list cannot give"),
        ("calibrate old.parquet --partial --param temperature=2", "no parameter 'temperature'"),
        ("calibrate old.parquet --partial --method recall", "--partial has no meaning"),
        ("calibrate old.parquet --partial --score-column id", "not ready-made scores"),
        ("calibrate old.parquet --partial --probs id", "is one number"),
        ("predict new.parquet -t t.json --p-values", "the same classes in every row"),
    ],
)
def test_what_needs_every_class_is_refused(conformal, calibrated, line, says):
    conformal(line, 2, says)


def test_partial_cannot_be_added_after_calibration(conformal):
    calibrate(classified(50)).save("t.json")
    conformal(f"predict {save(classified(5), 'new.csv')} -t t.json --partial", 2, "no use for --partial")


def test_arrays_go_through_predict_and_not_sets():
    rows = as_lists(classified(200, 0, NAMES), 4)
    arrays = {name: np.array(rows[name].tolist()) for name in ("label", "labels", "scores")}
    threshold = calibrate(arrays, partial=True, alpha=0.3)
    expected = conformal_cli.predict(rows, threshold).prediction_set.tolist()
    assert conformal_cli.predict(arrays, threshold)["prediction_set"].to_pylist() == expected
    with pytest.raises(UsageError, match=r"Use conformal_cli\.predict"):
        threshold.sets(arrays["scores"])


def test_inspect_compare_and_split(conformal, calibrated):
    found = conformal("inspect old.parquet --partial --method aps --json").json
    assert {column["name"]: column["part"] for column in found["columns"]}["labels"] == "candidates"
    conformal(found["command"].removeprefix("conformal ") + " --alpha 0.3")
    assert read_json("threshold.json")["method"] == "aps"
    assert "not listed counts as a miss" in conformal("inspect t.json").out
    compared = conformal("compare old.parquet --partial --alpha 0.3 --repeats 4 --json").json
    assert {method["method"].split()[0] for method in compared["methods"]} == set(LIST_METHODS)
    assert all(method["coverage"] > 0.65 for method in compared["methods"])
    conformal(compared["command"].removeprefix("conformal "))
    conformal("compare old.parquet --partial --alpha 0.05", 3, "the truth is not listed")
    conformal("split old.parquet --stratify --calibration a.parquet --test b.parquet")
    assert pq.read_table("a.parquet").schema.types == pq.read_table("old.parquet").schema.types


def test_routing_and_the_hardest_rows(conformal, calibrated):
    conformal("calibrate old.parquet --partial --alpha 0.3 --max-auto-error 0.3 -o routed.json")
    rows = conformal_cli.predict(pd.read_parquet("new.parquet"), "routed.json")
    auto = rows[rows.route == "auto"]
    assert (rows.decision == rows.labels.str[0]).all()
    assert len(auto) > 100
    overall = conformal("report new.parquet -t routed.json --check --json").overall
    assert overall["auto_error"] == pytest.approx((auto.decision != auto.label).mean())
    assert overall["auto_error"] < 0.3
    sizes = conformal_cli.predict("new.parquet", "t.json")["set_size"].to_pylist()
    hardest = conformal_cli.predict("new.parquet", "t.json", hardest=5)["set_size"].to_pylist()
    assert hardest == sorted(sizes, key=lambda size: -size if size else -99)[:5]


def test_an_unseen_group_is_told_that_nothing_is_promised(conformal, calibrated):
    conformal("calibrate old.parquet --partial --alpha 0.3 --by site -o t.json")
    rows = truncated(5, 2).assign(site="east")
    conformal(f"predict {save(rows, 'east.parquet')} -t t.json -o out.parquet", says="nothing is promised")
    assert pq.read_table("out.parquet")["prediction_set"].to_pylist() == rows.labels.tolist()


def test_drift_adapt_and_online_count_an_unlisted_truth_as_a_miss(conformal, calibrated):
    harder = as_lists(classified(1500, 2, NAMES, sharp=1.5, first_id=5000), 3)
    lost = harder.assign(label=harder.label.where(harder.id % 2 == 0, "z"))
    save(harder, "harder.parquet")
    save(lost, "lost.parquet")
    for flags in ("", "--tolerance 0.05"):
        conformal(f"drift new.parquet -t t.json {flags}")
        conformal(f"drift lost.parquet -t t.json {flags}", 4)
    assert covered(conformal_cli.predict(harder, "t.json")).mean() < 0.66
    assert covered(conformal_cli.predict(harder, "t.json", online=True)).mean() == pytest.approx(0.7, abs=0.02)
    conformal("predict lost.parquet -t t.json --online", says="no threshold could have held the misses")
    conformal("predict harder.parquet -t t.json -o out.csv")
    misses = (~covered(conformal_cli.predict(harder, "t.json"))).sum()
    conformal("predict harder.parquet -t t.json --keep '*' -o whole.parquet")
    for name in ("out.csv", "whole.parquet"):
        conformal(f"adapt {name} -t t.json -o next.json")
        adapted = Threshold.load("next.json")
        assert (adapted.thresholds[0].tracking.labels, adapted.thresholds[0].tracking.misses) == (1500, misses)
        assert adapted.thresholds[0].threshold > Threshold.load("t.json").thresholds[0].threshold
        assert "only while the lists" in adapted.guarantee
