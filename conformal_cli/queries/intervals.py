"""Intervals in SQL: the method's own formula, widened by each group's limit."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.core import Array, Side
from conformal_cli.core.ties import to_float32, to_float64
from conformal_cli.kinds.intervals.learned import PREDICTION, TABLES
from conformal_cli.kinds.level_columns import INTERVAL_LOWER, INTERVAL_REJECTED, INTERVAL_UPPER
from conformal_cli.layout import PRED, REGRESSION_ROLES, SIGMA
from conformal_cli.queries.form import Added, Cuts, Sql, Translation, bin_of, finite_number, optional_number
from conformal_cli.queries.query import Lookup, Query, lookup_by_key
from conformal_cli.queries.terms import Term, all_of, case, clipped, total
from conformal_cli.schema.calibration import Recipe

# Each end moves outwards by this share of the terms in its sum. That outweighs the rounding of `predict` and of the
# engine, so that no label is inside for one and outside for the other.
NOISE = 2.0**-46
# `predict` reads a float32 as the decimal that it stands for.
_FLOAT32_NOISE = 2.0**-22


def _additive_terms(query: Query, recipe: Recipe, pred: Term) -> tuple[Term, Term, Term]:
    """The band's low end, high end and scale."""
    learned = recipe.learned
    used = [name for name in recipe.columns.features if f"scale of {name}" in learned]
    query.engine.refuse_past(query.engine.most_features, len(used), "features")
    scale, lower, upper = (query.constant(learned[table][0]).as_double() for table in TABLES)
    numeric = [name for name in recipe.columns.features if name not in recipe.categories]
    numbers = {PREDICTION: pred} | {name: optional_number(query, "feature", name) for name in numeric}
    for name in (PREDICTION, *recipe.columns.features):
        if f"scale of {name}" not in learned:
            continue
        if name in numbers:
            lookup = _by_bin(query, recipe, name, numbers[name])
        else:
            lookup = lookup_by_key(query, "feature", name, recipe.categories[name])
        own = {table: lookup.of(f"{table}_part", np.array(learned[f"{table} of {name}"])) for table in TABLES}
        scale = scale * own["scale"]
        lower = lower + own["lower"]
        upper = upper + own["upper"]
    scale = query.step("scale", scale)
    lower = query.step("lower_offset", lower)
    upper = query.step("upper_offset", upper)
    least = case((lower < upper, lower), otherwise=upper)
    most = case((lower < upper, upper), otherwise=lower)
    return pred + scale * least, pred + scale * most, scale


def _by_bin(query: Query, recipe: Recipe, name: str, number: Term) -> Lookup:
    edges = to_float32(np.array(recipe.learned.get(f"edges of {name}", [])))

    def reaches(values: Array) -> Array:
        return to_float32(to_float64(values)) >= edges

    column = recipe.columns.pred if name == PREDICTION else name
    assert column is not None
    bins = bin_of(query, column, number, Cuts.of(reaches, edges.shape))
    return Lookup(query, "feature", [bins], {(place,): place for place in range(len(edges) + 1)})


def _added(translation: Translation) -> Added:
    query, threshold = translation.query, translation.threshold
    band = BandTerms(translation, checked_numbers(translation))
    columns: dict[str, Term] = {}
    for alpha, suffix in translation.levels:
        tables = {side: table[translation.first_cells] for side, table in translation.fitted.tables[alpha].items()}
        limits = {side: translation.of_group("limit", table) for side, table in tables.items()}
        lower, upper, holds_any = band.ends(tables, limits)
        if holds_any is not None:
            lower = query.step("lower", clipped(lower, threshold.min, None))
            upper = query.step("upper", clipped(upper, None, threshold.max))
            filled = all_of([*holds_any, lower <= upper])
            lower, upper = case((filled, lower)), case((filled, upper))
        columns |= {INTERVAL_LOWER + suffix: lower, INTERVAL_UPPER + suffix: upper}
    return Added(columns, rejected=INTERVAL_REJECTED)


def checked_numbers(translation: Translation) -> dict[str, Term]:
    """The model's output by role."""
    query, roles = translation.query, translation.layout.roles
    numbers = {}
    for role in REGRESSION_ROLES:
        if role not in roles:
            continue
        numbers[role.name] = number = finite_number(query, role.name, roles[role])
        for check in filter(None, (role.check, translation.fitted.scoring.method.checks.get(role))):
            passes: Any = check.passes
            query.require(passes(number))
    return numbers


class Ends(NamedTuple):
    lower: Term
    upper: Term
    # What a row needs, besides ends in order, not to be empty. None if no interval can be empty or need clipping.
    holds_any: list[Term] | None


class BandTerms:
    def __init__(self, translation: Translation, numbers: dict[str, Term]) -> None:
        self.query, self.threshold, self.layout = translation.query, translation.threshold, translation.layout
        self.numbers = numbers
        scoring = translation.fitted.scoring
        self._has_features = scoring.method.has_features
        if self._has_features:
            low, high, scale = _additive_terms(self.query, self.threshold, numbers[PRED.name])
        else:
            band = scoring.method.formula(numbers, scoring.learned)
            low, high, scale = band.low, band.high, band.scale
        self._low = self.query.step("low", low)
        self._high = self._low if high is low else self.query.step("high", high)
        self._scale = None if scale is None else self.query.step("scale", scale)

    def ends(self, tables: Mapping[Side | None, Array], limits: Mapping[Side | None, Term]) -> Ends:
        """At one level. `limits` are the row's own among `tables`."""
        lower = self._end(self._low, limits.get("lower", limits.get(None)), "lower")
        upper = self._end(self._high, limits.get("upper", limits.get(None)), "upper")
        has_one_centre = self._low is self._high and all((table >= 0).all() for table in tables.values())
        if has_one_centre and self.threshold.min is None and self.threshold.max is None:
            return Ends(lower, upper, None)
        holds_any = [limits[side] > -np.inf for side, table in tables.items() if np.isneginf(table).any()]
        return Ends(self.query.step("lower", lower), self.query.step("upper", upper), holds_any)

    def _end(self, centre: Term, limit: Term | None, side: Side) -> Term:
        if limit is None:
            return self.query.constant(np.inf if side == "upper" else -np.inf)
        reach = limit if self._scale is None else limit * self._scale
        sizes = [abs(centre), abs(reach)]
        if self._has_features:
            sizes.append(abs(self.numbers[PRED.name]))
        elif (learned := self.threshold.scale) is not None and SIGMA.name not in self.numbers:
            # Rounding in the prediction also moves a scale that follows it.
            steepest = np.abs(np.diff(learned.error) / np.diff(learned.pred)).max(initial=0)
            sizes.append(abs(limit) * (abs(centre) * steepest + max(learned.error)))
        outwards = self._noise * total(sizes)
        return centre + reach + outwards if side == "upper" else centre - reach - outwards

    @cached_property
    def _noise(self) -> Term:
        noise = self.query.if_float32(list(self.layout.roles.values()), _FLOAT32_NOISE, NOISE)
        return self.query.step("noise", noise.as_double())


SQL = Sql(
    _added,
    methods=("absolute", "normalized", "relative", "signed", "cqr", "learned"),
    column_keys=("pred", "sigma", "lower", "upper", "features"),
    keys=("side", "min", "max", "scale", "learned", "categories"),
    params=("symmetric",),
)
