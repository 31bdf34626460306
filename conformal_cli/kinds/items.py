"""Measuring items that are kept or flagged, and are positive or not. Risk control and outliers share this."""

import numpy as np

from conformal_cli.core import Array
from conformal_cli.core.rows import ItemRows, ScoreRows
from conformal_cli.kinds.figures import Figures, share
from conformal_cli.kinds.sums import Outcome, Sums


def item_counts(unlabelled: Array, positive: Array, kept: Array) -> Array:
    """The counts that `item_outcome` takes, where each example is one item."""
    return np.stack([np.ones(len(kept), bool), unlabelled, positive, kept, kept & positive]).view(np.int8)


def item_outcome(counts: Array) -> Outcome:
    """`counts` has, for each example, its items, unlabelled items, positives, kept items and kept positives."""
    items, unlabelled, positives, kept, hits = counts
    labelled = unlabelled == 0
    flags = {
        "labelled": labelled,
        "positive": positives > 0,
        "kept": kept > 0,
        "complete": hits == positives,
        "clean": hits == kept,
        "found": hits > 0,
    }
    shares = {"recall": labelled * hits / np.maximum(positives, 1), "precision": labelled * hits / np.maximum(kept, 1)}
    squares = {f"{name} squared": values**2 for name, values in shares.items()}
    return Outcome(flags, shares | squares | {"items": items, "size": kept})


def marked_counts(rows: ItemRows | ScoreRows, kept: Array) -> Array:
    """`item_counts` for rows of one item each, which may have no labels at all."""
    if not rows.has_labels:
        return item_counts(np.ones(rows.count, bool), np.zeros(rows.count, bool), kept)
    return item_counts(~rows.labelled, rows.marks[0], kept)


def item_figures(sums: Sums) -> Figures:
    # Where each example is one item, a share is a count, and has an exact interval.
    exact = bool((sums.amount("items") == sums.count()).all())
    figures: Figures = {}
    for name, among in (("recall", "positive"), ("precision", "kept")):
        squares = None if exact else sums.amount(f"{name} squared")
        figures |= share(name, sums.amount(name), sums.count("labelled", among), squares)
    return figures
