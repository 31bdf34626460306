"""Thresholds, each with rows that try it, for every engine to run."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
from support import calibrate, classified, forecast_panel, regressed

from conformal_cli import Threshold

AWKWARD = ["it's", 'a "b"', "back\\", "line\nend", "*/ --", "{{ x }}", "a|b", "`${x}`", "é", "North", "north", "?:a"]
BAD_NUMBERS = [np.nan, None, np.inf, -np.inf, 1e200]


@dataclass
class Case:
    threshold: Threshold
    table: pa.Table
    options: dict = field(default_factory=dict)
    rejected: int = 0
    predict_options: dict | None = None
    # The threshold that `predict` gets, if another.
    reference: Threshold | None = None


def arrow(frame, narrow=False):
    table = pa.Table.from_pandas(frame.assign(id=np.arange(len(frame))), preserve_index=False)
    types = {pa.float64(): pa.float32()} if narrow else {}
    types |= {pa.timestamp("ns", zone): pa.timestamp("us", zone) for zone in (None, "UTC")}
    return table.cast(pa.schema([(own.name, types.get(own.type, own.type)) for own in table.schema]), safe=False)


def spoilt(table, name, values):
    """With these values in the first rows of a column."""
    column = pa.array([*values, *table[name].to_pylist()[len(values) :]], table[name].type)
    return table.set_column(table.column_names.index(name), name, column)


def drawn(values, rows, seed=0):
    return np.random.default_rng(seed).choice(np.array(values, object), rows)


def case(frame, narrow=False, sql=None, strays=None, bad=None, **options):
    """The calibration rows are predicted too, since some of them lie on each limit."""
    frame = frame.drop(columns="id", errors="ignore")
    threshold = calibrate(arrow(frame.iloc[: len(frame) * 3 // 4], narrow), **{"allow": "near-match"} | options)
    table = arrow(frame, narrow)
    for name, values in {**(strays or {}), **(bad or {})}.items():
        table = spoilt(table, name, values)
    return Case(threshold, table, sql or {}, max(map(len, (bad or {}).values()), default=0))


def sets(rows=600, digits=2, **model):
    return classified(rows, **model).round(digits)


def logits(rows=600):
    frame = classified(rows)
    names = list(frame.filter(regex="^p_"))
    frame[names] = 3 * np.log(frame[names]) + 1
    frame.loc[:3, names[0]] = [-np.inf, -900, 900, -np.inf]
    return frame


def rounded_sums():
    """Rounding explains the sums of the first two rows, and not those of the next three."""
    whole = case(sets(classes=[f"c{place}" for place in range(20)], digits=3))
    table = whole.table
    rows = [
        [0.05] * 16 + [0.06] * 4,
        [0.05] * 12 + [0.051] * 8,
        [0.05] * 19 + [0.071],
        [0.0504] * 20,
        [1.02] + [0] * 19,
    ]
    for name, own in zip(whole.threshold.columns.probs, zip(*rows, strict=True), strict=True):
        table = spoilt(table, name, own)
    return replace(whole, table=table, rejected=3)


def many_classes(count, sql=None, **options):
    names = [f"c{place}" for place in range(count)]
    probs = np.random.default_rng(0).dirichlet([0.1] * count, 40)
    frame = pd.DataFrame(probs, columns=[f"p_{name}" for name in names]).assign(label=np.array(names)[probs.argmax(1)])
    frame.loc[::5, "label"] = "c0"
    return case(frame, sql=sql, **options)


def many_features(count, sql=None):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3000, count))
    errors = rng.normal(size=3000) * np.exp(features.sum(1) / 10)
    frame = pd.DataFrame(features).add_prefix("f").assign(pred=rng.normal(size=3000) / 100, y=errors)
    whole = case(frame, sql=sql, features="f*")
    return replace(whole, table=whole.table[:20])


def many_outlier_scores(count):
    scores = pd.DataFrame({"score": np.random.default_rng(0).normal(size=count + 20)})
    return Case(calibrate(scores[:count], **OUTLIERS), arrow(scores[-40:]))


def binary(rows=1200, digits=3):
    rng = np.random.default_rng(0)
    score = rng.beta(0.3, 0.3, rows)
    columns = {"label": (rng.random(rows) < score).astype(int), "score": score.round(digits)}
    return pd.DataFrame(columns | {"site": drawn(["a", "b"], rows)})


def items():
    return binary().assign(query=np.arange(1200) // 4, site=np.where(np.arange(1200) // 4 % 2, "a", "b"))


def tags():
    rng = np.random.default_rng(0)
    scores = {f"p_{name}": rng.random(600).round(2) for name in "abc"}
    return pd.DataFrame(scores | {f"y_{name[2:]}": (rng.random(600) < own).astype(int) for name, own in scores.items()})


def anomalies():
    scores = np.random.default_rng(0).normal(size=600)
    return pd.DataFrame({"score": np.where(np.arange(600) % 2, scores, scores.round(1)), "site": drawn(AWKWARD, 600)})


def values(rows=600):
    return regressed(rows).round(1)


def featured():
    frame = values(2400).assign(size=drawn([0.1, 0.7, 1.1, 2.3, np.nan], 2400).astype(float), kind=drawn(AWKWARD, 2400))
    spread = frame["size"].fillna(4) * np.where(frame.kind == "north", 4, 1)
    return frame.assign(y=frame.pred + (frame.y - frame.pred) * spread)


def awkward_names():
    names = [name for name in AWKWARD if "$" not in name and name != "North"]
    frame = classified(900, classes=names).drop(columns="site").assign(**{'a "b"\n\'c`\\': drawn(AWKWARD, 900)})
    return case(frame, by='a "b"\n\'c`\\', strays={'a "b"\n\'c`\\': ["NORTH", " north ", "e\u0301", None, "it"]})


def typed_groups():
    frame = values(1200).assign(
        flag=drawn([True, False], 1200, 1).astype(bool),
        number=drawn([1.0, 0.3, 20.0], 1200, 2).astype(float),
        day=drawn(pd.date_range("2024-01-01", periods=2), 1200, 3).astype("M8[us]"),
    )
    return case(frame, by=["flag", "number", "day"], strays={"number": [0.1 + 0.2, None, 2.0]})


def exported(stored, spellings, strays=()):
    """Calibrated on a column as an export spells it, and applied to the column itself."""
    codes = np.arange(400) % len(stored)
    frame = values(400).assign(y=lambda rows: rows.pred + (rows.y - rows.pred) * (1 + codes))
    threshold = calibrate(arrow(frame.assign(key=np.array(spellings)[codes])), by="key")
    table = spoilt(arrow(frame).append_column("key", stored.take(codes)), "key", strays)
    typed = calibrate(arrow(frame).append_column("key", stored.take(codes)), by="key")
    return Case(threshold, table, reference=typed)


def moments(zone=None):
    # The last two show one time on New York's clocks.
    times = ["2024-01-01 00:00", "2024-01-01 10:00:00.000001", "2024-11-03 05:30", "2024-11-03 06:30"]
    return pa.array(map(datetime.fromisoformat, times), pa.timestamp("us")).cast(pa.timestamp("us", zone))


def keyed(stored, strays=()):
    """Calibrated on the column itself."""
    case = exported(stored, list(map(str, range(len(stored)))), strays)
    return Case(case.reference, case.table)


def numbered_series():
    frame = forecast_panel(series=12)
    numbers = frame.unique_id.str[1:].astype(float) * 2.5e6 + 0.5 * (frame.unique_id == "s3")
    return forecasts(frame.assign(number=numbers), series="number")


def forecasts(frame=None, later=lambda rows: rows, sql=None, predict=None, rejected=0, narrow=False, **options):
    frame = forecast_panel() if frame is None else frame
    frame.loc[frame.unique_id == "s1", ["y", "Model"]] = 0.0
    history = frame[frame.unique_id != "s2"]
    threshold = calibrate(arrow(history).drop_columns("id"), **{"series": "unique_id"} | options)
    return Case(threshold, arrow(later(frame), narrow), sql or {}, rejected, predict)


def shifted_origins(rows):
    """Origins off the grid, some too long ago, and one that is no earlier than its time."""
    hours = drawn([0, 0, 1, 23, 24, 49, 24 * 17, 24 * 200], len(rows)).astype(int)
    rows = rows.assign(cutoff=rows.cutoff - pd.to_timedelta(hours, "h"))
    rows.loc[0, "cutoff"] = rows.ds[0]
    rows.loc[1, "unique_id"] = None
    rows.loc[2, "ds"] = pd.NaT
    return rows


def by_period(freq, **options):
    return forecasts(forecast_panel(freq=freq), shifted_origins, rejected=3, **options)


def on_weekdays():
    def with_no_holiday(rows):
        """`predict` takes a weekday that the file has no row for as a holiday, which a query cannot know."""
        rows = shifted_origins(rows)
        return rows[(rows.cutoff >= rows.ds.min()) | (rows.index < 3)]

    return forecasts(forecast_panel(freq="B"), with_no_holiday, rejected=3, sql={"keep": "id"})


def tonight(rows):
    last = rows[rows.cutoff == rows.cutoff.max()]
    return last.assign(ds=last.ds + (last.ds.max() - last.cutoff.max())).drop(columns=["cutoff", "y"])


def with_times(change):
    frame = forecast_panel()
    return frame.assign(ds=change(frame.ds), cutoff=change(frame.cutoff))


def across_clock_change():
    frame = forecast_panel(start="2024-10-15")
    in_utc = {name: frame[name].dt.tz_localize("Europe/Paris").dt.tz_convert("UTC") for name in ("ds", "cutoff")}
    return frame.assign(**in_utc)


def with_steps():
    frame = forecast_panel()
    return frame.assign(h=(frame.ds - frame.cutoff).dt.days).drop(columns="cutoff")


def quantile_panel():
    frame = forecast_panel()
    return frame.assign(pred_lo=frame.Model * 0.7, pred_hi=frame.Model * 1.3, shop=frame.unique_id.str.len())


NEW_SITES = {"site": ["west", None, "NORTH", " north"]}
RARE_SITES = [*["north"] * 9, *["south"] * 9, "a", "b", None]
NUMBERS = [1.0, 0.3, 1e-5, -2.5e-9, 1e7, 12345678.9, 1e15, 1e17, 1e22, 0.0, 1 / 3, np.inf]
BINARY = {"probs": "score", "positive": "1"}
OUTLIERS = {"method": "outlier", "score_column": "score"}

CASES = {
    "lac": lambda: case(sets(), alpha=[0.3, 0.05], sql={"route": True}, bad={"p_cat": [*BAD_NUMBERS, -0.01, 1.5]}),
    "lac in float32": lambda: case(sets(), narrow=True, per_class=True, by="site", strays=NEW_SITES),
    "pas": lambda: case(sets(skew=1), method="pas", sql={"keep": "site,id"}),
    "clusters": lambda: case(sets(classes=[f"c{n}" for n in range(40)], digits=3), clustered=True),
    "pooled": lambda: case(
        sets().assign(site=drawn(RARE_SITES, 600)), by="site", per_class=True, pool_rare=True, strays=NEW_SITES
    ),
    "each": lambda: case(sets().assign(age=drawn([1, 2, 3], 600).astype(int)), each=["site", "age"], strays=NEW_SITES),
    "examples": lambda: case(sets().assign(who=np.arange(600) // 3), example="who", sql={"keep": "*"}),
    "awkward names": awkward_names,
    "logits": lambda: case(logits(), logits=True, probs="p_*", bad={"p_dog": [np.nan, np.inf]}),
    "temperature": lambda: case(sets(), param="temperature=fit", sql={"keep": "id"}),
    "tempered logits": lambda: case(
        logits(1600), logits=True, probs="p_*", param="temperature=2", max_auto_error=0.3, sql={"keep": "id"}
    ),
    "partial": lambda: case(sets().drop(columns="p_cat"), partial=True, alpha=0.45, bad={"p_dog": [1.1]}),
    "automatic route": lambda: case(sets(1600), max_auto_error=0.2, by="site", strays=NEW_SITES),
    "route by class": lambda: case(sets(4000), per_class=True, max_auto_error=0.3, alpha=[0.6, 0.1]),
    "rounded sums": rounded_sums,
    "one column": lambda: case(binary(), **BINARY, per_class=True, max_auto_error=0.1, bad={"score": [1.1, None]}),
    "one float32 column": lambda: case(binary(), True, **BINARY, alpha=[0.1, 0.005], max_auto_error=0.1),
    "recall": lambda: case(binary(), **BINARY, method="recall", by="site", strays=NEW_SITES),
    "recall of tags": lambda: case(tags(), True, method="recall", probs="p_*", label="y_*", alpha=[0.2, 0.1]),
    "precision": lambda: case(binary(), **BINARY, method="precision", alpha=0.2, bad={"score": BAD_NUMBERS}),
    "precision in float32": lambda: case(binary(), True, **BINARY, method="precision", alpha=[0.3, 0.2]),
    "claims": lambda: case(items(), **BINARY, method="claims", example="query", by="site", strays=NEW_SITES),
    "outliers": lambda: case(anomalies(), **OUTLIERS, alpha=[0.1, 0.01], bad={"score": BAD_NUMBERS}),
    "low outliers": lambda: case(anomalies(), True, **OUTLIERS, param="direction=low", by="site", strays=NEW_SITES),
    "absolute": lambda: case(values(), alpha=[0.2, 0.1, 0.025], bad={"pred": BAD_NUMBERS}),
    "whole predictions": lambda: case(values().astype({"pred": int}), method="relative", bad={"pred": [0, -1]}),
    "sigma": lambda: case(
        values().assign(y=lambda rows: rows.y.clip(20, 90)),
        sigma="sigma",
        min=20,
        max=90,
        bad={"sigma": [0.0, -1.0, None]},
    ),
    "learned scale": lambda: case(values(), True, method="normalized", side="upper"),
    "signed": lambda: case(values(), method="signed", by="site", strays=NEW_SITES),
    "cqr": lambda: case(values(), method="cqr", alpha=[0.7, 0.1], strays={"pred_lo": [500.0]}),
    "empty intervals": lambda: case(values(), method="cqr", alpha=0.9, bad={"pred_lo": [None] * 50}),
    "cqr by side": lambda: case(values(), True, method="cqr", param="symmetric=false"),
    "bins": lambda: case(featured(), by=["size:4", "pred:3", "site"], bad={"size": [np.inf]}, strays=NEW_SITES),
    "float32 bins": lambda: case(values(), True, by="sigma:8", strays={"sigma": [*np.arange(50) / 10, None, np.nan]}),
    "typed groups": typed_groups,
    "double keys": lambda: keyed(pa.array(NUMBERS), [0.1 + 0.2, -0.0, 2.0, None]),
    "missing double keys": lambda: keyed(pa.array([1.5, None, 2.0]), [np.nan]),
    "exported doubles": lambda: exported(
        pa.array([1e-5, 1e7, 0.25, 1e22, 3.0]), ["1e-05", "1.0E7", "2.5E-1", "1e+22", "3.0E0"], [4.0]
    ),
    "decimal keys": lambda: exported(
        pa.array(map(Decimal, ["1.5", "20", "0.001"]), pa.decimal128(24, 3)), ["1.5", "20", "0.001"]
    ),
    "long integer keys": lambda: keyed(pa.array([2**53, 2**53 + 2, 7]), [2**53 + 1]),
    "numbers as text": lambda: keyed(
        pa.array(["1.1", "1.10", "007", "10", "2.5", "t"]), ["7", "10.000", "010.0", "2.50", "1.100", "true", "100"]
    ),
    "spaces in keys": lambda: keyed(pa.array(["a\u00a0b", "c d"]), ["a b", "c\u202fd", "c d\u00a0", "cd"]),
    "exported booleans": lambda: exported(pa.array([True, False, None]), ["t", "f", ""]),
    "booleans as numbers": lambda: exported(pa.array([True, False]), ["1", "0"]),
    "date keys": lambda: keyed(pa.array([date(2024, 1, day) for day in range(1, 11)]), [date(2023, 1, 1)]),
    "time keys": lambda: keyed(moments(), [datetime(2024, 1, 1, 10)]),
    "zoned keys": lambda: keyed(moments("UTC")),
    "exported zoned keys": lambda: exported(
        moments("UTC"),
        ["2023-12-31 19:00:00-05", "2024-01-01T10:00:00.000001Z", "2024-11-03 05:30:00 UTC", "2024-11-03 01:30:00-05"],
    ),
    "numbered model": lambda: case(values().assign(model_version=2.0), bad={"model_version": [2.5, 20.0, None]}),
    "model": lambda: case(values().assign(model_version="v1"), bad={"model_version": ["v2", "V1", None]}),
    "learned": lambda: case(featured(), features="size,kind", strays={"size": [np.inf, 1e300, 1e-60], "kind": ["x"]}),
    "learned in float32": lambda: case(featured(), True, features="size,kind", sql={"keep": "id"}),
    "hours": lambda: by_period("6h", alpha=[0.2, 0.1]),
    "days": lambda: by_period("D"),
    "bounded forecasts": lambda: forecasts(forecast_panel().assign(y=lambda rows: rows.y.clip(0, 60)), min=0, max=60),
    "weeks": lambda: by_period("W", method="signed"),
    "weekdays": on_weekdays,
    "month ends": lambda: by_period("ME"),
    "quarters": lambda: by_period("QS", sql={"keep": "id"}),
    "zones": lambda: forecasts(across_clock_change(), narrow=True),
    "numbered periods": lambda: forecasts(with_times(lambda times: times.dt.day_of_year.astype("int64") * 2)),
    "epoch seconds": lambda: forecasts(
        with_times(lambda times: times.astype("M8[s]").astype("int64")), time_format="epoch-s"
    ),
    "numbered series": numbered_series,
    "ISO text": lambda: forecasts(with_times(lambda times: times.dt.strftime("%Y-%m-%dT%H:%M:%S"))),
    "zoned ISO text": lambda: forecasts(with_times(lambda times: times.dt.strftime("%Y-%m-%dT%H:%M:%S+02:00"))),
    "zoned origin": lambda: forecasts(across_clock_change(), tonight, {"origin": "none"}, {}),
    "one series": lambda: forecasts(forecast_panel(series=1, origins=60), series="none", origin="cutoff"),
    "no origin": lambda: forecasts(later=tonight, sql={"origin": "none"}, predict={}),
    "one origin": lambda: forecasts(later=tonight, sql={"origin_at": "2024-01-22"}),
    "told steps": lambda: forecasts(
        with_steps(), lambda rows: rows.assign(h=rows.h - 2 * (rows.index == 0)), rejected=1, step="h"
    ),
    "counted steps": lambda: forecasts(
        with_steps(), lambda rows: tonight(forecast_panel()), {"step": "none"}, {}, step="h"
    ),
    "grouped quantiles": lambda: forecasts(quantile_panel(), series="unique_id,shop", method="cqr", by="shop"),
}

# Those whose results `report` reads back from each engine's export.
EXPORTED = ["lac", "awkward names", "recall of tags", "precision", "outliers", "absolute", "empty intervals"]


@cache
def named(name):
    return CASES[name]()
