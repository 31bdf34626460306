"""What the kinds' queries share: checked numbers, exact cuts, groups' limits, and a column for each class."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.columns.finder import refuse_forecast_flags
from conformal_cli.columns.probabilities import LARGEST, SUM_TOLERANCE, ProbabilityReader
from conformal_cli.columns.selection import NO_MODEL
from conformal_cli.core import Array
from conformal_cli.core.rows import ClassRows
from conformal_cli.core.ties import lowest_passing, rounded_down, to_float64
from conformal_cli.kinds.cells import bin_names
from conformal_cli.kinds.level_columns import SET, SIZE, suffixes_for
from conformal_cli.layout import ClassScores, converted
from conformal_cli.options import ColumnOptions, require
from conformal_cli.queries.query import (
    Lookup,
    Query,
    coded,
    key_term,
    lookup_by_codes,
    lookup_by_keys,
    refuse_many_values,
    spellings_of,
)
from conformal_cli.queries.terms import Operand, Term, all_of, any_of, array, call, case, chained, count_true, total
from conformal_cli.values.arrays import lists, texts
from conformal_cli.values.keys import split_key
from conformal_cli.values.set_text import join_sets

CLASS_KEYS = ("shape", "probs", "pattern", "order", "partial", "logits")


@dataclass(frozen=True)
class Cuts:
    """For a column of doubles, and for one of float32, which `predict` may read as decimals."""

    wide: Array
    narrow: Array

    @classmethod
    def of(
        cls, passes: Callable[[Array], Array], shape: Sequence[int], least: float = -LARGEST, most: float = LARGEST
    ) -> "Cuts":
        """`passes` takes values of this shape, and judges each on its own."""
        wide = lowest_passing(passes, np.full(shape, least), np.full(shape, most))
        largest = float(np.finfo(np.float32).max)
        ends = (np.full(shape, end, np.float32) for end in (max(least, -largest), min(most, largest)))
        narrow = lowest_passing(passes, *ends)
        serves_both = -rounded_down(-wide, np.dtype(np.float32)) == narrow
        return cls(wide, np.where(serves_both, wide, narrow))

    def __getitem__(self, place: Any) -> "Cuts":
        return Cuts(self.wide[place], self.narrow[place])

    def __neg__(self) -> "Cuts":
        return Cuts(-self.wide, -self.narrow)

    def term(self, query: Query, column: str, for_row: Callable[[Any], Operand] = float) -> Term:
        """The cut for this column. `for_row` picks a row's own, if there are several."""
        wide = query.constant(for_row(self.wide))
        if query.engine.is_float32 is None or np.array_equal(self.wide, self.narrow):
            return wide
        return query.if_float32([column], for_row(self.narrow), wide)


def finite_number(query: Query, name: str, column: str) -> Term:
    number = query.step(name, query.number(column))
    query.require(abs(number) < LARGEST)
    return number


def optional_number(query: Query, name: str, column: str) -> Term:
    number = query.step(name, query.number(column))
    query.require(~number.is_null() | query.text(column).equals(""))
    return number


def bin_of(query: Query, column: str, number: Term, edges: Cuts) -> Term:
    """How many of the edges the number reaches. NULL and NaN get one more than any number."""
    count = len(edges.wide)
    below = [(number < edges[place].term(query, column), place) for place in range(count)]
    # NaN fails this test both where it is the greatest number and where it is unordered.
    return case(*below, (number <= np.inf, count), otherwise=count + 1)


class Added(NamedTuple):
    columns: dict[str, Term]
    # The table's columns that do not pass through unless asked for.
    dropped: Sequence[str] = ()
    # The name of one more that marks the rejected rows, where NULL could also be a prediction.
    rejected: str | None = None


class Sql(NamedTuple):
    """The SQL form of one kind of prediction."""

    added: Callable[["Translation"], Added]
    # Those that have been shown to give what `predict` gives. Any other is refused.
    methods: tuple[str, ...]
    # What it knows of a threshold file, beyond the keys that every form does.
    column_keys: tuple[str, ...]
    keys: tuple[str, ...] = ()
    params: tuple[str, ...] = ()


class Translation:
    """One threshold on its way into one query, with each row's group."""

    def __init__(self, query: Query, fitted: Any, flags: ColumnOptions, route: bool) -> None:
        """`fitted` is the kind's own predictor."""
        self.query, self.fitted, self.flags, self.route = query, fitted, flags, route
        self.threshold, self.layout = fitted.threshold, fitted.threshold.columns
        self.levels = list(zip(fitted.alphas, suffixes_for(fitted.alphas), strict=True))
        # Of each group and, if there are groups, last of those that calibration never saw.
        self.first_cells = np.arange(len(fitted.cells.groups) + bool(self.layout.by)) * fitted.cells.width
        if self.layout.time is None:
            refuse_forecast_flags(flags)
        self._require_model()

    def of_group(self, name: str, values: Array) -> Term:
        """The row's entry of values that are in the order of `first_cells`."""
        return self._groups.of(name, values) if self.layout.by else self.query.constant(values[0])

    @cached_property
    def _groups(self) -> Lookup:
        by = self.layout.by
        groups = [[value or "" for value in split_key(key, len(by))] for key in self.fitted.cells.groups]
        if not self.threshold.bins:
            return lookup_by_keys(self.query, "group", by, groups)
        parts = [self._coded(column, [group[place] for group in groups]) for place, column in enumerate(by)]
        return lookup_by_codes(self.query, "group", parts)

    def _coded(self, column: str, values: list[str]) -> tuple[Term, list[int]]:
        if column not in self.threshold.bins:
            return coded(self.query, "group", column, values)
        edges = self.threshold.bins[column]
        number = optional_number(self.query, "binned", column)
        self.query.require(number.is_null() | (abs(number) < LARGEST) | ~(number <= np.inf))
        cuts = Cuts.of(lambda numbers: to_float64(numbers) >= edges, [len(edges)])
        places = {name: place for place, name in enumerate([*bin_names(edges), ""])}
        return bin_of(self.query, column, number, cuts), [places[value] for value in values]

    def _require_model(self) -> None:
        given = self.flags.model
        if given == NO_MODEL:
            return
        if self.layout.model is None:
            require(given is None, "this threshold records no model. Leave --model out, or calibrate with it")
            return
        known = self.layout.model_values
        model = key_term(self.query, "model", given or self.layout.model, known)
        self.query.require(model.is_in(list(spellings_of(known))))


