"""Several targets at once: the promise, the pairing of lists, and what each command makes of them."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import SAMPLES, advice, calibrate, read_json, save, text_table

import conformal_cli
from conformal_cli import DataError, Threshold, UsageError
from conformal_cli.kinds.intervals.bands import Band
from conformal_cli.kinds.intervals.scoring import INTERVAL_METHODS, IntervalMethod

UNITS = {"cost": 1000.0, "days": 1.0, "rate": 0.001}
LISTS = {"label": list(UNITS), "pred": [f"pred_{name}" for name in UNITS]}
ENDS = {end: [f"{end}_{name}" for name in UNITS] for end in ("lower", "upper")}
SIGMAS = {"sigma": [f"sigma_{name}" for name in UNITS]}
FLAGS = "--label cost,days,rate --pred pred_cost,pred_days,pred_rate"

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")


def orders(count, seed=0, noise=1.0):
    """Three targets in very different units, whose errors are independent and grow with the prediction."""
    rng = np.random.default_rng(seed)
    columns = {"id": np.arange(count) + seed * 10**6, "site": rng.choice(["north", "south"], count)}
    for name, unit in UNITS.items():
        pred = unit * rng.uniform(10, 100, count)
        sigma = pred / 20
        columns |= {name: pred + noise * sigma * rng.normal(size=count), f"pred_{name}": pred, f"sigma_{name}": sigma}
        columns |= {f"lower_{name}": pred - 3 * sigma, f"upper_{name}": pred + 3 * sigma}
    return pd.DataFrame(columns)


def held(result, names=UNITS, suffix=""):
    ends = {name: [result[f"interval_{end}_{name}{suffix}"] for end in ("lower", "upper")] for name in names}
    return pd.DataFrame({name: result[name].between(*ends[name]) for name in names})


def widths(result, names=UNITS):
    return np.array([(result[f"interval_upper_{name}"] - result[f"interval_lower_{name}"]).mean() for name in names])


def level_of(data, threshold=None, **options):
    return conformal_cli.report(data, threshold, **options).to_dict()["levels"][0]


@pytest.fixture
def files(conformal):
    save(orders(600), "cal.csv")
    save(orders(500, 1), "new.csv")
    conformal(f"calibrate cal.csv {FLAGS} -o t.json")
    conformal("predict new.csv -t t.json -o out.csv")


# The promise


@pytest.mark.parametrize(
    "options",
    [
        {},
        SIGMAS,
        {"method": "normalized"},
        {"method": "relative"},
        {"method": "signed"},
        # The quantiles are too far apart, so the scores that decide are negative.
        ENDS,
        ENDS | {"param": "symmetric=false"},
        {"features": "site,sigma_*"},
        ENDS | {"method": "auto"},
        {"side": "upper"},
    ],
    ids=lambda options: str(options.get("method", "")) + "+".join(options),
)
def test_the_targets_are_covered_together_and_share_the_misses(options):
    threshold = calibrate(orders(8000), **LISTS, **options)
    inside = held(conformal_cli.predict(orders(8000, 1), Threshold.from_json(threshold.to_json())))
    assert inside.all(axis=1).mean() == pytest.approx(0.9, abs=0.018)
    assert inside.mean().between(0.945, 0.985).all()


def test_real_targets_are_no_wider_than_with_a_share_of_alpha_each():
    names = ["price", "depth", "table"]
    diamonds = pd.read_csv(SAMPLES / "diamonds_three_targets.csv")
    coverages, ratios = [], []
    for seed in range(10):
        old, new = conformal_cli.split(diamonds, seed=seed)
        result = conformal_cli.predict(new, calibrate(old, label=names, pred=[f"pred_{name}" for name in names]))
        apart = [calibrate(old, label=name, pred=f"pred_{name}", alpha=0.1 / 3).thresholds[0] for name in names]
        coverages.append(held(result, names).all(axis=1).mean())
        ratios.append(widths(result, names) / [2 * entry.threshold for entry in apart])
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.012)
    assert np.mean(ratios) < 1


def test_a_change_of_unit_changes_only_that_target():
    old, new = orders(500), orders(50, 1)
    in_cents = [rows.assign(cost=rows.cost * 100, pred_cost=rows.pred_cost * 100) for rows in (old, new)]
    before = widths(conformal_cli.predict(new, calibrate(old, **LISTS)))
    after = widths(conformal_cli.predict(in_cents[1], calibrate(in_cents[0], **LISTS)))
    assert after / before == pytest.approx([100, 1, 1])


@pytest.mark.parametrize("method", ["absolute", "signed"])
@pytest.mark.parametrize("wrong_share", [0, 0.01])
def test_a_target_that_is_nearly_always_exact_keeps_the_others_tight(method, wrong_share):
    old, new = orders(4000), orders(4000, 1)
    for rows in (old, new):
        rows["days"] = rows.pred_days + 5 * (np.arange(len(rows)) < wrong_share * len(rows))
    result = conformal_cli.predict(new, calibrate(old, **LISTS, method=method, allow="too-good"))
    assert held(result).all(axis=1).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize("method", ["absolute", "signed"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_label_exactly_on_an_end_stays_inside(method, dtype):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        rows = pd.DataFrame()
        for name, step in zip(UNITS, rng.choice([0.1, 0.3, 0.7, 1.1, 0.07], 3), strict=True):
            rows[f"pred_{name}"] = rng.uniform(0, 1000, 300).round(2)
            rows[name] = (rows[f"pred_{name}"] + step * rng.choice([-3, -1, 1, 3], 300)).round(2)
        rows = rows.astype(dtype)
        # Half of the errors are the largest, so every target's limit is exactly that error.
        threshold = calibrate(rows, **LISTS, method=method)
        assert held(conformal_cli.predict(rows, threshold)).all(axis=None)


@pytest.mark.parametrize("options", [{}, {"method": "signed"}, ENDS], ids=str)
def test_levels_stay_nested(options):
    result = conformal_cli.predict(orders(200, 1), calibrate(orders(900), **LISTS, **options, alpha=[0.5, 0.11, 0.1]))
    for name in UNITS:
        ends = [f"interval_lower_{name}_{level}" for level in (90, 89, 50)]
        ends += [f"interval_upper_{name}_{level}" for level in (50, 89, 90)]
        # An empty interval, whose ends are NaN, lies inside any other.
        assert not (np.diff(result[ends]) < 0).any()
        assert result[ends].notna().all(axis=1).mean() > 0.5


def test_min_and_max_hold_for_every_target():
    result = conformal_cli.predict(orders(50, 1).assign(pred_days=0.0), calibrate(orders(300), **LISTS, min=0))
    assert (result.interval_lower_days == 0).all()
    with pytest.raises(DataError, match=r"'rate'.*below --min 1"):
        calibrate(orders(300), **LISTS, min=1)


def test_a_new_interval_method_needs_no_edit(monkeypatch):
    def learn(tuning):
        return {"shift": [np.median(tuning.label - tuning.numbers["pred"])]}

    def shifted(rows, learned):
        return Band(rows["pred"] + learned["shift"], rows["pred"] + learned["shift"])

    needs = INTERVAL_METHODS["absolute"].needs
    method = IntervalMethod("shifted", "", paper="", formula=shifted, needs=needs, learn=learn)
    monkeypatch.setitem(INTERVAL_METHODS, "shifted", method)
    old, new = (rows.assign(days=rows.days + 500) for rows in (orders(2000), orders(2000, 1)))
    result = conformal_cli.predict(new, calibrate(old, **LISTS, method="shifted", allow="worse-than-nothing"))
    assert held(result).all(axis=1).mean() == pytest.approx(0.9, abs=0.03)
    assert widths(result)[1] < 20


def test_auto_leaves_out_a_method_that_one_target_rules_out():
    rows = orders(2000)
    assert calibrate(rows, **LISTS, method="auto").method == "relative"
    rows[["rate", "pred_rate"]] -= 0.05
    assert calibrate(rows, **LISTS, method="auto").method == "normalized"


def test_a_common_name_stands_in_for_no_target():
    threshold = calibrate(orders(300).assign(sigma=1.0, pred_lo=0.0, pred_hi=1.0), **LISTS, method="normalized")
    assert threshold.columns.targets[1] == {"label": "days", "pred": "pred_days"}


def test_predict_counts_a_row_once_in_its_warnings(conformal):
    save(orders(600), "cal.csv")
    new = orders(100, 1)
    new.loc[:1, ["lower_days", "lower_rate"]] = 1000.0
    ends = " ".join(f"--{end} {','.join(columns)}" for end, columns in ENDS.items())
    conformal(f"calibrate cal.csv {FLAGS} {ends} -o t.json")
    conformal(f"predict {save(new, 'new.csv')} -t t.json", says="2 rows had crossed quantiles")


# The lists


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--label cost,days,rate --pred pred_cost,pred_days", "2 columns for 3 targets"),
        ("--label cost --pred pred_cost,pred_days", "2 columns for 1 target"),
        (f"{FLAGS} --sigma sigma_cost", "1 column for 3 targets"),
        ("--label cost,days", "--pred P,Q"),
        ("--pred pred_cost,pred_days", "--label A,B"),
        ("--label cost,cost --pred pred_cost,pred_days", "twice"),
        ("--label cost,days --pred pred_cost,pred_cost", "twice"),
        ("--label cost,days --pred pred_cost,cost", "names the label"),
        (f"{FLAGS} --method cqr", "--lower P,Q"),
        (f"{FLAGS} --features days", "names the label"),
        (f"{FLAGS} --weight days", "names a label"),
        (f"{FLAGS} --by days", "is the label"),
        (f"{FLAGS} --keep-scores", "several targets"),
        (f"{FLAGS} --per-class", "--per-class"),
        (f"{FLAGS} --score-column id", "several targets"),
        (f"{FLAGS} --min 0,0,0", "--min"),
    ],
)
def test_flags_that_make_no_targets_are_refused(conformal, flags, says):
    conformal(f"calibrate {save(orders(99), 'cal.csv')} {flags}", 2, says)


def test_an_option_of_one_target_that_is_not_listed_is_refused():
    with pytest.raises(UsageError, match="--keep-scores does not go with several targets"):
        calibrate(orders(99), **LISTS, keep_scores=True)


@pytest.mark.parametrize(
    "flags",
    [
        "--pred pred_days,pred_cost,pred_rate",
        "--pred pred_days,pred_rate,pred_cost",
        "--lower lower_rate,lower_days,lower_cost --upper upper_rate,upper_days,upper_cost",
        "--lower lower_cost,upper_days,lower_rate --upper upper_cost,lower_days,upper_rate",
    ],
)
def test_the_labels_show_a_swap(conformal, flags):
    check = "class-order" if "--pred" in flags or "lower_rate,lower" in flags else "worse-than-nothing"
    conformal(f"calibrate {save(orders(200), 'cal.csv')} --label cost,days,rate {flags}", 3, check)


def test_a_swap_of_like_targets_shows_but_noise_is_no_swap():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        noise = pd.DataFrame(rng.normal(size=(60, 4)), columns=list("abpq"))
        calibrate(noise, label="a,b", pred="p,q")
    with pytest.raises(DataError, match="class-order"):
        calibrate(noise.assign(a=noise.p + noise.a / 4, b=noise.q + noise.b / 4), label="a,b", pred="q,p")


def test_a_name_may_hold_a_comma(conformal):
    save(orders(200).rename(columns={"cost": "cost, net", "pred_cost": "pred, net"}), "cal.csv")
    conformal("calibrate cal.csv --label 'cost, net' --pred 'pred, net' -o one.json")
    assert read_json("one.json")["columns"]["label"] == "cost, net"
    conformal(r"calibrate cal.csv --label 'cost\, net,days' --pred 'pred\, net,pred_days' -o t.json")
    conformal("predict cal.csv -t t.json -o out.csv")
    slices = conformal("report out.csv --json").json["levels"][0]["targets"]
    assert [figures["target"] for figures in slices] == ["cost, net", "days"]


def test_a_later_file_may_rename_its_columns_but_not_reorder_them(conformal, files):
    save(orders(500, 1).rename(columns={"pred_days": "guess", "days": "took"}), "renamed.csv")
    conformal("predict renamed.csv -t t.json", 3, "'pred_days', which is missing")
    wrong = conformal("predict renamed.csv -t t.json --pred guess,pred_cost,pred_rate", 2)
    conformal(f"predict renamed.csv -t t.json {advice(wrong)[-1]} -o again.csv")
    assert pd.read_csv("again.csv").filter(like="interval").equals(pd.read_csv("out.csv").filter(like="interval"))
    conformal("report again.csv -t t.json", 3, "'days', which is missing")
    conformal("report again.csv -t t.json --label took,cost,rate", 2, "--label 'cost,took,rate'")
    conformal("report out.csv -t t.json --label pred_cost,pred_days,pred_rate", 3, "cannot be a label")
    renamed = conformal("report again.csv -t t.json --label cost,took,rate --json")
    assert renamed.json == conformal("report out.csv -t t.json --json").json


def test_patterns_pair_in_the_order_of_the_file():
    rows = orders(200).rename(columns={name: f"y_{name}" for name in UNITS})
    threshold = calibrate(rows, label="y_*", pred="pred_*")
    assert threshold.columns.targets[2] == {"label": "y_rate", "pred": "pred_rate"}


def test_columns_may_be_paths():
    rows = orders(300)
    nested = rows[["cost", "days"]].assign(out=rows[["pred_cost", "pred_days"]].to_dict("records"))
    threshold = calibrate(nested, label="cost,days", pred="out.pred_cost,out.pred_days")
    assert held(conformal_cli.predict(nested, threshold), ["cost", "days"]).all(axis=1).mean() > 0.85


# Labels


def test_rows_with_only_some_labels(conformal, files):
    partly = pd.read_csv("out.csv")
    partly.loc[:99, "days"] = None
    save(partly, "partly.csv")
    conformal(f"calibrate partly.csv {FLAGS}", 3, "'days'")
    level = conformal("report partly.csv -t t.json --json", says="100 rows").json["levels"][0]
    assert (level["overall"]["unlabelled"], level["overall"]["covered"]) == (100, held(partly).all(axis=1).sum())
    assert [figures["unlabelled"] for figures in level["targets"]] == [0, 100, 0]
    assert [figures["covered"] for figures in level["targets"]] == held(partly).sum().tolist()


@pytest.mark.parametrize("same_names", [False, True])
def test_labels_may_come_from_another_file(conformal, files, same_names):
    predictions = dict(zip(LISTS["pred"], LISTS["label" if same_names else "pred"], strict=True))
    for name in ("cal", "new"):
        rows = pd.read_csv(f"{name}.csv")
        save(rows[["id", *predictions]].rename(columns=predictions), f"{name}_scores.csv")
        save(rows[["rate", "id", "days", "cost"]][::-1], f"{name}_truth.csv")
    lists = f"--label cost,days,rate --pred {','.join(predictions.values())}"
    conformal(f"calibrate cal_scores.csv --truth cal_truth.csv {lists} -o joined.json")
    conformal("predict new_scores.csv -t joined.json -o joined.csv")
    expected = conformal("report out.csv -t t.json --json").json["levels"][0]
    for given in ("joined.csv -t joined.json", "new_scores.csv -t joined.json"):
        level = conformal(f"report {given} --truth new_truth.csv --json").json["levels"][0]
        assert level["overall"] == expected["overall"]
        assert [figures["target"] for figures in level["targets"]] == list(UNITS)
    save(pd.read_csv("new_truth.csv").drop(columns="days"), "short.csv")
    conformal("report joined.csv -t joined.json --truth short.csv", 3, "'days'")
    if not same_names:
        unthresholded = conformal("report joined.csv --truth new_truth.csv --label cost,days,rate --json")
        assert unthresholded.overall == expected["overall"]


def test_a_join_leaves_out_rows_that_lack_a_label():
    rows = orders(400)
    truth = rows[["id", *UNITS]].assign(rate=rows.rate.where(rows.id >= 30))
    threshold = calibrate(rows.drop(columns=list(UNITS)), truth=truth, **LISTS)
    assert threshold.provenance.unlabelled_rows == 30
    assert threshold.thresholds == calibrate(rows[30:], **LISTS).thresholds


# Reports


def test_a_report_is_the_same_however_it_is_asked(conformal, files, small_chunks):
    out = pd.read_csv("out.csv")
    level = conformal("report out.csv -t t.json --json").json["levels"][0]
    assert level["overall"]["coverage"] == pytest.approx(held(out).all(axis=1).mean())
    assert level["overall"]["mean_width"] is None
    assert [figures["mean_width"] for figures in level["targets"]] == pytest.approx(widths(out))
    small_chunks(70, 5000)
    ends = " ".join(f"--{end} {','.join(f'interval_{name}' for name in names)}" for end, names in ENDS.items())
    for given in ("new.csv -t t.json", "out.csv --alpha 0.1", f"out.csv --alpha 0.1 --label cost,days,rate {ends}"):
        assert conformal(f"report {given} --json").json["levels"][0] == level
    assert conformal("report out.csv --label days --json").overall["covered"] == held(out).days.sum()


def test_every_format_has_the_targets(conformal, files):
    def report(kind):
        conformal(f"report out.csv -t t.json --to {kind} -o report.out")
        return Path("report.out").read_text()

    assert text_table(report("csv")).query("slice == 'target'").name.tolist() == list(UNITS)
    assert 'name="days",output="report.out",slice="target"' in report("prometheus")
    assert "By target" in report("html")
    assert all("days" in report(kind) for kind in ("table", "markdown"))


def test_a_report_with_no_threshold_judges_no_fewer_targets_than_were_predicted(conformal, files):
    out = pd.read_csv("out.csv")
    conformal(f"report {save(out.drop(columns='rate'), 'two.csv')}", 3, "--label 'cost,days'")
    conformal(f"report {save(out.drop(columns=list(UNITS)), 'none.csv')}", 3, "-t FILE")
    assert conformal("report none.csv -t t.json --json").overall["unlabelled"] == len(out)
    conformal(f"report {save(out.drop(columns='interval_lower_rate'), 'cut.csv')} -t t.json", 3, "Check -t")


def test_one_target_and_several_are_not_mixed_up(conformal, files):
    conformal("calibrate cal.csv --label cost --pred pred_cost -o one.json")
    conformal("predict new.csv -t one.json -o one.csv")
    conformal("report out.csv -t one.json", 3, "Check -t")
    conformal("report one.csv -t t.json", 3, "Check -t")
    conformal("report one.csv --label cost,days", 3, "no intervals named for each")


@pytest.mark.parametrize("alphas", [[0.1], [0.1, 0.05]])
@pytest.mark.parametrize("names", [["90", "95"], ["y", "90"], ["a", "a_90"]], ids=str)
def test_names_that_look_like_levels(names, alphas):
    old, new = (orders(600, seed).rename(columns={"cost": names[0], "days": names[1]}) for seed in (0, 1))
    threshold = calibrate(old, label=names, pred="pred_cost,pred_days", alpha=alphas)
    result = conformal_cli.predict(new, threshold)
    expected = held(result, names, "_90" if len(alphas) > 1 else "").all(axis=1).sum()
    assert level_of(result, threshold)["overall"]["covered"] == expected
    assert level_of(result, label=names)["overall"]["covered"] == expected
    if names == ["90", "95"] and len(alphas) == 1:
        with pytest.raises(DataError, match="--label '90,95'"):
            level_of(result)
    else:
        assert level_of(result)["overall"]["covered"] == expected


def test_each_example_counts_once_for_each_target():
    result = conformal_cli.predict(orders(300, 1), calibrate(orders(300), **LISTS))
    result["customer"] = np.maximum(np.arange(300), 200)
    level = level_of(result, example="customer")
    assert level["overall"]["coverage"] == pytest.approx(
        held(result).all(axis=1).groupby(result.customer).mean().mean()
    )
    by_customer = held(result).groupby(result.customer).mean().mean()
    assert [figures["coverage"] for figures in level["targets"]] == pytest.approx(by_customer.tolist())


# The other commands


def test_check_and_drift_see_one_target_go_wrong(conformal, files):
    new = orders(500, 1)
    save(new.assign(rate=orders(500, 1, noise=3).rate), "worse.csv")
    for line in ("report {} -t t.json --check", "drift {} -t t.json --state {}.json"):
        conformal(line.format("new.csv", "calm"))
        conformal(line.format("worse.csv", "alarmed"), 4)
    conformal("report cal.csv -t t.json", says="calibration file itself")


def test_inspect_split_and_compare_work(conformal, files):
    inspected = conformal(f"inspect cal.csv {FLAGS} --json").json
    parts = {column["name"]: column["part"] for column in inspected["columns"]}
    assert (parts["rate"], parts["pred_days"], parts["sigma_days"]) == ("label", "pred", None)
    conformal(inspected["command"].removeprefix("conformal "))
    assert conformal("inspect t.json threshold.json --json").json["same"]
    assert "cost, days, rate" in conformal("inspect t.json").out
    assert conformal("inspect new.csv -t t.json --json").json["labelled_rows"] == 500
    conformal("split cal.csv --calibration a.csv --test b.csv")
    assert len(pd.read_csv("a.csv")) == 300
    compared = conformal(f"compare cal.csv {FLAGS} --repeats 4 --json").json
    assert compared["best"] == "relative"
    assert all(method["coverage"] > 0.86 for method in compared["methods"])
    conformal(compared["command"].removeprefix("conformal "))
    assert len(read_json("threshold.json")["columns"]["targets"]) == 3


@pytest.mark.parametrize(
    "line",
    [
        "adapt out.csv -t t.json -o next.json",
        "drift out.csv -t t.json --tolerance 0.05",
        "predict new.csv -t t.json --online",
        "predict new.csv -t t.json --hardest 5",
        "predict new.csv -t t.json --quantiles 0.5",
        f"calibrate cal.csv {FLAGS} --series site --time id --step 1",
    ],
)
def test_what_does_not_go_with_several_targets_says_so(conformal, files, line):
    conformal(line, 2, "several targets")


def test_there_is_no_one_width_to_limit_and_no_array_call(conformal, files):
    conformal("report out.csv -t t.json --max-size 5", 2, "one target")
    with pytest.raises(UsageError, match="one target"):
        Threshold.load("t.json").intervals([1.0, 2.0, 3.0])


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file["learned"].pop("units"),
        lambda file: file["learned"]["offsets"].pop(),
        lambda file: file["learned"].update(units=[1, 0, 1]),
        lambda file: file["learned"].pop("target 2: scale_error"),
        lambda file: [file["learned"].pop(f"target 2: scale_{key}") for key in ("pred", "error")],
        lambda file: file["learned"]["target 3: scale_pred"].reverse(),
        lambda file: file["learned"].update({"target 4: shift": [1]}),
        lambda file: file["columns"]["targets"].pop(),
        lambda file: file["columns"].pop("targets"),
        lambda file: file["columns"]["targets"][1].pop("pred"),
        lambda file: file["columns"]["targets"][1].update(label="cost"),
        lambda file: [target.pop("label") for target in file["columns"]["targets"]],
        lambda file: file.update(method="signed"),
        lambda file: file.update(method="cqr", params={"symmetric": True}),
        lambda file: file.update(task="regression", method="absolute") or file["columns"].update(pred="pred_cost"),
    ],
)
def test_a_damaged_file_is_refused(damage):
    file = json.loads(calibrate(orders(900), **LISTS, method="normalized").to_json())
    Threshold.from_json(json.dumps(file))
    damage(file)
    with pytest.raises(DataError, match="not a sound threshold file"):
        Threshold.from_json(json.dumps(file))


def test_new_names_that_show_another_order_are_refused(conformal):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"pred_price": rng.uniform(100, 200, 99), "pred_depth": rng.uniform(1, 2, 99)})
    save(rows.assign(price=rows.pred_price + rng.normal(size=99), depth=rows.pred_depth + 0.1), "cal.csv")
    conformal("calibrate cal.csv --label price,depth --pred pred_price,pred_depth -o t.json")
    save(pd.DataFrame({"m_depth": [1.5], "m_price": [150.5]}), "new.csv")
    conformal("predict new.csv -t t.json --pred 'm_*'", 2, "--pred 'm_price,m_depth'")
    conformal("predict new.csv -t t.json --pred m_price,m_depth")


def test_a_wrong_order_is_seen_where_the_first_rows_hide_it(conformal, small_chunks):
    small_chunks(rows=50, size=2000)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"pred_a": rng.uniform(100, 200, 4000), "pred_b": rng.uniform(1, 2, 4000)})
    rows.loc[:2000] = 1.5
    save(rows.assign(a=rows.pred_a + rng.normal(size=4000), b=rows.pred_b + rng.normal(size=4000)), "cal.csv")
    conformal("calibrate cal.csv --label a,b --pred pred_b,pred_a", 3, "class-order")
