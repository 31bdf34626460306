"""Intervals in SQL. A method's own formula, run on terms, gives the band."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.kinds.intervals.additive_sql import additive_terms
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, INTERVAL_REJECTED, INTERVAL_UPPER
from conformal_cli.kinds.sql.cuts import finite_number
from conformal_cli.kinds.sql.form import SqlForm
from conformal_cli.queries.terms import Term, all_of, case, clipped, total
from conformal_cli.roles import PRED, REGRESSION_ROLES, SIGMA

# Each end moves outwards by this share of the terms in its sum. That outweighs the rounding of `predict` and of the
# engine, so that no label is inside for one and outside for the other.
NOISE = 2.0**-46
# `predict` reads a float32 as the decimal that it stands for.
FLOAT32_NOISE = 2.0**-22


class BandTerms(NamedTuple):
    low: Term
    high: Term
    scale: Term | None


class IntervalForm(SqlForm):
    methods: ClassVar[tuple[str, ...]] = ("absolute", "normalized", "relative", "signed", "cqr", "learned")
    keys: ClassVar[tuple[str, ...]] = ("side", "min", "max", "scale", "learned", "categories")
    column_keys: ClassVar[tuple[str, ...]] = ("pred", "sigma", "lower", "upper", "features")
    params = ("symmetric",)
    rejected_column = INTERVAL_REJECTED

    def columns(self) -> Iterator[tuple[str, Term]]:
        band = self._band()
        for alpha, suffix in self.levels:
            tables = self.limit_tables(alpha)
            limits = {side: self.limit(table) for side, table in tables.items()}
            lower = self._end(band.low, band.scale, limits.get("lower", limits.get(None)), "lower")
            upper = self._end(band.high, band.scale, limits.get("upper", limits.get(None)), "upper")
            holds_any = [limits[side] > -np.inf for side, table in tables.items() if np.isneginf(table).any()]
            has_one_centre = band.low is band.high and all((table >= 0).all() for table in tables.values())
            if not has_one_centre or self.threshold.min is not None or self.threshold.max is not None:
                lower, upper = self.bounded(self.query.step("lower", lower), self.query.step("upper", upper), holds_any)
            yield INTERVAL_LOWER + suffix, lower
            yield INTERVAL_UPPER + suffix, upper

    def limit_tables(self, alpha: float) -> Mapping[Side | None, Array]:
        return {side: table[self.first_cells] for side, table in self.fitted.tables[alpha].items()}

    def limit(self, table: Array) -> Term:
        return self.of_group("limit", table)

    def bounded(self, lower: Term, upper: Term, holds_any: list[Term]) -> tuple[Term, Term]:
        """Within --min and --max. Both are NULL where the interval is empty."""
        lower = self.query.step("lower", clipped(lower, self.threshold.min, None))
        upper = self.query.step("upper", clipped(upper, None, self.threshold.max))
        filled = all_of([*holds_any, lower <= upper])
        return case((filled, lower)), case((filled, upper))

    @cached_property
    def numbers(self) -> dict[str, Term]:
        """The model's output by role, checked."""
        numbers = {}
        for role in REGRESSION_ROLES:
            if role not in self.layout.roles:
                continue
            numbers[role.name] = number = finite_number(self.query, role.name, self.layout.roles[role])
            for check in filter(None, (role.check, self.fitted.task.method.checks.get(role))):
                passes: Any = check.passes
                self.query.require(passes(number))
        return numbers

    def formula_inputs(self) -> dict[str, Term]:
        return self.numbers

    def _band(self) -> BandTerms:
        task = self.fitted.task
        band: Any
        if task.method.has_features:
            band = BandTerms(*additive_terms(self.query, self.threshold, self.numbers[PRED.name]))
        else:
            band = task.method.formula(self.formula_inputs(), task.learned)
        low = self.query.step("low", band.low)
        high = low if band.high is band.low else self.query.step("high", band.high)
        return BandTerms(low, high, None if band.scale is None else self.query.step("scale", band.scale))

    def _end(self, centre: Term, scale: Term | None, limit: Term | None, side: Side) -> Term:
        if limit is None:
            return self.query.constant(np.inf if side == "upper" else -np.inf)
        reach = limit if scale is None else limit * scale
        sizes = [abs(centre), abs(reach)]
        if self.fitted.task.method.has_features:
            sizes.append(abs(self.numbers[PRED.name]))
        elif (learned := self.threshold.scale) is not None and SIGMA.name not in self.numbers:
            # Rounding in the prediction also moves a scale that follows it.
            steepest = np.abs(np.diff(learned.error) / np.diff(learned.pred)).max(initial=0)
            sizes.append(abs(limit) * (abs(centre) * steepest + max(learned.error)))
        outwards = self._noise * total(sizes)
        return centre + reach + outwards if side == "upper" else centre - reach - outwards

    @cached_property
    def _noise(self) -> Term:
        noise = self.query.if_float32(list(self.layout.roles.values()), FLOAT32_NOISE, NOISE)
        return self.query.step("noise", noise.as_double())


FORM = IntervalForm
