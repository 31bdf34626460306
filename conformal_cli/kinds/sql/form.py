"""What the kinds share in writing the columns that `predict` would add as SQL terms."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conformal_cli.columns.models import NO_MODEL
from conformal_cli.columns.numbers import LARGEST
from conformal_cli.columns.series import refuse_forecast_flags
from conformal_cli.core import Array
from conformal_cli.core.ties import to_float64
from conformal_cli.kinds.cells import bin_names
from conformal_cli.kinds.level_columns import suffixes_for
from conformal_cli.kinds.sql.cuts import Cuts, bin_of, optional_number
from conformal_cli.options import ColumnOptions, require
from conformal_cli.queries.query import Lookup, Query, coded, key_term, lookup_by_codes, lookup_by_keys, spellings_of
from conformal_cli.queries.terms import Term
from conformal_cli.values.keys import split_key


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
