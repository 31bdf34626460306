"""How good probabilities are: the Brier score, log-loss and calibration error, as sums."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformal_cli.core import Array
from conformal_cli.kinds.cells import group_order
from conformal_cli.kinds.figures import Figures, ratio, records, share
from conformal_cli.kinds.sums import Sums
from conformal_cli.schema.calibration import Recipe
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories, keys_of, split_key

BINS = 10
# Of two classes, the second. A lone probability speaks of that one too.
RAW, CALIBRATED = "raw", "calibrated"
# Keeps one row from making the log-loss infinite.
SMALLEST_PROBABILITY = 1e-15
# A probability on a bin's edge belongs to the lower bin, as float32 and as text alike.
_EDGE_SLACK = 1e-5
_IN_EACH_BIN = ("rows", "stated", "happened")
_AMOUNTS = ("brier", "log_loss", "ruled_out", *(f"{name} {place}" for name in _IN_EACH_BIN for place in range(BINS)))


def top_class_credit(probs: Array, true: Array, top: Array, squares: Array) -> Array:
    """1 where the true class is the likeliest; classes that tie share it."""
    is_top = true == top
    credit = is_top.astype(np.float64)
    # Two classes at the top need this sum of squares, which spares most rows the count.
    may_tie = np.flatnonzero(is_top & (squares >= 1.9999 * top * top))
    at_top = probs.take(may_tie, axis=1) == top.take(may_tie)
    credit[may_tie] = 1 / at_top.sum(axis=0, dtype=np.int32)
    return credit


def true_probability(probs: Array, labels: Array) -> Array:
    """0 for a label that has no column."""
    rows = np.arange(len(labels))
    known = labels >= 0
    places = labels.astype(np.intp) if known.all() else np.where(known, labels, 0).astype(np.intp)
    true = probs.reshape(-1).take(places * len(labels) + rows) if probs.flags.c_contiguous else probs[places, rows]
    return true if known.all() else np.where(known, true, 0)


def positive_place(recipe: Recipe | None) -> int:
    """Of two classes: the one that --positive named, or else the second."""
    if recipe is None or recipe.columns.positive is None:
        return 1
    first, positive = keys_of([(recipe.classes or [""])[0], recipe.columns.positive])
    return int(first != positive)


def probability_sums(
    probs: Array, labels: Array, labelled: Array, groups: Categories | None, positive: int = 1
) -> Sums:
    """`probs` is (classes, rows), and a negative label has no column. Two classes are binned by the positive one."""
    codes = None if groups is None else groups.codes.astype(np.intp)
    if not labelled.all():
        probs, labels = probs.compress(labelled, axis=1), labels[labelled]
        codes = None if codes is None else codes[labelled]
    keys = texts([""]) if groups is None else groups.keys

    def summed(values: Array) -> Array:
        return np.bincount(codes, values, len(keys)) if codes is not None else values.sum(dtype=float, keepdims=True)

    true = true_probability(probs, labels)
    squares = np.einsum("cr,cr->r", probs, probs)
    # Rounding could take a perfect row below 0.
    brier = np.maximum(squares - 2 * true + 1, 0)
    if len(probs) == 2:
        brier /= 2
        stated, happened = probs[positive], labels == positive
    else:
        stated = probs.max(axis=0)
        happened = top_class_credit(probs, true, stated, squares)
    log_loss = -summed(np.log(np.clip(true, SMALLEST_PROBABILITY, 1)))
    bins = np.minimum(stated * BINS - _EDGE_SLACK, BINS - 1).astype(np.intp)
    if codes is not None:
        bins += codes * BINS
    by_bin = [np.bincount(bins, values, len(keys) * BINS).reshape(-1, BINS) for values in (None, stated, happened)]
    totals = [by_bin[0].sum(axis=1), summed(brier), log_loss, summed(true <= SMALLEST_PROBABILITY)]
    return Sums((), _AMOUNTS, keys, np.column_stack([*totals, *by_bin]))


def table_name(which: str) -> str:
    """Among a report's totals. No level changes these sums, so they are kept with the first."""
    return f"groups of {which} probabilities"


def probability_report(
    first_level: Mapping[str, Sums], classes: Sequence[str], by: Sequence[str], positive: int = 1
) -> dict[str, Any]:
    """The report's `probabilities`, or nothing if no labelled row had any."""
    content: dict[str, Any] = {}
    for which in (RAW, CALIBRATED):
        sums = first_level.get(table_name(which))
        if sums is None or not sums.count().any():
            continue
        total = sums.total()
        details = {"reliability": _reliability(total), "groups": _groups(sums, by)}
        content[which] = records(_figures(total))[0] | details
    if not content:
        return {}
    return {"probabilities": {"binned_class": classes[positive] if len(classes) == 2 else None, **content}}


def _groups(sums: Sums, by: Sequence[str]) -> list[dict[str, Any]]:
    if not by:
        return []
    by_key = dict(zip(sums.keys.to_pylist(), records(_figures(sums)), strict=True))
    return [
        {"group": dict(zip(by, split_key(key, len(by)), strict=True)), **by_key[key]}
        for key in sorted(by_key, key=group_order)
    ]


def _by_bin(sums: Sums, name: str) -> Array:
    return np.column_stack([sums.amount(f"{name} {place}") for place in range(BINS)])


def _figures(sums: Sums) -> Figures:
    rows = sums.count()
    gaps = np.abs(_by_bin(sums, "stated") - _by_bin(sums, "happened")).sum(axis=1)
    return {
        "rows": rows,
        "brier": _rounded(ratio(sums.amount("brier"), rows)),
        "log_loss": _rounded(ratio(sums.amount("log_loss"), rows)),
        "calibration_error": _rounded(ratio(gaps, rows)),
        "ruled_out": sums.amount("ruled_out").astype(np.int64),
    }


def _rounded(values: Array) -> Array:
    """To what float32 probabilities can tell, and without a -0."""
    return values.round(6) + 0.0


def _reliability(total: Sums) -> list[dict[str, Any]]:
    rows, stated, happened = (_by_bin(total, name)[0] for name in _IN_EACH_BIN)
    edges = np.arange(BINS + 1) / BINS
    figures = {"from": edges[:-1], "to": edges[1:], "rows": rows.astype(np.int64)}
    figures |= {"stated": _rounded(ratio(stated, rows))} | share("observed", happened, rows)
    return [own for own in records(figures) if own["rows"]]
