"""Measuring predictions against the truth: what a kind provides, and the sums, figures and tests that it calls."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from conformal_cli import limits
from conformal_cli.columns.times import TimeColumn, period_name, periods
from conformal_cli.core import Array, Side
from conformal_cli.core.ranks import conformal_rank, exact
from conformal_cli.core.rows import Rows
from conformal_cli.errors import DataError
from conformal_cli.io.formats.pieces import Request
from conformal_cli.io.scan import Run
from conformal_cli.io.source import Chunk, Source
from conformal_cli.kinds.cells import describe, group_order, groups_of, promised_values
from conformal_cli.kinds.level_columns import LevelColumns
from conformal_cli.kinds.predictor import Predictor
from conformal_cli.kinds.reader import Reader, group_column
from conformal_cli.kinds.sums import ExampleCounts, Figures, Outcome, Sums, Test, by_number, records, share, whole
from conformal_cli.schema.calibration import Calibration, Entry
from conformal_cli.values.arrays import texts
from conformal_cli.values.keys import Categories, keys_of, places_in, split_key

Slice: TypeAlias = dict[str, Any]
# The report's dimensions, such as "groups", each with the slice of every row.
Slices: TypeAlias = dict[str, Categories]
FiguresOf: TypeAlias = Callable[[Sums], Figures]
# How many rows keep the promise of one side, or of both, and out of how many.
CountCovered: TypeAlias = Callable[[Sums, Side | None], tuple[Array, Array]]
_MOST_SLICES = {"periods": limits.PERIODS, "series": limits.SERIES}
_MANY_KEYS = 4096
_BY_EXAMPLE = "examples of "

Summed = TypeVar("Summed")
Key = TypeVar("Key")
Reads = TypeVar("Reads", bound=Reader[Any], covariant=True)


# What a kind provides


@dataclass(frozen=True)
class Measured(Generic[Reads]):
    """What a report is on: the `written` columns of `predict`, or else raw scores for `fitted` to predict from."""

    reader: Reads
    written: list[LevelColumns]
    fitted: Predictor | None = None
    # Whether --check needs the sums of each calibrated cell.
    gated: bool = False

    @property
    def threshold(self) -> Calibration | None:
        return None if self.fitted is None else self.fitted.threshold

    @property
    def alphas(self) -> list[float | None]:
        if self.written:
            return [level.alpha for level in self.written]
        return [None] if self.fitted is None else list(self.fitted.alphas)

    def request(self, *others: str) -> Request:
        """For the written columns, and `others` as they come."""
        names = [name for level in self.written for name in level.columns]
        numeric = [name for level in self.written for name in level.numeric_columns]
        return Request([*names, *others], numeric, set(names) - set(numeric))

    def predicted(self, rows: Rows) -> Sequence[Any]:
        """The region of each level; none where they are written."""
        return [] if self.written or self.fitted is None else self.fitted.predict(rows)

    def gate_cells(self, rows: Rows, labels: Array | None = None) -> Slices:
        if not self.gated or self.fitted is None:
            return {}
        return {"cells": by_number(self.fitted.cells.of_truth(rows.first_cells, labels, rows.count))}


class Measure(Protocol[Summed]):
    """How a kind is judged. Holds nothing of the source, so that it can be sent to another machine."""

    measured: Measured[Any]

    def request(self) -> Request:
        """The columns that `add` reads, besides those of the rows."""

    def add(self, chunk: Chunk, rows: Any, slices: Slices) -> Summed:
        """The sums of the rows that the kind's reader made of one chunk, which `+` joins to those of the others."""

    def finish(self, totals: Summed, slicing: "Slicing", source: Source, run: Run) -> "Findings":
        """The figures of all chunks. Warns of what they leave out."""

    def check(self, check: "Check") -> dict[str, Any]:
        """The verdict of --check."""


class Findings(NamedTuple):
    # Keys of the report: its `kind`, the `controlled` figure and the `levels`, and any of the kind's own.
    content: dict[str, Any]
    sums: list["LevelSums"]


class Sketch(NamedTuple):
    """True values in a row, each with its interval."""

    title: str
    names: list[str]
    values: Array
    lower: Array
    upper: Array
    missed: Array


