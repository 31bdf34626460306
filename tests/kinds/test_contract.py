"""Every listed method, with every option that chooses cells, weights or levels: refused, or true to its promise.

The rows are made so that an option that was accepted and then ignored would fail. One site is much harder than the
other, one class is rare, and under --weight the new rows come mostly from the hard site.
"""

import warnings
from dataclasses import dataclass, field, fields

import numpy as np
import pandas as pd
import pytest
from support import covered, save

import conformal_cli
from conformal_cli.kinds.table import kind_of, offered_kinds, scoring_of
from conformal_cli.options import CalibrateOptions, flag_name

ALPHA = 0.2
REPEATS = 24
CALIBRATION_ROWS = 700
NEW_ROWS = 1500
HARD_SHARE = 0.3
SHIFTED_HARD_SHARE = 0.8
CLASSES = np.array(["ant", "bee", "cow", "doe"])


def sites(rng, count, hard_share):
    hard = rng.random(count) < hard_share
    weight = np.where(hard, SHIFTED_HARD_SHARE / HARD_SHARE, (1 - SHIFTED_HARD_SHARE) / (1 - HARD_SHARE))
    columns = {"site": np.where(hard, "hard", "easy"), "depth": hard + rng.random(count), "w": weight}
    # Draws follow the id, so each run needs its own.
    first = rng.integers(10**12)
    # Hard rows come from many small shops, and are each a patient's only one.
    shop = np.where(hard, rng.integers(1, 200, count), 0)
    patient = np.where(hard, np.arange(count), -1 - rng.integers(0, count // 10, count))
    return hard, columns | {
        "shop": shop,
        "patient": patient,
        "floor": rng.integers(0, 2, count),
        "row": first + np.arange(count),
    }


def class_rows(rng, count, hard_share):
    hard, columns = sites(rng, count, hard_share)
    labels = rng.choice(len(CLASSES), count, p=[0.4, 0.25, 0.25, 0.1])
    logits = rng.normal(size=(count, len(CLASSES)))
    logits[np.arange(count), labels] += np.where(hard | (labels == 3), 0.5, 2.5)
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    by_class = {f"p_{name}": probs[:, place] for place, name in enumerate(CLASSES)}
    return pd.DataFrame(columns | by_class | {"label": CLASSES[labels]})


def list_rows(rng, count, hard_share):
    """The likeliest classes first. A fifth of the rows leave out the last."""
    rows = class_rows(rng, count, hard_share)
    probs = rows.filter(regex="^p_")
    best = np.argsort(-probs.to_numpy(), axis=1)
    lengths = rng.choice([3, 4], count, p=[0.2, 0.8])
    whole = {"labels": CLASSES[best], "scores": np.take_along_axis(probs.to_numpy(), best, axis=1)}
    lists = {name: [row[:end] for row, end in zip(rows.tolist(), lengths, strict=True)] for name, rows in whole.items()}
    return rows.drop(columns=probs.columns).assign(**lists)


def value_rows(rng, count, hard_share):
    hard, columns = sites(rng, count, hard_share)
    pred = rng.uniform(50, 100, count)
    error = np.where(hard, 6, 2) * (rng.exponential(size=count) - 1)
    outputs = {"pred": pred, "sigma": pred / 20, "pred_lo": pred - 2, "pred_hi": pred + 2}
    outputs |= {f"q_{level}": pred + 5 * (level - 0.5) for level in (0.05, 0.25, 0.5, 0.75, 0.95)}
    return pd.DataFrame(columns | outputs | {"y": pred + error})


def binary_rows(rng, count, hard_share):
    """The model is too sure of the positive class, and far too sure at the hard site."""
    hard, columns = sites(rng, count, hard_share)
    logits = rng.normal(0, 2, count)
    positive = rng.random(count) < 1 / (1 + np.exp(1 - logits * np.where(hard, 0.3, 1) + hard))
    return pd.DataFrame(columns | {"p": 1 / (1 + np.exp(-logits)), "label": positive.astype(int).astype(str)})


def fold_rows(rng, count, hard_share):
    """Each fold's model is off by a little."""
    rows = value_rows(rng, count, hard_share).drop(columns=["sigma", "pred_lo", "pred_hi"])
    fold = rng.integers(0, 3, count)
    preds = {f"pred_{own}": rows.pred + own / 2 for own in range(3)}
    return rows.assign(fold=fold, pred=rows.pred + fold / 2, **preds)


def target_rows(rng, count, hard_share):
    """A second target, in other units and with errors of its own."""
    rows = value_rows(rng, count, hard_share)
    pred = rng.uniform(0.1, 0.2, count)
    error = np.where(rows.site == "hard", 0.02, 0.005) * rng.normal(size=count)
    return rows.assign(z=pred + error, z_pred=pred, z_lo=pred - 0.02, z_hi=pred + 0.02)


def holds_both(result, suffix, threshold):
    ends = {name: [result[f"interval_{end}_{name}{suffix}"] for end in ("lower", "upper")] for name in "yz"}
    return result.assign(good=result.y.between(*ends["y"]) & result.z.between(*ends["z"]))


def item_rows(rng, count, hard_share):
    """Two items to an example."""
    hard, columns = sites(rng, count, hard_share)
    table = pd.DataFrame(columns | {"query": np.arange(count)}).loc[np.repeat(np.arange(count), 2)]
    positive = rng.random(len(table)) < 0.6
    signal = np.where(positive, 1, -1) * np.where(np.repeat(hard, 2), 0.6, 1.5)
    return table.assign(label=positive.astype(int), p=1 / (1 + np.exp(-signal - rng.normal(size=len(table)))))


def retrieved_rows(rng, count, hard_share):
    """Four items to an example, of which one is positive, or now and then none."""
    hard, columns = sites(rng, count, hard_share)
    table = pd.DataFrame(columns | {"query": np.arange(count)}).loc[np.repeat(np.arange(count), 4)]
    positive = (rng.choice(5, (count, 1), p=[0.245] * 4 + [0.02]) == np.arange(4)).ravel()
    signal = positive * np.where(np.repeat(hard, 4), 0.5, 2.5)
    return table.assign(label=positive.astype(int), score=signal + rng.normal(size=len(table)))


def holds_a_positive(result, suffix, threshold):
    items = result.assign(good=result[f"keep{suffix}"] & (result.label == 1))
    return items.groupby("query").agg(good=("good", "max"), site=("site", "first"), depth=("depth", "first"))


def anomaly_rows(rng, count, hard_share):
    hard, columns = sites(rng, count, hard_share)
    return pd.DataFrame(columns | {"score": rng.normal(size=count) + hard})


def forecast_rows(rng, count, hard_share):
    """Seventy series, whose forecasts for a later day are the new rows."""
    rows = value_rows(rng, count, hard_share).drop(columns="sigma")
    is_history = count == CALIBRATION_ROWS
    day = np.arange(count) // 70 if is_history else CALIBRATION_ROWS
    return rows.assign(unique_id=np.arange(count) % 70, cutoff=day, ds=day + 1)


def kept_promise(result, suffix, threshold):
    """For each example that the promise speaks of, how far it was kept."""
    kept = result[f"keep{suffix}"]
    items = result.assign(kept=kept, hit=kept & (result.label == 1))
    examples = items.groupby("query").agg(
        label=("label", "sum"),
        kept=("kept", "sum"),
        hit=("hit", "sum"),
        site=("site", "first"),
        depth=("depth", "first"),
    )
    figures = {
        "recall": examples.hit / examples.label,
        "precision": examples.hit / examples.kept,
        "coverage": examples.hit == examples.kept,
    }
    return examples.assign(good=figures[scoring_of(threshold).method.controlled]).dropna()


@dataclass
class World:
    """Rows for one kind, the flags that they need, and an independent judge of what `predict` made of them."""

    rows: object
    judge: object
    flags: dict = field(default_factory=dict)
    predict_flags: dict = field(default_factory=dict)


def holds_truth(result, suffix, threshold):
    return result.assign(good=covered(result, suffix))


def calibration_margins(result, threshold, options):
    """The probability that the label picks is right on average in each group: neither too high nor too low."""
    positive = result.label == "1"
    gaps = result.calibrated_high.where(positive, result.calibrated_low) - positive
    groups = {name: value for name, value in options.items() if name == "by"}
    by_group = promised_cells(result.assign(good=gaps), threshold, groups)
    return {"not too low": by_group, "not too high": -by_group}


WORLDS = {
    "binary_probabilities": World(binary_rows, holds_truth, predict_flags={"probabilities": True}),
    "cross_validation": World(fold_rows, holds_truth, {"fold": "fold"}),
    "classification": World(class_rows, holds_truth, {"probs": "p_ant,p_bee,p_cow,p_doe"}),
    "candidate_lists": World(list_rows, holds_truth, {"partial": True}),
    "retrieval": World(retrieved_rows, holds_a_positive, {"example": "query"}),
    "regression": World(value_rows, holds_truth),
    "multi_target": World(target_rows, holds_both, {"label": "y,z", "pred": "pred,z_pred"}),
    "forecast": World(forecast_rows, holds_truth, {"series": "unique_id"}),
    "risk": World(item_rows, kept_promise, {"example": "query"}),
    "outlier": World(anomaly_rows, lambda result, suffix, threshold: result.assign(good=~result[f"outlier{suffix}"])),
}
OPTIONS = [
    {},
    {"alpha": [0.3, 0.1]},
    {"per_class": True},
    {"clustered": True},
    {"by": "site"},
    {"by": "depth:3"},
    {"by": "site", "per_class": True},
    {"per_class": True, "pool_rare": True},
    {"by": "shop", "pool_rare": True},
    {"each": ["site", "floor"]},
    {"example": "patient"},
    {"param": "ties=random", "id": "row"},
    {"quantile_columns": "q_*", "alpha": [0.5, 0.1], "by": "site"},
    {"delta": 0.1},
    {"weight": "w"},
    {"half_life": 300},
    {"side": "upper"},
    {"side": "lower", "by": "site"},
]
NOT_ABOUT_THE_PROMISE = {"method", "seed", "keep_scores", "min", "max", "whole", "max_auto_error", "order"}
# Each changes what is promised, so test_promises.py has its cases.
WITH_A_PROMISE_OF_ITS_OWN = {"class_alpha", "cumulative"}
METHODS = [
    (kind, name) for kind in offered_kinds() for name in [*kind.methods, *(["auto"] if kind.offers_auto else [])]
]


def test_every_option_of_calibrate_is_tried_or_set_aside():
    tried = {name for options in OPTIONS for name in options}
    assert {spec.name for spec in fields(CalibrateOptions)} <= tried | NOT_ABOUT_THE_PROMISE | WITH_A_PROMISE_OF_ITS_OWN


def promised_cells(judged, threshold, options):
    """What the options ask for, not what the threshold says that it did."""
    if "pool_rare" in options:
        column = judged.label if "per_class" in options else judged.shop.astype(str)
        own = {entry.class_ or entry.group["shop"] for entry in threshold.thresholds if not entry.pooled}
        return judged.good.groupby(column.where(column.isin(own), "pooled")).mean()
    if "each" in options:
        return pd.concat([judged.good.groupby(judged[column].astype(str)).mean() for column in options["each"]])
    if options.get("example") == "patient":
        return pd.Series([judged.good.groupby(judged.patient).mean().mean()])
    cells = [judged.label] if "per_class" in options else []
    if "clustered" in options:
        # Clusters are learned anew in each run, so each class stands for the one that it is in.
        clusters = judged.label.map(dict(zip(threshold.classes, threshold.clusters, strict=True)))
        by_cluster = judged.good.groupby(clusters).mean()
        return pd.Series(by_cluster[threshold.clusters].to_numpy(), threshold.classes)
    if options.get("by") == "site":
        cells.append(judged.site)
    elif "by" in options:
        cells.append(np.searchsorted(threshold.bins["depth"], judged.depth, side="right"))
    return judged.good.groupby(cells or np.zeros(len(judged))).mean()


def one_run(world, rng, options):
    """For each level and cell: how far the promise was kept, less its target."""
    threshold = conformal_cli.calibrate(world.rows(rng, CALIBRATION_ROWS, HARD_SHARE), **options)
    new = world.rows(rng, NEW_ROWS, SHIFTED_HARD_SHARE if "weight" in options else HARD_SHARE)
    result = conformal_cli.predict(new.reset_index(drop=True), threshold, **world.predict_flags)
    margins = calibration_margins(result, threshold, options) if "calibrated_low" in result else {}
    for alpha in np.atleast_1d(options["alpha"]):
        suffix = f"_{100 - alpha * 100:g}" if len(threshold.alphas) > 1 else ""
        margins[alpha] = promised_cells(world.judge(result, suffix, threshold), threshold, options) - (1 - alpha)
    return threshold, pd.concat({key: own.set_axis(own.index.map(str)) for key, own in margins.items()}).astype(float)


@pytest.mark.parametrize("chosen", OPTIONS, ids=lambda options: "+".join(options) or "plain")
@pytest.mark.parametrize(("kind", "method"), METHODS, ids=[f"{kind.name}-{name}" for kind, name in METHODS])
def test_an_option_is_refused_or_its_promise_holds(conformal, kind, method, chosen):
    world = WORLDS[kind.name]
    if "quantile_columns" in chosen and "q_0.5" not in world.rows(np.random.default_rng(0), 99, HARD_SHARE):
        pytest.skip("these rows have no quantiles")
    if "example" in chosen and "example" in world.flags:
        pytest.skip("the example is this kind's own unit in every other case")
    options = {"method": method, "alpha": ALPHA} | world.flags | chosen
    if kind.name == "multi_target" and method in ("cqr", "auto"):
        options |= {"lower": "pred_lo,z_lo", "upper": "pred_hi,z_hi"}
    rng = np.random.default_rng(0)
    try:
        with warnings.catch_warnings(action="ignore", category=conformal_cli.ConformalWarning):
            thresholds, margins = zip(*(one_run(world, rng, options) for _ in range(REPEATS)), strict=True)
    except conformal_cli.UsageError:
        assert chosen.keys() - {"alpha", "by"}, "every method takes levels and groups"
        flags = [
            flag_name(name) + ("" if value is True else f"={value}")
            for name, values in options.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        conformal(f"calibrate {save(world.rows(rng, 99, HARD_SHARE), 'rows.csv')} {' '.join(flags)}", 2)
        return
    assert kind_of(thresholds[0]) is kind
    margins = pd.concat(margins, axis=1)
    error = margins.std(axis=1) / np.sqrt(margins.count(axis=1))
    assert (margins.mean(axis=1) >= -3.5 * error).all(), margins.mean(axis=1)
    if thresholds[0].delta is not None:
        # The new rows add noise, so a promise that is kept shows a miss in one run of eight. Without delta, in half.
        for alpha in thresholds[0].alphas:
            assert (margins.loc[[alpha]] < 0).any().sum() <= REPEATS / 3
