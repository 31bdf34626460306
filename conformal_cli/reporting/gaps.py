"""`report --gaps`: search one half of the rows for slices with low coverage, test them on the other, and advise."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from conformal_cli.columns.finder import joined_list
from conformal_cli.columns.ids import if_independent
from conformal_cli.core import Array
from conformal_cli.core.ranks import exact, rows_needed
from conformal_cli.errors import DataError, counted, has_extra, listed
from conformal_cli.io.source import Source
from conformal_cli.kinds.sums import records, share
from conformal_cli.kinds.table import takes
from conformal_cli.reporting.gap_sample import LONGEST_TEXT, Sample, Sampler, as_float32
from conformal_cli.schema.calibration import Calibration
from conformal_cli.values.arrays import is_number, to_numpy
from conformal_cli.values.keys import Categories
from conformal_cli.values.text import parse_numbers

AT_LEAST, AT_MOST, EQUALS = ">=", "<=", "=="
_TAILS = (0.05, 0.1, 0.2, 0.35, 0.5)
_FEWEST_ROWS = 30
# How the slices share the false-alarm rate. The first is by far the likeliest to be a gap.
_PARTS_OF_LEVEL = (0.7, 0.2, 0.1)
_MOST_VALUES = 100
# A column with no more whole numbers than this may hold codes, so each is also tried alone.
_FEW_NUMBERS = 50
_EXACT_IN_FLOAT32 = 2**24
# How much a second condition must add to a slice's excess of misses.
_GAIN = 1.15
# A rounder cut is preferred if it moves no more than this share of the tail's rows.
_ROUNDING = 0.05
# No feature that is known before the label correlates with the error like this.
_ALIKE = 0.999
# Of a binomial tail: ten standard deviations for 400 million rows.
_MOST_TERMS = 100_000

# A cell should have this many times the calibration rows that a finite threshold needs.
_MARGIN = 4
_USUAL_ALPHA = 0.1
_FEWEST_BINS, _MOST_BINS = 3, 20
# --each solves a linear program for each combination of values.
_MOST_PATTERNS = 300


class Counts(NamedTuple):
    """For each entry of the sample."""

    rows: Array
    missed: Array

    def within(self, chosen: Array) -> "Counts":
        return Counts(self.rows * chosen, self.missed * chosen)

    def miss_rate(self, least: float) -> float:
        return max(least, float(self.missed.sum() / max(self.rows.sum(), 1)))


@dataclass(frozen=True, eq=False)
class Column:
    """`values` are NaN where missing. In a column of text they are places in `names`."""

    name: str
    values: Array
    names: list[str] | None = None

    @classmethod
    def of(cls, name: str, stored: pa.ChunkedArray, decimal: str) -> "Column":
        values = stored.combine_chunks()
        if is_number(values.type):
            return cls(name, to_numpy(values, np.nan))
        encoded = values.dictionary_encode(null_encoding="encode")
        numbers, is_text = parse_numbers(encoded.dictionary, decimal)
        if is_text is None or not is_text.any():
            return cls(name, as_float32(numbers).take(to_numpy(encoded.indices)))
        categories = Categories.of(encoded)
        names = sorted(set(categories.keys.to_pylist()) - {""})
        places = {key: place for place, key in enumerate(names)}
        codes = np.array([places.get(key, np.nan) for key in categories.keys.to_pylist()], np.float32)
        return cls(name, codes.take(categories.codes), names)

    def distinct(self) -> int:
        return len(np.unique(self.values))


class Condition(NamedTuple):
    column: Column
    op: str
    # NaN asks for the missing values.
    value: float

    def holds(self, values: Array) -> Array:
        if math.isnan(self.value):
            return np.isnan(values)
        compare = {AT_LEAST: np.greater_equal, AT_MOST: np.less_equal, EQUALS: np.equal}[self.op]
        return compare(values, np.float32(self.value))

    def to_dict(self) -> dict[str, Any]:
        value: str | float | None = self.value
        if math.isnan(self.value):
            value = None
        elif self.column.names is not None:
            value = self.column.names[int(self.value)]
        elif self.value.is_integer() and abs(self.value) < 1e15:
            value = int(self.value)
        return {"column": self.column.name, "op": self.op, "value": value}


Where = list[Condition]


def _rows_of(where: Where) -> Array:
    return np.all([condition.holds(condition.column.values) for condition in where], axis=0)


# The candidates


def _conditions(column: Column, rows: Array) -> list[Condition]:
    """Each common value and each tail. `rows` counts the rows that the search may see."""
    seen = (rows > 0) & ~np.isnan(column.values)
    values, places = np.unique(column.values[seen], return_inverse=True)
    counts = np.bincount(places, rows[seen], len(values))
    conditions = []
    if column.names is not None or (len(values) <= _FEW_NUMBERS and _are_codes(values)):
        common = values[np.argsort(-counts, kind="stable")[:_MOST_VALUES]].tolist()
        whole = (value for value in common if column.names is None or len(column.names[int(value)]) < LONGEST_TEXT)
        conditions += [Condition(column, EQUALS, value) for value in whole]
    if column.names is None and len(values) > 1:
        conditions += [Condition(column, AT_MOST, cut) for cut in _low_cuts(values, counts)]
        conditions += [Condition(column, AT_LEAST, 0.0 - cut) for cut in _low_cuts(-values[::-1], counts[::-1])]
    return [*conditions, Condition(column, EQUALS, math.nan)]


def _are_codes(values: Array) -> bool:
    return bool(((values == np.rint(values)) & (np.abs(values) < _EXACT_IN_FLOAT32)).all())


def _low_cuts(values: Array, counts: Array) -> Iterator[float]:
    """The end of each low tail, in as few digits as leave it nearly the same rows. `values` rise."""
    below = np.append(0, np.cumsum(counts))
    for place in np.unique(np.searchsorted(below[1:], np.multiply(_TAILS, below[-1]))):
        # Where one value holds most rows, the tail ends before it.
        place = min(place, len(values) - 2)
        value, rows = float(values[place]), below[place + 1]
        if not math.isfinite(value):
            continue
        for digits in range(1, 10):
            cut = float(f"{value:.{digits}g}")
            within = below[np.searchsorted(values, as_float32(np.array(cut)), side="right")]
            if abs(within - rows) <= _ROUNDING * rows:
                yield cut
                break


class Candidates:
    """One column's conditions. Values that they all treat alike share a bin, so that one count serves them all."""

    def __init__(self, column: Column, rows: Array) -> None:
        self.conditions = _conditions(column, rows)
        points = np.unique(np.array([condition.value for condition in self.conditions], np.float32))
        self._bins = np.searchsorted(points, column.values) + np.searchsorted(points, column.values, side="right")
        examples = np.zeros(2 * len(points) + 1, np.float32)
        examples[self._bins] = column.values
        self._members = np.array([condition.holds(examples) for condition in self.conditions], float)

    def sums(self, amounts: Array) -> Array:
        return self._members @ np.bincount(self._bins, amounts, self._members.shape[1])