@runtime_checkable
class Draws(Protocol):
    """A measure that has pictures for the HTML report."""

    def sketches(self, source: Source, level: dict[str, Any], run: Run) -> list[Sketch]: ...


# Summing


@dataclass(frozen=True)
class Slicing:
    """The slices that the user asked for."""

    # The columns to group by, each with its bin edges if it has any.
    by: dict[str, list[float] | None]
    # The same for the columns that each have a table of their own.
    each: dict[str, list[float] | None]
    time: TimeColumn | None
    every: str

    def of(self, chunk: Chunk) -> Slices:
        slices = {}
        for dimension, by in self.groupings().items():
            columns = [group_column(chunk, name, binned=edges is not None) for name, edges in by.items()]
            if (groups := groups_of(columns, list(by.values()))) is not None:
                slices[dimension] = groups
        if self.time is not None:
            slices["periods"] = by_number(periods(self.time.read(chunk), self.every))
        return slices

    def groupings(self) -> dict[str, dict[str, list[float] | None]]:
        """The columns of each dimension that is made of groups."""
        apart = {f"values of {name}": {name: edges} for name, edges in self.each.items() if [name] != list(self.by)}
        return {"groups": self.by} | apart


@dataclass
class Totals:
    """`tables[level, dimension]` are Sums, or ExampleCounts where an example's rows may lie in any chunk."""

    tables: dict[tuple[int, str], Any] = field(default_factory=dict)
    # Of one chunk: each level's flags for every row, from the first outcome that was added for it.
    flags: dict[int, dict[str, Array]] = field(default_factory=dict)
    # Sums wait until they have as many keys as their table, so that adding them takes time in proportion to them.
    _waiting: dict[tuple[int, str], list[Sums]] = field(default_factory=dict)
    _waiting_keys: Counter[tuple[int, str]] = field(default_factory=Counter)

    def add(self, level: int, outcome: Outcome, slices: Slices, examples: Array | None = None) -> None:
        """Given the example of each row, coverage is also counted for each example."""
        self.flags.setdefault(level, outcome.flags)
        for dimension, categories in slices.items():
            self._accumulate((level, dimension), outcome.summed(categories))
        if examples is None:
            return
        labelled = outcome.flags["labelled"]
        counts = np.stack([labelled, labelled & outcome.flags["covered"]]).view(np.int8)
        if (level, _BY_EXAMPLE + "overall") not in self.tables:
            slices = slices | {"overall": whole(len(examples))}
        for dimension, categories in slices.items():
            self._accumulate((level, _BY_EXAMPLE + dimension), ExampleCounts.of(examples, counts, categories))

    def __add__(self, other: "Totals") -> "Totals":
        for key, table in other.settled().tables.items():
            if key not in self.tables:
                self.tables[key] = table
            elif isinstance(table, Sums) and len(self.tables[key].keys) > _MANY_KEYS:
                self._waiting.setdefault(key, []).append(table)
                self._waiting_keys[key] += len(table.keys)
            else:
                self.tables[key] += table
            if self._waiting_keys[key] >= len(self.tables[key].keys):
                self._settle(key)
            _refuse_too_many(key[1], len(self.tables[key].keys))
        return self

    def settled(self) -> "Totals":
        for key in list(self._waiting):
            self._settle(key)
        for (_, dimension), table in self.tables.items():
            _refuse_too_many(dimension, len(table.keys))
        return self

    def by_level(self, alphas: Sequence[float | None]) -> list["LevelSums"]:
        """After the pass."""
        levels = [LevelSums(alpha, {}, {}) for alpha in alphas]
        for (level, dimension), table in self.settled().tables.items():
            if dimension.startswith(_BY_EXAMPLE):
                levels[level].examples[dimension.removeprefix(_BY_EXAMPLE)] = table.reduced()
            else:
                levels[level].sums[dimension] = table.pooled(table.keys.to_pylist())
        return levels

    def _accumulate(self, key: tuple[int, str], table: Sums | ExampleCounts) -> None:
        self.tables[key] = self.tables[key] + table if key in self.tables else table

    def _settle(self, key: tuple[int, str]) -> None:
        if waiting := self._waiting.pop(key, None):
            self.tables[key] += Sums.stacked(waiting)
        self._waiting_keys[key] = 0