class ClassTerms:
    def __init__(self, translation: Translation, independent: bool) -> None:
        """`independent` says that each class has a score of its own, rather than a share of 1."""
        self.query, self.layout = translation.query, converted(translation.layout, ClassScores)
        self.first_cells, self.of_group = translation.first_cells, translation.of_group
        self.classes = translation.threshold.classes or []
        self.reader = ProbabilityReader(self.layout, self.classes, independent)
        self.stored = self._checked_numbers()
        self.dropped = [name for name in self.layout.probs if name not in self.layout.by]

    def _checked_numbers(self) -> list[Term]:
        require(
            self.layout.shape in ("wide", "single"),
            "SQL needs a column for each class, and this threshold has its scores in one list. Use predict, or "
            "calibrate on such columns",
        )
        engine = self.query.engine
        engine.refuse_past(engine.most_classes, len(self.classes), "classes")
        refuse_many_values(len(self.classes) * len(self.first_cells))
        numbers = [
            self.query.step(f"p{place}", self.query.number(name)) for place, name in enumerate(self.layout.probs)
        ]
        self.query.require(*self._checks(numbers))
        return numbers

    def _checks(self, numbers: list[Term]) -> list[Term]:
        least, most = self.reader.value_range
        if self.reader.is_summed:
            return [*(number >= least for number in numbers), _sums_to_one(self.query, numbers)]
        if not self.layout.logits:
            return [check for number in numbers for check in (number >= least, number <= most)]
        # A masked class has the logit -inf.
        checks = [(number <= most) & ((number >= least) | number.equals(-np.inf)) for number in numbers]
        return checks if self.layout.partial else [*checks, any_of([number > -np.inf for number in numbers])]

    def rows(self, probs: Array) -> ClassRows:
        """One for each group."""
        return ClassRows(len(self.first_cells), probs=probs, first_cells=self.first_cells)

    def cuts(self, rule: Callable[[Array], Array], columns: int) -> Cuts:
        least, most = self.reader.value_range
        # Probabilities that sum to nearly 1 may each be a little above it.
        most = 2.0 if self.reader.is_summed else most
        return Cuts.of(rule, (columns, len(self.first_cells)), max(least, -LARGEST), most)

    def passing(self, rule: Callable[[Array], Array]) -> list[Term]:
        """For each class, whether it passes a rule that marks (classes, groups) probabilities, each on its own."""
        numbers = self.stored
        cuts = self.cuts(lambda values: rule(self.reader.converted(values))[-len(numbers) :], len(numbers))
        return [number >= self.cut(place, cuts[place]) for place, number in enumerate(numbers)]

    def cut(self, place: int, cuts: Cuts) -> Term:
        return cuts.term(self.query, self.layout.probs[place], lambda values: self.of_group("cut", values))

    def set_columns(self, inside: Sequence[Term], suffix: str) -> Iterator[tuple[str, Term]]:
        engine = self.query.engine
        if engine.compact is None:
            yield SET + suffix, self._as_text(inside)
            yield SIZE + suffix, count_true(inside)
            return
        members = array([case(branch) for branch in zip(inside, self.classes, strict=True)])
        members = self.query.step("set", members.within(engine.compact))
        yield SET + suffix, members
        yield SIZE + suffix, members.within(engine.length)

    def _as_text(self, inside: Sequence[Term]) -> Term:
        """As a CSV file has it."""
        names = join_sets(lists(np.ones(len(inside), int), texts(self.classes))).to_pylist()
        parts = [case((is_in, f"|{name}"), otherwise="") for is_in, name in zip(inside, names, strict=True)]
        return call("SUBSTR", chained(parts, Term.followed_by), 2)


def _sums_to_one(query: Query, probs: list[Term]) -> Term:
    """As `columns.probabilities.sums_to_one`."""
    excess = query.step("excess", total(probs) - 1)
    is_close = abs(excess) <= SUM_TOLERANCE
    allowed = {scale: len(probs) * 0.5 / scale + 1e-6 for scale in (1e6, 1e5, 1e4, 1e3, 1e2)}
    scales = [scale for scale in allowed if allowed[scale] > SUM_TOLERANCE]
    # Unlike AND and OR, a CASE is tried in order, so nearly every row skips the work.
    positive = query.step("positive", case((~is_close, count_true([p > 0 for p in probs]))))
    explains = {
        scale: (abs(excess) <= allowed[scale]) & (excess <= positive * (0.5 / scale) + 1e-6) for scale in scales
    }

    def are_rounded(scale: Term | float) -> Term:
        return all_of([abs(p * scale - (p * scale + 0.5).floor()) <= 2e-7 * scale for p in probs])

    if not query.names_steps:
        return case((is_close, True), *((explains[scale], are_rounded(scale)) for scale in scales), otherwise=False)
    # What is rounded to few decimals is also rounded to more, so only the most that explain the excess are tried.
    finest = query.step("rounding", case(*((explains[scale], scale) for scale in scales)).as_double())
    return case((is_close, True), (are_rounded(finest), True), otherwise=False)
