"""Every suspicion about well-formed values, as functions of arrays and counts.

A mistake that makes a model look worse keeps the promise, and only makes its results large. One that makes it look
better breaks the promise. So all the checks run at calibration, and only `too-good` runs afterwards.

Outputs and truths have the shape (columns, rows): a column for each class, label or target.
"""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable

import numpy as np
from msgspec import Struct

from conformal_cli.core import Array
from conformal_cli.core.ties import to_float32
from conformal_cli.errors import CheckError

TOO_GOOD = "too-good"
WORSE_THAN_NOTHING = "worse-than-nothing"
CLASS_ORDER = "class-order"
NEAR_MATCH = "near-match"
ONE_CLASS_TRUTH = "one-class-truth"
NAMES = (TOO_GOOD, WORSE_THAN_NOTHING, CLASS_ORDER, NEAR_MATCH, ONE_CLASS_TRUTH)

# If a model's probabilities are right, 8 expected errors all fail to come once in 3,000 files.
_EXPECTED_ERRORS = 8
# A job runs every night, and the rows of one night are often alike, so chance must be very far away.
_LATER_CHANCE = 1e-9
# In standard errors, against shuffled rows.
_NO_SKILL, _CLEAR_SKILL = 2.0, 3.5
# For a 0/1 truth, this is an area under the ROC curve of 0.3.
_REVERSED_SHARE = 0.4
_FAR_OFF = 3
_ROUNDING = 1e-4
_FEWEST_NUMBERS = 20
_NEAR_BY_CHANCE = 0.01
_FEWEST_LISTED, _MANY_UNMATCHED = 10, 0.1
_FIRST_LOOK = 200
_MOST_RANKED_VALUES = 100_000
_MOST_PAIRED_COLUMNS = 200


def failure(check: str, problem: str) -> str:
    """`problem` says what was seen, and what to look at."""
    return f"{problem}. This is the check {check}: if the data is right, pass --allow {check}"


def refuse(check: str, problem: str, allowed: Collection[str]) -> None:
    if check not in allowed:
        raise CheckError(failure(check, problem), check)


def spread_places(count: int, most: int) -> Array:
    """About `most` of the places below `count`, in order. Unlike a stride, they follow no cycle that rows may have."""
    if count <= most:
        return np.arange(count)
    golden_ratio = (1 + math.sqrt(5)) / 2
    return np.sort((np.arange(most) * golden_ratio % 1 * count).astype(np.intp))


# too-good


class Agreement(Struct, frozen=True):
    """In how many rows the label is not the model's own answer. Only probabilities have an `expected` number."""

    rows: int
    errors: int
    expected: float | None = None


def class_agreement(probs: Array, labels: Array) -> Agreement:
    """A negative label has no column. A class that ties with the top one is no error."""
    top = probs.max(axis=0)
    errors = (labels < 0) | (probs[labels.clip(0), np.arange(len(labels))] < top)
    below_top = np.where(probs < top, probs, 0).sum(axis=0, dtype=np.float64)
    return Agreement(len(labels), int(errors.sum()), float(np.minimum(below_top, 1 - top).sum()))


def list_agreement(top_probs: Array, total_probs: Array, label_is_top: Array) -> Agreement:
    others = np.minimum(total_probs - top_probs, 1 - top_probs)
    return Agreement(len(top_probs), int((~label_is_top).sum()), float(others.sum(dtype=np.float64)))


def item_agreement(scores: Array, marks: Array) -> Agreement:
    """Scores that are no probabilities give no answer of their own, so every row counts as an error."""
    rows = scores.shape[1]
    if not ((scores >= 0) & (scores <= 1)).all():
        return Agreement(rows, rows, 0)
    errors = ((scores != 0.5) & ((scores > 0.5) != marks)).any(axis=0)
    chances = np.where(scores == 0.5, 0, np.minimum(scores, 1 - scores))
    return Agreement(rows, int(errors.sum()), float(chances.max(axis=0).sum(dtype=np.float64)))


def number_agreement(preds: Array, labels: Array) -> Agreement:
    return Agreement(len(labels), int(np.count_nonzero(preds != labels)))


def interval_agreement(lower: Array, upper: Array, labels: Array, limits: Array) -> Agreement:
    """Where the prediction is not at hand: it lay in the middle of its interval, or one of the `limits` from an end."""
    below, above = labels - lower, upper - labels
    limits = np.sort(limits)
    with np.errstate(invalid="ignore"):
        is_prediction = np.isclose(below, above, rtol=_ROUNDING, atol=0) & np.isfinite(below) & (below > 0)
    for distances in (below, above) if len(limits) else ():
        nearest = limits.take(np.searchsorted(limits, distances * (1 - _ROUNDING)), mode="clip")
        is_prediction |= np.isclose(distances, nearest, rtol=_ROUNDING, atol=0)
    return Agreement(len(labels), int((~is_prediction | (below < 0) | (above < 0)).sum()))


