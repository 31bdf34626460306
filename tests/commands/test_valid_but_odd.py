"""Data that is odd but means what it says is never refused: at calibration, or on any later night."""

import re
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

import conformal_cli

pytestmark = pytest.mark.filterwarnings("ignore::conformal_cli.ConformalWarning")

ODDITIES = ("weak", "constant", "near-perfect", "rare", "tied", "rounded", "sorted", "tiny")
NIGHT_ROWS = (0, 1, 3, 50)
LABELLED_SHARES = (0, 0.5, 1)
TOO_FEW_ROWS = r"are needed (for each step )?at alpha|no threshold is sure to reach"


def probabilities(rng, rows, odd, classes):
    """The model's probabilities and the true classes. Those of an odd model are not the true probabilities."""
    logits = rng.normal(0, {"weak": 0.05, "constant": 0, "near-perfect": 25}.get(odd, 1.5), (rows, classes))
    logits[:, 0] += 5 * (odd == "rare")
    logits = logits.round() if odd == "tied" else logits
    true = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    labels = (true.cumsum(axis=1) < rng.random((rows, 1))).sum(axis=1).clip(max=classes - 1)
    if odd == "weak":
        return rng.dirichlet(np.ones(classes), rows), labels
    return (true.round(2) if odd == "rounded" else true), labels


def numbers(rng, rows, odd):
    pred = np.full(rows, 5.0) if odd == "constant" else rng.uniform(1, 9, rows)
    y = rng.uniform(1, 9, rows) if odd == "weak" else pred + rng.normal(0, 1e-7 if odd == "near-perfect" else 1, rows)
    if odd == "rare":
        pred, y = pred / 100, y * (rng.random(rows) < 0.02)
    if odd == "tied":
        y = np.where(rng.random(rows) < 0.7, pred, y)
    return (pred.round(), y.round()) if odd == "rounded" else (pred, y)


def classes(rng, rows, odd):
    probs, labels = probabilities(rng, rows, odd, 4)
    return {"truth": np.array(list("abcd"))[labels], **dict(zip("abcd", probs.T, strict=True))}


def binary(rng, rows, odd):
    probs, labels = probabilities(rng, rows, odd, 2)
    return {"truth": labels, "out": probs[:, 1]}