def _refuse_too_many(dimension: str, count: int) -> None:
    most = _MOST_SLICES.get(dimension, limits.CELLS)
    if count > most:
        raise DataError(
            f"the report would have more than {most:,} {dimension}, which is the limit. If a column is an id, "
            "choose a coarser --by, --every or --label; COL:N cuts numbers into N bins"
        )


@dataclass
class Keyed(Generic[Summed, Key]):
    """Totals, with each chunk's keys of the rows that must not repeat."""

    totals: Summed
    keys: list[Key]

    def __add__(self, other: "Keyed[Any, Key]") -> "Keyed[Summed, Key]":
        self.totals += other.totals
        self.keys += other.keys
        return self


# Figures


class LevelSums(NamedTuple):
    """The finished tables of one level, by dimension. `examples` is empty without --example."""

    alpha: float | None
    sums: dict[str, Sums]
    examples: dict[str, ExampleCounts]

    def overall(self, figures: FiguresOf) -> Slice:
        # Either table has every row exactly once.
        every_row = self.sums["sizes"] if "sizes" in self.sums else self.sums["overall"]
        return records(figures(every_row.total()))[0] | self._coverage_by_example("overall").get("", {})

    def slices(self, dimension: str, figures: FiguresOf) -> dict[str, Slice]:
        """Each slice's figures under its key, in the order that they are shown."""
        if dimension not in self.sums:
            return {}
        by_row = _by_key(self.sums[dimension], figures(self.sums[dimension]))
        by_example = self._coverage_by_example(dimension)
        return {key: by_row[key] | by_example.get(key, {}) for key in sorted(by_row, key=group_order)}

    def pooled(self, dimension: str, names: Sequence[str]) -> "LevelSums":
        """With a dimension's slices under these names in place of their keys. Those of one name become one."""
        sums = self.sums[dimension]
        examples = self.examples.copy()
        if dimension in examples:
            table = examples[dimension]
            places = places_in(table.slices[0].keys, sums.keys)
            slices = Categories(places.take(table.slices[0].codes), texts(names))
            examples[dimension] = ExampleCounts.of(table.examples[0], table.counts[0], Categories.concat([slices]))
        return LevelSums(self.alpha, self.sums | {dimension: sums.pooled(names)}, examples)

    def by_example(self, dimension: str) -> Sums:
        """Each example weighs 1, which its labelled rows share among the slices that they are in."""
        parts, wholes = self.examples[dimension], self.examples["overall"]
        order = np.argsort(wholes.examples[0])
        sizes = wholes.counts[0][0][order[np.searchsorted(wholes.examples[0], parts.examples[0], sorter=order)]]
        labelled, covered = parts.counts[0]
        weights = labelled / np.maximum(sizes, 1)
        shares = covered / np.maximum(labelled, 1)
        amounts = {"weight": weights, "share": weights * shares, "squares": weights * shares**2}
        sums = Outcome({"labelled": labelled > 0}, amounts).summed(parts.slices[0])
        return sums.pooled(sums.keys.to_pylist())

    def _coverage_by_example(self, dimension: str) -> dict[str, Slice]:
        """Under --example, coverage is that of a random row of a random example."""
        if dimension not in self.examples:
            return {}
        sums = self.by_example(dimension)
        coverage = share("coverage", sums.amount("share"), sums.amount("weight"), sums.amount("squares"))
        return _by_key(sums, {"examples": sums.count("labelled")} | coverage)


def _by_key(sums: Sums, figures: Figures) -> dict[str, Slice]:
    return dict(zip(sums.keys.to_pylist(), records(figures), strict=True))


def level_figures(
    level: LevelSums, figures: FiguresOf, slicing: Slicing, classes: Sequence[str] = ()
) -> dict[str, Any]:
    """The slices that every kind has. `classes` gives their spellings."""
    spellings = dict(zip(keys_of(classes), classes, strict=True))
    by_class = level.slices("classes", figures)
    by_period = level.slices("periods", figures)
    return {
        "alpha": level.alpha,
        "overall": level.overall(figures),
        "classes": [{"class": spellings.get(key, key), **own} for key, own in by_class.items() if key],
        "groups": [
            {"group": dict(zip(by, split_key(key, len(by)), strict=True)), **own}
            for dimension, by in slicing.groupings().items()
            for key, own in level.slices(dimension, figures).items()
        ],
        "periods": [{"period": period_name(int(key), slicing.every), **own} for key, own in by_period.items()],
    }


