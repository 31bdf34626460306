"""What sets and risk cuts share in SQL: a checked column for each class, and a set as a value."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from conformal_cli.columns.numbers import LARGEST
from conformal_cli.columns.probabilities import SUM_TOLERANCE, ProbabilityReader
from conformal_cli.core import Array
from conformal_cli.core.rows import ClassRows
from conformal_cli.kinds.level_columns import SET, SIZE
from conformal_cli.kinds.sql.cuts import Cuts
from conformal_cli.kinds.sql.form import Translation
from conformal_cli.layout import ClassScores, converted
from conformal_cli.options import require
from conformal_cli.queries.query import Query, refuse_many_values
from conformal_cli.queries.terms import Term, all_of, any_of, array, call, case, chained, count_true, total
from conformal_cli.values.arrays import lists, texts
from conformal_cli.values.set_text import join_sets

CLASS_KEYS = ("shape", "probs", "pattern", "order", "partial", "logits")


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