def items(rng, rows, odd):
    return binary(rng, rows, odd) | {"query": np.arange(rows) // 4}


def lists(rng, rows, odd):
    probs, labels = probabilities(rng, rows, odd, 4)
    return {"truth": labels, "out": pa.array(list(probs), pa.list_(pa.float64()))}


def tags(rng, rows, odd):
    first, second = binary(rng, rows, odd), binary(rng, rows, odd)
    return {"truth_a": first["truth"], "truth_b": second["truth"], "s_a": first["out"], "s_b": second["out"]}


def values(rng, rows, odd):
    pred, y = numbers(rng, rows, odd)
    return {"truth": y, "out": pred, "low": pred - 1, "high": pred + 1}


def targets(rng, rows, odd):
    (first, a), (second, b) = numbers(rng, rows, odd), numbers(rng, rows, odd)
    return {"truth_a": a, "truth_b": b, "out_a": first, "out_b": second}


def folds(rng, rows, odd):
    return values(rng, rows, odd) | {"part": np.arange(rows) % 3}


def fold_models(rng, rows, odd):
    pred, y = numbers(rng, rows, odd)
    return {"truth": y, "m_0": pred, "m_1": pred, "m_2": pred + 0.01}


def forecasts(rng, rows, odd, start=0):
    origins = start + np.arange(rows) // 3
    return values(rng, rows, odd) | {"shop": np.arange(rows) % 3, "made": origins, "due": origins + 1}


def later_forecasts(rng, rows, odd):
    return forecasts(rng, rows, odd, start=1000)


def ready_made(rng, rows, odd):
    pred, y = numbers(rng, rows, odd)
    return {"error": np.abs(y - pred)}


BINARY = {"label": "truth", "probs": "out", "positive": "1"}
NUMBERS = {"label": "truth", "pred": "out"}
SETS = {"label": "truth", "probs": "a,b,c,d"}
# For each kind: its calibration rows, their flags, and whether it adapts and can be watched for drift.
KINDS = {
    "sets": (classes, SETS, "adapt drift"),
    "aps": (classes, SETS | {"method": "aps"}, "adapt drift"),
    "binary": (binary, BINARY | {"classes": "0,1"}, "adapt drift"),
    "lists": (lists, {"label": "truth", "probs": "out", "partial": True}, "drift"),
    "venn-abers": (binary, BINARY | {"method": "venn-abers", "classes": "0,1"}, "drift"),
    "intervals": (values, NUMBERS, "adapt drift"),
    "cqr": (values, {"label": "truth", "lower": "low", "upper": "high"}, "adapt drift"),
    "folds": (folds, NUMBERS | {"fold": "part"}, ""),
    "targets": (targets, {"label": "truth_a,truth_b", "pred": "out_a,out_b"}, "drift"),
    "forecasts": (forecasts, NUMBERS | {"series": "shop", "time": "due", "origin": "made"}, ""),
    "recall": (binary, BINARY | {"method": "recall"}, "drift"),
    "tags": (tags, {"label": "truth_*", "probs": "s_*", "method": "recall"}, "drift"),
    "hit": (items, BINARY | {"method": "hit", "example": "query", "alpha": 0.95}, ""),
    "outliers": (binary, {"label": "truth", "score_column": "out", "method": "outlier"}, "drift"),
    "ready-made": (ready_made, {"score_column": "error", "method": "absolute"}, "adapt"),
}
# Where a night's rows, or their flags, are not those of calibration.
NIGHTS = {
    "folds": (fold_models, {"pred": "m"}),
    "forecasts": (later_forecasts, {}),
    "ready-made": (values, {"pred": "out"}),
}


def table_of(make, rng, rows, odd, labelled_share=1, first_id=0):
    table = pa.table({"id": first_id + np.arange(rows), **make(rng, rows, odd)})
    truths = [name for name in table.column_names if name.startswith("truth")]
    if odd == "sorted":
        table = table.sort_by(truths[0] if truths else "error")
    unlabelled = rng.random(rows) >= labelled_share
    for name in truths:
        column = pa.array(table[name].to_numpy(), table[name].type, mask=unlabelled)
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def run_job(kind, odd, seed):
    """Whether there were enough rows to calibrate."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind), ODDITIES.index(odd)])
    make, flags, monitors = KINDS[kind]
    try:
        threshold = conformal_cli.calibrate(table_of(make, rng, 24 if odd == "tiny" else 300, odd), **flags)
    except conformal_cli.DataError as error:
        if not re.search(TOO_FEW_ROWS, str(error)):
            raise
        return False
    make, output = NIGHTS.get(kind, (make, {}))
    label = {"label": flags.get("label", "truth")}
    # Each size meets each share of labels, in one job or another.
    shares = np.roll(LABELLED_SHARES, ODDITIES.index(odd) + seed)
    for night, rows in enumerate(NIGHT_ROWS):
        scores = table_of(make, rng, rows, odd, shares[night % 3], first_id=1000 * (night + 1))
        predicted = conformal_cli.predict(scores, threshold, **output)
        assert len(predicted) == rows
        assert conformal_cli.report(predicted, threshold, **label).passed
        if "drift" in monitors:
            conformal_cli.drift(scores, threshold, **label)
        if "adapt" in monitors:
            threshold = conformal_cli.adapt(predicted, threshold, **label)
    return True


@pytest.mark.parametrize(("kind", "odd"), list(product(KINDS, ODDITIES)))
def test_nothing_is_refused_but_too_few_rows(kind, odd):
    assert run_job(kind, odd, seed=0) or odd in ("tiny", "rare")
