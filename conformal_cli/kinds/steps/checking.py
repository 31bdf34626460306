"""Putting rows to the named checks, and their findings into words.

Most kinds' rows are class probabilities with a label, numbers with a prediction, or item scores with a 0/1 truth, and
are checked here as they come. A kind with rows of another type may register it with `findings_of`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, singledispatch
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from conformal_cli import checks
from conformal_cli.checks import CLASS_ORDER, NEAR_MATCH, ONE_CLASS_TRUTH, TOO_GOOD, WORSE_THAN_NOTHING, Agreement
from conformal_cli.columns.evidence import (
    agreement_of,
    compared_labels,
    count_agreement,
    spelling_problems,
    without_errors,
)
from conformal_cli.columns.probabilities import raw_numbers
from conformal_cli.core import Array
from conformal_cli.core.ranks import numbered
from conformal_cli.core.rows import NOT_READ, ClassRows, ItemRows, NumberRows, Rows, as_type, summary
from conformal_cli.errors import FailedCheck, abridged, counted, listed, quoted
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, LevelColumns
from conformal_cli.kinds.table import is_ready_made, spec_of
from conformal_cli.layout import LOWER, PRED, UPPER, ClassScores, Layout, Predictions, converted
from conformal_cli.schema.calibration import Calibration, Recipe

# The name of a check, and what it saw.
Failures = Iterator[tuple[str, str]]

_SAMPLE_ROWS, _SAMPLE_VALUES = 5000, 2_000_000
_MOST_CROSSED = 0.9
_MOST_SPELLINGS = 3


def sample_of(rows: Rows, chunk: Chunk | None = None) -> Rows:
    """Some labelled rows. A chunk gives fewer the later it comes, so that all their samples stay small together."""
    most = min(_SAMPLE_ROWS, _SAMPLE_VALUES * rows.count // max(rows.output_size, 1))
    if chunk is not None:
        most = most * rows.count // max(chunk.start + rows.count, 1)
    # Categories would hold on to all the names in their chunk, and so would what a kind adds to number rows.
    features = [column for column in rows.features if isinstance(column, np.ndarray)]
    plain_type = NumberRows if isinstance(rows, NumberRows) else type(rows)
    labelled: Rows = as_type(rows, plain_type, by=(), features=features).with_labels()
    return labelled.take(checks.spread_places(labelled.count, most + 1))


def check_calibration(name: str, recipe: Recipe, samples: Sequence[Rows], run: Run) -> Agreement | None:
    """After a pass that read every label into `run.tally`. Returns how the sample agrees with the model."""
    if not spec_of(recipe).truth_columns or not samples:
        return None
    rows = sample_of(Rows.concat(samples))
    for check, problem in _findings(recipe, rows, run) if rows.count else ():
        checks.refuse(check, f"{name}: {problem}", run.allowed)
    return agreement_of(rows)


def check_groups(name: str, groups: Iterable[dict[str, str | None] | None], run: Run) -> None:
    """Groups are told apart by their text, so a stray capital or full stop makes a group of its own."""
    values = {(column, value) for group in groups for column, value in (group or {}).items() if value is not None}
    by_column = groupby(sorted(values), key=itemgetter(0))
    alike = [own for _, pairs in by_column for own in checks.spelt_alike(value for _, value in pairs)]
    if alike:
        groups_named = abridged([" and ".join(map(quoted, spellings)) for spellings in alike], 3)
        problem = f"{name}: {groups_named} are separate groups. If they are meant as one, spell them alike"
        checks.refuse(NEAR_MATCH, problem, run.allowed)


def _findings(recipe: Recipe, rows: Rows, run: Run) -> Failures:
    for problem in spelling_problems(run.tally):
        yield NEAR_MATCH, problem
    for label in spec_of(recipe).truth_columns:
        agreement = without_errors(run.tally, label)
        # A target that never varies is easy to get right.
        if agreement and checks.too_good(agreement) and (agreement.expected is not None or np.ptp(rows.output)):
            yield TOO_GOOD, _no_errors(recipe.columns.indicators or [label], agreement)
    yield from findings_of(rows, recipe)


@singledispatch
def findings_of(rows: Rows, recipe: Recipe) -> Failures:
    """What the checks see in a sample of labelled rows."""
    yield from ()


def _no_errors(labels: Sequence[str], agreement: Agreement) -> str:
    rows = counted(agreement.rows, "row")
    seen = f"equals the prediction in all {rows}"
    if agreement.expected is not None:
        seen = f"is the model's own decision in all {rows}, where it expects {agreement.expected:,.0f} errors"
    return f"{listed(labels, 3)} {seen}. Check that it holds the truth, and no copy of the model's output"


def backwards(outputs: Sequence[str | None], labels: Sequence[str], remedy: str) -> tuple[str, str]:
    return WORSE_THAN_NOTHING, f"the ranks of {listed(outputs, 3)} run against {listed(labels, 3)}. {remedy}"


def _other_order(moved: Mapping[int, int], outputs: Sequence[str], truths: Sequence[str], remedy: str) -> Failures:
    if moved:
        pairs = [f"that of {quoted(outputs[own])} fits {quoted(truths[other])}" for own, other in moved.items()]
        yield CLASS_ORDER, f"the model's output shows little skill as it is paired, but {abridged(pairs, 3)}. {remedy}"


@findings_of.register
def _classes(rows: ClassRows, recipe: Recipe) -> Failures:
    if rows.probs is NOT_READ:
        return
    layout, classes = converted(recipe.columns, ClassScores), recipe.classes or []
    probs, labels = rows.probs, rows.label
    label, known = layout.truth_columns, labels >= 0
    if known.mean() < 0.5:
        yield WORSE_THAN_NOTHING, f"most values of {listed(label)} are none of {listed(classes)}. Check --label"
    if checks.has_one_class(probs, labels):
        problem = f"every value of {listed(label)} is {quoted(classes[labels[0]])}, though the model expects others"
        yield ONE_CLASS_TRUTH, f"{problem}. Keep the rows of every class"
    probs, labels = probs[:, known], labels[known]
    remedy = "Check which class each probability is for: --classes, --positive, or the columns' names"
    if len(classes) > 2:
        yield from _other_order(checks.better_class_order(probs, labels), classes, classes, remedy)
    if checks.runs_backwards(probs, labels == np.arange(len(classes))[:, None]):
        yield backwards(layout.probs, label, remedy)


@findings_of.register
def _items(rows: ItemRows, recipe: Recipe) -> Failures:
    layout, classes, marks = spec_of(recipe), recipe.classes or [], rows.marks
    if len(marks) > 1 and marks.all():
        yield ONE_CLASS_TRUTH, f"every row has every label in {listed(layout.truth_columns, 3)}. Check --label"
    moved = checks.better_column_order(rows.probs, marks)
    yield from _other_order(moved, classes, classes, "Check --classes, or the columns' names")
    if rows.example is None:
        is_reversed = checks.runs_backwards(rows.probs, marks)
    else:
        is_reversed = checks.runs_backwards_within(numbered(rows.example)[0], rows.probs[0], marks[0])
    if is_reversed:
        remedy = "The highest scores are kept: negate a distance or a rank, or check --positive"
        yield backwards(recipe.columns.probs, layout.truth_columns, remedy)


@findings_of.register
def _one_target(rows: NumberRows, recipe: Recipe) -> Failures:
    if not is_ready_made(recipe):
        yield from target_findings([converted(spec_of(recipe), Predictions)], [rows], recipe)


def target_findings(layouts: Sequence[Predictions], targets: Sequence[NumberRows], recipe: Recipe) -> Failures:
    yield from _numbers(layouts, targets)
    for layout, rows in zip(layouts, targets, strict=True):
        yield from _features([name for name in layout.features if name not in recipe.categories], rows)


def _numbers(layouts: Sequence[Predictions], targets: Sequence[NumberRows]) -> Failures:
    names = [layout.truth_columns[0] for layout in layouts]
    truths = np.stack([rows.label for rows in targets])
    roles = targets[0].numbers.keys() & {PRED.name, LOWER.name, UPPER.name}
    for role in sorted(roles):
        moved = checks.better_column_order(np.stack([rows.numbers[role] for rows in targets]), truths)
        yield from _other_order(moved, names, names, f"List --{role} in the order of the labels")
    for layout, rows, labels in zip(layouts, targets, truths, strict=True):
        if PRED.name in roles:
            preds = rows.numbers[PRED.name]
            yield from _predictions(layout.quantiles or [layout.pred], layout, preds, np.abs(preds - labels), labels)
        if {LOWER.name, UPPER.name} <= roles:
            lower, upper = rows.numbers[LOWER.name], rows.numbers[UPPER.name]
            if (lower > upper).mean() > _MOST_CROSSED:
                problem = f"{quoted(layout.lower)} lies above {quoted(layout.upper)}. Swap --lower and --upper"
                yield WORSE_THAN_NOTHING, problem
            middles = summary(rows.numbers, rows.count)
            outside = (np.abs(middles - labels) - np.abs(upper - lower) / 2).clip(0)
            yield from _predictions([layout.lower, layout.upper], layout, middles, outside, labels)


def _features(names: Sequence[str], rows: NumberRows) -> Failures:
    """One that gives the label away would make tiny intervals, and not be there when it is needed."""
    # While methods are compared, the rows hold features that the chosen one may not have.
    for name, values in zip(names, rows.features, strict=False):
        if what := checks.leaked_by(values, rows.output, rows.label):
            problem = f"the feature {quoted(name)} follows the {what} exactly, which is unknown when predicting"
            yield TOO_GOOD, f"{problem}. Leave it out of --features"


def _predictions(outputs: Sequence[str | None], layout: Layout, preds: Array, errors: Array, labels: Array) -> Failures:
    remedy = "Check that this output is for this target, and in its unit"
    if checks.is_far_off(errors, labels):
        problem = (
            f"{listed(outputs, 3)} misses {quoted(layout.label)} by {errors.mean():.3g} on average, where the labels' "
            f"own mean would miss by {np.abs(labels - labels.mean()).mean():.3g}"
        )
        yield WORSE_THAN_NOTHING, f"{problem}. {remedy}"
    if checks.numbers_run_backwards(preds, errors, labels):
        yield backwards(outputs, layout.truth_columns, remedy)


# After calibration


def note_written_intervals(
    chunk: Chunk, layout: Layout, rows: Rows, level: LevelColumns, threshold: Calibration | None
) -> None:
    """Some libraries name their prediction as the target, and then it passes through `predict` as if it were one."""
    if level.kind != INTERVAL_LOWER or not (targets := rows.each):
        return
    if not rows.has_labels or PRED.name in targets[0].numbers or chunk.faulty:
        return
    entries = [] if threshold is None else threshold.thresholds
    limits = np.array([entry.threshold for entry in entries if 0 < entry.threshold < math.inf])
    for place, label in enumerate(layout.truth_columns):
        lower, upper = (raw_numbers(chunk, name) for name in level.columns[2 * place : 2 * place + 2])
        labels = targets[place].label
        count_agreement(chunk, label, rows, partial(_agreement_at, (lower, upper, labels), limits))


def _agreement_at(columns: Sequence[Any], limits: Array, places: Array) -> Agreement:
    lower, upper, labels = (column[places] for column in columns)
    return checks.interval_agreement(lower, upper, labels, limits)


def check_later(name: str, threshold: Calibration | None, run: Run) -> FailedCheck | None:
    """After a pass that read the labels into `run.tally`. The caller decides what to write before it fails."""
    if NEAR_MATCH not in run.allowed:
        for problem in spelling_problems(run.tally)[:_MOST_SPELLINGS]:
            run.warn(f"{name}: {problem}")
    labels = compared_labels(run.tally)
    if TOO_GOOD in run.allowed or not labels:
        return None
    # Of several targets, the threshold does not say which ones had errors.
    agreements = [without_errors(run.tally, label) for label in labels]
    if not all(own and checks.too_good_after(_at_calibration(threshold, own), own) for own in agreements):
        return None
    assert agreements[0] is not None
    problem = f"{name}: unlike at calibration, {_no_errors(labels, agreements[0])}"
    return FailedCheck(checks.failure(TOO_GOOD, problem), TOO_GOOD)


def _at_calibration(threshold: Calibration | None, later: Agreement) -> Agreement:
    """As recorded for a classifier. Otherwise, the rows at or past a limit that no right answer reaches were errors."""
    if threshold is None:
        # Intervals have a width only if their calibration had errors: at the usual alpha, in a tenth of its rows.
        return Agreement(1000, 100 if later.expected is None else 0)
    made = threshold.provenance
    if made.sampled_rows:
        return Agreement(made.sampled_rows, made.sampled_errors)
    entries = [own for own in threshold.thresholds if own.alpha == threshold.alphas[0] and own.threshold < math.inf]
    if threshold.columns.probs:
        past_right_answers = all(own.probability is not None and own.probability < 0.5 for own in entries)
    else:
        past_right_answers = all(own.threshold > 0 for own in entries)
    errors = sum(own.n + 1 - own.rank if own.rank else int(own.n * own.alpha / 2) for own in entries)
    return Agreement(sum(own.n for own in entries), errors if past_right_answers else 0)