def covered_counts(sums: Sums, side: Side | None = None) -> tuple[Array, Array]:
    """The usual `CountCovered`, for outcomes that have the flag "covered"."""
    return sums.count("labelled", "covered"), sums.count("labelled")


def coverage_figures(sums: Sums, count_covered: CountCovered = covered_counts) -> Figures:
    rows = sums.count()
    covered, judged = count_covered(sums, None)
    counts = {"rows": rows, "unlabelled": rows - sums.count("labelled"), "covered": covered}
    return counts | share("coverage", covered, judged)


# The gate


class Check(NamedTuple):
    """What --check tests. `name` is the input's."""

    fitted: Predictor
    sums: list[LevelSums]
    false_alarm_rate: float
    name: str


def coverage_tests(check: Check, count_covered: CountCovered = covered_counts) -> list[Test]:
    tests: list[Test] = []
    for level in check.sums:
        if "cells" in level.examples:
            tests += _example_tests(check.fitted, level.alpha, level.by_example("cells"))
        else:
            tests += _row_tests(check.fitted, level.alpha, level.sums["cells"], count_covered)
    return tests


def _row_tests(fitted: Predictor, alpha: float | None, by_cell: Sums, count_covered: CountCovered) -> Iterator[Test]:
    """One for each finite threshold that has labelled rows."""
    sides = fitted.scoring.sides
    places = {int(key): place for place, key in enumerate(by_cell.keys.to_pylist())}
    counts = {side: count_covered(by_cell, side) for side in sides}
    for promise, entries in _promises(fitted.threshold, alpha, len(sides)):
        own = [places[cell] for entry in entries if (cell := fitted.cells.index(entry)) in places]
        covered, rows = (count[own].sum().item() for count in counts[promise.side])
        if rows and math.isfinite(promise.threshold):
            naming = promise.naming() | {"slice": describe(promise)}
            target = 1 - fitted.threshold.miss_rate(promise.class_, promise.alpha) / len(sides)
            yield Test(naming, target, rows, covered, promise.rank, promise.n, on_average=not fitted.threshold.delta)


def _example_tests(fitted: Predictor, alpha: float | None, by_cell: Sums) -> Iterator[Test]:
    """The rows of an example are not independent, so each example counts once. Two sides are tested together."""
    sides = fitted.scoring.sides
    places = {int(key): place for place, key in enumerate(by_cell.keys.to_pylist())}
    for entry in fitted.threshold.thresholds:
        place = places.get(fitted.cells.index(entry))
        if place is None or entry.alpha != alpha or entry.side != sides[0] or math.isinf(entry.threshold):
            continue
        cell = entry.changed(side=None)
        examples, covered = (by_cell.amount(name)[place].item() for name in ("weight", "share"))
        if examples:
            naming = cell.naming() | {"slice": describe(cell)}
            target = 1 - fitted.threshold.miss_rate(cell.class_, cell.alpha)
            yield Test(naming, target, examples, covered, n=cell.n, on_average=True, sides=len(sides))


def _promises(threshold: Calibration, alpha: float | None, sides: int) -> Iterator[tuple[Entry, list[Entry]]]:
    """Each with the cells that it is about. Under --each, a value is tested as if it had one threshold."""
    level = [entry for entry in threshold.thresholds if entry.alpha == alpha]
    if not threshold.each:
        delta = threshold.delta and threshold.delta / len(level)
        for entry in level:
            # A rank that was raised for truths out of reach promises no more than the usual one.
            rate = exact(threshold.miss_rate(entry.class_, entry.alpha))
            rank = entry.rank and min(entry.rank, conformal_rank(entry.n, rate / sides, delta))
            yield entry.changed(rank=rank), [entry]
        return
    for value, entries in promised_values(level):
        n = sum(entry.n for entry in entries)
        rank = conformal_rank(n, exact(entries[0].alpha) / sides)
        lowest = min(entry.threshold for entry in entries)
        yield entries[0].changed(group=value.group, class_=value.class_, n=n, rank=rank, threshold=lowest), entries