def _apart_from(label: Column, columns: list[Column], seen: Array) -> list[Column]:
    """Those that are no function of the label, in the entries that are `seen`."""
    order = np.flatnonzero(seen)[np.argsort(label.values[seen], kind="stable")]
    return [column for column in columns if not _depends_on(label.values[order], column.values[order])]


def _apart_from_errors(label: Column, prediction: Column, columns: list[Column], seen: Array) -> list[Column]:
    """Those that are not the prediction's error, signed, absolute or squared, in any unit."""
    if seen.sum() < _FEWEST_ROWS or label.names is not None or prediction.names is not None:
        return columns
    # A constant or missing value gives NaN, which is no likeness.
    with np.errstate(all="ignore"):
        errors = label.values[seen].astype(float) - prediction.values[seen]
        forms = np.array([errors, np.abs(errors), errors**2])
        forms -= forms.mean(axis=1, keepdims=True)
        forms /= forms.std(axis=1, keepdims=True)

        def is_error(values: Array) -> bool:
            correlations = forms @ (values - values.mean()) / (len(values) * values.std())
            return bool((np.abs(correlations) > _ALIKE).any())

        return [own for own in columns if own is prediction or not is_error(own.values[seen].astype(float))]


def _depends_on(labels: Array, values: Array) -> bool:
    """Whether there is one value for each label, or they rise or fall with it. The labels are in order."""
    present = ~np.isnan(values)
    labels, values = labels[present], values[present]
    same_label, changes = labels[1:] == labels[:-1], values[1:] != values[:-1]
    if not changes.any() or (changes & same_label).any():
        return False
    in_step = (values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all()
    # With few rows, or few that share a label, either could be chance.
    return bool(len(values) >= _FEWEST_ROWS and (in_step or same_label.mean() > 0.5))


# The search and the test


def _worst(candidates: Sequence[Candidates], counts: Counts, rate: float) -> tuple[float, Where]:
    """The condition with the most misses above `rate`, for the root of its rows."""
    rows, missed = counts.rows.astype(float), counts.missed.astype(float)
    highest, where = 0.0, []
    for own in candidates:
        sizes = own.sums(rows)
        excess = (own.sums(missed) - rate * sizes) / np.sqrt(np.maximum(sizes, 1))
        excess[(sizes < _FEWEST_ROWS) | (sizes == rows.sum())] = 0
        if excess.max() > highest:
            highest, where = float(excess.max()), [own.conditions[int(excess.argmax())]]
    return highest, where


def _search(candidates: Sequence[Candidates], counts: Counts, alpha: float) -> list[Where]:
    rate = counts.miss_rate(alpha)
    slices: list[Where] = []
    while len(slices) < len(_PARTS_OF_LEVEL):
        excess, where = _worst(candidates, counts, rate)
        if not where:
            break
        narrower_excess, second = _worst(candidates, counts.within(_rows_of(where)), rate)
        if narrower_excess >= _GAIN * excess:
            first, (added,) = where[0], second
            replaces_first = added.column is first.column and added.op in (first.op, EQUALS)
            where = second if replaces_first else where + second
        slices.append(where)
        counts = counts.within(~_rows_of(where))
    return slices


def _p_value(counts: Counts, rate: float) -> float:
    """The binomial chance of so many misses or more. Loading SciPy for it would take as long as the search."""
    rows, missed = int(counts.rows.sum()), int(counts.missed.sum())
    if missed <= rate * rows:
        return 1.0
    ways = math.lgamma(rows + 1) - math.lgamma(missed + 1) - math.lgamma(rows - missed + 1)
    exactly = math.exp(ways + missed * math.log(rate) + (rows - missed) * math.log1p(-rate))
    # Each further term is a falling share of the one before.
    more = np.arange(missed, min(rows, missed + _MOST_TERMS))
    return exactly * float(1 + np.cumprod((rows - more) / (more + 1) * rate / (1 - rate)).sum())


def _confirmed(slices: list[Where], counts: Counts, alpha: float, level: float) -> Iterator[tuple[Where, float]]:
    """A slice must be low as a whole, and also without the rows of the gaps before it."""
    rate, rest = counts.miss_rate(alpha), counts
    for where, part in zip(slices, _PARTS_OF_LEVEL, strict=False):
        inside = _rows_of(where)
        p_value = max(_p_value(counts.within(inside), rate), _p_value(rest.within(inside), rate))
        if p_value <= level * part:
            yield where, p_value
            rest = rest.within(~inside)


def _halves(sample: Sample, by_example: bool) -> list[tuple[Counts, Counts]]:
    """For each level, the rows to search and those to test. No outcome has a say in how many of an entry each gets."""
    rng = np.random.default_rng(0)
    rows, *missed_by_level = sample.counts
    if by_example:
        # One row stands for its example, so that the rows are independent and each example counts once.
        chosen = rng.random(len(rows)) * rows
        rows, missed_by_level = np.ones_like(rows), [(chosen < missed) * 1 for missed in missed_by_level]
    searched = (sample.draws & np.uint64(1)).astype(np.int64)
    shared = rows > 1
    searched[shared] = rng.binomial(rows[shared], 0.5)
    halves = []
    for missed in missed_by_level:
        seen = missed * searched
        seen[shared] = rng.hypergeometric(missed[shared], (rows - missed)[shared], searched[shared])
        halves.append((Counts(searched, seen), Counts(rows - searched, missed - seen)))
    return halves


def _figures(where: Where, p_value: float, searched: Counts, tested: Counts) -> dict[str, Any]:
    inside, everyone = _rows_of(where), searched.rows + tested.rows
    rows, missed = (own.sum(keepdims=True) for own in tested.within(inside))
    figures = {"share": everyone[inside].sum(keepdims=True) / everyone.sum(), "rows": rows, "covered": rows - missed}
    (record,) = records(figures | share("coverage", rows - missed, rows))
    return {"where": [condition.to_dict() for condition in where], **record, "p_value": float(f"{p_value:.4g}")}


def add_gaps(
    report: dict[str, Any],
    sampler: Sampler,
    sample: Sample,
    threshold: Calibration | None,
    level: float,
    source: Source,
) -> None:
    """Gives each level of the report its `gaps`, and the report its `gap_search`. `level` is the false-alarm rate."""
    sample = sample.lowest(sampler.size)
    if sampler.key and sampler.example is None:
        _refuse_repeats(sample, sampler.key, source)
    halves = _halves(sample, by_example=sampler.example is not None)
    seen, unseen = (half.rows for half in halves[0])
    labels = [Column.of(name, sample.values[name], source.decimal) for name in sampler.labels]
    # An entry of several rows keeps the label of only one.
    alone = (seen > 0) & (sample.counts[0] == 1)
    columns = [Column.of(name, sample.values[name], source.decimal) for name in sampler.columns]
    for label in labels:
        columns = _apart_from(label, columns, alone)
        for prediction in [column for column in columns if column.name in sampler.predictions]:
            columns = _apart_from_errors(label, prediction, columns, alone)
    candidates = [Candidates(column, seen) for column in columns]

    found: list[Where] = []
    for figures, (searched, tested) in zip(report["levels"], halves, strict=True):
        alpha = max([figures["alpha"] or 0, *figures.get("class_alphas", {}).values()])
        gaps = list(_confirmed(_search(candidates, searched, alpha), tested, alpha, level / len(halves)))
        figures["gaps"] = [_figures(where, p_value, searched, tested) for where, p_value in gaps]
        found += [where for where, _ in gaps]
    advice = _advice(found, seen + unseen, threshold) if found else Advice("--by", [])
    report["gap_search"] = {
        "columns": [column.name for column in columns],
        "unit": "row" if sampler.example is None else "example",
        "searched": int(seen.sum()),
        "tested": int(unseen.sum()),
        "candidates": sum(int((own.sums(seen) >= _FEWEST_ROWS).sum()) for own in candidates),
        "level": level,
        "mend": advice.flags(),
        "short_cell": _short_cell(advice, columns, seen + unseen, threshold) if found and threshold else None,
    }


def _refuse_repeats(sample: Sample, key: Sequence[str], source: Source) -> None:
    if repeats := int(sample.counts[0].sum()) - len(sample.draws):
        raise DataError(
            f"{source.name}: at least {counted(repeats, 'row')} repeat the {listed(key)} of another, and --gaps needs "
            f"independent rows. Name related rows with --example COL or, {if_independent(bool(source.join.key))}"
        )


# The advice


class Grouping(NamedTuple):
    """A column as --by or --each takes it. With `bins`, it is cut into `cells` of them."""

    name: str
    cells: int
    bins: bool

    def __str__(self) -> str:
        return f"{self.name}:{self.cells}" if self.bins else self.name


class Advice(NamedTuple):
    """For `calibrate`: --by or --each for the groupings, and any other flags."""

    flag: str
    groupings: list[Grouping]
    others: Sequence[str] = ()

    def flags(self) -> list[str]:
        return [*(word for own in self.groupings for word in (self.flag, str(own))), *self.others]


def _grouping(condition: Condition, rows: Array, most_cells: int) -> Grouping:
    """With bins that are fine enough for the condition's rows to have some nearly to themselves."""
    column = condition.column
    distinct = column.distinct()
    if column.names is not None or distinct <= 2 or (condition.op == EQUALS and distinct <= _FEW_NUMBERS):
        return Grouping(column.name, distinct, bins=False)
    inside = rows[condition.holds(column.values)].sum() / rows.sum()
    wanted = round(1 / inside) if inside < 0.15 else round(2 / inside)
    return Grouping(column.name, max(min(wanted, most_cells, _MOST_BINS), 2), bins=True)


def _calibrated_groupings(threshold: Calibration) -> Iterator[Grouping]:
    for name in threshold.columns.by:
        if name in threshold.bins:
            yield Grouping(name, max(len(threshold.bins[name]) + 1, 2), bins=True)
        else:
            yield Grouping(name, len({entry.group[name] for entry in threshold.thresholds if entry.group}), bins=False)


def _most_cells(threshold: Calibration) -> int:
    alpha = threshold.alphas[-1]
    entries = [entry for entry in threshold.thresholds if entry.alpha == alpha]
    sides = len({entry.side for entry in entries})
    classes = len({entry.class_ for entry in entries})
    return int(sum(entry.n for entry in entries) / sides / classes * alpha / _MARGIN)


def _advice(gaps: list[Where], rows: Array, threshold: Calibration | None) -> Advice:
    """It keeps the columns that the threshold groups by. The first gap is served first."""
    most_cells = int(rows.sum() * _USUAL_ALPHA / _MARGIN) if threshold is None else _most_cells(threshold)
    first, *later = ([_grouping(condition, rows, most_cells) for condition in where] for where in gaps)
    if threshold is None:
        return Advice("--by", _coarsened(_distinct(first), most_cells))
    kept = list(_calibrated_groupings(threshold))
    needed = _distinct([*first, *kept])
    others = [own for where in later for own in where]

    # --each serves several columns at once, but promises nothing for a gap in their combination.
    if threshold.each or (len(first) == 1 and not kept and _takes_each(threshold)):
        apart = needed
        for own in others:
            if _cells(more := _distinct([*apart, own])) <= _MOST_PATTERNS:
                apart = more
        if threshold.each or len(apart) > 1:
            return Advice("--each", _coarsened(apart, _MOST_PATTERNS))
    if _cells(needed) > most_cells and len(needed) > 1 and _takes_features(threshold):
        features = dict.fromkeys([*threshold.columns.features, *(own.name for own in (*first, *others))])
        return Advice("--by", kept, ["--method", "learned", "--features", joined_list(features)])
    crossed = _coarsened(needed, most_cells)
    has_rare_cells = _cells(crossed) > most_cells and _takes_pooling(threshold)
    return Advice("--by", crossed, ["--pool-rare"] * has_rare_cells)


def _short_cell(advice: Advice, columns: list[Column], rows: Array, threshold: Calibration) -> dict[str, Any] | None:
    """The cell that the advice would leave furthest short of the rows that its rate needs, if there is one.

    Each cell of the threshold is taken to split into the new groups as the report's rows do.
    """
    by_name = {column.name: column for column in columns}
    kept = list(_calibrated_groupings(threshold))
    new = [own for own in advice.groupings if own not in kept]
    if not new:
        return None
    codes = [_group_codes(by_name[own.name], own, rows) for own in new]
    if advice.flag == "--each":
        crossed, sizes = [], np.concatenate([_group_sizes([own], rows) for own in codes])
    else:
        crossed, sizes = [own.name for own in advice.groupings if own in kept], _group_sizes(codes, rows)

    alpha = min(threshold.alphas)
    entries = [entry for entry in threshold.thresholds if entry.alpha == alpha]
    sides = len({entry.side for entry in entries})
    cells: Counter[tuple[Any, ...]] = Counter()
    for entry in entries:
        if entry.side == entries[0].side:
            cells[entry.class_, entry.cluster, *((entry.group or {}).get(name) for name in crossed)] += entry.n
    delta = threshold.delta / (len(cells) * len(sizes) * sides) if threshold.delta else None
    pools = threshold.pool_rare or "--pool-rare" in advice.others

    worst, highest_factor = None, 1.0
    for (class_, *_), n in cells.items():
        if not n or (pools and class_ not in threshold.class_alphas):
            continue
        left = n * float(sizes.min() / rows.sum())
        needed = rows_needed(exact(threshold.miss_rate(class_, alpha)) / sides, delta)
        if needed / left > highest_factor:
            highest_factor, worst = needed / left, {"class": class_, "rows": int(left), "needed": needed}
    # The cells lack any rows that were set aside for tuning.
    calibrated = threshold.provenance.rows or cells.total()
    return worst and worst | {"calibration_rows": math.ceil(calibrated * highest_factor)}


def _group_codes(column: Column, grouping: Grouping, rows: Array) -> Array:
    """Each entry's value or bin. Missing values are a group of their own."""
    values = column.values
    if grouping.bins:
        present = np.flatnonzero(~np.isnan(values))
        order = present[np.argsort(values[present])]
        below = np.cumsum(rows[order])
        edges = values[order][np.searchsorted(below, below[-1] * np.arange(1, grouping.cells) / grouping.cells)]
        values = np.where(np.isnan(values), -1, np.searchsorted(edges, values))
    return np.unique(values, return_inverse=True)[1]


def _group_sizes(codes: list[Array], rows: Array) -> Array:
    """The rows of each combination that occurs."""
    combinations = np.ravel_multi_index(codes, [own.max() + 1 for own in codes])
    return np.bincount(np.unique(combinations, return_inverse=True)[1], rows)


def _distinct(groupings: list[Grouping]) -> list[Grouping]:
    """The first for each column."""
    by_name: dict[str, Grouping] = {}
    for own in groupings:
        by_name.setdefault(own.name, own)
    return list(by_name.values())


def _cells(groupings: list[Grouping]) -> int:
    return math.prod(own.cells for own in groupings)


def _coarsened(groupings: list[Grouping], most_cells: int) -> list[Grouping]:
    """With fewer bins, where their combinations would have too few rows."""
    while _cells(groupings) > most_cells:
        finest = max(groupings, key=lambda own: own.cells * own.bins)
        if not finest.bins or finest.cells <= _FEWEST_BINS:
            break
        groupings = [own._replace(cells=own.cells - 1) if own is finest else own for own in groupings]
    return groupings


def _takes_pooling(threshold: Calibration) -> bool:
    columns = threshold.columns
    in_the_way = (threshold.clusters, threshold.half_life, threshold.scores, columns.weight, columns.example)
    return takes(threshold, "--pool-rare") and not any(in_the_way)


def _takes_each(threshold: Calibration) -> bool:
    in_the_way = (threshold.pool_rare, threshold.delta, threshold.breaks_ties, threshold.per_class)
    return takes(threshold, "--each") and _takes_pooling(threshold) and not any(in_the_way)


def _takes_features(threshold: Calibration) -> bool:
    columns = threshold.columns
    return columns.pred is not None and columns.lower is None and columns.fold is None and has_extra("learned")