def too_good(agreement: Agreement) -> bool:
    expected = agreement.rows if agreement.expected is None else agreement.expected
    return not agreement.errors and expected >= _EXPECTED_ERRORS


def too_good_after(calibration: Agreement, later: Agreement) -> bool:
    """Whether chance cannot explain why all the errors of both fell to the calibration rows."""
    if later.errors or (later.expected is not None and later.expected < -math.log(_LATER_CHANCE)):
        return False
    earlier = np.arange(calibration.errors)
    log_chance = np.log((calibration.rows - earlier) / (calibration.rows + later.rows - earlier)).sum()
    return bool(log_chance < math.log(_LATER_CHANCE))


def leaked_by(feature: Array, preds: Array, labels: Array) -> str | None:
    """What the feature gives away, of the things that are unknown when predicting."""
    errors = labels - preds
    unknowns = {"label": labels, "error": errors, "size of the error": np.abs(errors)}
    for base_name, base in (("prediction", preds), ("label", labels)):
        with np.errstate(divide="ignore", invalid="ignore"):
            shares = errors / base
        unknowns[f"error as a share of the {base_name}"] = shares
        unknowns[f"size of the error as a share of the {base_name}"] = np.abs(shares)
    for name, unknown in unknowns.items():
        values = to_float32(unknown)
        is_equal = np.array_equal(feature, values) and feature.min() < feature.max()
        if is_equal or (_rises_or_falls_with(feature, values) and not _rises_or_falls_with(preds, values)):
            return name
    return None


def _rises_or_falls_with(values: Array, others: Array) -> bool:
    known = np.isfinite(values) & np.isfinite(others)
    values, others = values[known], others[known]
    # Most features fail on a few rows, which spares sorting them all.
    for count in (_FIRST_LOOK, len(values)):
        orders = (sign * values[:count][np.lexsort((sign * values[:count], others[:count]))] for sign in (1, -1))
        if not any((np.diff(ordered) >= 0).all() for ordered in orders):
            return False
    # With fewer different values, a feature could be in that order by honest means.
    return min(len(np.unique(values)), len(np.unique(others))) >= _FEWEST_NUMBERS


# near-match


def folded(name: str, ignoring: str) -> str:
    """What nearly equal spellings share: no letter case, one form of each character, and none of a pattern."""
    return re.sub(ignoring, "", unicodedata.normalize("NFKC", name).casefold())


def spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """Each set of names that differ only in letter case, in the form of a character, or by a last full stop."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(folded(name, ignoring=r"\.+\Z"), []).append(name)
    return [alike for alike in spellings.values() if len(alike) > 1]


def keys_nearly_match(near: int, matched: int, unused: int) -> bool:
    """Of the truth file's keys, `near` of the `unused` ones would match if spelt otherwise.

    Among many ids in mixed case, a few do so by chance. They are then a tiny share of the labels, and of those unused.
    """
    return near > _NEAR_BY_CHANCE * min(matched + near, unused)


# one-class-truth


def lists_one_class(only_label: str | None, labels: int, unmatched_share: float) -> bool:
    """Whether a truth file looks like a list of the positives. An outlier detector needs only normal rows."""
    return only_label not in (None, "0", "false") and labels >= _FEWEST_LISTED and unmatched_share > _MANY_UNMATCHED


def has_one_class(probs: Array, labels: Array) -> bool:
    """Whether every label is the same class, although the probabilities expect others."""
    if not len(labels) or labels[0] < 0 or (labels != labels[0]).any():
        return False
    others = probs.sum(axis=0, dtype=np.float64) - probs[labels[0]]
    return bool(np.minimum(others, 1 - probs[labels[0]]).sum() >= _EXPECTED_ERRORS)


# worse-than-nothing


def ranks(values: Array) -> Array:
    """Within each column, less their mean. Ties share a rank."""
    rows = values.shape[1]
    order = np.argsort(values)
    ordered = np.take_along_axis(values, order, axis=1)
    starts_a_tie = np.ones(values.shape, bool)
    starts_a_tie[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(starts_a_tie)
    counts = np.diff(starts, append=values.size)
    shared = np.repeat(starts % rows + (counts - rows) / 2, counts)
    result = np.empty(values.shape)
    np.put_along_axis(result, order, shared.reshape(values.shape), axis=1)
    return result


def _some_ranks(outputs: Array, truths: Array) -> tuple[Array, Array]:
    some = spread_places(outputs.shape[1], max(_MOST_RANKED_VALUES // len(outputs), 1))
    return ranks(outputs[:, some]), ranks(truths[:, some])


def skill(outputs: Array, truths: Array) -> float:
    """How far the ranks of the outputs follow those of the truths, in standard errors of the same for shuffled rows."""
    ours, theirs = _some_ranks(outputs, truths)
    rows = ours.shape[1]
    # The exact variance over all shuffles, in whichever of its two forms has the smaller matrix.
    products = (ours @ ours.T) * (theirs @ theirs.T) if len(outputs) < rows else (ours.T @ theirs) ** 2
    squares = products.sum()
    return float((ours * theirs).sum() / math.sqrt(squares / (rows - 1))) if squares > 0 else 0.0


def runs_backwards(outputs: Array, truths: Array) -> bool:
    return skill(outputs, truths) < -_CLEAR_SKILL and _is_strongly_reversed(*_some_ranks(outputs, truths))


def _is_strongly_reversed(ours: Array, theirs: Array) -> bool:
    """A model that has decayed may lean the wrong way. A useful one that is misread comes near the worst order."""
    worst = (np.sort(ours) * np.sort(theirs)[..., ::-1]).sum()
    return bool((ours * theirs).sum() < _REVERSED_SHARE * worst)


def runs_backwards_within(groups: Array, scores: Array, marks: Array) -> bool:
    """For items whose scores compare only within their query or list. `groups` are codes from 0."""
    sizes = np.maximum(np.bincount(groups), 1)
    scores = ranks(scores[None])[0]
    scores, marks = (values - (np.bincount(groups, values) / sizes)[groups] for values in (scores, marks))
    variance = (np.bincount(groups, scores**2) * np.bincount(groups, marks**2) / np.maximum(sizes - 1, 1)).sum()
    return bool(scores @ marks < -_CLEAR_SKILL * math.sqrt(variance) < 0) and _is_strongly_reversed(scores, marks)


def is_far_off(errors: Array, labels: Array) -> bool:
    """Whether the usual error dwarfs the labels' own spread. The median lets a few wild predictions pass."""
    if len(labels) < _FEWEST_NUMBERS or labels.min() == labels.max():
        return False
    middle = len(errors) // 2
    return bool(np.partition(errors, middle)[middle] > _FAR_OFF * labels.std())


def numbers_run_backwards(preds: Array, errors: Array, labels: Array) -> bool:
    """The errors must be larger too, since the mean of the other folds always runs a little against a fold's own."""
    is_worse = errors.mean() > 1.05 * np.abs(labels - labels.mean()).mean()
    return bool(is_worse) and runs_backwards(preds[None], labels[None])


# class-order: a pairing is chosen on one half of the rows and tested on the other


def better_class_order(probs: Array, labels: Array) -> dict[int, int]:
    """Each column that stands for another class than its own, with that class."""
    classes = len(probs)
    choosing, testing = _halves(len(labels))
    pairs, counts = np.unique(probs[:, choosing].argmax(axis=0) * classes + labels[choosing], return_counts=True)
    moved = _moved(pairs[np.argsort(-counts, kind="stable")].tolist(), classes)
    if not moved:
        return {}
    testing &= np.isin(labels, list(moved))
    truths = labels[testing] == np.arange(classes)[:, None]
    return moved if _has_skill_only_if(moved, probs[:, testing], truths) else {}


def better_column_order(outputs: Array, truths: Array) -> dict[int, int]:
    """The same for several targets or labels."""
    if not 1 < len(outputs) <= _MOST_PAIRED_COLUMNS:
        return {}
    some = spread_places(outputs.shape[1], 2 * _MOST_RANKED_VALUES // len(outputs))
    choosing, testing = (some[half] for half in _halves(len(some)))
    ours, theirs = ranks(outputs[:, choosing]), ranks(truths[:, choosing])
    lengths = np.outer(np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1))
    correlations = ours @ theirs.T / np.maximum(lengths, 1e-9)
    moved = _moved(np.argsort(-correlations.ravel(), kind="stable").tolist(), len(outputs))
    return moved if moved and _has_skill_only_if(moved, outputs[:, testing], truths[:, testing]) else {}


def _halves(rows: int) -> tuple[Array, Array]:
    first = np.zeros(rows, bool)
    first[spread_places(rows, rows // 2)] = True
    return first, ~first


def _moved(best_first: Iterable[int], count: int) -> dict[int, int]:
    """A pair is coded as column * count + truth. Greedy, since an exact assignment is too slow for many classes."""
    truth_of: dict[int, int] = {}
    free = set(range(count))
    for pair in best_first:
        column, truth = divmod(pair, count)
        if column not in truth_of and truth in free:
            truth_of[column] = truth
            free.remove(truth)
    displaced = [column for column in range(count) if column not in truth_of and column not in free]
    truth_of.update(zip(displaced, sorted(free & truth_of.keys()), strict=True))
    return {column: truth for column, truth in truth_of.items() if column != truth}


def _has_skill_only_if(moved: dict[int, int], outputs: Array, truths: Array) -> bool:
    columns = list(moved)
    outputs = outputs[columns]
    as_paired, as_moved = skill(outputs, truths[columns]), skill(outputs, truths[list(moved.values())])
    # Neighbouring columns are often of like classes, which lends a wrong order some skill.
    return as_moved > _CLEAR_SKILL and as_paired < max(_NO_SKILL, as_moved / 2)
